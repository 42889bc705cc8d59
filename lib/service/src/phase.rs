//! How far the process is through its shutdown.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::change;

/// Each step is [announced](crate::change).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Readiness fails, but new connections are still served, for `--drain-delay`.
    DrainDelay,
    /// The listeners are closed, and open connections have `--drain-timeout` to finish.
    Draining,
    /// The connections that are left must end now.
    Stopping,
}

static PHASE: AtomicU8 = AtomicU8::new(0);

pub fn phase() -> Phase {
    use Phase::*;
    [Serving, DrainDelay, Draining, Stopping][usize::from(PHASE.load(Ordering::SeqCst))]
}

impl Phase {
    pub(crate) fn begin(self) {
        PHASE.fetch_max(self as u8, Ordering::SeqCst);
        change::announce();
    }
}
