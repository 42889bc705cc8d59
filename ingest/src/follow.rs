//! `--follow`: applies a feed of JSON Lines as it arrives.
//!
//! A thread reads and renders; whatever one read brings is one batch. Nothing waits for a batch
//! to fill, and while Redis is unavailable the thread stops reading, so the backlog stays with the sender.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use inventory::format::{STATE_KEY, WRITTEN_FIELD};
use inventory::{Feed, FeedBatch, FileArgs, open};
use redis::Pipeline;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::metrics::{self, LAST_WRITE, LINES, RECORDS};
use crate::state::{BATCH_PREFIX, FED, State, VERSIONED, WRITE_WINDOW, new_id};
use crate::store::{Severity, Store};
use crate::summary::Summary;
use crate::write::{Changes, Rules, Step, Tally, Writer};

/// After a signal, how long Redis has to take what was already read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A reader that has sent nothing for this long is blocked on input, and has no batch to send.
const READER_IDLE: Duration = Duration::from_millis(500);

pub async fn run(path: &Path, args: &FileArgs, store: &Store, summary: &mut Summary) -> Result<()> {
    metrics::start();
    count_records(Changes::default());
    let source = open(path)?;
    store.connect().await?;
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

    let batch_field = format!("{BATCH_PREFIX}{}", new_id());
    let mut total = Changes::default();
    let mut applied = 0;
    let applying = async {
        loop {
            let was_stopping = stopping.load(Ordering::Relaxed);
            let batch: FeedBatch = match timeout(READER_IDLE, batches.recv()).await {
                Ok(Some(batch)) => batch?,
                Err(_) if !was_stopping => continue,
                Ok(None) | Err(_) => return Ok(()),
            };
            metrics::errors("bad_line").inc_by(batch.bad_lines);
            let tally = write(store, args, &batch_field, &batch).await?;
            metrics::errors("wrong_type").inc_by(tally.refused);
            count_records(tally.changes);
            LINES.inc_by(batch.last_line - applied);
            applied = batch.last_line;

            if summary.count(&batch.inventory) && !args.has_keep() {
                tracing::warn!(
                    "not published, since --keep does not name them: {}",
                    summary.left_out
                );
            }
            summary.bad_lines += batch.bad_lines;
            summary.refused_skus += tally.refused;
            total += tally.changes;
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
    summary.changes = Some(total);
    if result.is_ok() && stopping.load(Ordering::Relaxed) {
        tracing::info!("stopped after line {applied}");
    }
    result.with_context(|| format!("the feed must be sent again from line {}", applied + 1))
}

/// Writes one batch. It stands in the state meanwhile, under `batch_field`, so that a load can
/// wait for the batches that began without knowing of it.
async fn write(
    store: &Store,
    args: &FileArgs,
    batch_field: &str,
    batch: &FeedBatch,
) -> Result<Tally> {
    let catalogue = &batch.inventory.catalogue;
    if catalogue
        .skus()
        .all(|sku| sku.records_and_removals().len() == 0)
    {
        return Ok(Tally::default());
    }
    let writer = Writer::new(store, catalogue, Vec::new());
    let attempt = async || {
        let deadline = Instant::now() + WRITE_WINDOW;
        let node = State::connection(store).await?;
        let entry = format!("{} {}", node.time_at(deadline).await?, new_id());
        let mut begin = Pipeline::new();
        begin
            .hset(STATE_KEY, batch_field, &entry)
            .arg(FED)
            .arg(&entry);
        if args.has_versions() {
            begin.arg(VERSIONED).arg(1);
        }
        let state = State::read_after(&node, begin).await?;
        let rules = Rules {
            is_feed: true,
            unmatched_keep: &batch.unmatched_keep,
            ..Rules::new(&state, args)
        };
        let [all, _] = writer.ranges();
        let result = writer.attempt(Step::Write(&|| deadline), all, &rules).await;
        if matches!(&result, Err(error) if error.severity() != Severity::Fatal) {
            return result;
        }

        let mut end = Pipeline::new();
        end.hdel(STATE_KEY, batch_field);
        let Tally { changes, .. } = *writer.tally.borrow();
        let is_current = changes.added + changes.changed + changes.unchanged + changes.removed > 0;
        if is_current {
            end.hset(STATE_KEY, WRITTEN_FIELD, state.time);
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            LAST_WRITE.set(now.as_secs() as i64);
        }
        result.and(node.query::<()>(&end).await)
    };
    (store.retry_with_progress(|| writer.tally.borrow().progress, attempt)).await?;
    Ok(writer.tally.into_inner())
}

fn count_records(changes: Changes) {
    for (result, count) in [
        ("added", changes.added),
        ("changed", changes.changed),
        ("removed", changes.removed),
        ("unchanged", changes.unchanged),
        ("outdated", changes.outdated),
    ] {
        RECORDS.with_label_values(&[result]).inc_by(count);
    }
}

fn read(
    source: impl Read,
    args: &FileArgs,
    stopping: &AtomicBool,
    batches: &mpsc::Sender<Result<FeedBatch>>,
) -> Result<()> {
    let mut feed = Feed::new(source, args);
    let mut has_had_records = false;
    while !stopping.load(Ordering::Relaxed) {
        let batch = feed.next_batch(|error| tracing::error!("skipped {error:#}"))?;
        // Only a warning, since a later line may have the key.
        if !has_had_records && batch.inventory.catalogue.records() > 0 {
            has_had_records = true;
            if let Err(error) = feed.check_keep() {
                tracing::warn!("so far, {error}");
            }
        }
        let is_last = batch.is_last;
        if batches.blocking_send(Ok(batch)).is_err() || is_last {
            break;
        }
    }
    Ok(())
}
