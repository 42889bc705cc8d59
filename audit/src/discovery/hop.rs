//! A hop as discovery found it, before it is probed.

use std::net::SocketAddr;

use service::hops::{self, Transport};

use crate::endpoint::Address;
use crate::probe::Server;
use crate::report::Place;

#[derive(Debug)]
pub struct Leg {
    pub place: Place,
    /// What to probe, or why there is nothing.
    pub server: Result<Server, String>,
    /// Clients may well dial another name than the one that is probed.
    pub is_name_guess: bool,
    /// What is reported by each process that dials this hop.
    pub dialers: Vec<hops::Hop>,
    /// What is reported by the process that listens.
    pub listener: Option<hops::Hop>,
    /// That process's admin endpoint, if the hop was learnt there. Through tunnels, listeners on
    /// different machines can seem to have one address.
    pub(super) owner: Option<Address>,
}

/// The number of a hop and its two ends.
pub type Ends = (Option<u8>, &'static str, &'static str);
pub const TO_PROXY: Ends = (Some(1), "client", "proxy");
pub const TO_BACKEND: Ends = (Some(2), "proxy", "backend");
pub const TO_BACKEND_ALONE: Ends = (Some(2), "client", "backend");
pub const TO_REDIS: Ends = (Some(3), "backend", "Redis");

impl Leg {
    pub(super) fn new(
        (number, from, to): Ends,
        address: String,
        server: Result<Server, String>,
    ) -> Self {
        let place = Place {
            number,
            from,
            to,
            address,
        };
        Self {
            place,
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
        let name = |leg: &Self| leg.server.as_ref().ok().map(|server| server.name.clone());
        self.place == other.place && self.owner == other.owner && name(self) == name(other)
    }

    pub(super) async fn resolve_target(&self) -> Vec<SocketAddr> {
        let (Some(2), Ok(server)) = (self.place.number, &self.server) else {
            return Vec::new();
        };
        let lookup = tokio::time::timeout(server.timeout, tokio::net::lookup_host(&server.address));
        lookup.await.into_iter().flatten().flatten().collect()
    }
}
