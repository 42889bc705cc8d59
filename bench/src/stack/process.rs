//! A child process of the stack, and its log.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tempfile::TempPath;

use super::reaper::Reaper;
use crate::affinity;
use crate::procfs::Processes;

const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Process {
    name: String,
    child: Child,
    log: TempPath,
    /// Whether it may have descendants, which then end with it.
    pub forks: bool,
}

/// Where one of everyhop's servers listens.
#[derive(Clone, Copy)]
pub struct Listening {
    pub address: SocketAddr,
    pub admin: SocketAddr,
}

impl Process {
    pub fn start(
        name: &str,
        mut command: Command,
        cpus: &[usize],
        reaper: &Reaper,
    ) -> Result<Self> {
        let (file, log): (File, _) = tempfile::Builder::new()
            .suffix(".log")
            .tempfile_in(&reaper.folder)?
            .into_parts();
        // The servers would read these as settings, which the report would then misstate.
        for (variable, _) in std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"EVERYHOP_"))
        {
            command.env_remove(variable);
        }
        command
            .process_group(reaper.process_group())
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        let child = affinity::with_cpus(cpus, || command.spawn())
            .with_context(|| format!("cannot run {:?} for {name}", command.get_program()))?;
        Ok(Self {
            name: name.into(),
            child,
            log,
            forks: false,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended ({status}){}", self.name, self.log_tail()),
            None => Ok(()),
        }
    }

    /// For a job that ends by itself.
    pub async fn finish(mut self) -> Result<()> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                ensure!(status.success(), "{} failed{}", self.name, self.log_tail());
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Polls `probe` with the log so far, until it returns a value.
    pub async fn wait_until<T>(
        &mut self,
        what: &str,
        probe: impl AsyncFn(&str) -> Option<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        loop {
            if let Some(answer) = probe(&self.log()).await {
                return Ok(answer);
            }
            self.check()?;
            ensure!(
                Instant::now() < deadline,
                "{} did not {what} within {STARTUP_TIMEOUT:?}{}",
                self.name,
                self.log_tail()
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn listening(&mut self) -> Result<Listening> {
        #[derive(Deserialize)]
        struct Line {
            message: String,
            listener: String,
            address: SocketAddr,
        }
        self.wait_until("listen", async |log| {
            let lines = log
                .lines()
                .filter_map(|line| serde_json::from_str::<Line>(line).ok());
            let (admins, others): (Vec<_>, Vec<_>) = lines
                .filter(|line| line.message == "listening")
                .partition(|line| line.listener == "admin");
            Some(Listening {
                address: others.first()?.address,
                admin: admins.first()?.address,
            })
        })
        .await
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(12)..]
            .iter()
            .map(|line| format!("\n  {}", certs::printable(line)))
            .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once it has been waited for, its id may belong to another process.
        if self.forks && matches!(self.child.try_wait(), Ok(None)) {
            // Parents come first, so that none replaces a child that was killed.
            for pid in Processes::Trees(vec![self.id()]).ids() {
                let _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// For a program that cannot pick a port and say which.
pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}
