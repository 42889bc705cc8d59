//! What one worker serves, its limits, and the check of each request against them.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use clap::ArgAction;
use clap::builder::BoolishValueParser;
use service::units;

use super::problem::Problem;
use super::refusals::Refusals;
use super::visibility::Visibility;
use crate::in_flight::InFlight;
use crate::store::Store;

/// Shared by the connections of one worker. A reload replaces the store and limits while they stay open.
pub struct Api {
    pub store: RefCell<Store>,
    pub limits: Cell<Limits>,
    pub visibility: RefCell<Visibility>,
    pub refusals: Refusals,
}

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Requests", about = None, long_about = None)]
pub struct Limits {
    /// Maximum requests in progress at once; further ones get status 503
    #[arg(long, value_name = "N", default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_requests: u32,

    /// Total memory for requests, responses and socket buffers. Above it, the connections that use
    /// the most are closed
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = units::buffer_size)]
    pub buffer_size: usize,

    /// Time that a client has to send a request's headers, and again to send its body
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::positive_duration)]
    pub request_timeout: Duration,

    /// Close a connection whose client reads none of a response for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = units::positive_duration)]
    pub write_timeout: Duration,

    /// Close a connection that has had no request for this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = units::positive_duration)]
    pub idle_timeout: Duration,

    /// Ask clients to reconnect after about this long, so that they spread over new backends
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    pub max_connection_age: Option<Duration>,

    /// Compress large responses with zstd or gzip for clients that accept it, at some cost in CPU
    #[arg(long)]
    pub compress: bool,

    /// Log one line for each request
    #[arg(long, value_name = "BOOL", default_value = "false")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true", help_heading = "Monitoring and control")]
    pub access_log: bool,
}

impl Api {
    pub fn new(store: Store, limits: Limits, visibility: Visibility) -> Self {
        Self {
            store: RefCell::new(store),
            limits: Cell::new(limits),
            visibility: RefCell::new(visibility),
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
