//! Lets a worker that moves bulk data gather it, as a network card moderates its interrupts.
//!
//! A wake-up, a read and a write cost much the same for 16 KiB as for 128. So a worker that would
//! wake for each record of a fast transfer, or fence each long answer from its cache, wakes once in
//! each `--gather` interval instead. Small messages never cause that, and nor do peers that take
//! turns so quickly that it would slow them.

use std::cell::RefCell;
use std::time::{Duration, Instant};

/// The choice to gather is made again after this many intervals.
const INTERVALS_PER_WINDOW: u32 = 25;
/// Gathering pays when an interval holds this many full TLS records.
const WORTHWHILE: u32 = 4;
/// A connection is hurried if its request and reply take fewer intervals than this.
const HURRIED: u32 = 8;
const RECORD_BYTES: usize = 16 << 10;

thread_local! {
    static PACE: RefCell<Pace> = RefCell::new(Pace::new(Duration::ZERO, Instant::now()));
}

struct Pace {
    interval: Duration,
    is_gathering: bool,
    started: Instant,
    woke: Instant,
    window: Window,
}

struct Window {
    began: Instant,
    records: u32,
    turns: u32,
    hurried_turns: u32,
}

/// Follows one connection's exchanges.
#[derive(Default)]
pub(crate) struct Turns {
    /// When the peer last began to speak, in wrapping microseconds since the worker started. As
    /// bytes, it packs with a stream's flags.
    began: [u8; 4],
    is_answered: bool,
}

/// Sets up the calling thread, whose runtime must call [`before_sleep`] and [`after_sleep`].
pub(crate) fn start(interval: Duration) {
    // Linux would otherwise stretch each wait by up to 50 µs.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    PACE.set(Pace::new(interval, Instant::now()));
}

pub(crate) fn before_sleep() {
    if let Some(until) = PACE.with_borrow(Pace::next_wake) {
        std::thread::sleep(until.saturating_duration_since(Instant::now()));
    }
}

pub(crate) fn after_sleep() {
    PACE.with_borrow_mut(|pace| pace.wake(Instant::now()));
}

/// Counts an answer from a cache, whose neighbours would share its fence if they were gathered.
pub fn count_cached(bytes: usize) {
    PACE.with_borrow_mut(|pace| pace.window.add(bytes));
}

impl Turns {
    pub(crate) fn read(&mut self, bytes: usize) {
        PACE.with_borrow_mut(|pace| pace.count(self, bytes));
    }

    pub(crate) fn wrote(&mut self) {
        self.is_answered = true;
    }
}

impl Pace {
    fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            is_gathering: false,
            started: now,
            woke: now,
            window: Window::new(now),
        }
    }

    /// A worker whose round took a whole interval has gathered enough, and does not wait.
    fn next_wake(&self) -> Option<Instant> {
        self.is_gathering.then(|| self.woke + self.interval)
    }

    fn wake(&mut self, now: Instant) {
        self.woke = now;
        let length = now - self.window.began;
        if length > self.interval * INTERVALS_PER_WINDOW {
            let window = std::mem::replace(&mut self.window, Window::new(now));
            let is_busy = self.interval * window.records >= length * WORTHWHILE;
            self.is_gathering = is_busy && window.hurried_turns <= window.turns / 2;
        }
    }

    fn count(&mut self, turns: &mut Turns, bytes: usize) {
        let window = &mut self.window;
        window.add(bytes);
        if std::mem::take(&mut turns.is_answered) {
            let now = (self.woke - self.started).as_micros() as u32;
            let began = std::mem::replace(&mut turns.began, now.to_ne_bytes());
            let cycle = now.wrapping_sub(u32::from_ne_bytes(began));
            let is_hurried = Duration::from_micros(cycle.into()) < self.interval * HURRIED;
            window.turns = window.turns.saturating_add(1);
            window.hurried_turns = window.hurried_turns.saturating_add(is_hurried.into());
        }
    }
}

impl Window {
    fn new(began: Instant) -> Self {
        Self {
            began,
            records: 0,
            turns: 0,
            hurried_turns: 0,
        }
    }

    fn add(&mut self, bytes: usize) {
        self.records = self.records.saturating_add((bytes / RECORD_BYTES) as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each connection fetches `bytes` every `cycle` microseconds, evenly spread.
    fn gathers(interval: u64, connections: u32, cycle: u64, bytes: usize) -> bool {
        let start = Instant::now();
        let mut pace = Pace::new(Duration::from_micros(interval), start);
        let mut all: Vec<Turns> = (0..connections).map(|_| Turns::default()).collect();
        for event in 0..connections * 500 {
            let turns = &mut all[(event % connections) as usize];
            pace.wake(start + Duration::from_micros(cycle) * event / connections);
            pace.count(turns, bytes);
            turns.wrote();
        }
        pace.next_wake().is_some()
    }

    #[test]
    fn a_heavy_flow_of_long_answers_is_gathered_unless_that_is_off() {
        assert!(gathers(200, 200, 20_000, 100_000));
        assert!(!gathers(0, 200, 20_000, 100_000));
    }

    #[test]
    fn small_messages_and_light_loads_never_wait() {
        assert!(!gathers(200, 2000, 20_000, 10_000));
        assert!(!gathers(200, 20, 20_000, 100_000));
    }

    #[test]
    fn connections_in_quick_exchange_never_wait() {
        assert!(!gathers(200, 1, 80, 100_000));
        assert!(!gathers(200, 16, 1000, 100_000));
    }
}
