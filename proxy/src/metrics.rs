//! The proxy's metrics.

use prometheus::{
    Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, PullingGauge,
};
use service::metrics::{counters, gauges, timings};

const SIDES: [&str; 2] = ["client", "target"];

service::declare_metrics! {
    /// Ended connections
    CLOSED: IntCounterVec =
        counters("everyhop_proxy_connections_closed_total", &["listener", "outcome"]);
    /// Targets in each state
    TARGETS: IntGaugeVec = gauges("everyhop_proxy_targets", &["group", "state"]);
    /// Failed attempts to connect for a client
    TARGET_ERRORS: IntCounterVec =
        counters("everyhop_proxy_target_errors_total", &["group", "reason"]);
    /// 1 while a target passes its checks
    TARGET_HEALTHY: IntGaugeVec = gauges("everyhop_proxy_target_healthy", &["group", "target"]);
    /// 1 while an operator keeps a target drained
    TARGET_DRAINED: IntGaugeVec = gauges("everyhop_proxy_target_drained", &["group", "target"]);
    /// Clients' connections to a target that are open or opening
    TARGET_OPEN: IntGaugeVec =
        gauges("everyhop_proxy_target_connections_open", &["group", "target"]);
    /// Connections made to a target for clients
    TARGET_CONNECTED: IntCounterVec =
        counters("everyhop_proxy_target_connections_total", &["group", "target"]);
    /// Failed attempts to connect to a target for a client
    TARGET_FAILED: IntCounterVec =
        counters("everyhop_proxy_target_failures_total", &["group", "target"]);
    /// Bytes of a target's ended connections, from the client or the target
    TARGET_BYTES: IntCounterVec =
        counters("everyhop_proxy_target_bytes_total", &["group", "target", "from"]);
    /// Targets taken out by a failed connection
    EJECTIONS: IntCounterVec = counters("everyhop_proxy_ejections_total", &["group"]);
    /// Attempts made with no healthy target left
    FAIL_OPEN: IntCounterVec = counters("everyhop_proxy_fail_open_total", &["group"]);
    /// Failed DNS lookups
    RESOLVE_ERRORS: IntCounterVec = counters("everyhop_proxy_resolve_errors_total", &["group"]);
    /// Warm connections, used or discarded
    WARM: IntCounterVec = counters("everyhop_proxy_warm_connections_total", &["result"]);
    /// Accepted connections
    ACCEPTED: IntCounterVec = counters("everyhop_proxy_connections_total", &["listener"]);
    /// Open connections
    OPEN: IntGaugeVec = gauges("everyhop_proxy_connections_open", &["listener"]);
    /// Bytes relayed, from the client or the target
    BYTES: IntCounterVec = counters("everyhop_proxy_bytes_total", &["listener", "from"]);
    /// From accepting a client until both hops are ready
    OPENING: HistogramVec = timings("everyhop_proxy_opening_seconds", &["listener"]);
}

pub(crate) fn start() {
    service::metrics::register(PullingGauge::new(
        "everyhop_proxy_buffered_bytes",
        "Bytes held for slow peers, kernel queues included",
        Box::new(|| service::memory::used() as f64),
    ));
}

/// One listener's series, looked up once.
pub(crate) struct ListenerMetrics {
    pub(crate) accepted: IntCounter,
    pub(crate) open: IntGauge,
    /// From the client, and from the target.
    pub(crate) bytes: [IntCounter; 2],
    pub(crate) opening: Histogram,
}

impl ListenerMetrics {
    pub(crate) fn new(listener: &str) -> Self {
        // An alert on a rate misses the first event of a series that did not exist.
        for outcome in ["closed", "no_target", "client_tls_error", "target_reset"] {
            CLOSED.with_label_values(&[listener, outcome]);
        }
        Self {
            accepted: ACCEPTED.with_label_values(&[listener]),
            open: OPEN.with_label_values(&[listener]),
            bytes: SIDES.map(|from| BYTES.with_label_values(&[listener, from])),
            opening: OPENING.with_label_values(&[listener]),
        }
    }
}

/// One target's series, looked up once.
pub(crate) struct TargetMetrics {
    pub(crate) healthy: IntGauge,
    pub(crate) drained: IntGauge,
    pub(crate) open: IntGauge,
    pub(crate) connected: IntCounter,
    pub(crate) failed: IntCounter,
    /// From the client, and from the target.
    pub(crate) bytes: [IntCounter; 2],
}

impl TargetMetrics {
    pub(crate) fn new(group: &str, target: &str) -> Self {
        let labels = [group, target];
        Self {
            healthy: TARGET_HEALTHY.with_label_values(&labels),
            drained: TARGET_DRAINED.with_label_values(&labels),
            open: TARGET_OPEN.with_label_values(&labels),
            connected: TARGET_CONNECTED.with_label_values(&labels),
            failed: TARGET_FAILED.with_label_values(&labels),
            bytes: SIDES.map(|from| TARGET_BYTES.with_label_values(&[group, target, from])),
        }
    }

    /// Addresses come and go with DNS, and their series must not pile up.
    pub(crate) fn remove(group: &str, target: &str) {
        for gauge in [&TARGET_HEALTHY, &TARGET_DRAINED, &TARGET_OPEN] {
            let _ = gauge.remove_label_values(&[group, target]);
        }
        for counter in [&TARGET_CONNECTED, &TARGET_FAILED] {
            let _ = counter.remove_label_values(&[group, target]);
        }
        for from in SIDES {
            let _ = TARGET_BYTES.remove_label_values(&[group, target, from]);
        }
    }
}
