//! How many connections and streams the load uses, and of what kind.

use std::time::Duration;

use crate::workload::{Handshake, Http};

#[derive(Clone, Copy)]
pub struct LoadConfig {
    pub http: Http,
    pub handshake: Handshake,
    pub connections: usize,
    /// Requests in flight on each kept-alive HTTP/2 connection.
    pub streams: usize,
    pub timeout: Duration,
}

impl LoadConfig {
    pub fn concurrency(&self) -> usize {
        self.connections * self.users_per_client()
    }

    pub fn is_multiplexed(&self) -> bool {
        self.http == Http::Two && self.handshake == Handshake::KeepAlive
    }

    pub(super) fn users_per_client(&self) -> usize {
        if self.is_multiplexed() {
            self.streams
        } else {
            1
        }
    }
}
