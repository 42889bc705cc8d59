//! The results, as data. The tables, the JSON and the HTML are views of `Report`.

use std::collections::BTreeMap;

use serde::Serialize;
use service::hops::Count;

pub use crate::affinity::Affinity;
use crate::workload::Mode;

/// Raised when a field changes its meaning or goes away. New fields do not raise it.
pub const FORMAT: u32 = 1;

#[derive(Default, Serialize)]
pub struct Report {
    pub format: u32,
    pub everyhop: &'static str,
    pub started: String,
    pub hardware: Hardware,
    pub settings: Settings,
    /// One for each label and workload.
    pub results: Vec<Measurement>,
    /// A second, identical copy of one candidate, in each workload.
    pub controls: Vec<Measurement>,
    pub comparisons: Vec<Comparison>,
    #[serde(rename = "knees")]
    pub capacities: Vec<Capacity>,
    /// The share of the machine that was in use during the pauses between rounds.
    pub machine_busy: Option<f64>,
    pub warnings: Vec<String>,
    pub conclusion: String,
}

#[derive(Default, Serialize)]
pub struct Hardware {
    pub cpu: String,
    pub cpus: usize,
    pub memory_bytes: Option<u64>,
    pub system: String,
}

#[derive(Default, Serialize)]
pub struct Settings {
    pub connections: usize,
    pub streams: usize,
    /// None for a closed loop.
    pub rate: Option<f64>,
    /// The timed part of each trial, or of each step of a capacity search.
    #[serde(rename = "turn_ms")]
    pub trial_ms: f64,
    pub rounds: usize,
    /// Added to hops 1, 2 and 3.
    pub rtt_ms: [f64; 3],
    pub timeout_ms: f64,
    pub load_threads: usize,
    pub cores_at: f64,
    pub key_exchange: Option<String>,
    /// None with URLs.
    pub stack: Option<StackSettings>,
    /// The URL or the command line behind each label that has one.
    pub sources: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct StackSettings {
    pub store: String,
    pub key_type: String,
    pub client_certs: bool,
    /// None leaves the server's default.
    pub cache_size: Option<String>,
    pub warm_connections: Option<usize>,
    pub threads: usize,
    pub cpus: Affinity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Component {
    Proxy,
    Backend,
    Redis,
}

impl Component {
    pub const ALL: [Self; 3] = [Self::Proxy, Self::Backend, Self::Redis];

    pub fn name(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Backend => "backend",
            Self::Redis => "Redis",
        }
    }
}

/// One candidate under one workload.
#[derive(Default, Serialize)]
pub struct Measurement {
    pub label: String,
    pub workload: String,
    /// None for a URL.
    pub mode: Option<Mode>,
    /// Over all rounds together.
    #[serde(flatten)]
    pub stats: Stats,
    pub error_causes: BTreeMap<String, u64>,
    /// The largest resident size at the end of a trial, while its connections were open.
    pub memory_bytes: BTreeMap<Component, u64>,
    /// The resident size before any load.
    pub memory_at_rest_bytes: BTreeMap<Component, u64>,
    pub hops: Vec<Hop>,
    pub rounds: Vec<Stats>,
}

/// Latencies and costs are None where no request succeeded, or where they cannot be seen.
#[derive(Clone, Default, Serialize)]
pub struct Stats {
    /// Successful requests.
    pub requests: u64,
    pub requests_per_second: f64,
    pub errors: u64,
    pub answer_bytes: Option<f64>,
    /// To the last byte.
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub p999_ms: Option<f64>,
    pub first_byte_p50_ms: Option<f64>,
    pub first_byte_p99_ms: Option<f64>,
    pub first_byte_p999_ms: Option<f64>,
    /// The means of the backend's two latency histograms.
    pub backend_computed_ms: Option<f64>,
    pub backend_delivered_ms: Option<f64>,
    /// For each successful request.
    pub cpu_us: BTreeMap<Component, f64>,
    pub total_cpu_us: Option<f64>,
    pub load_generator_cpu_us: Option<f64>,
    /// The share of the time that the load generator's busiest thread ran.
    pub load_generator_busy: f64,
}

#[derive(Serialize)]
pub struct Hop {
    pub hop: u8,
    pub transport: Transport,
    pub sessions: Vec<Count>,
    pub resumed_share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tls,
    /// Hop 1's session, relayed.
    Passthrough,
    Plaintext,
}

/// How `label` differs from `against`.
#[derive(Serialize)]
pub struct Comparison {
    pub workload: String,
    pub label: String,
    pub against: String,
    /// The two are identical, so any difference is noise.
    pub control: bool,
    pub differences: BTreeMap<Measure, Difference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    TotalCpuUs,
    ProxyCpuUs,
    FirstByteP50Ms,
    P50Ms,
    P99Ms,
    RequestsPerSecond,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Difference {
    /// The trimmed mean over the rounds for `against`.
    pub base: f64,
    pub change: f64,
    /// The 95% interval of `change`. None when there was only one round.
    pub interval: Option<[f64; 2]>,
    pub distinguishable: bool,
}

/// The outcome of `--find-knee` for one candidate.
#[derive(Serialize)]
pub struct Capacity {
    pub label: String,
    pub workload: String,
    /// The highest sustained rate. None if even the first failed.
    pub requests_per_second: Option<f64>,
    pub safe_requests_per_second: Option<f64>,
    pub limit: Limit,
    /// In the order in which they ran.
    pub steps: Vec<Step>,
}

/// What ended the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Latency,
    Errors,
    /// The load generator was saturated, so the server may sustain more.
    LoadGenerator,
    /// Every connection was in use while latency was still flat, so the server may sustain more.
    Connections,
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub rate: f64,
    #[serde(rename = "held")]
    pub sustained: bool,
    #[serde(flatten)]
    pub stats: Stats,
}

impl Report {
    /// In the order in which they ran.
    pub fn workloads(&self) -> Vec<&str> {
        let mut names = Vec::from_iter(self.results.iter().map(|r| r.workload.as_str()));
        names.dedup();
        names
    }

    pub fn results_of(&self, workload: &str) -> Vec<&Measurement> {
        let results = self.results.iter();
        results.filter(|r| r.workload == workload).collect()
    }

    /// A workload's results, then its control.
    pub fn measurements(&self, workload: &str) -> Vec<&Measurement> {
        let all = self.results.iter().chain(&self.controls);
        all.filter(|r| r.workload == workload).collect()
    }

    pub fn comparisons_of(&self, workload: &str) -> Vec<&Comparison> {
        let all = self.comparisons.iter();
        all.filter(|c| c.workload == workload).collect()
    }

    /// Whether some candidate had no success at all, so that there is nothing to compare.
    pub fn has_failed(&self) -> bool {
        self.results.iter().any(|result| result.stats.requests == 0)
            || self
                .capacities
                .iter()
                .any(|capacity| capacity.requests_per_second.is_none())
    }
}
