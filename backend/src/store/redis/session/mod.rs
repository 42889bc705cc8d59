//! The conversation on one connection. It does no I/O. This half decides which commands go out.

mod renewal;
mod replies;

use std::collections::VecDeque;
use std::mem::{swap, take};
use std::rc::Rc;
use std::time::{Duration, Instant};

use renewal::Check;
pub use renewal::predates_field_expiry;
use replies::refuses_command;
pub use replies::{is_in_sync, says_replica, warn_uncached};

use super::cache::{Cache, Entry, Plan};
use super::commands;
use super::request::{Lookup, Retry};
use super::scanner::Scanner;
use crate::metrics::METRICS;
use crate::query::SkuIndex;
use everyhop_redis::Address;
use inventory::format::View;

/// Sending this much of a slot map costs a node about as much as one read.
const SLOT_MAP_BYTES_PER_READ: usize = 1024;

/// The least time that a node takes over one pipelined read.
const QUICKEST_READ: Duration = Duration::from_nanos(500);
/// A node with less work than this could run dry before a late flush had woken it.
const SHORTEST_QUEUE: Duration = Duration::from_micros(250);

/// What the greeting found out.
#[derive(Clone, Debug)]
pub struct Node {
    pub address: Address,
    pub is_cluster: bool,
    pub is_replica: bool,
    pub speaks_resp3: bool,
    pub predates_field_expiry: bool,
    /// How many reads cost the node as much as a fence, however short its slot map.
    pub reads_per_fence: usize,
}

pub struct Session {
    node: Node,
    output: Vec<u8>,
    /// One for each command that has no reply yet.
    expected: VecDeque<Expected>,
    /// How many of `expected` are already on the wire.
    sent: usize,
    /// The reads that the next flush takes through the cache.
    asked: Vec<Read>,
    /// The reads that wait for a fence, oldest first.
    promises: VecDeque<(Read, Rc<Entry>)>,
    cache: Option<Cache>,
    /// The last reply to `CLUSTER SLOTS`.
    slot_map: Vec<u8>,
    scanner: Scanner,
    news: News,
    complained_at: Option<Instant>,
}

/// What the owner of the connection should know after some replies.
#[derive(Default)]
pub struct News {
    pub probe_came_back: bool,
    pub topology_is_suspect: bool,
    pub errors: u64,
}

struct Read {
    lookup: Rc<Lookup>,
    sku: SkuIndex,
}

enum Expected {
    Records(Read),
    Asking,
    Caching(Rc<Entry>),
    Fill(Read, Rc<Entry>),
    Ttl(Rc<Entry>),
    Check(Check),
    /// Releases this many promises.
    Fence(usize),
    InSync,
    Probe,
}

impl Session {
    pub fn new(node: Node, cache: Option<Cache>) -> Self {
        let mut session = Self {
            node,
            output: Vec::new(),
            expected: VecDeque::new(),
            sent: 0,
            promises: VecDeque::new(),
            cache,
            slot_map: Vec::new(),
            asked: Vec::new(),
            scanner: Scanner::default(),
            news: News::default(),
            complained_at: None,
        };
        if session.node.is_cluster && session.cache.is_some() {
            session.check_sync();
            session.send(commands::CLUSTER_SLOTS, Expected::Fence(0));
        }
        session
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// How many commands and cached reads have no reply yet.
    pub fn backlog(&self) -> usize {
        self.expected.len() + self.asked.len() + self.promises.len()
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty() || !self.asked.is_empty()
    }

    /// Whether the flush may as well wait to grow, because it is small and would only queue behind
    /// more than a `round_trip` of the node's work.
    pub fn can_flush_later(&self, round_trip: Duration) -> bool {
        let waiting = self.expected.len() - self.sent + self.asked.len();
        waiting < self.sent / 4 && QUICKEST_READ * self.sent as u32 > round_trip.max(SHORTEST_QUEUE)
    }

    /// Reads a SKU through the cache.
    pub fn read(&mut self, lookup: &Rc<Lookup>, sku: SkuIndex) {
        let read = self.begin(lookup, sku);
        match self.cache {
            Some(_) => self.asked.push(read),
            None => self.send_read(read),
        }
    }

    /// Reads a SKU from Redis itself, after an `ASKING` if a redirect said so.
    pub fn read_directly(&mut self, lookup: &Rc<Lookup>, sku: SkuIndex, is_asking: bool) {
        let read = self.begin(lookup, sku);
        if is_asking {
            self.send(commands::ASKING, Expected::Asking);
        }
        self.send_read(read);
    }

    /// Asks whether the node is alive and still what it was.
    pub fn probe(&mut self) {
        self.check_sync();
        self.send(
            if self.node.speaks_resp3 {
                commands::HELLO
            } else {
                commands::PING
            },
            Expected::Probe,
        );
    }

    pub fn sweep(&mut self, now: Instant) {
        if let Some(cache) = &mut self.cache {
            cache.sweep(now);
        }
    }

    /// Swaps everything that was asked since the last flush, and one fence for all of it, into the
    /// empty `bytes`. Returns the number of commands.
    pub fn flush(&mut self, bytes: &mut Vec<u8>, now: Instant) -> usize {
        let mut asked = take(&mut self.asked);
        let (count, fenced) = (asked.len(), self.promises.len());
        let is_fence_dear =
            count < self.node.reads_per_fence + self.slot_map.len() / SLOT_MAP_BYTES_PER_READ;
        let mut reads = asked.drain(..);
        while let Some(cache) = self
            .cache
            .as_ref()
            .filter(|_| reads.len() > 0 && !is_fence_dear)
        {
            let warmed = cache.prefetch(reads.as_slice().iter().map(Read::key));
            reads
                .by_ref()
                .take(warmed)
                .for_each(|read| self.plan(read, now));
        }
        reads.for_each(|read| self.send_read(read));
        self.asked = asked;

        let promised = self.promises.len() - fenced;
        if promised > 0 {
            // `PING` would not notice a slot that has moved or a primary that was demoted.
            let fence = if self.node.is_cluster {
                commands::CLUSTER_SLOTS
            } else {
                commands::PING
            };
            self.send(fence, Expected::Fence(promised));
        }
        if count > promised {
            METRICS.cache_misses.inc_by((count - promised) as u64);
        }
        swap(&mut self.output, bytes);
        self.expected.len() - std::mem::replace(&mut self.sent, self.expected.len())
    }

    fn plan(&mut self, read: Read, now: Instant) {
        let (query, (sku, view)) = (&read.lookup.query, read.key());
        match self
            .cache
            .as_mut()
            .map(|cache| cache.plan(sku, view, query.locations().len(), now))
        {
            Some(Plan::Promise(entry)) => self.promises.push_back((read, entry)),
            Some(Plan::Renew { entry, is_first }) => {
                self.send_renewal(&entry, is_first, &read);
                self.promises.push_back((read, entry));
            }
            Some(Plan::Fill(entry, duty)) => {
                if let Some(duty) = duty {
                    self.send_duty(duty, &read);
                }
                commands::fill(&mut self.output, query, read.sku);
                self.expected.push_back(Expected::Caching(entry.clone()));
                self.expected.push_back(Expected::Fill(read, entry.clone()));
                self.expected.push_back(Expected::Ttl(entry));
            }
            Some(Plan::Direct) | None => self.send_read(read),
        }
    }

    fn begin(&mut self, lookup: &Rc<Lookup>, sku: SkuIndex) -> Read {
        self.check_sync();
        lookup.expect();
        Read {
            lookup: lookup.clone(),
            sku,
        }
    }

    /// A replica that has lost its primary still answers, with old data or none. So each flush to
    /// one opens with a check, and a failed check ends the session before any read is believed.
    fn check_sync(&mut self) {
        if self.node.is_replica && self.output.is_empty() {
            self.send(commands::ROLE, Expected::InSync);
        }
    }

    fn send(&mut self, command: &[u8], expected: Expected) {
        self.output.extend_from_slice(command);
        self.expected.push_back(expected);
    }

    fn send_read(&mut self, read: Read) {
        commands::read(&mut self.output, &read.lookup.query, read.sku);
        self.expected.push_back(Expected::Records(read));
    }
}

impl Read {
    fn key(&self) -> (&[u8], View) {
        (self.lookup.query.sku(self.sku), self.lookup.query.view())
    }
}

/// Reads are safe to repeat, so whatever has no reply goes back to be routed again.
impl Drop for Session {
    fn drop(&mut self) {
        let reads = self
            .expected
            .drain(..)
            .filter_map(|expected| match expected {
                Expected::Records(read) | Expected::Fill(read, _) => Some(read),
                _ => None,
            });
        for read in reads
            .chain(self.asked.drain(..))
            .chain(self.promises.drain(..).map(|(read, _)| read))
        {
            read.lookup.retry(read.sku, Retry::Anywhere);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Query;

    #[test]
    fn only_a_small_flush_behind_a_long_queue_can_wait() {
        let can_wait = |sent, waiting, round_trip| {
            let (address, now) = (Address::Unix("redis".into()), Instant::now());
            let node = Node {
                address,
                is_cluster: false,
                is_replica: false,
                speaks_resp3: true,
                predates_field_expiry: false,
                reads_per_fence: 0,
            };
            let mut session = Session::new(node, None);
            let lookup = Lookup::new(Query::parse(Some("A"), &[]).unwrap(), now);
            (0..sent).for_each(|_| session.read(&lookup, 0));
            session.flush(&mut Vec::new(), now);
            (0..waiting).for_each(|_| session.read(&lookup, 0));
            session.can_flush_later(Duration::from_micros(round_trip))
        };
        assert!(can_wait(2000, 50, 100));
        assert!(!can_wait(2000, 500, 100));
        assert!(!can_wait(400, 1, 10));
        assert!(!can_wait(2000, 50, 1000));
    }
}
