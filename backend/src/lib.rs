//! The inventory API of everyhop, and its stores.
//!
//! A request goes from `http` through `query` to `store`, and comes back as chunks of a JSON array.

mod budget;
mod http;
mod metrics;
mod query;
mod request_id;
mod server;
mod source;
mod span;
mod store;

pub use server::{Args, Backend};

// Public so that it can be fuzzed.
pub use query::Query;
