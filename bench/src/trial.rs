//! One timed run of load against one candidate, with its CPU time, memory and handshakes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use service::hops::Count;

use crate::admin::{self, Handshakes, Timings};
use crate::candidate::Candidate;
use crate::load::{
    HandshakeCounts, Load, LoadConfig, LoadModel, RequestSet, Totals, add_handshakes,
};
use crate::procfs::ProcessTree;
use crate::report::{Component, Hop, Measurement, Stats, Transport};
use crate::worker::Worker;
use crate::workload::{Handshake, Mode, Workload};

/// Lets the servers finish and sleep: the kernel updates `schedstat` when a thread leaves its CPU.
const SETTLE: Duration = Duration::from_millis(2);

/// One trial, or the sum of several.
#[derive(Default)]
pub struct Trial {
    totals: Totals,
    cpu: BTreeMap<Component, Duration>,
    generator_cpu: Option<Duration>,
    busiest_generator_thread: Duration,
    memory: BTreeMap<Component, u64>,
    timings: Timings,
    /// Handshakes as the backend reports them, which works with any proxy in front of it.
    backend: Handshakes,
}

impl Trial {
    /// Connections are opened anew for each trial, so that one fast connection cannot bias every round.
    pub async fn run(
        workers: &[Worker],
        candidate: &Candidate,
        requests: &RequestSet,
        config: LoadConfig,
        model: LoadModel,
    ) -> Result<Self> {
        let admin = candidate.backend_admin;
        let mut handshakes_before = admin::handshakes(admin).await?;
        let (mut load, opening) =
            Load::open(workers, &candidate.endpoint, requests, config).await?;
        let warm_up = load.run(model.warm_up()).await?;
        if config.handshake != Handshake::KeepAlive {
            handshakes_before = admin::handshakes(admin).await?;
        }
        let timings_before = admin::timings(admin).await?;

        tokio::time::sleep(SETTLE).await;
        let cpu_before = Vec::from_iter(candidate.components.values().map(ProcessTree::cpu));
        let generator_before = ProcessTree::this_process().cpu();
        let mut totals = load.run(model).await?;
        tokio::time::sleep(SETTLE).await;
        let generator = ProcessTree::this_process().cpu().since(&generator_before);
        let cpu = candidate.components.iter().zip(&cpu_before);
        let cpu = cpu
            .filter_map(|((component, tree), before)| {
                Some((*component, tree.cpu().since(before).total()?))
            })
            .collect();

        let memory = candidate.memory();
        let timings = admin::timings(admin).await?.since(timings_before);
        let mut backend = admin::handshakes(admin).await?;
        for (session, count) in &mut backend.inbound {
            let before = handshakes_before.inbound.get(session);
            *count = count.saturating_sub(before.copied().unwrap_or(0));
        }
        load.close().await?;
        if config.handshake == Handshake::KeepAlive {
            add_handshakes(&mut totals.sessions, &opening);
            add_handshakes(&mut totals.sessions, &warm_up.sessions);
        }
        Ok(Self {
            totals,
            cpu,
            generator_cpu: generator.total(),
            busiest_generator_thread: generator.busiest_thread(),
            memory,
            timings,
            backend,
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
        // These connections outlive trials, so the counts are running totals already.
        self.backend.outbound = other.backend.outbound;
    }

    pub fn stats(&self) -> Stats {
        let first_byte = &self.totals.first_byte;
        let last_byte = &self.totals.last_byte;
        let requests = self.totals.successes();
        let per_request = |total: f64| (requests > 0).then(|| total / requests as f64);
        let microseconds = |cpu: Duration| per_request(cpu.as_secs_f64() * 1e6);
        let cpu_us: BTreeMap<_, _> = self
            .cpu
            .iter()
            .filter_map(|(component, cpu)| Some((*component, microseconds(*cpu)?)))
            .collect();
        Stats {
            requests,
            requests_per_second: self.totals.per_second(),
            errors: self.totals.errors(),
            answer_bytes: per_request(self.totals.body_bytes as f64),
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
            load_generator_cpu_us: self.generator_cpu.and_then(microseconds),
            load_generator_busy: self
                .busiest_generator_thread
                .div_duration_f64(self.totals.span)
                .min(1.0),
        }
    }

    pub fn into_measurement(
        self,
        candidate: &Candidate,
        workload: Workload,
        rounds: Vec<Stats>,
    ) -> Measurement {
        let none = HandshakeCounts::new();
        let first = if candidate.endpoint.tls.is_some() {
            Transport::Tls
        } else {
            Transport::Plaintext
        };
        let mut hops = vec![hop(1, first, &self.totals.sessions)];
        hops.extend(match candidate.mode {
            None | Some(Mode::Direct) => None,
            Some(Mode::Passthrough) => Some(hop(2, Transport::Passthrough, &none)),
            Some(Mode::Offload) => Some(hop(2, Transport::Plaintext, &none)),
            Some(Mode::Reencrypt) => Some(hop(2, Transport::Tls, &self.backend.inbound)),
        });
        if candidate.components.contains_key(&Component::Redis) {
            hops.push(hop(3, Transport::Tls, &self.backend.outbound));
        }
        Measurement {
            label: candidate.label.clone(),
            workload: workload.to_string(),
            mode: candidate.mode,
            stats: self.stats(),
            error_causes: self.totals.failures,
            memory_bytes: self.memory,
            memory_at_rest_bytes: candidate.memory_at_rest.clone(),
            hops,
            rounds,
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
