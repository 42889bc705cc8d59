//! The HTTP API. `respond` tells a request's life, and `connection` a connection's.

mod accept_encoding;
mod api;
mod audience;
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

pub use api::{Api, Limits};
pub use audience::Audience;
pub use connection::serve;
