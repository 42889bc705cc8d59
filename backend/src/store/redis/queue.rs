//! Load shedding by time: the work that waits for a node, and how much of it may be in flight. It does
//! no I/O.
//!
//! Only a *window* of bytes is in flight, so a backlog stays here, where it can be cancelled, and not
//! in Redis. While there is a backlog, the queue measures what Redis and the worker really deliver.
//! That sizes the window, and says how long a new request would wait.
//!
//! A *turn* is the reads of one request's round. It leaves the queue whole.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MIN_WINDOW: usize = 128 << 10;
/// With no backlog for this long, the measured rates are out of date.
const RATE_LIFETIME: Duration = Duration::from_secs(1);
/// The highest of this many measurements counts, so a pause of Redis or of this process is no overload.
const MEASUREMENTS: usize = 3;

pub struct Queue<T> {
    timeout: Duration,
    /// The most that waits inside Redis. Bytes on a long link come on top.
    max_window: usize,
    /// Each item, and whether it starts a turn.
    waiting: VecDeque<(T, bool)>,
    resumed: VecDeque<(T, bool)>,
    waiting_turns: usize,
    in_flight: usize,
    window: usize,
    /// When the last flush ended, if it left anything behind.
    backlog_at: Option<Instant>,
    has_popped: bool,
    /// Whether the latest turn counts in the measurement, if any of it is sent. Turns that are dropped
    /// must not, or the rate would rise with the load.
    should_count_turn: bool,
    measurement: RateMeasurement,
    /// Newest first, and at most [`MEASUREMENTS`].
    rates: VecDeque<Rate>,
    rated_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    New,
    /// The rest of a batch that has had a turn. It goes ahead of those that have not.
    Resumed,
}

/// What was delivered while there was a backlog.
#[derive(Default)]
struct RateMeasurement {
    time: Duration,
    turns: usize,
    bytes: usize,
}

/// For each second.
#[derive(Clone, Copy)]
struct Rate {
    turns: f64,
    bytes: f64,
}

impl<T> Queue<T> {
    pub fn new(timeout: Duration, max_window: usize, now: Instant) -> Self {
        Self {
            timeout,
            max_window,
            waiting: VecDeque::new(),
            resumed: VecDeque::new(),
            waiting_turns: 0,
            in_flight: 0,
            window: max_window,
            backlog_at: None,
            has_popped: false,
            should_count_turn: false,
            measurement: RateMeasurement::default(),
            rates: VecDeque::new(),
            rated_at: now,
        }
    }

    /// Whether a new request would be sent within 30% of the timeout. The rest is left for
    /// its time in flight, a second round and its answer. A burst is accepted until there is a rate.
    pub fn can_serve_in_time(&self) -> bool {
        let max_wait = self.timeout.as_secs_f64() * 0.3;
        let rate = self.backlog_at.and_then(|_| self.rate());
        rate.is_none_or(|rate| self.waiting_turns as f64 <= rate.turns * max_wait)
    }

    /// Whether a request that has waited for this long can no longer finish in time.
    pub fn is_too_late(&self, waited: Duration) -> bool {
        waited >= self.timeout.mul_f32(0.6)
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog_at.is_some()
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.resumed.len()
    }

    pub fn can_pop(&self) -> bool {
        let next = self.resumed.front().or(self.waiting.front());
        next.is_some_and(|&(_, starts_turn)| !starts_turn || self.in_flight < self.window)
    }

    /// In the order in which they will leave.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.resumed.iter().chain(&self.waiting)).map(|(item, _)| item)
    }

    pub fn last(&self, priority: Priority) -> Option<&T> {
        let last = match priority {
            Priority::New => self.waiting.back(),
            Priority::Resumed => self.resumed.back(),
        };
        last.map(|(item, _)| item)
    }

    #[inline]
    pub fn push(&mut self, item: T, priority: Priority, starts_turn: bool) {
        match priority {
            Priority::New => {
                self.waiting_turns += usize::from(starts_turn);
                self.waiting.push_back((item, starts_turn));
            }
            Priority::Resumed => self.resumed.push_back((item, starts_turn)),
        }
    }

    /// The next item and whether it starts a turn, unless the window has no room for that turn.
    #[inline]
    pub fn pop(&mut self) -> Option<(T, bool)> {
        let is_resumed = !self.resumed.is_empty();
        let queue = match is_resumed {
            true => &mut self.resumed,
            false => &mut self.waiting,
        };
        if let (_, true) = queue.front()? {
            if self.in_flight >= self.window {
                return None;
            }
            self.has_popped = true;
            self.waiting_turns -= usize::from(!is_resumed);
            self.should_count_turn = !is_resumed && self.backlog_at.is_some();
        }
        queue.pop_front()
    }

    pub fn on_sent(&mut self, bytes: usize) {
        self.in_flight += bytes;
        self.measurement.turns += usize::from(std::mem::take(&mut self.should_count_turn));
    }

    pub fn on_delivered(&mut self, bytes: usize) {
        self.in_flight -= bytes;
        if self.backlog_at.is_some() {
            self.measurement.bytes += bytes;
        }
    }

    /// Call it after popping all that the window allows. `round_trip` is that of an idle link.
    pub fn end_flush(&mut self, now: Instant, round_trip: Duration) {
        let has_popped = std::mem::take(&mut self.has_popped);
        let backlog_at = (self.len() > 0).then_some(now);
        let Some(since) = std::mem::replace(&mut self.backlog_at, backlog_at) else {
            if now >= self.rated_at + RATE_LIFETIME {
                self.forget_rates(now);
            }
            return;
        };
        self.measurement.time += now - since;
        let target_delay = self.timeout / 10;
        if !has_popped || self.measurement.time < target_delay.max(2 * round_trip) {
            return;
        }
        let RateMeasurement { time, turns, bytes } = std::mem::take(&mut self.measurement);
        self.rates.truncate(MEASUREMENTS - 1);
        self.rates.push_front(Rate {
            turns: turns as f64 / time.as_secs_f64(),
            bytes: bytes as f64 / time.as_secs_f64(),
        });
        self.rated_at = now;
        if let Some(rate) = self.rate() {
            let bytes_in = |time: Duration| (rate.bytes * time.as_secs_f64()) as usize;
            self.window =
                bytes_in(round_trip) + bytes_in(target_delay).clamp(MIN_WINDOW, self.max_window);
        }
    }

    fn rate(&self) -> Option<Rate> {
        let highest = self.rates.iter().copied().reduce(|one, other| Rate {
            turns: one.turns.max(other.turns),
            bytes: one.bytes.max(other.bytes),
        });
        highest.filter(|_| self.rates.len() == MEASUREMENTS)
    }

    fn forget_rates(&mut self, now: Instant) {
        self.rates.clear();
        self.rated_at = now;
        self.measurement = RateMeasurement::default();
        self.window = self.max_window;
        self.waiting.shrink_to(4096);
        self.resumed.shrink_to(4096);
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const TIMEOUT_MS: usize = 500;
    const MS: Duration = Duration::from_millis(1);

    /// A node that serves `capacity` requests of `bytes` each a second, except during `pause_ms`.
    struct Load {
        offered: usize,
        capacity: usize,
        bytes: usize,
        round_trip_ms: usize,
        pause_ms: Range<usize>,
    }

    /// Of the requests that arrived in the last three of six seconds.
    #[derive(Debug, Default)]
    struct Outcome {
        served: usize,
        refused: usize,
        too_late: usize,
        slowest_ms: usize,
    }

    fn simulate(load: &Load) -> Outcome {
        let start = Instant::now();
        let mut queue = Queue::new(MS * TIMEOUT_MS as u32, 4 << 20, start);
        let mut outcome = Outcome::default();
        let mut in_redis = VecDeque::new();
        let mut on_link = VecDeque::new();
        for ms in 0..7000 {
            let due = |rate: usize| rate * (ms + 1) / 1000 - rate * ms / 1000;
            let counts = |arrived| usize::from((3000..6000).contains(&arrived));
            for _ in 0..due(load.offered) {
                match queue.can_serve_in_time() {
                    true => queue.push(ms, Priority::New, true),
                    false => outcome.refused += counts(ms),
                }
            }
            if !load.pause_ms.contains(&ms) {
                let done = in_redis.drain(..due(load.capacity).min(in_redis.len()));
                on_link.extend(done.map(|arrived| (arrived, ms + load.round_trip_ms)));
            }
            while let Some((arrived, _)) = on_link.pop_front_if(|(_, at)| *at <= ms) {
                queue.on_delivered(load.bytes);
                outcome.served += counts(arrived);
                outcome.slowest_ms = outcome.slowest_ms.max(counts(arrived) * (ms - arrived));
            }
            while let Some((arrived, _)) = queue.pop() {
                if queue.is_too_late(MS * (ms - arrived) as u32) {
                    outcome.too_late += counts(arrived);
                } else {
                    queue.on_sent(load.bytes);
                    in_redis.push_back(arrived);
                }
            }
            queue.end_flush(start + MS * ms as u32, MS * load.round_trip_ms as u32);
        }
        outcome
    }

    #[test]
    fn past_capacity_the_excess_is_refused_at_once_and_the_rest_is_served_in_time() {
        let mut rng = fastrand::Rng::with_seed(seed::get());
        for _ in 0..30 {
            let capacity = rng.usize(100..3000);
            let load = Load {
                offered: capacity * rng.usize(2..10),
                capacity,
                bytes: rng.usize(16 << 10..256 << 10),
                round_trip_ms: rng.choice([0, 1, 10, 50]).unwrap(),
                pause_ms: 0..0,
            };
            let outcome = simulate(&load);
            let context = format!("{capacity}/s of {} bytes: {outcome:?}", load.bytes);
            assert!(outcome.served * 10 >= 3 * capacity * 9, "{context}");
            assert!(outcome.slowest_ms < TIMEOUT_MS, "{context}");
            assert!(outcome.too_late * 20 <= outcome.refused, "{context}");
        }
    }

    #[test]
    fn a_pause_that_can_be_caught_up_refuses_nothing() {
        let outcome = simulate(&Load {
            offered: 2000,
            capacity: 8000,
            bytes: 60_000,
            round_trip_ms: 1,
            pause_ms: 4000..4250,
        });
        assert_eq!(outcome.served, 6000, "{outcome:?}");
    }
}
