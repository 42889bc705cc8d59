//! The number of requests that the process has in flight.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// Counts one request until it is dropped.
pub struct InFlight(());

impl InFlight {
    pub fn begin() -> Self {
        REQUESTS.fetch_add(1, Relaxed);
        Self(())
    }

    pub fn count() -> usize {
        REQUESTS.load(Relaxed)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        REQUESTS.fetch_sub(1, Relaxed);
    }
}
