//! Each end of a TLS hop, and the watch that keeps the verdict on its peer current.

mod client;
mod key_pair;
mod server;
mod sessions;
mod watch;

pub use client::{ClientTls, ClientTlsSettings, Connector, Resumption};
pub use key_pair::KeyPairFiles;
pub use server::{ServerTls, ServerTlsSettings};
pub use watch::{Action, TrustWatch, Verdict};
