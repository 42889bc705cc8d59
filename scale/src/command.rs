//! The user's command that sets the number of copies.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

const PLACEHOLDER: &str = "{n}";

pub struct Command {
    program: String,
    arguments: Vec<String>,
    timeout: Duration,
}

impl Command {
    pub fn new(words: &[String], timeout: Duration) -> Result<Self> {
        let Some((program, arguments)) = words.split_first() else {
            bail!("name the command that sets the number of copies after `--`");
        };
        ensure!(
            arguments.iter().any(|word| word.contains(PLACEHOLDER)),
            "no argument of {program:?} contains {PLACEHOLDER}, so it would never learn the number of \
             copies; the command runs through no shell, so write each argument as its own word, \
             as in `-- set-copies {PLACEHOLDER}`"
        );
        Ok(Self {
            program: program.clone(),
            arguments: arguments.to_vec(),
            timeout,
        })
    }

    /// Fails now rather than at the first rise in load.
    pub fn check_exists(&self) -> Result<()> {
        let program = &self.program;
        which::which(program)
            .with_context(|| format!("{program:?} is not an executable file, nor one on PATH"))?;
        Ok(())
    }

    /// Its output goes to our stdout, which leaves stderr to the log.
    pub async fn run(&self, copies: u32) -> Result<()> {
        let Self {
            program, timeout, ..
        } = self;
        let copies = copies.to_string();
        let arguments = self.arguments.iter();
        let mut child = tokio::process::Command::new(program)
            .args(arguments.map(|word| word.replace(PLACEHOLDER, &copies)))
            .stdin(Stdio::null())
            .stderr(io::stdout())
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {program}"))?;
        let Ok(status) = tokio::time::timeout(*timeout, child.wait()).await else {
            // A child of the command could otherwise undo a later count.
            if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                kill_process_group(group, Signal::KILL)
                    .with_context(|| format!("{program} timed out, and cannot be killed"))?;
            }
            child.wait().await?;
            bail!(
                "{program} was killed after {timeout:?}; raise --command-timeout if it needs more"
            );
        };
        let status = status?;
        ensure!(status.success(), "{program} failed with {status}");
        Ok(())
    }
}
