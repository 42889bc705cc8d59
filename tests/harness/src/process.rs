//! A child process that cannot outlive its test, with its output captured as it comes.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::output::Output;
use crate::wait::{wait_for, wait_until};

/// How much of a child's log a failed test prints.
const LINES_SHOWN: usize = 60;

pub struct Process {
    command: String,
    child: Child,
    /// Leads the child's process group, and kills that group when its own input closes. This
    /// reaches the child's descendants too, and works even if the test is killed.
    reaper: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let reaper = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut child = command
            .process_group(reaper.id().cast_signed())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot start {command:?}: {error}; tests/run installs what the tests need")
            });
        Self {
            command: format!("{command:?}"),
            stdout: Capture::of(child.stdout.take().unwrap()),
            stderr: Capture::of(child.stderr.take().unwrap()),
            child,
            reaper,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// For `STOP`, it returns once every thread has stopped.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), options).unwrap();
        }
    }

    /// The program's standard input. Dropping it is the end of that input.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub(crate) fn feed_and_close(&mut self, input: Vec<u8>) {
        let mut stdin = self.take_stdin();
        // A program may exit without reading it all.
        thread::spawn(move || stdin.write_all(&input));
    }

    /// The whole lines written to standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// The whole lines written to standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for a line that contains `text`, on either stream.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        self.wait_for_output(&format!("a line with {text:?}"), || {
            let both = self.stderr() + &self.stdout();
            let line = both.lines().find(|line| line.contains(text));
            line.map(str::to_owned)
        })
    }

    /// Like `wait_for`, but fails as soon as no more output can come.
    #[track_caller]
    pub fn wait_for_output<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        wait_for(what, || {
            let ended = self.output_has_ended();
            let found = probe();
            assert!(found.is_some() || !ended, "the program ended before {what}");
            found
        })
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit. Its descendants may live on.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the program to exit", || self.child.try_wait().unwrap())
    }

    /// Waits for the process to exit and for the last of its output.
    #[track_caller]
    pub fn finish(&mut self) -> Output {
        let status = self.wait();
        wait_until("the end of the program's output", || {
            self.output_has_ended()
        });
        Output {
            command: self.command.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Sends SIGTERM, and finishes.
    #[track_caller]
    pub fn terminate(&mut self) -> Output {
        self.signal(Signal::TERM);
        self.finish()
    }

    /// Kills the process and its descendants, as a crash would.
    pub fn kill(&mut self) {
        // Waiting closes the reaper's input first.
        self.reaper.wait().unwrap();
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    fn output_has_ended(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- {}", self.command);
            for text in [self.stdout(), self.stderr()] {
                let earlier = text.lines().count().saturating_sub(LINES_SHOWN);
                for line in text.lines().skip(earlier) {
                    eprintln!("{line:.1000}");
                }
            }
        }
    }
}

/// How many descriptors the process has open.
pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Keeps this thread, and the threads and processes that it starts from now on, on one core.
pub fn pin_to_core(core: usize) {
    let mut cores = rustix::thread::CpuSet::new();
    cores.set(core);
    rustix::thread::sched_setaffinity(None, &cores).unwrap();
}

/// The process's resident memory.
pub fn resident_bytes(pid: u32) -> usize {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
    let pages: usize = statm.split(' ').nth(1).unwrap().parse().unwrap();
    pages * rustix::param::page_size()
}

/// The CPU time of the process's threads so far, in user and kernel code.
pub fn cpu_time(pid: u32) -> Duration {
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        let stats = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stats.split(' ').next()?.parse::<u64>().ok()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    Duration::from_nanos(threads.filter_map(of_thread).sum())
}

struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn of(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let sink = Arc::clone(&text);
        let reader = thread::spawn(move || {
            let mut pipe = BufReader::new(pipe);
            let mut line = Vec::new();
            while pipe.read_until(b'\n', &mut line).unwrap() > 0 {
                *sink.lock().unwrap() += &String::from_utf8_lossy(&line);
                line.clear();
            }
        });
        Self { text, reader }
    }

    fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }
}
