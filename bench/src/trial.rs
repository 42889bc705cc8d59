//! One timed run of load against one candidate, with its CPU time, memory and handshakes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use certs::Negotiated;
use service::hops::Count;

use crate::admin::{self, Handshakes, Timings};
use crate::load::{Endpoint, HandshakeCounts, Load, LoadModel, RequestSet, Totals, add_handshakes};
use crate::plan::Scenario;
use crate::procfs::{Processes, ThreadTimes};
use crate::report::{Hop, Measurement, PROXY, Quantile, Stats, Transport};
use crate::worker::Worker;
use crate::workload::Mode;

const PERCENTILES: [f64; 13] = [
    0.0, 10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.99, 100.0,
];
/// Lets the servers finish and sleep: the kernel updates a thread's time when it leaves its CPU.
const SETTLE: Duration = Duration::from_millis(2);

/// A running candidate: where the load goes, and what is metered meanwhile.
pub struct Subject {
    pub endpoint: Endpoint,
    pub requests: RequestSet,
    /// The processes whose CPU and memory are charged to it, by name.
    pub components: BTreeMap<String, Processes>,
    pub backend_admin: Option<SocketAddr>,
    pub chain: Option<Chain>,
}

/// Copies of one proxy in a row, which have `cpus` to themselves.
#[derive(Clone, Copy)]
pub struct Chain {
    pub copies: usize,
    pub cpus: usize,
}

impl Subject {
    fn meter<T>(&self, read: impl Fn(&Processes) -> Option<T>) -> BTreeMap<String, T> {
        let each = self.components.iter();
        each.filter_map(|(name, processes)| Some((name.clone(), read(processes)?)))
            .collect()
    }
}

/// One trial, or the sum of several.
#[derive(Default)]
pub struct Trial {
    pub totals: Totals,
    cpu: BTreeMap<String, Duration>,
    generator_cpu: Option<Duration>,
    busiest_generator_thread: Duration,
    memory: BTreeMap<String, u64>,
    memory_at_rest: BTreeMap<String, u64>,
    timings: Timings,
    /// Handshakes as the backend reports them, which works with any proxy in front of it.
    backend: Handshakes,
    is_plaintext: bool,
    chain: Option<Chain>,
}

impl Trial {
    /// Connections are opened anew for each trial, so that one fast connection cannot bias every round.
    pub async fn run(
        workers: &[Worker],
        subject: &Subject,
        scenario: &Scenario,
        first_number: u64,
    ) -> Result<Self> {
        let model = |length| LoadModel {
            length,
            rate: scenario.rate,
            first_number,
        };
        let opens_connections = scenario.config.workload.new_share > 0.0;
        let admin = subject.backend_admin;
        let memory_at_rest = subject.meter(Processes::resident_bytes);
        let mut handshakes_before = admin::handshakes(admin).await?;
        let (mut load, opening) = Load::open(
            workers,
            &subject.endpoint,
            &subject.requests,
            scenario.config,
        )
        .await?;
        let warm_up = load.run(model(scenario.warm_up)).await?;
        if opens_connections {
            handshakes_before = admin::handshakes(admin).await?;
        }
        let timings_before = admin::timings(admin).await?;

        tokio::time::sleep(SETTLE).await;
        let cpu_before = subject.meter(Processes::cpu);
        let generator_before = ThreadTimes::now();
        let mut totals = load.run(model(scenario.trial)).await?;
        tokio::time::sleep(SETTLE).await;
        let generator = ThreadTimes::now().since(&generator_before);
        let mut cpu = subject.meter(Processes::cpu);
        for (name, time) in &mut cpu {
            *time = time.saturating_sub(cpu_before.get(name).copied().unwrap_or(*time));
        }

        let memory = subject.meter(Processes::resident_bytes);
        let timings = admin::timings(admin).await?.since(timings_before);
        let mut backend = admin::handshakes(admin).await?;
        for (session, count) in &mut backend.inbound {
            let before = handshakes_before.inbound.get(session);
            *count = count.saturating_sub(before.copied().unwrap_or(0));
        }
        load.close().await?;
        if !opens_connections {
            add_handshakes(&mut totals.sessions, &opening);
            add_handshakes(&mut totals.sessions, &warm_up.sessions);
        }
        Ok(Self {
            totals,
            cpu,
            generator_cpu: generator.total(),
            busiest_generator_thread: generator.busiest(),
            memory,
            memory_at_rest,
            timings,
            backend,
            is_plaintext: subject.endpoint.tls.is_none(),
            chain: subject.chain,
        })
    }

    pub fn add(&mut self, other: Self) {
        self.totals.add(&other.totals);
        for (component, cpu) in other.cpu {
            *self.cpu.entry(component).or_default() += cpu;
        }
        for (component, bytes) in other.memory {
            let peak = self.memory.entry(component).or_default();
            *peak = bytes.max(*peak);
        }
        self.generator_cpu = other
            .generator_cpu
            .map(|cpu| cpu + self.generator_cpu.unwrap_or_default());
        self.busiest_generator_thread += other.busiest_generator_thread;
        self.timings.add(other.timings);
        add_handshakes(&mut self.backend.inbound, &other.backend.inbound);
        add_handshakes(&mut self.backend.outbound, &other.backend.outbound);
        if self.memory_at_rest.is_empty() {
            self.memory_at_rest = other.memory_at_rest;
        }
        self.is_plaintext = other.is_plaintext;
        self.chain = other.chain;
    }

    /// Whether hop 1 had another TLS version or key exchange in `other`.
    pub fn handshakes_differ(&self, other: &Self) -> bool {
        // A resumed TLS 1.2 session has no key exchange of its own.
        let differ = |a: &Negotiated, b: &Negotiated| {
            a.version != b.version
                || (a.key_exchange != b.key_exchange
                    && a.key_exchange != "none"
                    && b.key_exchange != "none")
        };
        let mut own = self.totals.sessions.keys();
        own.any(|a| other.totals.sessions.keys().any(|b| differ(a, b)))
    }

    pub fn stats(&self) -> Stats {
        let first_byte = &self.totals.first_byte;
        let last_byte = &self.totals.last_byte;
        let requests = self.totals.successes();
        let per_request = |total: f64| (requests > 0).then(|| total / requests as f64);
        let microseconds = |cpu: Duration| per_request(cpu.as_secs_f64() * 1e6);
        let mut cpu_us: BTreeMap<_, _> = self
            .cpu
            .iter()
            .filter_map(|(component, cpu)| Some((component.clone(), microseconds(*cpu)?)))
            .collect();
        let mut core_us = None;
        if let Some(Chain { copies, cpus }) = self.chain {
            cpu_us
                .entry(PROXY.into())
                .and_modify(|all| *all /= copies as f64);
            core_us = microseconds(self.totals.span * cpus as u32 / copies as u32);
        }
        Stats {
            requests,
            requests_per_second: self.totals.per_second(),
            errors: self.totals.errors(),
            reconnects: self.totals.reconnects,
            answer_bytes: per_request(self.totals.body_bytes as f64),
            mean_ms: last_byte.mean_ms(),
            p50_ms: last_byte.milliseconds(50.0),
            p95_ms: last_byte.milliseconds(95.0),
            p99_ms: last_byte.milliseconds(99.0),
            p999_ms: last_byte.milliseconds(99.9),
            first_byte_p50_ms: first_byte.milliseconds(50.0),
            first_byte_p99_ms: first_byte.milliseconds(99.0),
            first_byte_p999_ms: first_byte.milliseconds(99.9),
            backend_computed_ms: self.timings.computed.mean_ms(),
            backend_delivered_ms: self.timings.delivered.mean_ms(),
            total_cpu_us: (!cpu_us.is_empty()).then(|| cpu_us.values().sum()),
            cpu_us,
            core_us,
            load_generator_cpu_us: self.generator_cpu.and_then(microseconds),
            load_generator_busy: self
                .busiest_generator_thread
                .div_duration_f64(self.totals.span)
                .min(1.0),
        }
    }

    /// What the sum of the trials says. The caller adds the names, and what takes separate rounds.
    pub fn to_measurement(&self, mode: Option<Mode>) -> Measurement {
        let none = HandshakeCounts::new();
        let first = if self.is_plaintext {
            Transport::Plaintext
        } else {
            Transport::Tls
        };
        let mut hops = vec![hop(1, first, &self.totals.sessions)];
        hops.extend(match mode {
            None | Some(Mode::Direct) => None,
            Some(Mode::Passthrough) => Some(hop(2, Transport::Passthrough, &none)),
            Some(Mode::Offload) => Some(hop(2, Transport::Plaintext, &none)),
            Some(Mode::Reencrypt) => Some(hop(2, Transport::Tls, &self.backend.inbound)),
        });
        if !self.backend.outbound.is_empty() {
            hops.push(hop(3, Transport::Tls, &self.backend.outbound));
        }
        let quantile = |percentile| {
            let ms = self.totals.last_byte.milliseconds(percentile)?;
            Some(Quantile { percentile, ms })
        };
        Measurement {
            mode,
            stats: self.stats(),
            error_causes: self.totals.failures.clone(),
            memory_bytes: self.memory.clone(),
            memory_at_rest_bytes: self.memory_at_rest.clone(),
            hops,
            distribution: PERCENTILES.into_iter().filter_map(quantile).collect(),
            ..Measurement::default()
        }
    }
}

fn hop(hop: u8, transport: Transport, sessions: &HandshakeCounts) -> Hop {
    let seen = sessions.iter().filter(|(_, count)| **count > 0);
    let sessions: Vec<_> = seen
        .map(|(negotiated, &count)| Count {
            negotiated: negotiated.clone(),
            count,
        })
        .collect();
    let all: u64 = sessions.iter().map(|session| session.count).sum();
    let resumed: u64 = sessions
        .iter()
        .filter(|session| session.negotiated.resumed)
        .map(|session| session.count)
        .sum();
    Hop {
        hop,
        transport,
        sessions,
        resumed_share: (all > 0).then(|| resumed as f64 / all as f64),
    }
}
