//! The inventory API of everyhop, and its stores.
//!
//! A request goes from `http` through `query` to `store`, and comes back as pieces of a JSON array.

mod budget;
mod http;
mod metrics;
mod query;
mod server;
mod store;

pub use server::{Args, Backend};
