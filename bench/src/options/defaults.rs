//! What the flags add up to: the workloads, and the defaults that depend on several flags.

use std::time::Duration;

use anyhow::{Result, ensure};
use certs::Policy;

use super::values::Labelled;
use super::{LoadOptions, MOST_LANES, Options, StackOptions};
use crate::affinity::{self, Placement};
use crate::delay::RoundTrips;
use crate::load::{Pace, Shape};
use crate::procfs;
use crate::workload::{Answer, Handshake, Http, Mode, Workload, name};

const DEFAULT_RUN: Duration = Duration::from_secs(110);

impl Options {
    /// What clap cannot check one flag at a time.
    pub fn validate(&self) -> Result<()> {
        let modes = self
            .stack
            .modes()
            .into_iter()
            .filter(|_| self.urls.url.is_empty())
            .map(|mode| name(&mode));
        let labels: Vec<String> = modes
            .chain(self.labelled().map(|named| named.label.clone()))
            .collect();
        for (place, label) in labels.iter().enumerate() {
            ensure!(
                !labels[..place].contains(label),
                "two contenders have the label {label:?}; give each its own"
            );
        }
        let lanes = self
            .workloads()
            .into_iter()
            .map(|workload| self.load.shape(workload).lanes());
        ensure!(
            lanes.max() <= Some(MOST_LANES),
            "--connections times --streams is over {MOST_LANES}"
        );
        let multiplexed = self
            .workloads()
            .iter()
            .any(|w| (w.http, w.handshake) == (Http::Two, Handshake::Kept));
        ensure!(
            self.load.streams.is_none() || multiplexed,
            "--streams is for kept-alive HTTP/2; add --http 2"
        );
        let [_, beyond @ ..] = self.load.round_trips().0;
        ensure!(
            self.urls.url.is_empty()
                || !self.load.round_trips().hop(1).is_zero()
                || beyond.iter().all(Duration::is_zero),
            "with --url, --rtt can delay only hop 1; the other hops are inside the deployment"
        );
        Ok(())
    }

    pub fn server_threads(&self) -> usize {
        self.threads.unwrap_or(1)
    }

    pub fn load_threads(&self) -> usize {
        let given = self
            .load
            .load_threads
            .or(self.threads.filter(|_| !self.urls.url.is_empty()));
        given
            .unwrap_or((procfs::cpus() / 4).max(1))
            .min(self.load.connections())
    }

    pub(crate) fn affinity(&self) -> Result<Placement> {
        if self.stack.no_pin || !self.urls.url.is_empty() {
            return Ok(Placement::default());
        }
        let cpus = affinity::allowed()?;
        Ok(Placement::among(
            &cpus,
            self.load_threads(),
            self.server_threads(),
        ))
    }

    pub(crate) fn labelled(&self) -> impl Iterator<Item = &Labelled> {
        self.urls.url.iter().chain(&self.stack.peer)
    }

    /// A default run keeps to two minutes even on a slow machine.
    pub(crate) fn time_limit(&self) -> Option<Duration> {
        let LoadOptions {
            duration,
            rounds,
            rate,
            rtt,
            ..
        } = &self.load;
        let as_it_comes = duration.is_none() && rounds.is_none() && rate.is_none() && rtt.is_none();
        self.time_limit.or((as_it_comes
            && self.stack.peer.is_empty()
            && self.has_default_workloads())
        .then_some(DEFAULT_RUN))
    }

    fn has_default_workloads(&self) -> bool {
        let LoadOptions {
            handshakes,
            http,
            find_knee,
            ..
        } = &self.load;
        self.urls.url.is_empty()
            && !find_knee
            && handshakes.is_empty()
            && http.is_empty()
            && self.stack.answers.is_empty()
    }

    /// Every combination of the workload flags. With none of them, a set that covers the ground.
    pub fn workloads(&self) -> Vec<Workload> {
        let LoadOptions {
            handshakes, http, ..
        } = &self.load;
        let own_stack = self.urls.url.is_empty();
        if self.has_default_workloads() {
            let set = [
                (Answer::Typical, Http::One, Handshake::Kept),
                (Answer::Typical, Http::Two, Handshake::Kept),
                (Answer::Small, Http::One, Handshake::Kept),
                (Answer::Large, Http::One, Handshake::Kept),
                (Answer::Small, Http::One, Handshake::Resumed),
                (Answer::Small, Http::One, Handshake::Full),
            ];
            return set
                .map(|(answer, http, handshake)| Workload {
                    answer: Some(answer),
                    http,
                    handshake,
                })
                .into();
        }
        let mut all = Vec::new();
        for answer in chosen(&self.stack.answers, &[Answer::Typical]) {
            for http in chosen(http, &[Http::One]) {
                for handshake in chosen(handshakes, &[Handshake::Kept]) {
                    all.push(Workload {
                        answer: own_stack.then_some(answer),
                        http,
                        handshake,
                    });
                }
            }
        }
        all
    }
}

impl StackOptions {
    pub fn modes(&self) -> Vec<Mode> {
        chosen(&self.modes, clap::ValueEnum::value_variants())
    }
}

impl LoadOptions {
    pub fn policy(&self) -> Policy {
        Policy {
            key_exchange: self.key_exchange.into_iter().collect(),
            ..Policy::default()
        }
    }

    pub fn round_trips(&self) -> RoundTrips {
        self.rtt.unwrap_or_default()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(10))
    }

    pub fn connections(&self) -> usize {
        self.connections
            .unwrap_or(if self.find_knee { 128 } else { 16 })
    }

    pub(crate) fn shape(
        &self,
        Workload {
            http, handshake, ..
        }: Workload,
    ) -> Shape {
        Shape {
            http,
            handshake,
            connections: self.connections(),
            streams: self.streams.unwrap_or(1),
            timeout: self.timeout(),
        }
    }

    /// Many short turns follow a drifting machine best, but each must hold several requests.
    fn shortest_turn(&self) -> Duration {
        let ten_requests = self
            .rate
            .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(10.0 / rate));
        Duration::from_millis(100)
            .max(self.round_trips().0.iter().sum::<Duration>() * 5)
            .max(ten_requests)
    }

    pub fn rounds(&self) -> usize {
        let fitting =
            |total: Duration| (total.as_nanos() / self.shortest_turn().as_nanos()) as usize;
        match (self.rounds, self.duration) {
            _ if self.find_knee => 1,
            (Some(rounds), _) => rounds,
            (None, Some(total)) => fitting(total).clamp(5, 20),
            (None, None) => fitting(Duration::from_secs(2)).clamp(10, 20),
        }
    }

    /// The timed part of one turn, or of one step towards the knee.
    pub fn turn(&self) -> Duration {
        let usual =
            Duration::from_millis(if self.find_knee { 500 } else { 2000 }) / self.rounds() as u32;
        self.duration
            .map_or(usual.max(self.shortest_turn()), |total| {
                total / self.rounds() as u32
            })
    }

    pub(crate) fn pace(&self) -> Pace {
        self.rate.map_or(Pace::Closed(self.turn()), |rate| {
            Pace::Open(self.turn(), rate)
        })
    }
}

/// The given values once each, or else the default ones.
fn chosen<T: Copy + PartialEq>(given: &[T], default: &[T]) -> Vec<T> {
    let values = if given.is_empty() { default } else { given };
    values
        .iter()
        .enumerate()
        .filter(|(place, value)| !values[..*place].contains(value))
        .map(|(_, value)| *value)
        .collect()
}
