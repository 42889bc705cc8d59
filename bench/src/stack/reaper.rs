//! Cleaning up after any end, SIGKILL included.
//!
//! The janitor is a child that owns the temporary folder and leads the process group of every
//! other child. It waits for its standard input to close, which the kernel sees to when its parent
//! dies. Then it removes the folder and kills the group.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpgrp, getpid, kill_current_process_group};

use crate::signals::Interruptions;

pub struct Janitor {
    child: Child,
    pub folder: PathBuf,
}

impl Janitor {
    pub fn hire() -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["bench", "--janitor"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a child process")?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("no pipe to the child")?)
            .read_line(&mut line)?;
        let janitor = Self {
            child,
            folder: line.trim_end_matches('\n').into(),
        };
        ensure!(
            !line.is_empty(),
            "cannot make a temporary folder; set TMPDIR to one that can be written"
        );
        Ok(janitor)
    }

    pub fn process_group(&self) -> i32 {
        self.child.id() as i32
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.child.wait();
    }
}

/// The janitor's own life.
pub fn serve() -> Result<()> {
    ensure!(
        getpgrp() == getpid(),
        "the janitor must lead a process group of its own"
    );
    let _ignored = Interruptions::listen()?;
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
