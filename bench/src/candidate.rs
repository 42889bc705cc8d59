//! The configurations or URLs that a benchmark puts under load and compares.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::load::{Endpoint, RequestSet};
use crate::procfs::ProcessTree;
use crate::report::Component;
use crate::workload::{AnswerSize, Http, Mode, Workload};

/// The requests for each answer size. A URL has one set, under None.
pub type RequestSets = BTreeMap<Option<AnswerSize>, RequestSet>;

#[derive(Clone)]
pub struct Candidate {
    pub label: String,
    /// None for a URL.
    pub mode: Option<Mode>,
    pub endpoint: Endpoint,
    pub request_sets: RequestSets,
    pub http_versions: Vec<Http>,
    /// The processes whose CPU and memory are charged to it.
    pub components: BTreeMap<Component, ProcessTree>,
    pub memory_at_rest: BTreeMap<Component, u64>,
    pub backend_admin: Option<SocketAddr>,
}

impl Candidate {
    /// None if it cannot run `workload`.
    pub fn requests(&self, workload: Workload) -> Option<&RequestSet> {
        let requests = self.request_sets.get(&workload.answer);
        requests.filter(|_| self.http_versions.contains(&workload.http))
    }

    pub fn memory(&self) -> BTreeMap<Component, u64> {
        self.components
            .iter()
            .filter_map(|(component, tree)| Some((*component, tree.resident_bytes()?)))
            .collect()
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
