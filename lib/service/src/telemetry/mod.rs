//! What a server tells its operators: logs, metrics and the `/hops` report.

pub mod hops;
mod json;
pub mod log;
pub mod metrics;
pub(crate) mod statsd;
