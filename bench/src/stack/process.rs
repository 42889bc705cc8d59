//! A child process of the stack, and its log.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::reaper::Janitor;
use crate::affinity;

const START_UP: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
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
        program: impl AsRef<OsStr>,
        arguments: &[impl AsRef<OsStr>],
        cpus: &[usize],
        janitor: &Janitor,
    ) -> Result<Self> {
        let (file, log): (File, _) = tempfile::Builder::new()
            .suffix(".log")
            .tempfile_in(&janitor.folder)?
            .keep()?;
        let mut command = Command::new(&program);
        // The servers would read these as settings, which the report would then misstate.
        for (variable, _) in std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"EVERYHOP_"))
        {
            command.env_remove(variable);
        }
        command
            .args(arguments)
            .process_group(janitor.process_group())
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        let child = affinity::on(cpus, || command.spawn())
            .with_context(|| format!("cannot run {:?} for {name}", program.as_ref()))?;
        Ok(Self {
            name: name.into(),
            child,
            log,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended ({status}){}", self.name, self.last_words()),
            None => Ok(()),
        }
    }

    /// For a job that ends by itself.
    pub async fn finish(mut self) -> Result<()> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                ensure!(
                    status.success(),
                    "{} failed{}",
                    self.name,
                    self.last_words()
                );
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Asks `probe`, which is given the log so far, until it has an answer.
    pub async fn until<T>(
        &mut self,
        what: &str,
        probe: impl AsyncFn(&str) -> Option<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + START_UP;
        loop {
            if let Some(answer) = probe(&self.log()).await {
                return Ok(answer);
            }
            self.check()?;
            ensure!(
                Instant::now() < deadline,
                "{} did not {what} within {START_UP:?}{}",
                self.name,
                self.last_words()
            );
            tokio::time::sleep(POLL).await;
        }
    }

    pub async fn listening(&mut self) -> Result<Listening> {
        #[derive(Deserialize)]
        struct Line {
            message: String,
            listener: String,
            address: SocketAddr,
        }
        self.until("listen", async |log| {
            let address = |admin: bool| {
                let mut lines = log
                    .lines()
                    .filter_map(|line| serde_json::from_str::<Line>(line).ok());
                Some(
                    lines
                        .find(|line| {
                            line.message == "listening" && (line.listener == "admin") == admin
                        })?
                        .address,
                )
            };
            Some(Listening {
                address: address(false)?,
                admin: address(true)?,
            })
        })
        .await
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    fn last_words(&self) -> String {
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
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// For a program that cannot pick a port and say which.
pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}
