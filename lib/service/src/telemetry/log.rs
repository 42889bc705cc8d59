//! Logs to stderr: text on a terminal, and otherwise JSON lines. A slow reader loses lines, which
//! are counted, and never delays a connection.

use std::io::{self, IsTerminal, Write};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tracing::Level;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use super::json::JsonLines;
use super::metrics::LOG_LINES_DROPPED;

const MAX_QUEUED: usize = 4 << 20;
/// Lines are queued for this long, so that a busy server pays for one write and not for each line.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// A pipe keeps a write of this size whole, even while an old and a new process share it.
const ATOMIC_WRITE: usize = 4096;

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: Vec::new(),
    is_writing: false,
    is_asleep: false,
});
static WRITER: OnceLock<std::thread::Thread> = OnceLock::new();
static FILLED: Condvar = Condvar::new();

struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    is_asleep: bool,
}

/// Starts logging at the info level. Call [`flush`] before the process exits.
pub fn init() {
    init_at(Level::INFO);
}

pub(crate) fn init_at(level: Level) {
    WRITER.get_or_init(|| {
        let base = tracing_subscriber::registry().with(LevelFilter::from_level(level));
        if io::stderr().is_terminal() {
            base.with(
                tracing_subscriber::fmt::layer()
                    .with_target(false)
                    .with_writer(|| Sink),
            )
            .init();
        } else {
            base.with(JsonLines(|| Sink)).init();
        }
        std::thread::spawn(write_out).thread().clone()
    });
}

/// Waits up to a second for the queued lines to be written.
pub fn flush() {
    let deadline = Instant::now() + Duration::from_secs(1);
    let is_busy = |queue: MutexGuard<Queue>| queue.is_writing || !queue.lines.is_empty();
    while is_busy(queue()) && Instant::now() < deadline {
        WRITER.get().inspect(|writer| writer.unpark());
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Sink;

impl Write for Sink {
    /// The subscriber writes each line with one call.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if std::mem::take(&mut queue.is_asleep) {
            FILLED.notify_one();
        }
        if queue.lines.len() < MAX_QUEUED {
            queue.lines.extend_from_slice(line);
        } else {
            LOG_LINES_DROPPED.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out() {
    loop {
        let filled = FILLED.wait_while(queue(), |queue| {
            queue.is_asleep = queue.lines.is_empty();
            queue.is_asleep
        });
        let mut filled = filled.unwrap_or_else(PoisonError::into_inner);
        let lines = std::mem::take(&mut filled.lines);
        filled.is_writing = true;
        drop(filled);

        let mut rest = lines.as_slice();
        while !rest.is_empty() {
            let is_end = |byte: &u8| *byte == b'\n';
            let last = rest[..rest.len().min(ATOMIC_WRITE)]
                .iter()
                .rposition(is_end);
            let end = last
                .or_else(|| rest.iter().position(is_end))
                .map_or(rest.len(), |at| at + 1);
            if io::stderr().write_all(&rest[..end]).is_err() {
                LOG_LINES_DROPPED.inc_by(rest[..end].split_inclusive(is_end).count() as u64);
            }
            rest = &rest[end..];
        }
        queue().is_writing = false;
        std::thread::park_timeout(WRITE_INTERVAL);
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
