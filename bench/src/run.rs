//! A whole benchmark: line the contenders up, give each its turns, and report.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::affinity;
use crate::candidate::{Contender, LineUp};
use crate::delay::Network;
use crate::load::{Pace, Script};
use crate::options::Options;
use crate::procfs::{self, Background};
use crate::report::{self, Cell, Measure, Report, Settings, StackSettings};
use crate::stack::{self, Catalogue, Stack};
use crate::trial::Turn;
use crate::worker::Worker;
use crate::workload::{Workload, name};
use crate::{capacity, compare, conclusion, export, urls, warnings};

/// Before each workload and each round, the load holds still to see what else the machine does.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_millis(20);
const FEWEST_ROUNDS: usize = 2;
const FIRST_KNEE_RATE: f64 = 100.0;

/// Contenders that are ready for load.
pub struct Bench {
    options: Options,
    line_up: LineUp,
    workers: Vec<Worker>,
    _network: Network,
    /// None with URLs.
    pub stack: Option<Stack>,
}

impl Bench {
    /// Checks the URLs, or starts a stack that serves `catalogue` or else a generated one.
    pub async fn start(options: Options, catalogue: Option<Catalogue>) -> Result<Self> {
        options.validate().map_err(service::usage)?;
        allow_descriptors()?;
        let network = Network::start()?;
        let placement = options.affinity()?;
        let (stack, line_up) = if options.urls.url.is_empty() {
            let (stack, line_up) =
                stack::candidates::start(&options, &placement, catalogue, &network).await?;
            (Some(stack), line_up)
        } else {
            (None, urls::line_up(&options, &network).await?)
        };
        let workers = (0..options.load_threads())
            .map(|_| affinity::on(&placement.load_generator, || Worker::start("load")))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            options,
            line_up,
            workers,
            _network: network,
            stack,
        })
    }

    pub async fn measure(&mut self) -> Result<Report> {
        let workloads = self.options.workloads();
        let mut report = self.blank_report();
        let mut run = Run {
            progress: progress(
                workloads.len() * self.options.load.rounds() * self.line_up.contenders.len(),
            )?,
            background: Background::default(),
            options: &self.options,
            line_up: &self.line_up,
            workers: &self.workers,
            stack: self.stack.as_mut(),
        };
        let started = Instant::now();
        for (number, &workload) in (1..).zip(&workloads) {
            let deadline = self
                .options
                .time_limit()
                .map(|limit| started + limit * number / workloads.len() as u32);
            run.background.watch(FIRST_PAUSE).await;
            if self.options.load.find_knee {
                run.find_knees(workload, &mut report).await?;
            } else {
                run.rounds(workload, deadline, &mut report).await?;
            }
        }
        report.machine_busy = run.background.busy_share();
        report.warnings.extend(warnings::about(&report, &workloads));
        report.conclusion = conclusion::of(&report);
        Ok(report)
    }

    fn blank_report(&self) -> Report {
        let Options {
            load,
            stack: levers,
            ..
        } = &self.options;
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
            turn_ms: milliseconds(load.turn()),
            rounds: load.rounds(),
            rtt_ms,
            timeout_ms: milliseconds(load.timeout()),
            load_threads: self.workers.len(),
            cores_at: load.cores_at.unwrap_or(10_000.0),
            key_exchange: load.key_exchange.as_ref().map(name),
            stack: self.stack.as_ref().map(|stack| StackSettings {
                store: stack.store.clone(),
                key_type: name(&levers.key_type),
                client_certs: levers.client_certs,
                cache_size: levers.cache_size.clone(),
                warm_connections: levers.warm_connections,
                threads: self.options.server_threads(),
                cpus: stack.placement.clone(),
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
            results: Vec::new(),
            controls: Vec::new(),
            comparisons: Vec::new(),
            knees: Vec::new(),
            machine_busy: None,
            warnings: self.line_up.caveats.clone(),
            conclusion: String::new(),
        }
    }
}

struct Run<'a> {
    options: &'a Options,
    line_up: &'a LineUp,
    workers: &'a [Worker],
    stack: Option<&'a mut Stack>,
    background: Background,
    progress: ProgressBar,
}

impl Run<'_> {
    /// In each round, every contender takes one turn, in a new order.
    async fn rounds(
        &mut self,
        workload: Workload,
        deadline: Option<Instant>,
        report: &mut Report,
    ) -> Result<()> {
        let LineUp {
            contenders,
            pairs,
            control,
            ..
        } = self.line_up;
        let mut records: Vec<(Turn, Vec<_>)> =
            contenders.iter().map(|_| Default::default()).collect();
        let mut order: Vec<usize> = (0..contenders.len()).collect();
        self.progress.set_message(workload.to_string());
        let (started, planned) = (Instant::now(), self.options.load.rounds());
        for done in 0..planned {
            if done >= FEWEST_ROUNDS
                && deadline.is_some_and(|deadline| {
                    Instant::now() + started.elapsed() / done as u32 > deadline
                })
            {
                report.warnings.push(format!(
                    "{workload}: there was time for only {done} of {planned} rounds."
                ));
                self.progress
                    .inc(((planned - done) * contenders.len()) as u64);
                break;
            }
            self.background.watch(PAUSE).await;
            fastrand::shuffle(&mut order);
            for &place in &order {
                if let Some(script) = contenders[place].script(workload) {
                    let turn = self
                        .turn(
                            &contenders[place],
                            script,
                            workload,
                            self.options.load.pace(),
                        )
                        .await?;
                    let (total, rounds) = &mut records[place];
                    rounds.push(turn.figures());
                    total.add(turn);
                }
                self.progress.inc(1);
            }
        }

        let cell = |((total, rounds), contender): ((Turn, Vec<_>), _)| {
            (!rounds.is_empty()).then(|| total.into_cell(contender, workload, rounds))
        };
        let mut cells: Vec<Option<Cell>> = records.into_iter().zip(contenders).map(cell).collect();
        let pair = |&(one, other): &(usize, usize)| cells[one].as_ref().zip(cells[other].as_ref());
        // In an open loop, the rate is a setting and not a result.
        let measures = Measure::ALL.into_iter().filter(|measure| {
            *measure != Measure::RequestsPerSecond || self.options.load.rate.is_none()
        });
        let pairs: Vec<_> = pairs.iter().filter_map(pair).collect();
        report.comparisons.extend(compare::compare(
            &pairs,
            control.as_ref().and_then(pair),
            &measures.collect::<Vec<_>>(),
        ));
        report
            .controls
            .extend(control.and_then(|(copy, _)| cells[copy].take()));
        report.results.extend(cells.into_iter().flatten());
        Ok(())
    }

    async fn find_knees(&mut self, workload: Workload, report: &mut Report) -> Result<()> {
        let load = &self.options.load;
        for contender in &self.line_up.contenders {
            if let Some(script) = contender.script(workload) {
                let mut search = capacity::Search::from(load.rate.unwrap_or(FIRST_KNEE_RATE));
                while let Some(rate) = search.next_rate() {
                    self.progress.set_message(format!(
                        "{}: {} a second",
                        contender.label,
                        export::number(rate)
                    ));
                    let turn = self
                        .turn(contender, script, workload, Pace::Open(load.turn(), rate))
                        .await?;
                    search.record(rate, turn.figures());
                }
                report.knees.push(search.finish(
                    contender.label.clone(),
                    workload.to_string(),
                    load.shape(workload).lanes(),
                ));
            }
            self.progress.inc(1);
        }
        Ok(())
    }

    async fn turn(
        &mut self,
        contender: &Contender,
        script: &Script,
        workload: Workload,
        pace: Pace,
    ) -> Result<Turn> {
        let turn = Turn::take(
            self.workers,
            contender,
            script,
            self.options.load.shape(workload),
            pace,
        )
        .await;
        // A server that has died explains a failed turn better than the turn itself can.
        self.stack.as_mut().map_or(Ok(()), |stack| stack.check())?;
        turn
    }
}

/// Drawn on standard error, and only if that is a terminal.
fn progress(turns: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%, {eta} left  {wide_msg}")?;
    Ok(ProgressBar::new(turns as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear))
}

/// The usual soft limit is too low for thousands of connections. Children inherit the new one.
fn allow_descriptors() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum.or(current),
            maximum,
        },
    )
    .context("cannot raise the limit on open files")
}
