//! What each reply means. Fills, invalidations and fences take effect here, in wire order.

use std::mem::take;
use std::sync::Once;
use std::time::{Duration, Instant};

use everyhop_redis::Address;
use inventory::format::split_key;

use super::{Expected, News, Read, Session};
use crate::metrics::METRICS;
use crate::store::Fault;
use crate::store::redis::cache::Entry;
use crate::store::redis::records::Records;
use crate::store::redis::request::Retry;
use crate::store::redis::scanner::{Malformed, Reply, copy_usual_records};

const COMPLAINT_GAP: Duration = Duration::from_secs(1);

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it sent a reply that fits no command")]
    OutOfStep,
    #[error("it is no longer a primary")]
    Demoted,
    #[error("it is no longer a replica that is in sync")]
    OutOfSync,
}

impl Session {
    /// Acts on every whole reply in `input`, and returns how many bytes those were.
    pub fn receive(&mut self, input: &[u8], now: Instant) -> Result<(usize, News), Broken> {
        let mut scanner = take(&mut self.scanner);
        let mut used = 0;
        loop {
            while scanner.is_between_replies()
                && let Some(length) = self.on_usual_records(&input[used..])
            {
                used += length;
            }
            let Some(reply) = scanner.scan(&input[used..])? else {
                break;
            };
            used += reply.raw.len();
            if reply.is_push() {
                self.on_push(reply);
            } else {
                self.on_reply(reply, now)?;
            }
        }
        self.scanner = scanner;
        Ok((used, take(&mut self.news)))
    }

    /// A short cut for [`Self::on_records`]. Returns the length of the reply, if it took one.
    fn on_usual_records(&mut self, input: &[u8]) -> Option<usize> {
        let (Expected::Records(read), [b'*', ..], 1..) = (self.expected.front()?, input, self.sent)
        else {
            return None;
        };
        let length = read.lookup.try_land(|out| copy_usual_records(input, out))?;
        if let Some(cache) = &mut self.cache {
            let (sku, view) = read.key();
            cache.note(sku, view);
        }
        self.expected.pop_front();
        self.sent -= 1;
        Some(length)
    }

    fn on_reply(&mut self, reply: Reply, now: Instant) -> Result<(), Broken> {
        self.sent = self.sent.checked_sub(1).ok_or(Broken::OutOfStep)?;
        match self.expected.pop_front().ok_or(Broken::OutOfStep)? {
            Expected::Records(read) => return self.on_records(read, reply, now),
            Expected::Asking => {}
            Expected::Caching(entry) if self.is_refusal(reply) => self.settle(&entry, false, now),
            Expected::Caching(_) => {}
            Expected::Fill(read, entry) => self.on_fill(read, &entry, reply),
            Expected::Ttl(entry) => {
                let is_lasting = !self.is_refusal(reply) && reply.raw == b":-1\r\n";
                self.settle(&entry, is_lasting, now);
            }
            Expected::Check(check) => self.on_check(check, reply, now),
            Expected::Fence(promises) => return self.on_fence(promises, reply),
            Expected::InSync if !is_in_sync(reply) => return Err(Broken::OutOfSync),
            Expected::InSync => {}
            Expected::Probe if !self.node.is_replica && says_replica(reply) => {
                return Err(Broken::Demoted);
            }
            Expected::Probe => self.news.probe_came_back = true,
        }
        Ok(())
    }

    fn on_records(&mut self, read: Read, reply: Reply, now: Instant) -> Result<(), Broken> {
        let Read { lookup, sku } = &read;
        let is_empty = reply.strings().len() == 0;
        if let Some(error) = reply.error() {
            self.on_error(&read, error, now);
        } else if !reply.is_flat() {
            lookup.retry(*sku, Retry::Anywhere);
            return Err(Broken::OutOfStep);
        } else if !reply.strings().all(is_record) {
            self.on_error(
                &read,
                "WRONGTYPE a value in the hash is not a JSON object",
                now,
            );
        } else if is_empty && self.node.is_cluster && self.node.is_replica {
            // Only the primary can tell a key that never existed from one that has just migrated.
            lookup.retry(*sku, Retry::Primary);
        } else {
            lookup.land(*sku, |out| {
                for record in reply.strings() {
                    out.push(b',');
                    out.extend_from_slice(record);
                }
            });
            if let Some(cache) = self.cache.as_mut().filter(|_| !is_empty) {
                cache.note(lookup.query.sku(*sku), lookup.query.view());
            }
        }
        Ok(())
    }

    #[cold]
    fn on_error(&mut self, Read { lookup, sku }: &Read, error: &str, now: Instant) {
        let (code, detail) = error.split_once(' ').unwrap_or((error, ""));
        if let "MOVED" | "ASK" = code
            && let Some(address) = self.node.address.redirected(detail).map(Box::new)
        {
            METRICS.redirects.inc();
            self.news.topology_is_suspect |= code == "MOVED";
            return lookup.retry(
                *sku,
                if code == "ASK" {
                    Retry::Ask(address)
                } else {
                    Retry::Moved(address)
                },
            );
        }
        self.news.errors += 1;
        let name = lookup.query.sku(*sku);
        if self
            .complained_at
            .is_none_or(|then| now >= then + COMPLAINT_GAP)
        {
            self.complained_at = Some(now);
            let key = lookup.query.view().key(name);
            let (node, key) = (&self.node.address, String::from_utf8_lossy(&key));
            tracing::error!(%node, key = &*key, error, "cannot read a key from Redis");
        }
        let name = || String::from_utf8_lossy(name).into_owned();
        match code {
            "WRONGTYPE" => lookup.fail(Fault::BadData(name())),
            "NOPERM" | "ERR" if !self.node.is_replica => lookup.fail(Fault::Refused(name())),
            "TRYAGAIN" => lookup.retry(*sku, Retry::Primary),
            _ if self.node.is_replica => lookup.retry(*sku, Retry::Primary),
            _ => {
                self.news.topology_is_suspect = true;
                lookup.fail(Fault::Unavailable);
            }
        }
    }

    /// Anything unusual is left to a direct read, which knows how to report or redirect it.
    fn on_fill(&mut self, Read { lookup, sku }: Read, entry: &Entry, reply: Reply) {
        let is_plain = !self.is_refusal(reply)
            && reply.is_flat()
            && reply.pairs().all(|(_, value)| is_record(value));
        match Records::new(reply.pairs()).filter(|records| is_plain && records.count() > 0) {
            Some(records) => {
                lookup.land(sku, |out| {
                    records.select(&lookup.query, |part| out.extend_from_slice(part))
                });
                if let Some(cache) = &self.cache {
                    cache.fill(entry, records);
                }
            }
            None => lookup.retry(sku, Retry::Anywhere),
        }
    }

    fn settle(&mut self, entry: &Entry, is_lasting: bool, now: Instant) {
        if let Some(cache) = &mut self.cache {
            cache.settle(entry, is_lasting, now);
        }
    }

    fn on_fence(&mut self, promises: usize, reply: Reply) -> Result<(), Broken> {
        if self.is_refusal(reply) {
            self.clear_cache();
        } else if !self.node.is_cluster && reply.raw != b"+PONG\r\n" {
            return Err(Broken::OutOfStep);
        } else if self.node.is_cluster && reply.raw != self.slot_map {
            // The first map is asked for ahead of the first fill, so nothing kept is older.
            if !self.slot_map.is_empty() || promises > 0 {
                self.clear_cache();
                self.news.topology_is_suspect = true;
            }
            self.slot_map = reply.raw.to_vec();
        }
        let mut hits = 0;
        for (Read { lookup, sku }, entry) in self.promises.drain(..promises) {
            if entry.kept() {
                hits += 1;
                lookup.hit(entry);
            } else {
                METRICS.cache_misses.inc();
                lookup.retry(sku, Retry::Anywhere);
            }
        }
        METRICS.cache_hits.inc_by(hits);
        METRICS.cache_fences.inc();
        Ok(())
    }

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

    /// Whether one of the cache's own commands failed. If for good, this session caches no more.
    fn is_refusal(&mut self, reply: Reply) -> bool {
        let Some(error) = reply.error() else {
            return false;
        };
        if refuses_command(error) {
            self.cache = None;
            warn_uncached(&self.node.address, error);
        }
        true
    }
}

/// Whether it is the command that Redis objects to, and not the key or the moment.
pub(super) fn refuses_command(error: &str) -> bool {
    error.starts_with("ERR") || error.starts_with("NOPERM") && error.contains("to run")
}

/// Enough of a check that a value can leave no stray comma in the array.
fn is_record(value: &[u8]) -> bool {
    matches!(value, [b'{', .., b'}']) || matches!(value.trim_ascii(), [b'{', .., b'}'])
}

pub fn says_replica(hello: Reply) -> bool {
    matches!(hello.after("role"), Some(b"replica" | b"slave"))
}

/// The strings of a replica's `ROLE` are its role, its primary's host and the state of that link.
pub fn is_in_sync(role: Reply) -> bool {
    let mut strings = role.strings();
    matches!(
        (strings.next(), strings.nth(1)),
        (Some(b"slave" | b"replica"), Some(b"connected"))
    )
}

pub fn warn_uncached(node: &Address, error: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        tracing::warn!(
            %node,
            error,
            "Redis refuses what the cache needs, so every read is direct; allow HELLO, PING, HGETALL, PTTL, \
             CLIENT TRACKING and CLIENT CACHING, or set --cache-size 0"
        );
    });
}
