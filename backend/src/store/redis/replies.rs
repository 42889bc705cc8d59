//! The receiving half of [`Pipeline`]: what each reply means. Fills, invalidations and fences take
//! effect here, in the order in which Redis sent them.

use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use everyhop_redis::{Address, ErrorKind, Reply, Scanner};
use inventory::format::split_key;

use super::cache_entry::Entry;
use super::commands;
use super::pipeline::{Expected, Pipeline, RoleCheck};
use super::read::Read;
use super::records::Records;
use super::request::Retry;
use crate::metrics::METRICS;
use crate::store::error::StoreError;

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(1);
const UNEXPECTED_REPLY: &str = "it sent a reply that fits no command";
const DEMOTED: &str = "it is no longer a primary";
const NO_TTL: &[u8] = b":-1\r\n";

impl Pipeline {
    /// Handles every whole reply in `input`, and returns their length. An error ends the connection.
    pub fn receive(&mut self, scanner: &mut Scanner, input: &[u8], now: Instant) -> Result<usize> {
        let mut used = 0;
        while let Some(reply) = scanner.scan(&input[used..])? {
            used += reply.raw.len();
            if reply.is_push() {
                self.on_push(reply);
            } else {
                self.on_reply(reply, now)?;
            }
        }
        Ok(used)
    }

    fn on_reply(&mut self, reply: Reply, now: Instant) -> Result<()> {
        self.flushed = self.flushed.checked_sub(1).context(UNEXPECTED_REPLY)?;
        match self.expected.pop_front().context(UNEXPECTED_REPLY)? {
            Expected::Direct(read) => self.on_direct(&read, reply, now)?,
            Expected::Asking => {}
            Expected::FillTracking(entry) => {
                self.check_fill_reply(&entry, reply);
                if let (Some(cache), Some(_)) = (&mut self.cache, reply.error()) {
                    cache.abort_fill(&entry, now);
                }
            }
            Expected::FillRecords(read, entry) => self.on_fill(&read, &entry, reply),
            Expected::FillTtl(entry) => {
                self.check_fill_reply(&entry, reply);
                // Redis sends the invalidation for an expired key late or never.
                match &mut self.cache {
                    Some(cache) if reply.raw == NO_TTL => cache.commit(&entry, now),
                    Some(cache) => cache.abort_fill(&entry, now),
                    None => {}
                }
            }
            Expected::Fence(reads) => self.on_fence(reads, reply)?,
            Expected::RoleCheck => self.on_role(reply)?,
            Expected::Heartbeat => {
                check_heartbeat(reply, &self.node.address)?;
                let is_demoted = !self.node.is_replica && is_replica(reply);
                ensure!(!is_demoted, DEMOTED);
                self.events.got_heartbeat = true;
            }
        }
        Ok(())
    }

    fn on_role(&mut self, reply: Reply) -> Result<()> {
        if self.node.is_replica {
            let error = "it is no longer a replica that is in sync";
            ensure!(is_in_sync(reply), error);
        } else {
            ensure!(!is_replica(reply), DEMOTED);
        }
        if self.node.role_check == RoleCheck::EachHeartbeat && has_replicas(reply) {
            self.node.role_check = RoleCheck::EachFlush(commands::ROLE);
        }
        Ok(())
    }

    fn on_direct(&mut self, read: &Read, reply: Reply, now: Instant) -> Result<()> {
        read.log(&self.node.address, "got the reply");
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
        } else if is_empty && self.node.is_cluster && self.node.is_replica {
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
            if !read.request.query.is_filtered() {
                self.wide_skus.record(|| read.key(), reply.raw.len());
            }
            if let Some(cache) = self.cache.as_mut().filter(|_| !is_empty) {
                let (sku, view) = read.key();
                cache.record_direct_read(sku, view);
            }
        }
        Ok(())
    }

    #[cold]
    fn on_read_error(&mut self, read: &Read, error: &str, now: Instant) {
        let kind = ErrorKind::of(error, &self.node.address);
        if let ErrorKind::Moved(_) | ErrorKind::Ask(_) = kind {
            METRICS.redirects.inc();
        } else {
            self.events.errors += 1;
            self.log_read_error(read, error, now);
        }
        let sku = || String::from_utf8_lossy(read.key().0).into_owned();
        match kind {
            ErrorKind::Moved(node) => {
                self.events.is_topology_stale = true;
                read.retry(Retry::Moved(node));
            }
            ErrorKind::Ask(node) => read.retry(Retry::Ask(node)),
            ErrorKind::TryAgain => read.retry(Retry::Primary),
            ErrorKind::WrongType => read.fail(StoreError::BadData(sku())),
            _ if self.node.is_replica => read.retry(Retry::Primary),
            ErrorKind::CommandDenied | ErrorKind::KeyDenied | ErrorKind::Generic => {
                read.fail(StoreError::Refused(sku()));
            }
            _ => {
                self.events.is_topology_stale = true;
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
            tracing::error!(node = %self.node.address, key = &*key, error, "cannot read a key from Redis");
        }
    }

    /// Anything unusual is retried as a direct read, which reports errors and follows redirects.
    fn on_fill(&mut self, read: &Read, entry: &Entry, reply: Reply) {
        read.log(&self.node.address, "got the reply");
        self.on_delivered(read);
        self.check_fill_reply(entry, reply);
        let is_usable = reply.is_flat() && reply.pairs().all(|(_, value)| is_record(value));
        match Records::new(reply.pairs()).filter(|records| is_usable && records.count() > 0) {
            Some(records) => {
                self.wide_skus.record(|| read.key(), reply.raw.len());
                let bytes = match read.request.allowance.bytes_per_sku() {
                    Some(estimate) if read.request.query.is_filtered() => estimate,
                    _ => reply.raw.len(),
                };
                read.request.buffer().push_records(read.sku, bytes, |out| {
                    records.select(&read.request.query, |part| out.extend_from_slice(part))
                });
                if let Some(cache) = &self.cache {
                    cache.fill(entry, records);
                }
            }
            None => read.retry(Retry::Reroute),
        }
    }

    fn on_fence(&mut self, reads: usize, reply: Reply) -> Result<()> {
        self.disable_cache_if_rejected(reply);
        if reply.error().is_some() {
            self.clear_cache();
        } else if !self.node.is_cluster && reply.raw[0] != b':' {
            bail!(UNEXPECTED_REPLY);
        } else if self.node.is_cluster && reply.raw != self.slot_map {
            // The first slot map is read before the first fill, so it outdates no entry.
            if !self.slot_map.is_empty() || reads > 0 {
                self.clear_cache();
                self.events.is_topology_stale = true;
            }
            self.slot_map = reply.raw.to_vec();
        }
        let mut hits = 0;
        let mut awaiting_fence = std::mem::take(&mut self.awaiting_fence);
        for (read, entry) in awaiting_fence.drain(..reads) {
            self.on_delivered(&read);
            if entry.is_valid() {
                read.log(&self.node.address, "fence returned; cache hit");
                hits += 1;
                read.request.buffer().push_hit(entry, read.cost as usize);
            } else {
                read.log(&self.node.address, "fence returned; entry invalidated");
                METRICS.cache_misses.inc();
                read.retry(Retry::Reroute);
            }
        }
        self.awaiting_fence = awaiting_fence;
        METRICS.cache_hits.inc_by(hits);
        METRICS.cache_fences.inc();
        Ok(())
    }

    /// A RESP3 push is a message that answers no command. Only invalidations matter here.
    fn on_push(&mut self, push: Reply) {
        let mut strings = push.strings();
        let (Some(b"invalidate"), Some(cache)) = (strings.next(), &mut self.cache) else {
            return;
        };
        METRICS.cache_invalidations.inc();
        // A null in place of the keys means all of them.
        if strings.len() == 0 {
            cache.clear();
        }
        strings
            .filter_map(split_key)
            .for_each(|(sku, view)| cache.invalidate(sku, view));
    }

    fn clear_cache(&mut self) {
        if let Some(cache) = &mut self.cache {
            cache.clear();
        }
    }

    /// An error such as `BUSY` says nothing about the key, so its next fill is not put off.
    fn check_fill_reply(&mut self, entry: &Entry, reply: Reply) {
        self.disable_cache_if_rejected(reply);
        if let (Some(cache), Some(error)) = (&mut self.cache, reply.error())
            && ErrorKind::of(error, &self.node.address) == ErrorKind::Unavailable
        {
            cache.invalidate(&entry.sku, entry.view);
        }
    }

    /// Call it with the reply to each command that the cache needs.
    fn disable_cache_if_rejected(&mut self, reply: Reply) {
        if let Some(error) = reply.error()
            && ErrorKind::of(error, &self.node.address).rejects_command()
        {
            self.cache = None;
            warn_cache_disabled(&self.node.address, error);
        }
    }
}

/// Values are not parsed. This only keeps an empty or bare one from breaking the JSON array.
fn is_record(value: &[u8]) -> bool {
    matches!(value, [b'{', .., b'}']) || matches!(value.trim_ascii(), [b'{', .., b'}'])
}

/// Fails if the reply to a heartbeat shows that the node cannot serve reads now, as while it is
/// loading or wants a password.
pub fn check_heartbeat(reply: Reply, node: &Address) -> Result<()> {
    if let Some(error) = reply.error() {
        let kind = ErrorKind::of(error, node);
        let spares_reads = matches!(kind, ErrorKind::KeyDenied | ErrorKind::OutOfSpace);
        ensure!(spares_reads || kind.rejects_command(), "{error}");
    }
    Ok(())
}

/// Takes the reply to `HELLO` or to `ROLE`.
pub fn is_replica(reply: Reply) -> bool {
    let role = reply.value_of("role").or_else(|| reply.strings().next());
    matches!(role, Some(b"replica" | b"slave"))
}

/// The strings of a primary's `ROLE` are its role, and then three for each replica.
pub fn has_replicas(role: Reply) -> bool {
    role.strings().len() > 1
}

/// The strings of a replica's `ROLE` are its role, its primary's host and its replication state.
pub fn is_in_sync(role: Reply) -> bool {
    let mut strings = role.strings();
    matches!(
        (strings.next(), strings.nth(1)),
        (Some(b"slave" | b"replica"), Some(b"connected"))
    )
}

pub fn warn_cache_disabled(node: &Address, error: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        tracing::warn!(
            %node,
            error,
            "Redis refuses what the cache needs, so every read is direct; allow HELLO, ROLE, HGETALL, PTTL, \
             CLIENT TRACKING and CLIENT CACHING, or set --cache-size 0"
        );
    });
}
