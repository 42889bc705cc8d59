//! The workloads, checks and defaults that depend on several flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use certs::{Files, Identity, Policy, Purpose, Trust, Verifier};

use super::values::Labelled;
use super::{LoadOptions, MAX_CONCURRENCY, Options, StackOptions};
use crate::affinity::{self, Affinity};
use crate::delay::RoundTrips;
use crate::load::{LoadConfig, TlsClient};
use crate::procfs;
use crate::workload::{AnswerSize, Handshake, Http, Mode, Workload, name};

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(110);

impl Options {
    /// What clap cannot check one flag at a time.
    pub fn validate(&self) -> Result<()> {
        let mut labels = Vec::new();
        if self.has_own_stack() {
            labels.extend(self.stack.modes().iter().map(name));
        }
        labels.extend(self.labelled().map(|named| named.label.clone()));
        for (index, label) in labels.iter().enumerate() {
            ensure!(
                !labels[..index].contains(label),
                "two candidates have the label {label:?}; give each its own"
            );
        }
        let workloads = self.workloads();
        let configs = || workloads.iter().map(|workload| self.load.config(*workload));
        ensure!(
            configs().all(|config| config.concurrency() <= MAX_CONCURRENCY),
            "--connections times --streams is over {MAX_CONCURRENCY}"
        );
        ensure!(
            self.load.streams.is_none() || configs().any(|config| config.is_multiplexed()),
            "--streams is for kept-alive HTTP/2; add --http 2"
        );
        let [first_hop, later_hops @ ..] = self.load.round_trips().0;
        ensure!(
            self.has_own_stack()
                || !first_hop.is_zero()
                || later_hops.iter().all(Duration::is_zero),
            "with --url, --rtt can delay only hop 1; the other hops are inside the deployment"
        );
        Ok(())
    }

    pub(crate) fn has_own_stack(&self) -> bool {
        self.urls.url.is_empty()
    }

    pub fn server_threads(&self) -> usize {
        self.threads.unwrap_or(1)
    }

    pub fn load_threads(&self) -> usize {
        let threads = self.threads.filter(|_| !self.has_own_stack());
        let given = self.load.load_threads.or(threads);
        let wanted = given.unwrap_or((procfs::cpus() / 4).max(1));
        wanted.min(self.load.connections())
    }

    pub(crate) fn affinity(&self) -> Result<Affinity> {
        if self.stack.no_pin || !self.has_own_stack() {
            return Ok(Affinity::default());
        }
        let cpus = affinity::allowed()?;
        Ok(Affinity::among(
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
        let load = &self.load;
        let is_default_run = load.duration.is_none()
            && load.rounds.is_none()
            && load.rate.is_none()
            && load.rtt.is_none()
            && self.stack.peer.is_empty()
            && self.has_default_workloads();
        self.time_limit
            .or(is_default_run.then_some(DEFAULT_TIME_LIMIT))
    }

    fn has_default_workloads(&self) -> bool {
        self.has_own_stack()
            && !self.load.find_capacity
            && self.load.handshakes.is_empty()
            && self.load.http.is_empty()
            && self.stack.answers.is_empty()
    }

    /// Every combination of the workload flags. With none of them, a representative set.
    pub fn workloads(&self) -> Vec<Workload> {
        if self.has_default_workloads() {
            let set = [
                (AnswerSize::Typical, Http::One, Handshake::KeepAlive),
                (AnswerSize::Typical, Http::Two, Handshake::KeepAlive),
                (AnswerSize::Small, Http::One, Handshake::KeepAlive),
                (AnswerSize::Large, Http::One, Handshake::KeepAlive),
                (AnswerSize::Small, Http::One, Handshake::Resumed),
                (AnswerSize::Small, Http::One, Handshake::Full),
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
        for answer in distinct_or_default(&self.stack.answers, &[AnswerSize::Typical]) {
            for http in distinct_or_default(&self.load.http, &[Http::One]) {
                for handshake in distinct_or_default(&self.load.handshakes, &[Handshake::KeepAlive])
                {
                    all.push(Workload {
                        answer: self.has_own_stack().then_some(answer),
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
        distinct_or_default(&self.modes, clap::ValueEnum::value_variants())
    }
}

impl LoadOptions {
    /// `identity` is a certificate and its key. No `cas` means the system's.
    pub(crate) fn tls_client(
        &self,
        host: &str,
        cas: &[PathBuf],
        identity: Option<(&Path, &Path)>,
    ) -> Result<TlsClient> {
        let verifier = Verifier::new(&Trust::load(cas, &[])?);
        let load = |(cert, key)| Identity::load(&mut Files::default(), cert, key, Purpose::Client);
        let identity = identity.map(load).transpose()?;
        let policy = Policy {
            key_exchange: self.key_exchange.into_iter().collect(),
            ..Policy::default()
        };
        Ok(TlsClient {
            config: policy.client(verifier.clone(), identity.as_ref())?.into(),
            name: host.to_owned().try_into()?,
            verifier,
        })
    }

    pub fn round_trips(&self) -> RoundTrips {
        self.rtt.unwrap_or_default()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(10))
    }

    pub fn connections(&self) -> usize {
        self.connections
            .unwrap_or(if self.find_capacity { 128 } else { 16 })
    }

    pub(crate) fn config(&self, workload: Workload) -> LoadConfig {
        LoadConfig {
            http: workload.http,
            handshake: workload.handshake,
            connections: self.connections(),
            streams: self.streams.unwrap_or(1),
            timeout: self.timeout(),
        }
    }

    /// Many short trials cancel drift best, but each must last for several requests.
    fn min_trial_duration(&self) -> Duration {
        let ten_requests = self
            .rate
            .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(10.0 / rate));
        Duration::from_millis(100)
            .max(self.round_trips().0.iter().sum::<Duration>() * 5)
            .max(ten_requests)
    }

    pub fn rounds(&self) -> usize {
        let fitting =
            |total: Duration| (total.as_nanos() / self.min_trial_duration().as_nanos()) as usize;
        match (self.rounds, self.duration) {
            _ if self.find_capacity => 1,
            (Some(rounds), _) => rounds,
            (None, Some(total)) => fitting(total).clamp(5, 20),
            (None, None) => fitting(Duration::from_secs(2)).clamp(10, 20),
        }
    }

    /// The timed part of one trial, or of one step of a capacity search.
    pub fn trial_duration(&self) -> Duration {
        let usual = Duration::from_millis(if self.find_capacity { 500 } else { 2000 })
            / self.rounds() as u32;
        self.duration
            .map_or(usual.max(self.min_trial_duration()), |total| {
                total / self.rounds() as u32
            })
    }
}

/// The given values once each, or else the default ones.
fn distinct_or_default<T: Copy + PartialEq>(given: &[T], default: &[T]) -> Vec<T> {
    let values = if given.is_empty() { default } else { given };
    values
        .iter()
        .enumerate()
        .filter(|(index, value)| !values[..*index].contains(value))
        .map(|(_, value)| *value)
        .collect()
}
