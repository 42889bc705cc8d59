//! When each request is due.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Shared by all users: whichever is free takes the next request.
pub struct Schedule {
    pub start: Instant,
    model: LoadModel,
    taken: AtomicU64,
}

#[derive(Clone, Copy)]
pub enum LoadModel {
    /// Closed loop: a user's next request is due when its last one ends. Each user sends at least one.
    Closed(Duration),
    /// Open loop: this many requests a second fall due, whatever became of the earlier ones.
    Open(Duration, f64),
}

impl LoadModel {
    /// The same load for a fifth of the time, which fills caches and pools and is not counted.
    pub fn warm_up(self) -> Self {
        match self {
            Self::Closed(length) => Self::Closed(length / 5),
            Self::Open(length, rate) => Self::Open(length / 5, rate),
        }
    }
}

impl Schedule {
    pub fn new(start: Instant, model: LoadModel) -> Self {
        Self {
            start,
            model,
            taken: AtomicU64::new(0),
        }
    }

    /// For a user that is free at `now`, and has sent `sent` requests.
    pub fn next(&self, now: Instant, sent: u64) -> Option<Instant> {
        match self.model {
            LoadModel::Closed(length) => (sent == 0 || now < self.start + length).then_some(now),
            LoadModel::Open(length, rate) => {
                let offset = self.taken.fetch_add(1, Ordering::Relaxed) as f64 / rate;
                (offset < length.as_secs_f64())
                    .then(|| self.start + Duration::from_secs_f64(offset))
            }
        }
    }

    /// The time to divide by for a rate, from each user's busy time and the lowest latency.
    pub fn span(&self, busy_times: &[Duration], min_latency: Duration) -> Duration {
        match self.model {
            // The mean, because the maximum would include the tail in which few users are active.
            LoadModel::Closed(_) => busy_times.iter().sum::<Duration>() / busy_times.len() as u32,
            LoadModel::Open(length, rate) => {
                let scheduled =
                    Duration::from_secs_f64((length.as_secs_f64() * rate).ceil() / rate);
                // Latency is subtracted, so that a distant server that keeps up shows the full rate.
                busy_times
                    .iter()
                    .map(|busy| busy.saturating_sub(min_latency))
                    .fold(scheduled, Duration::max)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn requests_of_an_open_loop_stay_due_through_a_stall() {
        let start = Instant::now();
        let schedule = Schedule::new(start, LoadModel::Open(SECOND, 4.0));
        let due = std::iter::from_fn(|| schedule.next(start + 5 * SECOND, 1));
        assert_eq!(
            due.map(|due| (due - start).as_millis()).collect::<Vec<_>>(),
            [0, 250, 500, 750]
        );
        assert_eq!(
            schedule.span(&[SECOND / 2, 5 * SECOND], Duration::ZERO),
            5 * SECOND
        );
        assert_eq!(schedule.span(&[3 * SECOND], 2 * SECOND), SECOND);
    }

    #[test]
    fn a_closed_loop_ends_on_time() {
        let start = Instant::now();
        let schedule = Schedule::new(start, LoadModel::Closed(SECOND));
        assert_eq!(
            schedule.next(start + SECOND / 2, 1),
            Some(start + SECOND / 2)
        );
        assert_eq!(schedule.next(start + SECOND, 1), None);
    }
}
