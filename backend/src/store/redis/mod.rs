//! The Redis store.
//!
//! A request's [`Fetch`] asks its worker's [`Router`] for the `NodeConnection` of each SKU, and
//! queues a read on that connection's `Pipeline`. The connection's task sends the reads of all
//! requests together, as many as its `Queue` allows, and puts each reply into its request's `ReplyBuffer`, which wakes the `Fetch`.
//! All workers share one [`Deployment`], and for each node one `Cache`, which a `Tracker` fills
//! over a connection of its own.

mod allowance;
mod cache;
mod cache_entry;
mod cache_table;
mod commands;
mod connection;
mod deployment;
mod fetch;
mod link;
#[cfg(test)]
mod model;
mod pipeline;
mod queue;
mod read;
mod records;
mod replies;
mod request;
mod router;
mod setup;
mod tracker;
mod wide_skus;

pub use deployment::{Deployment, ReadFrom};
pub use fetch::Fetch;
pub use router::Router;
