//! The Layer-4 proxy. Start with `serve.rs`, which has a connection's whole life.

mod access_log;
mod config;
mod connection;
mod group;
mod listener;
mod metrics;
mod opening;
mod outcome;
mod queues;
mod relay;
mod routing;
mod serve;
mod server;

pub use config::args::Args;
pub use server::Proxy;
