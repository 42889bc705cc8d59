//! How many copies to run: a function of the readings and the time, with no I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// What the user asked for, already checked to be consistent.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub setpoint: f64,
    pub min: u32,
    pub max: u32,
    pub down_after: Duration,
    /// Two readings further apart than this say nothing about the time between them.
    pub max_gap: Duration,
}

/// ceil(load / setpoint), within `min` and `max`.
pub fn copies_for(load: f64, setpoint: f64, min: u32, max: u32) -> u32 {
    // In binary floating point 2.1 / 0.7 is slightly above 3, which must not cost a fourth copy.
    let copies = (load / setpoint - 1e-9).ceil();
    (copies as u32).max(min).min(max)
}

/// What one round learned of the load.
#[derive(Clone, Copy, Debug)]
pub enum Load {
    Exactly(f64),
    /// From an answer that may be partial.
    AtLeast(f64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Up,
    Down,
    /// Run the command with an unchanged count, because it has not succeeded with that count yet.
    Retry,
    /// The load wants fewer copies, but not yet for long enough.
    Wait,
    Hold,
}

impl Action {
    pub fn runs_command(self) -> bool {
        matches!(self, Self::Up | Self::Down | Self::Retry)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::Retry => "retry",
            Self::Wait => "wait",
            Self::Hold => "hold",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub action: Action,
    /// What this round's load asks for, when it is known exactly.
    pub wanted: Option<u32>,
    /// The count to run from now on.
    pub copies: u32,
}

/// Whether `Scaler::copies` is known to be running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    /// There is no record: any number of copies may be running.
    Unknown,
    /// An earlier run set it, and the host may have changed since.
    Restored,
    /// Decided, and the command has not succeeded yet.
    Pending,
    Applied,
}

#[derive(Debug)]
pub struct Scaler {
    rules: Rules,
    copies: u32,
    status: Status,
    /// For each count, the time since which every reading has wanted at most that many.
    at_most_since: BTreeMap<u32, Instant>,
    last_reading: Option<Instant>,
}

impl Scaler {
    /// `running` is the count that an earlier run left behind, if that is known.
    pub fn new(rules: Rules, running: Option<u32>) -> Self {
        Self {
            rules,
            copies: running.unwrap_or(rules.min),
            status: running.map_or(Status::Unknown, |_| Status::Restored),
            at_most_since: BTreeMap::new(),
            last_reading: None,
        }
    }

    /// One round. `scheduled` is the minimum that the schedule sets at this moment.
    pub fn decide(&mut self, load: Load, scheduled: Option<u32>, now: Instant) -> Decision {
        let min = self.rules.min.max(scheduled.unwrap_or(0));
        let copies_for = |load| copies_for(load, self.rules.setpoint, min, self.rules.max);
        let (wanted, lower_bound) = match load {
            Load::Exactly(load) => (Some(copies_for(load)), None),
            Load::AtLeast(load) => (None, Some(copies_for(load))),
            // The schedule applies even without a reading.
            Load::Unknown => (None, scheduled.map(|_| min)),
        };
        let window_max = self.observe(wanted, now);

        let (action, copies) = match (wanted, lower_bound) {
            (Some(wanted), _) => self.choose(wanted, window_max),
            (None, Some(bound)) if bound >= self.copies => self.choose(bound, None),
            (None, _) => (Action::Hold, self.copies),
        };
        self.copies = copies;
        if action.runs_command() {
            self.status = Status::Pending;
        }
        Decision {
            action,
            wanted,
            copies,
        }
    }

    pub fn knows_count(&self) -> bool {
        self.status != Status::Unknown
    }

    /// The command succeeded with the last decision's count.
    pub fn applied(&mut self) {
        self.status = Status::Applied;
    }

    fn choose(&self, wanted: u32, window_max: Option<u32>) -> (Action, u32) {
        // While the count is unknown, anything below the maximum may be fewer than are running.
        if wanted > self.copies && (self.knows_count() || wanted == self.rules.max) {
            return (Action::Up, wanted);
        }
        let is_steady = wanted == self.copies;
        match (self.status, window_max) {
            (Status::Unknown, Some(window_max)) if window_max > self.copies => {
                (Action::Up, window_max)
            }
            (Status::Unknown, Some(window_max)) => (Action::Down, window_max),
            (Status::Unknown, None) => (Action::Wait, self.copies),
            (_, Some(window_max)) if window_max < self.copies => (Action::Down, window_max),
            (Status::Pending, _) => (Action::Retry, self.copies),
            (Status::Restored, _) if is_steady => (Action::Retry, self.copies),
            _ if is_steady => (Action::Hold, self.copies),
            _ => (Action::Wait, self.copies),
        }
    }

    /// Records a reading, and returns the highest count wanted during the last `down_after`, if the
    /// readings cover all of it.
    fn observe(&mut self, wanted: Option<u32>, now: Instant) -> Option<u32> {
        let previous = std::mem::replace(&mut self.last_reading, wanted.map(|_| now));
        if previous.is_none_or(|previous| now - previous > self.rules.max_gap) {
            self.at_most_since.clear();
        }
        let wanted = wanted?;
        let since = self.at_most_since.range(..=wanted).next_back();
        let since = since.map_or(now, |(_, since)| *since);
        self.at_most_since = self.at_most_since.split_off(&wanted);
        self.at_most_since.insert(wanted, since);
        // One reading is never enough, however short `down_after` is.
        previous?;
        self.at_most_since
            .iter()
            .find(|(_, since)| now - **since >= self.rules.down_after)
            .map(|(copies, _)| *copies)
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;
    use proptest::prelude::*;

    const RULES: Rules = Rules {
        setpoint: 100.0,
        min: 2,
        max: 8,
        down_after: Duration::from_secs(30),
        max_gap: Duration::from_secs(20),
    };

    /// A scaler whose rounds are ten simulated seconds apart.
    struct Simulation {
        scaler: Scaler,
        now: Instant,
        scheduled: Option<u32>,
        command_works: bool,
    }

    impl Simulation {
        fn new(running: Option<u32>) -> Self {
            Self {
                scaler: Scaler::new(RULES, running),
                now: Instant::now(),
                scheduled: None,
                command_works: true,
            }
        }

        fn round(&mut self, load: impl Into<Option<f64>>) -> (Action, u32) {
            self.now += Duration::from_secs(10);
            let load = load.into().map_or(Load::Unknown, Load::Exactly);
            let decision = self.scaler.decide(load, self.scheduled, self.now);
            if decision.action.runs_command() && self.command_works {
                self.scaler.applied();
            }
            (decision.action, decision.copies)
        }

        fn waits_then_goes_down(&mut self, load: f64, from: u32, to: u32) {
            for _ in 0..3 {
                assert_eq!(self.round(load), (Wait, from));
            }
            assert_eq!(self.round(load), (Down, to));
        }
    }

    #[test]
    fn copies_are_the_load_over_the_setpoint_rounded_up_within_bounds() {
        assert_eq!(copies_for(520.0, 150.0, 2, 10), 4);
        assert_eq!(copies_for(700.0, 150.0, 2, 4), 4);
        assert_eq!(copies_for(600.0, 150.0, 2, 10), 4);
        assert_eq!(copies_for(600.1, 150.0, 2, 10), 5);
        assert_eq!(copies_for(2.1, 0.7, 1, 10), 3);
        assert_eq!(copies_for(0.0, 150.0, 0, 10), 0);
        assert_eq!(copies_for(-5.0, 150.0, 2, 10), 2);
        assert_eq!(copies_for(1e300, 1e-300, 2, 10), 10);
    }

    #[test]
    fn up_is_at_once_and_down_waits() {
        let mut run = Simulation::new(Some(2));
        assert_eq!(run.round(350.0), (Up, 4));
        assert_eq!(run.round(550.0), (Up, 6));
        assert_eq!(run.round(560.0), (Hold, 6));
        run.waits_then_goes_down(10.0, 6, 2);
        assert_eq!(run.round(10.0), (Hold, 2));
    }

    #[test]
    fn down_stops_at_the_busiest_recent_reading() {
        let mut run = Simulation::new(Some(8));
        for load in [100.0, 450.0, 100.0] {
            assert_eq!(run.round(load), (Wait, 8));
        }
        assert_eq!(run.round(100.0), (Down, 5));
        assert_eq!(run.round(100.0), (Wait, 5));
        assert_eq!(run.round(100.0), (Down, 2));
    }

    #[test]
    fn down_after_starts_again_after_a_restart() {
        Simulation::new(Some(6)).waits_then_goes_down(350.0, 6, 4);
        Simulation::new(Some(20)).waits_then_goes_down(5000.0, 20, 8);
        Simulation::new(None).waits_then_goes_down(10.0, 2, 2);
    }

    #[test]
    fn an_unknown_count_is_set_at_once_only_to_the_maximum() {
        let mut run = Simulation::new(None);
        for load in [350.0, 550.0, 350.0] {
            assert_eq!(run.round(load), (Wait, 2));
        }
        assert_eq!(run.round(350.0), (Up, 6));
        assert_eq!(Simulation::new(None).round(900.0), (Up, 8));
    }

    #[test]
    fn a_restored_count_is_confirmed_once() {
        let mut run = Simulation::new(Some(4));
        assert_eq!(run.round(350.0), (Retry, 4));
        assert_eq!(run.round(350.0), (Hold, 4));
    }

    #[test]
    fn down_after_starts_again_after_a_missed_reading() {
        let mut run = Simulation::new(Some(6));
        for _ in 0..3 {
            run.round(10.0);
        }
        assert_eq!(run.round(None), (Hold, 6));
        assert_eq!(run.round(10.0), (Wait, 6));
        run.now += Duration::from_secs(3600);
        run.waits_then_goes_down(10.0, 6, 2);
    }

    #[test]
    fn a_failed_command_is_retried_until_it_works() {
        let mut run = Simulation::new(Some(2));
        run.command_works = false;
        assert_eq!(run.round(550.0), (Up, 6));
        assert_eq!(run.round(None), (Hold, 6));
        assert_eq!(run.round(550.0), (Retry, 6));
        run.command_works = true;
        assert_eq!(run.round(350.0), (Retry, 6));
        assert_eq!(run.round(550.0), (Hold, 6));
    }

    #[test]
    fn a_schedule_raises_the_minimum_even_without_a_reading() {
        let mut run = Simulation::new(Some(2));
        run.scheduled = Some(5);
        assert_eq!(run.round(None), (Up, 5));
        for _ in 0..10 {
            assert_eq!(run.round(10.0), (Hold, 5));
        }
        run.scheduled = None;
        run.waits_then_goes_down(10.0, 5, 2);
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn copies_follow_the_busiest_reading_of_an_unbroken_window(
            start in 2..=8u32,
            rounds in prop::collection::vec((prop::option::weighted(0.9, 0.0..900.0), any::<bool>()), 1..80),
        ) {
            let mut run = Simulation::new(Some(start));
            let mut expected = start;
            let mut unbroken = Vec::new();
            for (load, command_works) in rounds {
                match load {
                    Some(load) => unbroken.push(copies_for(load, 100.0, 2, 8)),
                    None => unbroken.clear(),
                }
                if let Some(window) = unbroken.last_chunk::<4>() {
                    expected = expected.min(*window.iter().max().unwrap());
                }
                expected = expected.max(unbroken.last().copied().unwrap_or(0));

                run.command_works = command_works;
                let (action, copies) = run.round(load);
                prop_assert_eq!(copies, expected);
                prop_assert!(load.is_some() || !action.runs_command());
            }
        }
    }
}
