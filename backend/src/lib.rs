//! The inventory API of everyhop, and its stores.
//!
//! A request goes from `http` through `query` to `store`, and comes back as chunks of a JSON array.

mod http;
mod in_flight;
mod metrics;
mod query;
mod requester;
mod server;
mod source;
mod span;
mod store;

pub use server::{Args, Backend};

// Public so that it can be fuzzed.
pub use query::Query;
