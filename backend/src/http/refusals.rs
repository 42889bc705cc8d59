//! Keeps refusals from taking a worker's time from the requests that it serves.
//!
//! A refusal costs a read and a write, and a client that retries at once would ask for them without
//! end. So a refused connection pauses, and those that ignore `Retry-After` share a fixed rate.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a refused connection is not read, once it has no other request.
pub const PAUSE: Duration = Duration::from_millis(25);
/// One repeated refusal in this time costs a worker a few percent.
const INTERVAL: Duration = Duration::from_millis(1);
/// Refusals may run this far ahead of their rate, so that a burst of them is not delayed.
const BURST: Duration = Duration::from_millis(200);
/// Just under `Retry-After`. A connection that is refused again within this time has not waited.
const MAX_DELAY: Duration = Duration::from_millis(900);

pub struct Refusals {
    /// When all repeated refusals so far would have been sent, at their rate.
    paid_at: Cell<Instant>,
}

impl Refusals {
    pub fn new(now: Instant) -> Self {
        Self {
            paid_at: Cell::new(now),
        }
    }

    /// When to send a refusal, given when its connection was last sent one.
    pub fn schedule(&self, now: Instant, previous: Option<Instant>) -> Instant {
        if previous.is_none_or(|at| now >= at + MAX_DELAY) {
            return now;
        }
        let debt = self.paid_at.get().saturating_duration_since(now);
        (self.paid_at).set(now + (debt + INTERVAL).min(BURST + MAX_DELAY));
        now + debt.saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flood_of_repeats_is_delayed_and_for_under_a_second() {
        let start = Instant::now();
        let now = start + Duration::from_secs(1);
        let refusals = Refusals::new(start);
        let delay = |previous| (refusals.schedule(now, previous) - now).as_millis();
        let delays: Vec<_> = (0..5000).map(|_| delay(Some(now))).collect();
        assert_eq!([delays[200], delays[300], delays[4999]], [0, 100, 900]);
        assert_eq!([delay(None), delay(Some(start))], [0, 0]);
    }
}
