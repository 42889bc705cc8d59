//! A connection that a listener has accepted.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use transport::net::Address;
use transport::{Stream, proxy_protocol};

use crate::fairness::AddressPermit;

pub(crate) const ADMIN_LISTENER: &str = "admin";
/// No listener of a user's is likely to have this name.
pub(crate) const CONTROL_LISTENER: &str = "(control)";

pub struct Client {
    pub stream: Stream,
    pub listener: Arc<ListenerSpec>,
    /// The peer, or the source that a trusted proxy's PROXY header names. A peer on a Unix socket
    /// counts as 127.0.0.1:0.
    pub address: SocketAddr,
    pub proxy_header: Option<Box<proxy_protocol::Header>>,
    pub accepted: Instant,
    /// Absent for the admin endpoint, whose clients are outside `--max-connections`.
    pub(crate) permit: Option<AddressPermit>,
}

/// What a listener needs in order to accept, as configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerSpec {
    pub name: String,
    pub address: Address,
    /// The permissions of a Unix socket.
    pub(crate) socket_mode: u32,
    pub(crate) receive_buffer: Option<usize>,
    /// Peers in these networks open with a PROXY header.
    pub trusted_proxies: Vec<IpNet>,
}

impl ListenerSpec {
    pub(crate) fn new(name: &str, address: Address) -> Self {
        Self {
            name: name.to_owned(),
            address,
            socket_mode: 0o600,
            receive_buffer: None,
            trusted_proxies: Vec::new(),
        }
    }

    /// Whether the two mean one socket, as a listener does before and after a reload.
    pub fn is_same_socket(&self, other: &Self) -> bool {
        let is_any_port = self.address.tcp().is_some_and(|it| it.port() == 0);
        self.address == other.address && (!is_any_port || self.name == other.name)
    }

    pub(crate) fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|it| it.contains(&peer))
    }
}
