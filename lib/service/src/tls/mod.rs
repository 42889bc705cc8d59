//! The TLS settings of each end of a hop, and the watch that keeps a peer's verdict current.

mod client;
mod key_pair;
mod listener;
mod server;
mod watch;

pub use client::{ClientTls, ClientTlsSettings};
pub use key_pair::KeyPairFiles;
pub use listener::{Door, ListenArgs};
pub use server::{ServerTls, ServerTlsSettings};
pub use watch::{TrustWatch, Verdict};
