//! Cleans up however bench ends, SIGKILL included.
//!
//! The reaper is a child that owns the temporary folder and leads the process group of every
//! other child. It waits for its standard input to close, which happens when its parent
//! dies. Then it removes the folder and kills the group.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpgrp, getpid, kill_current_process_group};

use crate::signals::ShutdownSignals;

pub struct Reaper {
    child: Child,
    pub folder: PathBuf,
}

impl Reaper {
    pub fn spawn() -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["bench", "--reaper"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a child process")?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("no pipe to the child")?)
            .read_line(&mut line)?;
        let reaper = Self {
            child,
            folder: line.trim_end_matches('\n').into(),
        };
        ensure!(
            !line.is_empty(),
            "cannot make a temporary folder; set TMPDIR to one that can be written"
        );
        Ok(reaper)
    }

    pub fn process_group(&self) -> i32 {
        self.child.id() as i32
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.child.wait();
    }
}

/// The reaper process's `main`.
pub fn run() -> Result<()> {
    ensure!(
        getpgrp() == getpid(),
        "the reaper must lead a process group of its own"
    );
    let _ignored = ShutdownSignals::listen()?;
    let private = std::fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new()
        .prefix("everyhop-")
        .permissions(private)
        .tempdir()?;
    writeln!(io::stdout(), "{}", folder.path().display())?;
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    drop(folder);
    Ok(kill_current_process_group(Signal::KILL)?)
}
