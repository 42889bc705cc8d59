//! The connection that fills a node's [`Cache`] and sends its fences. Fills, invalidations and fences
//! take effect here, in the order in which Redis sent them. It does no I/O.

use std::sync::{Arc, Once};
use std::time::Instant;

use anyhow::{Result, ensure};
use everyhop_redis::{Address, ErrorKind, Reply};
use inventory::format::split_key;
use tokio::sync::Notify;

use super::cache::{Cache, FenceId};
use super::cache_entry::Entry;
use super::cache_table::Fill;
use super::commands;
use super::link::{Link, NodeInfo, ReplyHandler, UNEXPECTED_REPLY};
use super::records::{Records, is_record};
use crate::metrics::METRICS;

const NO_TTL: &[u8] = b":-1\r\n";
/// Sending this much of a slot map costs a node about as much as one read.
const SLOT_MAP_BYTES_PER_READ: usize = 1024;

pub struct Tracker {
    link: Link<Command>,
    cache: Arc<Cache>,
    /// Wakes this connection's task. It is `None` once Redis has refused what the cache needs.
    wake: Option<Arc<Notify>>,
    /// The last reply to `CLUSTER SLOTS`.
    slot_map: Vec<u8>,
}

pub enum Command {
    /// `CLIENT CACHING`, which has Redis track the key of the next command.
    Track(Arc<Entry>),
    /// `HGETALL`
    Records(Arc<Entry>),
    /// `PTTL`. It comes last because Redis invalidates for a new TTL only once the key is tracked.
    Ttl(Arc<Entry>),
    Fence(FenceId),
}

impl Tracker {
    /// Turns the cache on. In a Cluster, later fences are compared with `slot_map`.
    pub fn new(
        node: NodeInfo,
        cache: Arc<Cache>,
        wake: Option<Arc<Notify>>,
        slot_map: Vec<u8>,
    ) -> Self {
        let tracker = Self {
            link: Link::new(node),
            cache,
            wake,
            slot_map,
        };
        tracker.turn_on();
        tracker
    }

    fn turn_on(&self) {
        if let Some(wake) = &self.wake {
            let slot_map_reads = self.slot_map.len() / SLOT_MAP_BYTES_PER_READ;
            (self.cache).turn_on(wake, self.link.node.reads_per_fence + slot_map_reads);
        }
    }

    fn send_fill(&mut self, fill: Fill) {
        let entry = match fill {
            Fill::Begun(_) => return,
            Fill::Refill(entry) => entry,
            Fill::First(entry) => {
                let out = self.link.push(Command::Track(entry.clone()));
                out.extend_from_slice(commands::CLIENT_CACHING);
                entry
            }
        };
        let key = (&*entry.sku, entry.view);
        commands::read_all(self.link.push(Command::Records(entry.clone())), key);
        commands::ttl(self.link.push(Command::Ttl(entry.clone())), key);
    }

    /// Without records, the request reads directly, which reports errors and follows redirects.
    fn on_records(&self, entry: &Entry, reply: Reply) {
        if reply.is_flat()
            && reply.pairs().all(|(_, value)| is_record(value))
            && let Some(records) = Records::new(reply.pairs()).filter(|it| it.count() > 0)
        {
            entry.fill(records, &self.cache.budget);
        }
    }

    fn on_error(&mut self, command: Command, error: &str, now: Instant) {
        let kind = ErrorKind::of(error, &self.link.node.address);
        if kind.rejects_command() {
            self.wake = None;
            self.cache.turn_off();
            warn_cache_disabled(&self.link.node.address, error);
        }
        match command {
            Command::Fence(fence) => {
                self.cache.table_mut().clear();
                self.cache.on_fence_returned(fence);
            }
            // An error such as `BUSY` says nothing about the key, so its next fill is not put off.
            Command::Track(entry) | Command::Records(entry) | Command::Ttl(entry) => match kind {
                ErrorKind::Unavailable => {
                    self.cache.table_mut().invalidate((&entry.sku, entry.view))
                }
                _ => self.cache.table_mut().abort_fill(&entry, now),
            },
        }
    }

    fn on_fence(&mut self, fence: FenceId, reply: Reply) -> Result<()> {
        if !self.link.node.is_cluster {
            ensure!(reply.raw[0] == b':', UNEXPECTED_REPLY);
        } else if reply.raw != self.slot_map {
            self.cache.table_mut().clear();
            self.link.events.is_topology_stale = true;
            self.slot_map = reply.raw.to_vec();
            self.turn_on();
        }
        METRICS.cache_fences.inc();
        self.cache.on_fence_returned(fence);
        Ok(())
    }
}

impl ReplyHandler for Tracker {
    type Command = Command;

    fn link(&mut self) -> &mut Link<Command> {
        &mut self.link
    }

    fn prepare_flush(&mut self, _now: Instant) {
        let (pending, fence) = self.cache.take_commands();
        for fill in pending.fills {
            self.send_fill(fill);
        }
        if let Some(entry) = pending.fence_key {
            // The slot map shows a slot that has moved. A key makes a Redis proxy pass the fence on.
            let is_cluster = self.link.node.is_cluster;
            let out = self.link.push(Command::Fence(fence));
            match is_cluster {
                true => out.extend_from_slice(commands::CLUSTER_SLOTS),
                false => commands::ttl(out, (&entry.sku, entry.view)),
            }
        }
    }

    fn on_reply(&mut self, command: Command, reply: Reply, now: Instant) -> Result<()> {
        match (command, reply.error()) {
            (command, Some(error)) => self.on_error(command, error, now),
            (Command::Track(_), None) => {}
            (Command::Records(entry), None) => self.on_records(&entry, reply),
            // Redis sends the invalidation for an expired key late or never.
            (Command::Ttl(entry), None) if reply.raw == NO_TTL && entry.commit() => {}
            (Command::Ttl(entry), None) => self.cache.table_mut().abort_fill(&entry, now),
            (Command::Fence(fence), None) => self.on_fence(fence, reply)?,
        }
        Ok(())
    }

    fn on_push(&mut self, push: Reply) {
        let mut strings = push.strings();
        if strings.next() != Some(b"invalidate") {
            return;
        }
        METRICS.cache_invalidations.inc();
        let mut table = self.cache.table_mut();
        // A null in place of the keys means all of them.
        if strings.len() == 0 {
            table.clear();
        }
        strings
            .filter_map(split_key)
            .for_each(|key| table.invalidate(key));
    }

    fn on_tick(&mut self, now: Instant) {
        self.cache.table_mut().evict_expired(now);
    }
}

/// Invalidations may be missed from here on.
impl Drop for Tracker {
    fn drop(&mut self) {
        self.cache.turn_off();
    }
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
