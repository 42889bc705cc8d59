//! Keeps refusals from taking a worker's time from the requests that it has admitted.
//!
//! A refusal costs a read and a write, and a client that retries at once would ask for them without
//! end. So a refused connection pauses, and a worker sends refusals no faster than a fixed rate.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a refused connection is not read, once it has no other request.
pub const PAUSE: Duration = Duration::from_millis(25);
/// A refusal takes about a tenth of this.
const INTERVAL: Duration = Duration::from_micros(250);
/// Refusals may run this far ahead of their rate, so that a burst of them is not delayed.
const BURST: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_millis(800);

pub struct Refusals {
    /// When all refusals so far would have been sent, at their rate.
    paid_at: Cell<Instant>,
}

impl Refusals {
    pub fn new(now: Instant) -> Self {
        Self {
            paid_at: Cell::new(now),
        }
    }

    /// Counts a refusal, and returns how long it must wait.
    pub fn schedule(&self, now: Instant) -> Duration {
        let debt = self.paid_at.get().saturating_duration_since(now);
        self.paid_at
            .set(now + (debt + INTERVAL).min(BURST + MAX_DELAY));
        debt.saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_sent_at_once_and_a_flood_is_paced_for_under_a_second() {
        let now = Instant::now();
        let refusals = Refusals::new(now);
        let delays: Vec<_> = (0..20_000).map(|_| refusals.schedule(now)).collect();
        let at = |index: usize| delays[index].as_millis();
        assert_eq!([400, 800, 19_999].map(at), [0, 100, 800]);
        assert!(refusals.schedule(now + Duration::from_secs(1)).is_zero());
    }
}
