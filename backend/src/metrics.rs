//! The backend's metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use everyhop_redis::Address;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, Histogram, IntCounter, IntCounterVec, IntGauge, Opts, PullingGauge};
use service::metrics::{self, register};

use crate::in_flight::InFlight;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::register);

/// Weak, so that the series of a node end with the last connection to it.
static NODES: Mutex<BTreeMap<Address, Weak<NodeMetrics>>> = Mutex::new(BTreeMap::new());

pub struct Metrics {
    pub requests: IntCounterVec,
    /// Looked up once, because a lookup takes a lock that all workers share.
    pub requests_ok: IntCounter,
    pub computed: Histogram,
    pub delivered: Histogram,
    pub response_bytes: IntCounter,
    pub unfinished: IntCounterVec,
    pub deadline_closes: IntCounterVec,
    pub evictions: IntCounter,
    pub shed: IntCounterVec,
    pub refused_clients: IntCounterVec,
    pub cache_hits: IntCounter,
    pub cache_misses: IntCounter,
    pub cache_fences: IntCounter,
    pub cache_invalidations: IntCounter,
    pub cache_bytes: IntGauge,
    pub redirects: IntCounter,
}

/// The series of one Redis node, shared by every worker's connection to it.
pub struct NodeMetrics {
    pub connections: IntGauge,
    pub commands: IntCounter,
    pub errors: IntCounter,
    pub failures: IntCounter,
    pub round_trip: Gauge,
}

impl Metrics {
    fn register() -> Self {
        register(Ok(NodeCollector));
        let counter = |name, help| metrics::counter(&full(name), help);
        let counters = |name, label, help| metrics::counters(&full(name), help, &[label]);
        let histogram =
            |name, help| metrics::timings(&full(name), help, &[]).with_label_values::<&str>(&[]);
        let pulled = |name, help, read: fn() -> usize| {
            let read = Box::new(move || read() as f64);
            register(PullingGauge::new(full(name), help, read));
        };
        pulled(
            "buffered_bytes",
            "Bytes held for requests, answers and socket queues",
            service::memory::used,
        );
        pulled(
            "requests_in_flight",
            "Requests that have arrived and are not yet delivered",
            InFlight::count,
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
                "Responses cut short, by the store, the client or an eviction",
            ),
            deadline_closes: counters(
                "deadline_closes_total",
                "deadline",
                "Connections closed for a deadline",
            ),
            evictions: counter(
                "evicted_connections_total",
                "Connections closed because they held most when --buffer-size was full",
            ),
            shed: counters(
                "shed_requests_total",
                "limit",
                "Requests that got a 503 because the backend was at a limit",
            ),
            refused_clients: counters(
                "refused_clients_total",
                "outcome",
                "Connections that ended before their handshake did, or that an access rule refused",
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
            cache_bytes: metrics::gauge(&full("cache_bytes"), "Bytes that the cache holds"),
            redirects: counter("redis_redirects_total", "MOVED and ASK replies"),
        }
    }
}

impl NodeMetrics {
    pub fn shared(node: &Address) -> Arc<Self> {
        let mut nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|_, metrics| metrics.strong_count() > 0);
        let existing = nodes.get(node).and_then(Weak::upgrade);
        let create = || Arc::new(Self::new(node).expect("the names are valid"));
        let metrics = existing.unwrap_or_else(create);
        nodes.insert(node.clone(), Arc::downgrade(&metrics));
        metrics
    }

    fn new(node: &Address) -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(full(name), help).const_label("node", node.to_string());
        let counter = |name, help| IntCounter::with_opts(opts(name, help));
        let connections = opts("redis_connections", "Workers that can read from the node");
        let round_trip = opts("redis_round_trip_seconds", "The latest round trip");
        Ok(Self {
            connections: IntGauge::with_opts(connections)?,
            commands: counter("redis_commands_total", "Commands sent to the node")?,
            errors: counter(
                "redis_errors_total",
                "Reads that the node answered with an error or bad data",
            )?,
            failures: counter(
                "redis_connection_failures_total",
                "Connections to the node that failed or were lost",
            )?,
            round_trip: Gauge::with_opts(round_trip)?,
        })
    }
}

/// Gives each scrape the series of the nodes that are in use.
#[derive(Clone)]
struct NodeCollector;

impl Collector for NodeCollector {
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner);
        let mut families = Vec::new();
        for node in nodes.values().filter_map(Weak::upgrade) {
            families.extend(node.connections.collect());
            families.extend(node.commands.collect());
            families.extend(node.errors.collect());
            families.extend(node.failures.collect());
            families.extend(node.round_trip.collect());
        }
        families
    }
}

fn full(name: &str) -> String {
    format!("everyhop_backend_{name}")
}
