//! An autoscaler that follows a Prometheus query.

mod args;
mod command;
mod decision;
mod prometheus;
mod schedule;
mod state;

use std::time::{Duration, Instant};

use anyhow::Result;
use time::OffsetDateTime;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

pub use args::Args;
use command::Command;
use decision::{Decision, Load, Scaler};
use prometheus::{NoReading, Prometheus, Reading};
use schedule::Window;
use state::StateFile;

const UNKNOWN_COUNT: &str = "any number of copies may be running; set --running to say how many";

pub struct Autoscaler {
    prometheus: Prometheus,
    schedule: Vec<Window>,
    scaler: Scaler,
    command: Command,
    state: StateFile,
    interval: Duration,
    dry_run: bool,
    has_read: bool,
}

impl Autoscaler {
    /// Checks everything that can be checked without Prometheus.
    pub fn new(args: Args) -> Result<Self> {
        let rules = args.rules()?;
        let prometheus = Prometheus::new(&args.prometheus)?;
        let command = Command::new(&args.command, args.command_timeout)?;
        let state = match &args.state {
            Some(path) => StateFile::at(path)?,
            None => StateFile::for_command(&args.command)?,
        };
        if !args.dry_run {
            command.check_exists()?;
            state.check_writable()?;
        }
        Ok(Self {
            prometheus,
            schedule: args.schedule,
            scaler: Scaler::new(rules, state.load()?.or(args.running)),
            command,
            state,
            interval: args.interval,
            dry_run: args.dry_run,
            has_read: false,
        })
    }

    /// Runs until SIGTERM or SIGINT, and finishes the round in progress first.
    pub async fn run(mut self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        loop {
            self.round().await?;
            tokio::select! {
                () = tokio::time::sleep(self.interval) => {}
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
            }
        }
    }

    async fn round(&mut self) -> Result<()> {
        let reading = match self.prometheus.read().await {
            // A bad query is fatal only at the start. Later it may recover, and the schedule applies.
            Err(NoReading::BadQuery(error)) if !self.has_read => return Err(service::usage(error)),
            reading => reading,
        };
        self.has_read |= reading.is_ok();

        let load = match &reading {
            Ok(Reading { load, doubt: None }) => Load::Exactly(*load),
            Ok(Reading { load, .. }) => Load::AtLeast(*load),
            Err(_) => Load::Unknown,
        };
        let scheduled = schedule::minimum(&self.schedule, OffsetDateTime::now_utc());
        let decision = self.scaler.decide(load, scheduled, Instant::now());
        let outcome = self.apply(decision).await;

        let no_reading = reading.as_ref().err().map(ToString::to_string);
        let reading = reading.ok();
        let load = reading.as_ref().map(|reading| reading.load);
        let unknown_count = (!self.scaler.knows_count()).then(|| UNKNOWN_COUNT.to_owned());
        let doubt = reading.and_then(|reading| reading.doubt).or(unknown_count);
        let failure = outcome.err().map(|error| format!("{error:#}"));
        macro_rules! log_round {
            ($level:ident) => {
                $level!(
                    load,
                    wanted = decision.wanted,
                    copies = decision.copies,
                    action = decision.action.name(),
                    scheduled,
                    dry_run = self.dry_run.then_some(true),
                    no_reading,
                    doubt,
                    error = failure,
                    "round"
                )
            };
        }
        match (&failure, no_reading.as_ref().or(doubt.as_ref())) {
            (Some(_), _) => log_round!(error),
            (None, Some(_)) => log_round!(warn),
            (None, None) => log_round!(info),
        }
        Ok(())
    }

    async fn apply(&mut self, decision: Decision) -> Result<()> {
        if !decision.action.runs_command() {
            return Ok(());
        }
        if self.dry_run {
            self.scaler.applied();
            return Ok(());
        }
        // Saved first, since a command that is cut short may already have started copies. A full
        // disk must not stop the command from running.
        let saved = self.state.save(decision.copies);
        self.command.run(decision.copies).await?;
        saved?;
        self.scaler.applied();
        Ok(())
    }
}
