//! A whole benchmark: starts the candidates, runs their trials, and builds the report.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::affinity;
use crate::candidate::{Candidate, Candidates};
use crate::delay::DelayRelay;
use crate::load::{LoadModel, RequestSet};
use crate::options::Options;
use crate::procfs::{self, BackgroundCpu};
use crate::report::{self, Measure, Measurement, Report, Settings, StackSettings};
use crate::stack::{Catalogue, Stack};
use crate::trial::Trial;
use crate::worker::Worker;
use crate::workload::{Workload, name};
use crate::{capacity, compare, conclusion, export, urls, warnings};

/// Before each workload and each round, the load pauses to sample the background CPU use.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_millis(20);
const MIN_ROUNDS: usize = 2;
const FIRST_SEARCH_RATE: f64 = 100.0;

/// Candidates that are ready for load.
pub struct Bench {
    options: Options,
    candidates: Candidates,
    workers: Vec<Worker>,
    _relay: DelayRelay,
    /// None with URLs.
    pub stack: Option<Stack>,
}

impl Bench {
    /// Checks the URLs, or starts a stack that serves `catalogue` or else a generated one.
    pub async fn start(options: Options, catalogue: Option<Catalogue>) -> Result<Self> {
        options.validate().map_err(service::usage)?;
        raise_nofile_limit()?;
        let relay = DelayRelay::start(options.load.round_trips())?;
        let mut stack = None;
        let candidates = if options.has_own_stack() {
            let stack = stack.insert(Stack::prepare(&options, &relay, catalogue)?);
            stack.start_candidates().await?
        } else {
            urls::candidates(&options, &relay).await?
        };
        let affinity = options.affinity()?;
        let workers = (0..options.load_threads())
            .map(|_| affinity::with_cpus(&affinity.load_generator, || Worker::start("load")))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            options,
            candidates,
            workers,
            _relay: relay,
            stack,
        })
    }

    pub async fn measure(&mut self) -> Result<Report> {
        let workloads = self.options.workloads();
        let mut report = self.empty_report();
        let mut run = Run {
            progress: progress(
                workloads.len() * self.options.load.rounds() * self.candidates.all.len(),
            )?,
            background: BackgroundCpu::default(),
            options: &self.options,
            candidates: &self.candidates,
            workers: &self.workers,
            stack: self.stack.as_mut(),
        };
        let started = Instant::now();
        for (number, &workload) in (1..).zip(&workloads) {
            let deadline = self
                .options
                .time_limit()
                .map(|limit| started + limit * number / workloads.len() as u32);
            run.background.sample(FIRST_PAUSE).await;
            if self.options.load.find_capacity {
                run.find_capacities(workload, &mut report).await?;
            } else {
                run.rounds(workload, deadline, &mut report).await?;
            }
        }
        report.machine_busy = run.background.busy_share();
        report.warnings.extend(warnings::about(&report, &workloads));
        report.conclusion = conclusion::of(&report);
        Ok(report)
    }

    fn empty_report(&self) -> Report {
        let load = &self.options.load;
        let stack_options = &self.options.stack;
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        let mut rtt_ms = load.round_trips().0.map(milliseconds);
        let hops = self
            .stack
            .as_ref()
            .map_or(1, |stack| 2 + usize::from(stack.redis.is_some()));
        rtt_ms[hops..].fill(0.0);
        let settings = Settings {
            connections: load.connections(),
            streams: load.streams.unwrap_or(1),
            rate: load.rate,
            trial_ms: milliseconds(load.trial_duration()),
            rounds: load.rounds(),
            rtt_ms,
            timeout_ms: milliseconds(load.timeout()),
            load_threads: self.workers.len(),
            cores_at: load.cores_at.unwrap_or(10_000.0),
            key_exchange: load.key_exchange.as_ref().map(name),
            stack: self.stack.as_ref().map(|stack| StackSettings {
                store: stack.store.clone(),
                key_type: name(&stack_options.key_type),
                client_certs: stack_options.client_certs,
                cache_size: stack_options.cache_size.clone(),
                warm_connections: stack_options.warm_connections,
                threads: self.options.server_threads(),
                cpus: stack.affinity.clone(),
            }),
            sources: self
                .options
                .labelled()
                .map(|named| (named.label.clone(), named.value.clone()))
                .collect(),
        };
        Report {
            format: report::FORMAT,
            everyhop: env!("CARGO_PKG_VERSION"),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            hardware: procfs::hardware(),
            settings,
            warnings: self.candidates.warnings.clone(),
            ..Report::default()
        }
    }
}

struct Run<'a> {
    options: &'a Options,
    candidates: &'a Candidates,
    workers: &'a [Worker],
    stack: Option<&'a mut Stack>,
    background: BackgroundCpu,
    progress: ProgressBar,
}

impl Run<'_> {
    /// In each round, every candidate has one trial, in a new order.
    async fn rounds(
        &mut self,
        workload: Workload,
        deadline: Option<Instant>,
        report: &mut Report,
    ) -> Result<()> {
        let all = &self.candidates.all;
        let mut trials: Vec<(Trial, Vec<_>)> = all.iter().map(|_| Default::default()).collect();
        let mut order: Vec<usize> = (0..all.len()).collect();
        self.progress.set_message(workload.to_string());
        let started = Instant::now();
        let planned = self.options.load.rounds();
        let rate = self.options.load.rate;

        for done in 0..planned {
            if done >= MIN_ROUNDS
                && deadline.is_some_and(|deadline| {
                    Instant::now() + started.elapsed() / done as u32 > deadline
                })
            {
                report.warnings.push(format!(
                    "{workload}: there was time for only {done} of {planned} rounds."
                ));
                self.progress.inc(((planned - done) * all.len()) as u64);
                break;
            }
            self.background.sample(PAUSE).await;
            fastrand::shuffle(&mut order);
            for &index in &order {
                let candidate = &all[index];
                if let Some(requests) = candidate.requests(workload) {
                    let trial = self.trial(candidate, requests, workload, rate).await?;
                    let (total, rounds) = &mut trials[index];
                    rounds.push(trial.stats());
                    total.add(trial);
                }
                self.progress.inc(1);
            }
        }

        let result = |((total, rounds), candidate): ((Trial, Vec<_>), _)| {
            (!rounds.is_empty()).then(|| total.into_measurement(candidate, workload, rounds))
        };
        let mut results: Vec<Option<Measurement>> =
            trials.into_iter().zip(all).map(result).collect();
        let pair =
            |&(one, other): &(usize, usize)| results[one].as_ref().zip(results[other].as_ref());
        // In an open loop, the rate is a setting and not a result.
        let mut measures = Measure::ALL.to_vec();
        measures.retain(|measure| *measure != Measure::RequestsPerSecond || rate.is_none());
        let control = self.candidates.control;
        let pairs: Vec<_> = self.candidates.pairs.iter().filter_map(pair).collect();
        let comparisons = compare::compare(&pairs, control.as_ref().and_then(pair), &measures);
        report.comparisons.extend(comparisons);
        report
            .controls
            .extend(control.and_then(|(copy, _)| results[copy].take()));
        report.results.extend(results.into_iter().flatten());
        Ok(())
    }

    async fn find_capacities(&mut self, workload: Workload, report: &mut Report) -> Result<()> {
        let load = &self.options.load;
        for candidate in &self.candidates.all {
            if let Some(requests) = candidate.requests(workload) {
                let mut search = capacity::Search::from(load.rate.unwrap_or(FIRST_SEARCH_RATE));
                while let Some(rate) = search.next_rate() {
                    let message = format!("{}: {} a second", candidate.label, export::number(rate));
                    self.progress.set_message(message);

                    let trial = self
                        .trial(candidate, requests, workload, Some(rate))
                        .await?;
                    search.record(rate, trial.stats());
                }
                report.capacities.push(search.finish(
                    candidate.label.clone(),
                    workload.to_string(),
                    load.config(workload).concurrency(),
                ));
            }
            self.progress.inc(1);
        }
        Ok(())
    }

    async fn trial(
        &mut self,
        candidate: &Candidate,
        requests: &RequestSet,
        workload: Workload,
        rate: Option<f64>,
    ) -> Result<Trial> {
        let length = self.options.load.trial_duration();
        let model = LoadModel { length, rate };
        let config = self.options.load.config(workload);
        let trial = Trial::run(self.workers, candidate, requests, config, model).await;
        // A server that has died explains a failed trial better than the trial's own error.
        self.stack.as_mut().map_or(Ok(()), |stack| stack.check())?;
        trial
    }
}

/// Drawn on standard error, and only if that is a terminal.
fn progress(trials: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%, {eta} left  {wide_msg}")?;
    Ok(ProgressBar::new(trials as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear))
}

/// The usual soft limit is too low for thousands of connections. Children inherit the new one.
fn raise_nofile_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = maximum.or(current);
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
        .context("cannot raise the limit on open files")
}
