//! A capture's file or pipe, whose reading can be interrupted.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// Ctrl-C reaches tcpdump too, which then writes out the packets that it has buffered.
const GRACE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// Ends the reading of every input that shares it.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<OnceLock<Instant>>);

pub struct Input {
    pub name: String,
    file: File,
    is_pipe: bool,
    interrupt: Interrupt,
}

impl Interrupt {
    pub fn raise(&self) {
        self.0.get_or_init(Instant::now);
    }

    fn is_due(&self) -> bool {
        self.0.get().is_some_and(|at| at.elapsed() > GRACE)
    }
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path, interrupt: Interrupt) -> Result<Self> {
        let (name, opened) = match path.to_str() {
            Some("-") => (
                "standard input".to_owned(),
                io::stdin().as_fd().try_clone_to_owned(),
            ),
            _ => {
                // Opening a named pipe would otherwise wait for its writer.
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let opened = rustix::fs::open(path, flags, Mode::empty());
                (path.display().to_string(), opened.map_err(io::Error::from))
            }
        };
        let file = File::from(opened.with_context(|| format!("cannot read {name}"))?);
        ensure!(
            !file.is_terminal(),
            "{name} is a terminal; pipe a capture in, as from `tcpdump -w -`"
        );
        Ok(Self {
            name,
            is_pipe: !file.metadata()?.is_file(),
            file,
            interrupt,
        })
    }
}

impl Read for Input {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while !self.interrupt.is_due() {
            match poll(
                &mut [PollFd::new(&self.file, PollFlags::IN)],
                Some(&POLL_INTERVAL),
            ) {
                Ok(0) | Err(Errno::INTR) => {}
                Ok(_) => return self.file.read(into),
                Err(error) => return Err(error.into()),
            }
        }
        // An interrupt is how a live capture ends, but a file has more that was not judged.
        match self.is_pipe {
            true => Ok(0),
            false => Err(io::Error::other("the audit was interrupted")),
        }
    }
}
