//! How many connections and streams the load uses, and of what kind.

use std::time::Duration;

use crate::workload::{Handshake, Http};

#[derive(Clone, Copy)]
pub struct Shape {
    pub http: Http,
    pub handshake: Handshake,
    pub connections: usize,
    /// Requests in flight on each kept-alive HTTP/2 connection.
    pub streams: usize,
    pub timeout: Duration,
}

impl Shape {
    pub fn lanes(&self) -> usize {
        self.connections * self.lanes_per_line()
    }

    pub(super) fn lanes_per_line(&self) -> usize {
        if (self.http, self.handshake) == (Http::Two, Handshake::Kept) {
            self.streams
        } else {
            1
        }
    }
}
