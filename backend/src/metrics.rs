//! The backend's metrics. The request path touches only handles that were looked up beforehand.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use everyhop_redis::Address;
use prometheus::{
    Gauge, GaugeVec, Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    PullingGauge,
};
use service::metrics::{self, register};

use crate::budget;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::register);

/// How many [`NodeMetrics`] exist for each node.
static NODE_HANDLES: Mutex<BTreeMap<[String; 1], usize>> = Mutex::new(BTreeMap::new());

pub struct Metrics {
    requests: IntCounterVec,
    requests_ok: IntCounter,
    pub computed: Histogram,
    pub delivered: Histogram,
    pub response_bytes: IntCounter,
    pub unfinished: IntCounterVec,
    pub deadline_closes: IntCounterVec,
    pub refused_clients: IntCounterVec,
    pub cache_hits: IntCounter,
    pub cache_misses: IntCounter,
    pub cache_fences: IntCounter,
    pub cache_invalidations: IntCounter,
    pub cache_bytes: IntGauge,
    pub redirects: IntCounter,
    node_connections: IntGaugeVec,
    node_commands: IntCounterVec,
    node_errors: IntCounterVec,
    node_failures: IntCounterVec,
    node_round_trip: GaugeVec,
}

/// A handle to the series of one Redis node. They are removed when the last handle is dropped.
pub struct NodeMetrics {
    node: [String; 1],
    pub connections: IntGauge,
    pub commands: IntCounter,
    pub errors: IntCounter,
    pub failures: IntCounter,
    pub round_trip: Gauge,
}

impl Metrics {
    fn register() -> Self {
        let full = |name| format!("everyhop_backend_{name}");
        let counter = |name, help| metrics::counter(&full(name), help);
        let counters = |name, label, help| metrics::counters(&full(name), help, &[label]);
        let gauge = |name, help| metrics::gauge(&full(name), help);
        let histogram =
            |name, help| metrics::timings(&full(name), help, &[]).with_label_values::<&str>(&[]);
        let pulled = |name, help, read: fn() -> usize| {
            let read = Box::new(move || read() as f64);
            register(PullingGauge::new(full(name), help, read));
        };
        pulled(
            "buffered_bytes",
            "Bytes held for requests and answers in flight",
            budget::used_bytes,
        );
        pulled(
            "requests_in_flight",
            "Requests that have arrived and are not yet delivered",
            budget::requests_in_flight,
        );
        let requests = counters(
            "requests_total",
            "status",
            "Requests by HTTP status, without health checks",
        );
        Self {
            requests_ok: requests.with_label_values(&["200"]),
            requests,
            computed: histogram(
                "computed_seconds",
                "Time to compute an answer, without any wait for the client",
            ),
            delivered: histogram(
                "delivered_seconds",
                "Time from a request's headers until its last byte was written",
            ),
            response_bytes: counter("response_bytes_total", "Bytes of response bodies written"),
            unfinished: counters(
                "unfinished_responses_total",
                "cause",
                "Responses cut short, by the store or by the client",
            ),
            deadline_closes: counters(
                "deadline_closes_total",
                "deadline",
                "Connections closed for a deadline",
            ),
            refused_clients: counters(
                "refused_clients_total",
                "outcome",
                "Connections that ended before their handshake did",
            ),
            cache_hits: counter("cache_hits_total", "SKUs served from the cache"),
            cache_misses: counter(
                "cache_misses_total",
                "SKUs that were read from Redis while the cache was on",
            ),
            cache_fences: counter(
                "cache_fences_total",
                "Round trips that proved cache entries current",
            ),
            cache_invalidations: counter(
                "cache_invalidations_total",
                "Invalidation messages from Redis",
            ),
            cache_bytes: gauge("cache_bytes", "Bytes that the cache holds"),
            redirects: counter("redis_redirects_total", "MOVED and ASK replies"),
            node_connections: metrics::gauges(
                &full("redis_connections"),
                "Workers that can read from the node",
                &["node"],
            ),
            node_commands: counters("redis_commands_total", "node", "Commands sent to the node"),
            node_errors: counters(
                "redis_errors_total",
                "node",
                "Reads that the node answered with an error or bad data",
            ),
            node_failures: counters(
                "redis_connection_failures_total",
                "node",
                "Connections to the node that failed or were lost",
            ),
            node_round_trip: register(GaugeVec::new(
                Opts::new(
                    full("redis_round_trip_seconds"),
                    "Round trip of the latest heartbeat to the node",
                ),
                &["node"],
            )),
        }
    }

    pub fn count_request(&self, status: u16) {
        match status {
            200 => self.requests_ok.inc(),
            _ => self
                .requests
                .with_label_values(&[itoa::Buffer::new().format(status)])
                .inc(),
        }
    }
}

impl NodeMetrics {
    pub fn new(address: &Address) -> Self {
        let node = [address.to_string()];
        let mut handles = NODE_HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
        *handles.entry(node.clone()).or_default() += 1;
        Self {
            connections: METRICS.node_connections.with_label_values(&node),
            commands: METRICS.node_commands.with_label_values(&node),
            errors: METRICS.node_errors.with_label_values(&node),
            failures: METRICS.node_failures.with_label_values(&node),
            round_trip: METRICS.node_round_trip.with_label_values(&node),
            node,
        }
    }
}

impl Drop for NodeMetrics {
    fn drop(&mut self) {
        let mut handles = NODE_HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
        let count = handles.entry(self.node.clone()).or_insert(1);
        *count -= 1;
        if *count == 0 {
            handles.remove(&self.node);
            _ = METRICS.node_connections.remove_label_values(&self.node);
            _ = METRICS.node_commands.remove_label_values(&self.node);
            _ = METRICS.node_errors.remove_label_values(&self.node);
            _ = METRICS.node_failures.remove_label_values(&self.node);
            _ = METRICS.node_round_trip.remove_label_values(&self.node);
        }
    }
}
