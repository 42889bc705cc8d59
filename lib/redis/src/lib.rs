//! Reaching Redis: the flags, dialling and logging in, which node holds which SKU, and what
//! Redis's errors mean.

mod address;
mod args;
mod dial;
mod discovery;
mod error;
mod login;
mod topology;

pub use address::Address;
pub use args::RedisArgs;
pub use dial::{CONNECT_TIMEOUT, Dialer, Socket};
pub use discovery::Discovery;
pub use error::ErrorKind;
pub use topology::{Shard, Topology};
