//! The proxy's metrics.

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use service::metrics::{counters, gauges, timings};

service::declare_metrics! {
    /// Ended connections
    CLOSED: IntCounterVec =
        counters("everyhop_proxy_connections_closed_total", &["listener", "outcome"]);
    /// Targets in each state
    TARGETS: IntGaugeVec = gauges("everyhop_proxy_targets", &["group", "state"]);
    /// Failed attempts to connect for a client
    TARGET_ERRORS: IntCounterVec =
        counters("everyhop_proxy_target_errors_total", &["group", "reason"]);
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
            bytes: ["client", "target"].map(|from| BYTES.with_label_values(&[listener, from])),
            opening: OPENING.with_label_values(&[listener]),
        }
    }
}
