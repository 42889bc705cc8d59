//! Replaces the running binary. The new process inherits the listening sockets, in the way of
//! systemd's socket activation, so there is no moment at which a client is refused.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use socket2::Socket;
use tokio::io::AsyncReadExt;

use crate::drained;

/// Tells a process that its standard output leads to the one that it replaces.
const SUCCESSOR: &str = "EVERYHOP_IS_SUCCESSOR";
/// The drained targets, one to a line.
const DRAINED: &str = "EVERYHOP_SUCCESSOR_DRAINED";
const FIRST_DESCRIPTOR: i32 = 3;
const START_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn inherited_sockets() -> Vec<Socket> {
    let mut passed = listenfd::ListenFd::from_env();
    (0..passed.len())
        .filter_map(|at| match passed.take_tcp_listener(at) {
            Ok(listener) => listener.map(Socket::from),
            Err(_) => passed.take_unix_listener(at).ok()?.map(Socket::from),
        })
        .collect()
}

/// Runs this process's command line again, and returns the new process's id once it serves.
pub(super) async fn start_successor(listeners: Vec<Arc<Socket>>) -> Result<u32> {
    let mut args = std::env::args_os();
    let program = args.next().context("the command line is empty")?;
    let mut sockets = Vec::new();
    for (child_fd, socket) in (FIRST_DESCRIPTOR..).zip(listeners) {
        sockets.push(FdMapping {
            parent_fd: socket.try_clone()?.into(),
            child_fd,
        });
    }
    let mut command = std::process::Command::new(&program);
    command
        .args(args)
        .env(SUCCESSOR, "1")
        .env(
            DRAINED,
            Vec::from_iter(drained::names().iter().cloned()).join("\n"),
        )
        .env("LISTEN_FDS", sockets.len().to_string());
    command.stdout(Stdio::piped()).fd_mappings(sockets)?;
    let spawned = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", program.display()))?;

    let mut output = child
        .stdout
        .take()
        .context("the new process has no output")?;
    let fault = match tokio::time::timeout(START_TIMEOUT, output.read_u8()).await {
        Ok(Ok(b'\n')) => {
            let pid = child.id().context("the new process has ended");
            // From here on it must outlive this process.
            std::mem::forget(child);
            return pid;
        }
        Ok(_) => "failed to start; its error is above",
        Err(_) => "was not ready within 30s",
    };
    child.kill().await?;
    bail!("{} {fault}", program.display())
}

pub(super) fn is_successor() -> bool {
    std::env::var_os(SUCCESSOR).is_some()
}

/// Takes over the drained targets of the process that this one replaces, and returns its id.
pub(super) fn inherit_from_predecessor() -> Option<u32> {
    let drained = std::env::var(DRAINED).ok().filter(|_| is_successor());
    drained::names().extend(drained.iter().flat_map(|it| it.lines()).map(String::from));
    is_successor().then(std::os::unix::process::parent_id)
}

pub(super) fn release_predecessor() {
    if is_successor() {
        // If it has gone already, there is nobody to tell.
        let _ = writeln!(std::io::stdout());
    }
}
