//! The control socket: its messages, the server's side of it, and what `everyhop ctl` does with it.

pub mod client;
mod connections;
mod protocol;
pub(crate) mod server;

pub(crate) use protocol::handover_path;
pub use protocol::{Connection, Selector, TargetState};
