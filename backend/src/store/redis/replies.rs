//! The receiving half of [`Pipeline`]: what each reply, and each fence's return, means for its read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use everyhop_redis::{ErrorKind, Reply};

use super::cache_entry::Entry;
use super::link::{Link, ReplyHandler, UNEXPECTED_REPLY};
use super::pipeline::{Command, Pipeline};
use super::queue::Queue;
use super::read::{Read, ReadMode};
use super::records::is_record;
use super::request::Retry;
use crate::metrics::METRICS;
use crate::store::error::StoreError;

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(1);

impl ReplyHandler for Pipeline {
    type Command = Command;

    fn link(&mut self) -> &mut Link<Command> {
        &mut self.link
    }

    fn prepare_flush(&mut self, now: Instant) {
        self.send_queued(now);
    }

    #[inline]
    fn on_reply(&mut self, command: Command, reply: Reply, now: Instant) -> Result<()> {
        match command {
            Command::Direct(read) => self.on_direct(&read, reply, now),
            Command::Asking => Ok(()),
        }
    }

    fn on_wake(&mut self) -> usize {
        while let Some(cache) = &self.cache
            && let Some((_, reads)) = self
                .fences
                .pop_front_if(|(fence, _)| cache.has_returned(*fence))
        {
            self.on_fence_returned(reads);
        }
        if self.has_backlog() { 0 } else { self.queued() }
    }

    fn has_backlog(&self) -> bool {
        self.queues.iter().any(Queue::has_backlog)
    }
}

impl Pipeline {
    fn on_direct(&mut self, read: &Read, reply: Reply, now: Instant) -> Result<()> {
        read.log(&self.link.node.address, "got the reply");
        self.on_delivered(read);
        let is_empty = reply.strings().len() == 0;
        if let Some(error) = reply.error() {
            self.on_read_error(read, error, now);
        } else if !reply.is_flat() {
            read.retry(Retry::Reroute);
            bail!(UNEXPECTED_REPLY);
        } else if !reply.strings().all(is_record) {
            let error = "WRONGTYPE a value in the hash is not a JSON object";
            self.on_read_error(read, error, now);
        } else if is_empty && self.link.node.is_cluster && self.link.node.is_replica {
            // Only the primary can tell a key that never existed from one that has just migrated.
            read.retry(Retry::Primary);
        } else {
            read.request
                .buffer()
                .push_records(read.sku, reply.raw.len(), |out| {
                    for record in reply.strings() {
                        out.push(b',');
                        out.extend_from_slice(record);
                    }
                });
            if read.is_sample {
                self.wide_skus.record_sample(reply.raw.len());
            }
            if !read.request.query.is_filtered() {
                self.wide_skus.record(|| read.key(), reply.raw.len());
            }
            if let Some(cache) = self.cache.as_ref().filter(|_| !is_empty) {
                cache.recent_reads.record(read.key());
            }
        }
        Ok(())
    }

    #[cold]
    fn on_read_error(&mut self, read: &Read, error: &str, now: Instant) {
        let kind = ErrorKind::of(error, &self.link.node.address);
        if let ErrorKind::Moved(_) | ErrorKind::Ask(_) = kind {
            METRICS.redirects.inc();
        } else {
            self.link.events.errors += 1;
            self.log_read_error(read, error, now);
        }
        let sku = || String::from_utf8_lossy(read.key().0).into_owned();
        match kind {
            ErrorKind::Moved(node) => {
                self.link.events.is_topology_stale = true;
                read.retry(Retry::Moved(node));
            }
            ErrorKind::Ask(node) => read.retry(Retry::Ask(node)),
            ErrorKind::TryAgain => read.retry(Retry::Primary),
            ErrorKind::WrongType => read.fail(StoreError::BadData(sku())),
            _ if self.link.node.is_replica => read.retry(Retry::Primary),
            ErrorKind::CommandDenied | ErrorKind::KeyDenied | ErrorKind::Generic => {
                read.fail(StoreError::Refused(sku()));
            }
            _ => {
                self.link.events.is_topology_stale = true;
                read.fail(StoreError::Unavailable);
            }
        }
    }

    fn log_read_error(&mut self, read: &Read, error: &str, now: Instant) {
        let logged_at = self.error_logged_at;
        if logged_at.is_none_or(|at| now >= at + ERROR_LOG_INTERVAL) {
            self.error_logged_at = Some(now);
            let (sku, view) = read.key();
            let key = view.key(sku);
            let key = String::from_utf8_lossy(&key);
            tracing::error!(node = %self.link.node.address, key = &*key, error, "cannot read a key from Redis");
        }
    }

    fn on_fence_returned(&mut self, reads: usize) {
        let mut awaiting_fence = std::mem::take(&mut self.awaiting_fence);
        let mut hits = 0;
        for (read, entry) in awaiting_fence.drain(..reads) {
            self.on_delivered(&read);
            hits += u64::from(self.use_entry(&read, entry));
        }
        self.awaiting_fence = awaiting_fence;
        METRICS.cache_hits.inc_by(hits);
        METRICS.cache_misses.inc_by(reads as u64 - hits);
    }

    /// Returns whether it was a hit.
    #[inline]
    fn use_entry(&mut self, read: &Read, entry: Arc<Entry>) -> bool {
        let node = &self.link.node.address;
        if read.mode != ReadMode::Filling && entry.is_valid() {
            read.log(node, "fence returned; cache hit");
            read.request.buffer().push_hit(entry, read.cost as usize);
            return true;
        }
        // A fill that this read requested is newer than its request, whatever has happened since.
        let Some(records) = entry.records().filter(|_| read.mode == ReadMode::Filling) else {
            read.log(node, "fence returned; entry invalidated");
            read.retry(Retry::Reroute);
            return false;
        };
        read.log(node, "got the reply");
        let query = &read.request.query;
        let bytes = records.heap_bytes();
        self.wide_skus.record(|| read.key(), bytes);
        if read.is_sample {
            self.wide_skus.record_sample(bytes);
        }
        let mut buffer = read.request.buffer();
        if read.is_sample && !query.is_filtered() {
            // The rest of the batch is sized from what is in the buffer.
            buffer.push_records(read.sku, bytes, |out| {
                records.select(query, |part| out.extend_from_slice(part))
            });
        } else {
            buffer.push_hit(entry, bytes);
        }
        false
    }
}
