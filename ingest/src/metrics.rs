//! What `--follow` reports on its admin endpoint.

use std::sync::LazyLock;

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use service::metrics::{counter, counters, gauge};

service::declare_metrics! {
    /// Lines of the feed that have been applied or skipped
    LINES: IntCounter = counter("everyhop_ingest_lines_total");
    /// Bad lines, and SKUs with a key that is not a hash, which are skipped; and failed attempts to write, which are repeated
    ERRORS: IntCounterVec = counters("everyhop_ingest_errors_total", &["kind"]);
    /// Records, by what became of them
    RECORDS: IntCounterVec = counters("everyhop_ingest_records_total", &["result"]);
    /// When Redis last took records that were not outdated, or 0
    LAST_WRITE: IntGauge = gauge("everyhop_ingest_last_write_timestamp_seconds");
}

pub fn errors(kind: &str) -> IntCounter {
    ERRORS.with_label_values(&[kind])
}

/// Publishes every series at zero, so that a rate or an alert sees its first event.
pub fn start() {
    LazyLock::force(&LINES);
    LazyLock::force(&LAST_WRITE);
    for kind in ["bad_line", "wrong_type", "redis"] {
        errors(kind);
    }
}
