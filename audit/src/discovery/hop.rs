//! A hop as discovery found it, before it is probed.

use std::net::SocketAddr;

use service::hops::{self, Transport};

use crate::endpoint::Address;
use crate::probe::Server;
use crate::report::HopId;

#[derive(Debug)]
pub struct DiscoveredHop {
    pub id: HopId,
    /// What to probe, or why there is nothing.
    pub server: Result<Server, String>,
    /// The probed name is a guess, and clients may dial another.
    pub is_name_guess: bool,
    /// What is reported by each process that dials this hop.
    pub dialers: Vec<hops::Hop>,
    /// What is reported by the process that listens.
    pub listener: Option<hops::Hop>,
    /// That process's admin endpoint, if the hop was found there. Through tunnels, listeners on
    /// different machines can seem to have one address.
    pub(super) owner: Option<Address>,
}

/// The number of a hop, and the roles of its client and its server.
pub type Roles = (Option<u8>, &'static str, &'static str);
pub const TO_PROXY: Roles = (Some(1), "client", "proxy");
pub const TO_BACKEND: Roles = (Some(2), "proxy", "backend");
pub const CLIENT_TO_BACKEND: Roles = (Some(2), "client", "backend");
pub const TO_REDIS: Roles = (Some(3), "backend", "Redis");

impl DiscoveredHop {
    pub(super) fn new(
        (number, from, to): Roles,
        address: String,
        server: Result<Server, String>,
    ) -> Self {
        let id = HopId {
            number,
            from,
            to,
            address,
        };
        Self {
            id,
            server,
            is_name_guess: false,
            dialers: Vec::new(),
            listener: None,
            owner: None,
        }
    }

    pub fn reports(&self) -> impl Iterator<Item = &hops::Hop> {
        self.dialers.iter().chain(&self.listener)
    }

    pub fn is_passthrough(&self) -> bool {
        self.reports()
            .any(|hop| hop.transport == Transport::Passthrough)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        let name = |hop: &Self| hop.server.as_ref().ok().map(|server| server.name.clone());
        self.id == other.id && self.owner == other.owner && name(self) == name(other)
    }

    pub(super) async fn resolve_target(&self) -> Vec<SocketAddr> {
        let (Some(2), Ok(server)) = (self.id.number, &self.server) else {
            return Vec::new();
        };
        let lookup = tokio::time::timeout(server.timeout, tokio::net::lookup_host(&server.address));
        lookup.await.into_iter().flatten().flatten().collect()
    }
}
