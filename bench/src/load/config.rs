//! How many connections and streams the load uses, and of what kind.

use std::time::Duration;

use crate::workload::Workload;

#[derive(Clone, Copy)]
pub struct LoadConfig {
    pub workload: Workload,
    pub connections: usize,
    /// Requests in flight on each kept-alive HTTP/2 connection.
    pub streams: usize,
    pub timeout: Duration,
}

impl LoadConfig {
    pub fn concurrency(&self) -> usize {
        self.connections * self.users_per_client()
    }

    pub(super) fn users_per_client(&self) -> usize {
        if self.workload.is_multiplexed() {
            self.streams
        } else {
            1
        }
    }

    /// Whether the request with this number gets a new connection. They are evenly spaced.
    pub(super) fn is_new_connection(&self, number: u64) -> bool {
        let so_far = |requests: u64| (requests as f64 * self.workload.new_share) as u64;
        so_far(number + 1) > so_far(number)
    }
}
