//! What became of the requests.

use std::collections::BTreeMap;
use std::time::Duration;

use certs::Negotiated;
use hdrhistogram::Histogram;

/// A server that words each failure differently cannot grow the tally.
const MOST_CAUSES: usize = 16;

/// Handshakes, by what they agreed on.
pub type Sessions = BTreeMap<Negotiated, u64>;

pub fn add_sessions(total: &mut Sessions, more: &Sessions) {
    for (session, count) in more {
        *total.entry(session.clone()).or_default() += count;
    }
}

/// Only successes have a latency or count towards a rate.
#[derive(Default)]
pub struct Tally {
    pub first_byte: Latencies,
    pub last_byte: Latencies,
    pub body_bytes: u64,
    pub failures: BTreeMap<String, u64>,
    pub sessions: Sessions,
    pub span: Duration,
}

impl Tally {
    pub fn successes(&self) -> u64 {
        self.last_byte.0.len()
    }

    pub fn errors(&self) -> u64 {
        self.failures.values().sum()
    }

    pub fn per_second(&self) -> f64 {
        self.successes() as f64 / self.span.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    pub(super) fn succeed(&mut self, first_byte: Duration, last_byte: Duration, body_bytes: u64) {
        self.first_byte.record(first_byte);
        self.last_byte.record(last_byte);
        self.body_bytes += body_bytes;
    }

    pub(super) fn fail(&mut self, mut cause: String, count: u64) {
        if self.failures.len() >= MOST_CAUSES && !self.failures.contains_key(&cause) {
            cause = "failed in some other way".into();
        }
        *self.failures.entry(cause).or_default() += count;
    }

    pub(super) fn count_sessions(&mut self, sessions: impl Iterator<Item = Negotiated>) {
        sessions.for_each(|session| *self.sessions.entry(session).or_default() += 1);
    }

    pub fn add(&mut self, other: &Self) {
        self.first_byte.0 += &other.first_byte.0;
        self.last_byte.0 += &other.last_byte.0;
        self.body_bytes += other.body_bytes;
        self.span += other.span;
        for (cause, count) in &other.failures {
            self.fail(cause.clone(), *count);
        }
        add_sessions(&mut self.sessions, &other.sessions);
    }
}

/// Nanoseconds, to three significant digits.
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within the supported five"))
    }
}

impl Latencies {
    fn record(&mut self, latency: Duration) {
        self.0 += latency.as_nanos() as u64;
    }

    pub(super) fn least(&self) -> Duration {
        Duration::from_nanos(self.0.min())
    }

    pub fn milliseconds(&self, percentile: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_percentile(percentile) as f64 / 1e6)
    }
}
