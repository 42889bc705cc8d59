//! Asks a server over its control socket, and also each process that it has replaced and that
//! still drains.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::protocol::{Answer, Connection, Reply, Request, Selector, TargetState, handover_path};
use crate::status::Status;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than a successor may take to start.
const TIMEOUT: Duration = Duration::from_secs(40);
/// A process closes its socket a moment before it exits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Controller {
    pub path: PathBuf,
}

struct Answers {
    current: Answer,
    replaced: Vec<(u32, Answer)>,
    /// A replaced process that still runs, and has no socket.
    unreachable: Option<u32>,
}

impl Controller {
    pub fn status(&self) -> Result<Status> {
        let answers = self.ask_all(&Request::Status)?;
        let Answer::Status(mut status) = answers.current else {
            return Err(failure(answers.current));
        };
        let pids = answers.replaced.iter().map(|(pid, _)| *pid);
        status.replaced_pids = pids.chain(answers.unreachable).collect();
        Ok(*status)
    }

    /// Oldest first.
    pub fn connections(&self, selector: Selector) -> Result<Vec<Connection>> {
        self.gather_connections(&Request::Connections(selector))
    }

    /// Returns the connections that it has closed.
    pub fn kill(&self, selector: Selector) -> Result<Vec<Connection>> {
        self.gather_connections(&Request::Kill(selector))
    }

    pub fn drain(&self, target: &str) -> Result<TargetState> {
        total(self.ask_all(&Request::Drain(normalize(target)))?)
    }

    pub fn resume(&self, target: &str) -> Result<TargetState> {
        total(self.ask_all(&Request::Resume(normalize(target)))?)
    }

    /// Returns once no process has a connection to the drained target.
    pub fn wait_until_drained(
        &self,
        target: &str,
        timeout: Option<Duration>,
    ) -> Result<TargetState> {
        let began = Instant::now();
        loop {
            let answers = self.ask_all(&Request::Target(normalize(target)))?;
            let unreachable = answers.unreachable;
            let state = total(answers)?;
            let left = match (state.open_connections, unreachable) {
                (0, None) => None,
                (0, Some(pid)) => Some(format!("the replaced process {pid} still runs")),
                (open, _) => Some(format!("{open} of its connections are still open")),
            };
            let Some(left) = left else { return Ok(state) };
            ensure!(state.drained, "{target} was resumed, and {left}");
            ensure!(
                timeout.is_none_or(|timeout| began.elapsed() < timeout),
                "{target} stays drained, but {left}; `ctl connections` lists them, and `ctl kill` ends them"
            );
            sleep(POLL_INTERVAL);
        }
    }

    fn gather_connections(&self, request: &Request) -> Result<Vec<Connection>> {
        let answers = self.ask_all(request)?;
        let mut all = Vec::new();
        let replaced = answers.replaced.into_iter().map(|(_, answer)| answer);
        for answer in replaced.chain([answers.current]) {
            match answer {
                Answer::Connections(connections) => all.extend(connections),
                other => return Err(failure(other)),
            }
        }
        if let Some(pid) = answers.unreachable.filter(|pid| !self.wait_for_exit(*pid)) {
            bail!(
                "the replaced process {pid} still drains and has no control socket, so its \
                 connections were left out; wait for it, or end them with `kill -TERM {pid}`"
            );
        }
        Ok(all)
    }

    fn wait_for_exit(&self, pid: u32) -> bool {
        let began = Instant::now();
        while began.elapsed() < EXIT_TIMEOUT {
            let reply = self.ask_current(&Request::Target(String::new()));
            if reply.is_ok_and(|reply| reply.predecessor != Some(pid)) {
                return true;
            }
            sleep(POLL_INTERVAL);
        }
        false
    }

    fn ask_all(&self, request: &Request) -> Result<Answers> {
        let current = self.ask_current(request)?;
        let mut replaced = Vec::new();
        for pid in self.handover_pids().filter(|pid| *pid != current.pid) {
            match ask(&handover_path(&self.path, pid), request) {
                Ok(reply) => replaced.push((pid, reply.answer)),
                Err(error) if has_exited(&error) => {}
                Err(error) => bail!("the replaced process {pid} does not answer: {error}"),
            }
        }
        let has_answered = |pid: &u32| replaced.iter().any(|(other, _)| other == pid);
        Ok(Answers {
            unreachable: current.predecessor.filter(|pid| !has_answered(pid)),
            current: current.answer,
            replaced,
        })
    }

    fn ask_current(&self, request: &Request) -> Result<Reply> {
        let began = Instant::now();
        loop {
            let reply = ask(&self.path, request).map_err(|error| explain(&self.path, &error))?;
            if !matches!(reply.answer, Answer::Replacing) || began.elapsed() > TIMEOUT {
                return Ok(reply);
            }
            sleep(POLL_INTERVAL);
        }
    }

    fn handover_pids(&self) -> impl Iterator<Item = u32> {
        let folder = (self.path.parent()).filter(|it| !it.as_os_str().is_empty());
        let files = fs::read_dir(folder.unwrap_or(".".as_ref()))
            .into_iter()
            .flatten();
        let paths = files.flatten().map(|file| file.path());
        (paths.filter(|path| path.file_stem() == self.path.file_name()))
            .filter_map(|path| path.extension()?.to_str()?.parse().ok())
    }
}

fn ask(path: &Path, request: &Request) -> io::Result<Reply> {
    let mut stream = UnixStream::connect(path)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    let mut line = Vec::new();
    BufReader::new(stream).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

fn has_exited(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    [
        NotFound,
        ConnectionRefused,
        ConnectionReset,
        BrokenPipe,
        UnexpectedEof,
    ]
    .contains(&error.kind())
}

fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let cause = match error.kind() {
        ErrorKind::NotFound => {
            "there is no such socket; give the path that the server's --control has"
        }
        ErrorKind::ConnectionRefused => "no server listens there; is it running?",
        ErrorKind::PermissionDenied => {
            "it is its owner's alone; run this as the server's user, or as root"
        }
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "the server did not answer in time",
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
            "it gave no answer that this version knows; is it the server's --control socket?"
        }
        _ => &error.to_string(),
    };
    anyhow!("cannot use {}: {cause}", path.display())
}

/// A target that only a replaced process still has counts too.
fn total(answers: Answers) -> Result<TargetState> {
    let replaced = (answers.replaced.into_iter()).filter_map(|(_, answer)| match answer {
        Answer::Target(state) => Some(state),
        _ => None,
    });
    let replaced = replaced.reduce(add);
    match (answers.current, replaced) {
        (Answer::Target(current), replaced) => Ok(replaced.into_iter().fold(current, add)),
        (current, replaced) => replaced.ok_or_else(|| failure(current)),
    }
}

fn add(one: TargetState, other: TargetState) -> TargetState {
    TargetState {
        drained: one.drained || other.drained,
        open_connections: one.open_connections + other.open_connections,
        ..one
    }
}

fn failure(answer: Answer) -> anyhow::Error {
    match answer {
        Answer::Error(error) => anyhow!(error),
        Answer::Replacing => anyhow!("the server is being replaced; try again"),
        _ => anyhow!("the server's answer does not fit the request; use its own `everyhop ctl`"),
    }
}

/// As the server spells it.
fn normalize(target: &str) -> String {
    match (target.trim(), target.trim().parse::<std::net::SocketAddr>()) {
        (_, Ok(address)) => address.to_string(),
        (path, _) if path.starts_with("unix:") => path.to_owned(),
        (name, _) => name.to_ascii_lowercase(),
    }
}
