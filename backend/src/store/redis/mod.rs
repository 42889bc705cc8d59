//! The Redis store.
//!
//! A request's [`Fetch`] asks its worker's [`Router`] for the `NodeConnection` of each SKU, and
//! queues a read on that connection's `Pipeline`. The connection's task sends the reads of all
//! requests together, and puts each reply into its request's `ReplyBuffer`, which wakes the `Fetch`.
//! All workers share one [`Deployment`].

mod cache;
mod cache_entry;
mod commands;
mod connection;
mod deployment;
mod fetch;
#[cfg(test)]
mod model;
mod pipeline;
mod records;
mod replies;
mod request;
mod router;
mod setup;

pub use deployment::{Deployment, ReadFrom};
pub use fetch::Fetch;
pub use router::Router;
