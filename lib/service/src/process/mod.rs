//! A server's process: load, bind, serve, reload, and drain.
//!
//! The main thread has the control work: signals, health checks, the admin endpoint and the control
//! socket. Each worker thread has a runtime of its own, and a connection never leaves its worker.

mod handover;
pub mod job;
mod listeners;
mod load;
mod replace;
mod running;
mod workers;

pub use workers::local_runtime;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use certs::CertLoader;

use crate::server::Server;
use crate::settings::Flags;
use crate::telemetry::log;
use crate::usage::usage;
use running::{Running, Signals};

/// Runs a server until it has drained.
pub fn run<S: Server>(flags: Flags<S::Args>) -> Result<ExitCode> {
    // This edits the environment, so it comes before any other thread.
    let inherited = replace::inherited_sockets();
    let runtime = workers::local_runtime()?;
    // By default these signals kill a process, and a load can take seconds.
    let reload_signals = runtime.block_on(async { running::reload_signals() })?;

    let mut certs = CertLoader::default();
    let loaded = load::load::<S>(&flags, &mut certs, None).map_err(usage)?;
    let statsd = loaded.process.statsd_address().map_err(usage)?;
    if loaded.process.check {
        log::flush();
        if !certs.faults.is_empty() {
            return Err(usage(anyhow!(
                Vec::from_iter(certs.faults).join("\nerror: ")
            )));
        }
        writeln!(io::stdout(), "The {} configuration is valid.", S::ROLE)?;
        return Ok(ExitCode::SUCCESS);
    }

    let result = runtime.block_on(async {
        let signals = Signals::new(reload_signals)?;
        let running = Running::start(flags, loaded, certs, inherited, statsd).await?;
        running.serve(signals).await;
        Ok(ExitCode::SUCCESS)
    });
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    log::flush();
    result
}
