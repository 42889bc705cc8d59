//! The inventory API of everyhop, and its stores.
//!
//! A request goes from `http` through `query` to `store`, and comes back as chunks of a JSON array.

mod budget;
mod http;
mod metrics;
mod query;
mod request_id;
mod resp;
mod server;
mod span;
mod store;

pub use server::{Args, Backend};

// The parsers of outside bytes are public so that they can be fuzzed.
pub use {query::Query, resp::Scanner};
