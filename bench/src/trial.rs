//! One contender's turn under load, with everything that is metered around it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use service::hops::Count;

use crate::admin::Clocks;
use crate::candidate::Contender;
use crate::load::{Load, Pace, Script, Sessions, Shape, Tally, add_sessions};
use crate::procfs::Family;
use crate::report::{Cell, Figures, Hop, Part, Transport};
use crate::worker::Worker;
use crate::workload::{Handshake, Mode, Workload};

/// Lets the servers finish the last requests and go to sleep, which brings their CPU accounts up to date.
const SETTLE: Duration = Duration::from_millis(2);

/// One turn, or the sum of several.
#[derive(Default)]
pub struct Turn {
    tally: Tally,
    cpu: BTreeMap<Part, Duration>,
    own_cpu: Option<Duration>,
    busiest_own_thread: Duration,
    memory: BTreeMap<Part, u64>,
    clocks: Clocks,
    /// What the backend accepted and what it opened. Its view holds for any proxy in front of it.
    backend_inbound: Sessions,
    backend_outbound: Sessions,
}

impl Turn {
    /// Connections are opened anew for each turn, so that a lucky one does not favour a contender.
    pub async fn take(
        workers: &[Worker],
        contender: &Contender,
        script: &Script,
        shape: Shape,
        pace: Pace,
    ) -> Result<Self> {
        let mut handshakes_before = contender.backend_sessions().await?;
        let (mut load, opening) = Load::open(workers, &contender.endpoint, script, shape).await?;
        let warm_up = load.run(pace.warm_up()).await?;
        if shape.handshake != Handshake::Kept {
            handshakes_before = contender.backend_sessions().await?;
        }
        let clocks_before = contender.backend_clocks().await?;

        tokio::time::sleep(SETTLE).await;
        let cpu_before: Vec<_> = contender.parts.values().map(Family::cpu).collect();
        let own_before = Family::this_process().cpu();
        let mut tally = load.run(pace).await?;
        tokio::time::sleep(SETTLE).await;
        let own = Family::this_process().cpu().since(&own_before);
        let cpu = contender.parts.iter().zip(&cpu_before);
        let cpu = cpu
            .filter_map(|((part, family), before)| {
                Some((*part, family.cpu().since(before).total()?))
            })
            .collect();

        let memory = contender.memory();
        let clocks = contender.backend_clocks().await?.since(clocks_before);
        let (mut backend_inbound, backend_outbound) = contender.backend_sessions().await?;
        for (session, count) in &mut backend_inbound {
            *count = count.saturating_sub(handshakes_before.0.get(session).copied().unwrap_or(0));
        }
        load.close().await?;
        if shape.handshake == Handshake::Kept {
            add_sessions(&mut tally.sessions, &opening);
            add_sessions(&mut tally.sessions, &warm_up.sessions);
        }
        Ok(Self {
            tally,
            cpu,
            own_cpu: own.total(),
            busiest_own_thread: own.busiest_thread(),
            memory,
            clocks,
            backend_inbound,
            backend_outbound,
        })
    }

    pub fn add(&mut self, other: Self) {
        self.tally.add(&other.tally);
        for (part, cpu) in other.cpu {
            *self.cpu.entry(part).or_default() += cpu;
        }
        for (part, bytes) in other.memory {
            let most = self.memory.entry(part).or_default();
            *most = bytes.max(*most);
        }
        self.own_cpu = other
            .own_cpu
            .map(|cpu| cpu + self.own_cpu.unwrap_or_default());
        self.busiest_own_thread += other.busiest_own_thread;
        self.clocks.add(other.clocks);
        add_sessions(&mut self.backend_inbound, &other.backend_inbound);
        // These connections outlive turns, so the counts are running totals already.
        self.backend_outbound = other.backend_outbound;
    }

    pub fn figures(&self) -> Figures {
        let Tally {
            first_byte,
            last_byte,
            body_bytes,
            span,
            ..
        } = &self.tally;
        let requests = self.tally.successes();
        let each = |total: f64| (requests > 0).then(|| total / requests as f64);
        let microseconds = |cpu: Duration| each(cpu.as_secs_f64() * 1e6);
        let cpu_us: BTreeMap<_, _> = self
            .cpu
            .iter()
            .filter_map(|(part, cpu)| Some((*part, microseconds(*cpu)?)))
            .collect();
        Figures {
            requests,
            requests_per_second: self.tally.per_second(),
            errors: self.tally.errors(),
            answer_bytes: each(*body_bytes as f64),
            p50_ms: last_byte.milliseconds(50.0),
            p95_ms: last_byte.milliseconds(95.0),
            p99_ms: last_byte.milliseconds(99.0),
            p999_ms: last_byte.milliseconds(99.9),
            first_byte_p50_ms: first_byte.milliseconds(50.0),
            first_byte_p99_ms: first_byte.milliseconds(99.0),
            first_byte_p999_ms: first_byte.milliseconds(99.9),
            backend_computed_ms: self.clocks.computed.mean_ms(),
            backend_delivered_ms: self.clocks.delivered.mean_ms(),
            total_cpu_us: cpu_us.values().copied().reduce(|sum, part| sum + part),
            cpu_us,
            load_generator_cpu_us: self.own_cpu.and_then(microseconds),
            load_generator_busy: self.busiest_own_thread.div_duration_f64(*span).min(1.0),
        }
    }

    pub fn into_cell(
        self,
        contender: &Contender,
        workload: Workload,
        rounds: Vec<Figures>,
    ) -> Cell {
        let none = Sessions::new();
        let first = if contender.endpoint.tls.is_some() {
            Transport::Tls
        } else {
            Transport::Plaintext
        };
        let mut hops = vec![hop(1, first, &self.tally.sessions)];
        hops.extend(match contender.mode {
            None | Some(Mode::Direct) => None,
            Some(Mode::Passthrough) => Some(hop(2, Transport::Passthrough, &none)),
            Some(Mode::Offload) => Some(hop(2, Transport::Plaintext, &none)),
            Some(Mode::Reencrypt) => Some(hop(2, Transport::Tls, &self.backend_inbound)),
        });
        if contender.parts.contains_key(&Part::Redis) {
            hops.push(hop(3, Transport::Tls, &self.backend_outbound));
        }
        Cell {
            label: contender.label.clone(),
            workload: workload.to_string(),
            mode: contender.mode,
            figures: self.figures(),
            error_causes: self.tally.failures,
            memory_bytes: self.memory,
            memory_at_rest_bytes: contender.memory_at_rest.clone(),
            hops,
            rounds,
        }
    }
}

fn hop(hop: u8, transport: Transport, sessions: &Sessions) -> Hop {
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
