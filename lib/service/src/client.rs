//! A connection that a listener has accepted.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use transport::{Stream, proxy_protocol};

pub(crate) const ADMIN_LISTENER: &str = "admin";

pub struct Client {
    pub stream: Stream,
    pub listener: Arc<ListenerId>,
    /// The peer, or the source that a trusted proxy's PROXY header names.
    pub address: SocketAddr,
    pub proxy_header: Option<Box<proxy_protocol::Header>>,
    pub accepted: Instant,
}

/// A listener's name and address, as configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerId {
    pub name: String,
    pub address: SocketAddr,
}

impl ListenerId {
    /// Whether the two mean one socket, as a listener does before and after a reload.
    pub fn is_same_socket(&self, other: &Self) -> bool {
        self.address == other.address && (self.address.port() != 0 || self.name == other.name)
    }
}
