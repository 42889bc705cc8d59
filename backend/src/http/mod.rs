//! The HTTP API. `respond` tells a request's life, and `connection` a connection's.

mod accept_encoding;
mod api;
mod body;
mod chunks;
mod connection;
mod encoder;
mod exchange;
mod form;
mod input;
mod io;
mod log_entry;
mod problem;
mod refusals;
mod respond;
mod route;
mod state;
mod visibility;

pub use api::{Api, Limits};
pub use connection::serve;
pub use visibility::Visibility;
