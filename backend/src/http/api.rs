//! What one worker serves, its limits, and admission under those limits.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use service::units;

use super::audience::Audience;
use super::problem::Problem;
use super::refusals::Refusals;
use crate::in_flight::InFlight;
use crate::store::Store;

/// Shared by the connections of one worker. A reload replaces the store and limits while they stay open.
pub struct Api {
    pub store: RefCell<Store>,
    pub limits: Cell<Limits>,
    pub audience: RefCell<Audience>,
    pub refusals: Refusals,
}

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Requests", about = None, long_about = None)]
pub struct Limits {
    /// Requests in flight; more get a 503
    #[arg(long, value_name = "N", default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_requests: u32,

    /// Memory for requests, answers and socket queues; past it, the connections that hold most are closed
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = units::buffer_size)]
    pub buffer_size: usize,

    /// Time for a request's headers to arrive, and again for its body
    #[arg(long, value_name = "D", default_value = "10s", value_parser = units::positive_duration)]
    pub request_timeout: Duration,

    /// Close a connection whose client reads none of a response for this long
    #[arg(long, value_name = "D", default_value = "30s", value_parser = units::positive_duration)]
    pub write_timeout: Duration,

    /// Close a connection that has had no request for this long
    #[arg(long, value_name = "D", default_value = "5m", value_parser = units::positive_duration)]
    pub idle_timeout: Duration,

    /// Ask clients to reconnect after about this long, so that they spread over new backends
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub max_connection_age: Option<Duration>,

    /// Send long answers as zstd or gzip to clients that accept it; this trades CPU for bytes
    #[arg(long)]
    pub compress: bool,

    /// Log one line for each request
    #[arg(long)]
    pub access_log: bool,
}

impl Api {
    pub fn new(store: Store, limits: Limits, audience: Audience) -> Self {
        Self {
            store: RefCell::new(store),
            limits: Cell::new(limits),
            audience: RefCell::new(audience),
            refusals: Refusals::new(Instant::now()),
        }
    }

    /// Refuses a request, which is already counted as in flight, past `--max-requests`.
    pub fn check_limits(&self) -> Result<(), Problem> {
        if InFlight::count() > self.limits.get().max_requests as usize {
            let detail = "the server has too many requests in flight";
            return Err(Problem::at_limit("requests", detail));
        }
        Ok(())
    }
}
