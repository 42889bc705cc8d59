//! The number that ties a request's debug log lines together.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub type RequestId = u64;

/// Always 0 unless debug logging is on, so that workers share no counter without a need.
pub fn next() -> RequestId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if tracing::enabled!(tracing::Level::DEBUG) {
        NEXT.fetch_add(1, Relaxed)
    } else {
        0
    }
}
