//! `--follow`: applies a feed of JSON Lines as it arrives.
//!
//! A thread reads and renders; whatever one read brings is one batch. Nothing waits for a batch
//! to fill, and while Redis is unavailable the thread stops reading, so the backlog stays with the sender.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use inventory::{Feed, FeedBatch, FileArgs, open};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::summary::Summary;
use crate::write::{Mode, Writer};

/// After a signal, how long Redis has to take what was already read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A reader that has sent nothing for this long is blocked on input, and has no batch to send.
const READER_IDLE: Duration = Duration::from_millis(500);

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
    // Certificates are read again whenever they are needed, so SIGHUP is only caught and ignored.
    let _hangup = signal(SignalKind::hangup())?;

    let stopping = Arc::new(AtomicBool::new(false));
    let (sender, mut batches) = mpsc::channel(1);
    std::thread::spawn({
        let args = args.clone();
        let stopping = stopping.clone();
        move || {
            if let Err(error) = read(source, &args, &stopping, &sender) {
                let _ = sender.blocking_send(Err(error));
            }
        }
    });

    let bar = ProgressBar::hidden();
    let mut applied = 0;
    let applying = async {
        loop {
            let was_stopping = stopping.load(Ordering::Relaxed);
            let batch: FeedBatch = match timeout(READER_IDLE, batches.recv()).await {
                Ok(Some(batch)) => batch?,
                Err(_) if !was_stopping => continue,
                Ok(None) | Err(_) => return Ok(()),
            };
            writer
                .write(&batch.inventory.catalogue, Mode::Merge, &bar)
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
        anyhow!("stopped while Redis was unavailable")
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
    batches: &mpsc::Sender<Result<FeedBatch>>,
) -> Result<()> {
    let mut feed = Feed::new(source, args);
    while !stopping.load(Ordering::Relaxed) {
        let batch = feed.next_batch(|error| tracing::error!("skipped {error:#}"))?;
        let is_last = batch.is_last;
        if batches.blocking_send(Ok(batch)).is_err() || is_last {
            break;
        }
    }
    Ok(())
}
