//! Gathers what the admin endpoint and the control socket say of a running server.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use certs::Expiry;
use transport::net::Address;

use crate::phase::{Phase, phase};
use crate::server::Server;
use crate::status::{self, Status};
use crate::telemetry::hops::{self, Direction, Hop, Report};
use crate::telemetry::metrics;
use crate::{drained, fairness};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) struct Reporter<S> {
    pub(crate) server: Arc<S>,
    /// Each listener's name, and the address that it really has.
    pub(crate) listener_addresses: ArcSwap<Vec<(String, Address)>>,
    expiries: ArcSwap<Vec<Expiry>>,
    /// What the last load found wrong.
    pub(crate) faults: ArcSwap<Vec<String>>,
    started: Instant,
}

impl<S: Server> Reporter<S> {
    pub(crate) fn new(server: Arc<S>) -> Self {
        Self {
            server,
            listener_addresses: ArcSwap::default(),
            expiries: ArcSwap::default(),
            faults: ArcSwap::default(),
            started: Instant::now(),
        }
    }

    pub(crate) fn set_expiries(&self, expiries: &[Expiry]) {
        metrics::set_expiries(expiries);
        self.expiries.store(expiries.to_vec().into());
    }

    pub(crate) fn report(&self) -> Report {
        let mut hops = self.server.hops();
        let addresses = self.listener_addresses.load();
        for hop in &mut hops {
            let own = (addresses.iter()).find(|(name, _)| Some(name) == hop.listener.as_ref());
            if let Some((_, address)) = own {
                hop.address = address.to_string();
            }
        }
        Report {
            format: hops::FORMAT,
            role: S::ROLE.into(),
            version: VERSION.into(),
            hops,
        }
    }

    pub(crate) fn targets(&self) -> Vec<Hop> {
        targets(self.server.hops())
    }

    pub(crate) fn status(&self) -> Status {
        let hops = self.report().hops;
        let state = match phase() {
            Phase::Serving if self.server.is_ready() => "serving",
            Phase::Serving => "starting",
            _ => "draining",
        };
        Status {
            role: S::ROLE.into(),
            version: VERSION.into(),
            pid: std::process::id(),
            state: state.into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            open_connections: fairness::open_connections(),
            max_connections: fairness::limit(),
            faults: self.faults.load().to_vec(),
            replaced_pids: Vec::new(),
            drained: drained::names().iter().cloned().collect(),
            listeners: status::Listener::all_of(&hops),
            targets: targets(hops).into_iter().map(Into::into).collect(),
            certificates: status::Certificate::all_of(&self.expiries.load()),
        }
    }
}

/// One hop for each, though a target has a hop for each mode that leads to it.
fn targets(mut hops: Vec<Hop>) -> Vec<Hop> {
    hops.retain(|hop| hop.direction == Direction::Outbound);
    hops.sort_by_key(|hop| (hop.group.clone(), hop.policy.is_none()));
    let mut seen = HashSet::new();
    hops.retain(|hop| seen.insert((hop.group.clone(), hop.target.clone(), hop.address.clone())));
    hops
}
