//! Reaching Redis: the flags, dialling and logging in, which node holds which SKU, and what
//! Redis's replies and errors mean.

mod address;
mod args;
mod call;
mod dial;
mod discovery;
mod error;
mod login;
mod report;
mod resp;
mod tls;
mod topology;

pub use address::Address;
pub use args::RedisArgs;
pub use call::{Socket, call, require, try_call};
pub use dial::{CONNECT_TIMEOUT, Dialer};
pub use discovery::Discovery;
pub use error::ErrorKind;
pub use resp::{Reply, ScanError, Scanner};
pub use topology::{Shard, Topology};
