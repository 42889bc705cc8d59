//! Catches the signals that end a run, so that it can clean up.

use std::io;

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From `listen` on, SIGINT, SIGTERM and SIGHUP no longer kill the process.
pub struct ShutdownSignals([Signal; 3]);

impl ShutdownSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub async fn wait(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }

    /// Drops `work`, and so whatever it has started, if a signal comes first.
    pub async fn cancel_on_signal<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            () = self.wait() => bail!("interrupted"),
            outcome = work => outcome,
        }
    }
}
