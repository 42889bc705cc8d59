//! The configurations or URLs that a benchmark puts under load and compares.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;

use crate::admin::{self, Timings};
use crate::load::{Endpoint, HandshakeCounts, RequestSet};
use crate::procfs::ProcessTree;
use crate::report::Component;
use crate::workload::{AnswerSize, Http, Mode, Workload};

#[derive(Clone)]
pub struct Candidate {
    pub label: String,
    /// None for a URL.
    pub mode: Option<Mode>,
    pub endpoint: Endpoint,
    /// The requests for each answer size. A URL has one set, under None.
    pub request_sets: Vec<(Option<AnswerSize>, RequestSet)>,
    pub http_versions: Vec<Http>,
    /// The processes whose CPU and memory are charged to it.
    pub components: BTreeMap<Component, ProcessTree>,
    pub memory_at_rest: BTreeMap<Component, u64>,
    pub backend_admin: Option<SocketAddr>,
}

impl Candidate {
    /// None if it cannot run `workload`.
    pub fn requests(&self, workload: Workload) -> Option<&RequestSet> {
        let (_, requests) = self
            .request_sets
            .iter()
            .find(|(answer, _)| *answer == workload.answer)?;
        self.http_versions
            .contains(&workload.http)
            .then_some(requests)
    }

    pub fn memory(&self) -> BTreeMap<Component, u64> {
        self.components
            .iter()
            .filter_map(|(component, tree)| Some((*component, tree.resident_bytes()?)))
            .collect()
    }

    pub async fn backend_timings(&self) -> Result<Timings> {
        match self.backend_admin {
            Some(address) => admin::timings(address).await,
            None => Ok(Timings::default()),
        }
    }

    /// Its backend's inbound and outbound handshakes.
    pub async fn backend_handshakes(&self) -> Result<(HandshakeCounts, HandshakeCounts)> {
        match self.backend_admin {
            Some(address) => admin::sessions(address).await,
            None => Ok(Default::default()),
        }
    }
}

/// The candidates, and which are compared with which. Pairs are indices into `all`.
#[derive(Default)]
pub struct Candidates {
    pub all: Vec<Candidate>,
    /// Each is a candidate, and the one that it is measured against.
    pub pairs: Vec<(usize, usize)>,
    /// A copy, and its original.
    pub control: Option<(usize, usize)>,
    /// Limits of the measurement, for the report.
    pub warnings: Vec<String>,
}

impl Candidates {
    pub fn add_control(&mut self, mut copy: Candidate, original: usize) {
        copy.label = format!("{} (control)", self.all[original].label);
        self.control = Some((self.all.len(), original));
        self.all.push(copy);
    }
}
