//! What the end-to-end tests share: the real binary, real peers, and scriptable ones.
//!
//! Everything blocks, has a deadline, panics with its evidence, and cleans up when dropped.
//!
//! ```ignore
//! let pki = Pki::new();
//! let nginx = Nginx::tls(&pki.issue("nginx"), "return 200 hello;");
//! let proxy = Server::start(&format!("proxy --listen 127.0.0.1:0 --target {}", nginx.addr()));
//! let answer = curl(&format!("--cacert {} https://{}/", pki.ca, proxy.addr()));
//! assert_eq!(answer.success(), "hello");
//! ```
//!
//! | variable | the program that it replaces |
//! |---|---|
//! | `HARNESS_EVERYHOP` | the binary that cargo built beside the tests |
//! | `HARNESS_REDIS_SERVER` | `redis-server`; another release of Redis, or `valkey-server` |

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admin;
mod client;
mod cluster;
mod command;
mod dialogue;
mod folder;
mod h2load;
mod nginx;
mod output;
mod pcap;
mod pki;
mod port;
mod postgres;
mod process;
mod redis_server;
mod server;
mod stream;
mod tap;
mod target;
mod wait;

pub use admin::{Metrics, http_get};
pub use client::{Client, ClientStream};
pub use cluster::{Cluster, Redirected};
pub use command::{Run, binary, command, curl, everyhop, openssl};
pub use dialogue::{Dialogue, tls_dialogue};
pub use folder::Folder;
pub use h2load::{H2load, Tally};
pub use nginx::Nginx;
pub use output::Output;
pub use pcap::{Link, Packet, PcapWriter, TcpScript};
pub use pki::{Identity, Leaf, Pki};
pub use port::Port;
pub use postgres::{Postgres, psql};
pub use process::{Process, cpu_time, descriptors, pin_to_core, resident_bytes};
pub use redis_server::{Redis, RedisBuilder};
pub use rustix::process::Signal;
pub use server::Server;
pub use stream::{End, Peer, connect, noise, proxy_queue_bytes};
pub use tap::Tap;
pub use target::{Target, TargetStream, TlsTarget, echo};
pub use wait::{DEADLINE, poll, wait_for, wait_until};
