//! `--follow`: applies a feed of JSON Lines as it arrives.
//!
//! A thread reads and renders; whatever one read brings is one batch. Nothing waits for a batch
//! to fill, and while Redis is away the thread stops reading, so the backlog stays with the sender.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use inventory::read::{FileArgs, Inventory, Lines, Objects, Renderer, decode, open};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::Summary;
use super::write::Writer;

const READ_BYTES: usize = 1 << 20;
/// After a signal, how long Redis has to take what was already read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A reader that has sent nothing for this long is waiting for input, and holds none.
const QUIET: Duration = Duration::from_millis(500);

struct Batch {
    inventory: Inventory,
    bad_lines: u64,
    last_line: u64,
}

pub async fn follow(
    path: &Path,
    args: &FileArgs,
    writer: &mut Writer,
    summary: &mut Summary,
) -> Result<()> {
    let source = open(path)?;
    writer.connect().await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Certificates are read again whenever they are needed, so SIGHUP has only to do no harm.
    let _hangup = signal(SignalKind::hangup())?;

    let stopping = Arc::new(AtomicBool::new(false));
    let (sender, mut batches) = mpsc::channel(1);
    std::thread::spawn({
        let (args, stopping) = (args.clone(), stopping.clone());
        move || {
            if let Err(error) = read(source, &args, &stopping, &sender) {
                let _ = sender.blocking_send(Err(error));
            }
        }
    });

    let (bar, mut applied) = (ProgressBar::hidden(), 0);
    let applying = async {
        loop {
            let was_stopping = stopping.load(Ordering::Relaxed);
            let batch: Batch = match timeout(QUIET, batches.recv()).await {
                Ok(Some(batch)) => batch?,
                Err(_) if !was_stopping => continue,
                Ok(None) | Err(_) => return Ok(()),
            };
            writer
                .store(&batch.inventory.catalogue, false, &bar)
                .await?;
            summary.count(&batch.inventory);
            summary.bad_lines += batch.bad_lines;
            applied = batch.last_line;
        }
    };
    let giving_up = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        stopping.store(true, Ordering::Relaxed);
        sleep(DRAIN_TIMEOUT).await;
        anyhow!("stopped while Redis was away")
    };
    let result = tokio::select! {
        result = applying => result,
        error = giving_up => Err(error),
    };
    if result.is_ok() && stopping.load(Ordering::Relaxed) {
        tracing::info!("stopped after line {applied}");
    }
    result.with_context(|| format!("the feed must be sent again from line {}", applied + 1))
}

fn read(
    source: impl Read,
    args: &FileArgs,
    stopping: &AtomicBool,
    batches: &mpsc::Sender<Result<Batch>>,
) -> Result<()> {
    let mut text = BufReader::with_capacity(READ_BYTES, decode(source, args));
    let (mut lines, mut objects) = (Lines::default(), Objects::new(args));
    let mut renderer = Renderer::new(args);
    let (mut has_more, mut last_line) = (true, 0);
    while has_more && !stopping.load(Ordering::Relaxed) {
        let mut bad_lines = 0;
        has_more = lines.read(&mut text, |line, json| {
            if let Err(error) = renderer.all_or_nothing(|to| objects.line(line, json, to)) {
                tracing::error!("skipped {error:#}");
                bad_lines += 1;
            }
            last_line = line;
            Ok(())
        })?;
        let batch = Batch {
            inventory: renderer.take_latest()?,
            bad_lines,
            last_line,
        };
        has_more &= batches.blocking_send(Ok(batch)).is_ok();
    }
    Ok(())
}
