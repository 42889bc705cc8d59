//! A worker's reads from one node: those that wait, and those whose replies or fences are due. It
//! does no I/O. This file decides what is sent, and `replies.rs` acts on what comes back.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::cache::{Cache, CacheHandle, FenceId};
use super::cache_entry::Entry;
use super::cache_table::{Lookup, Table};
use super::commands;
use super::link::{Link, NodeInfo};
use super::queue::{Priority, Queue};
use super::read::{Read, ReadMode, Width};
use super::records::Records;
use super::request::{PendingRequest, Retry, Stage};
use super::wide_skus::{WIDE_BYTES, WideSkus};
use crate::metrics::METRICS;
use crate::query::SkuIndex;
use crate::store::batch::max_round_bytes;
use crate::store::error::StoreError;

/// The windows of the two queues. A narrow read waits behind no more wide ones than fill theirs.
const MAX_NARROW_WINDOW: usize = 4 << 20;
const MAX_WIDE_WINDOW: usize = 1 << 20;
/// A command costs Redis and the worker about as much as this many bytes of a reply.
const COMMAND_BYTES: usize = 256;

pub struct Pipeline {
    pub link: Link<Command>,
    pub cache: Option<Arc<CacheHandle>>,
    /// Wakes this connection's task to flush, and when a fence has returned.
    wake: Arc<Notify>,
    pub wide_skus: WideSkus,
    /// The reads that have not been sent, for each [`Width`].
    pub queues: [Queue<Read>; 2],
    /// The reads of this flush that want a fill.
    to_fill: Vec<Read>,
    /// The reads that have a cache entry, oldest first.
    pub awaiting_fence: VecDeque<(Read, Arc<Entry>)>,
    /// Each fence that is awaited, and by how many of `awaiting_fence`.
    pub fences: VecDeque<(FenceId, usize)>,
    pub error_logged_at: Option<Instant>,
}

pub enum Command {
    /// `HVALS` or `HMGET`.
    Direct(Read),
    Asking,
}

impl Pipeline {
    pub fn new(
        node: NodeInfo,
        cache: Option<Arc<CacheHandle>>,
        wake: Arc<Notify>,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            link: Link::new(node),
            cache,
            wake,
            wide_skus: WideSkus::default(),
            queues: [MAX_NARROW_WINDOW, MAX_WIDE_WINDOW].map(|max| Queue::new(timeout, max, now)),
            to_fill: Vec::new(),
            awaiting_fence: VecDeque::new(),
            fences: VecDeque::new(),
            error_logged_at: None,
        }
    }

    /// How many reads have not been sent.
    pub fn queued(&self) -> usize {
        self.queues.iter().map(Queue::len).sum()
    }

    /// Reads a SKU through the cache, if there is one. It refuses a new request that would wait too long.
    #[inline]
    pub fn read(
        &mut self,
        request: &Rc<PendingRequest>,
        sku: SkuIndex,
        priority: Priority,
    ) -> Result<(), StoreError> {
        let read = self.new_read(request, sku, ReadMode::Cached);
        let queue = &self.queues[read.width as usize];
        let is_new = priority == Priority::New && request.stage.get() == Stage::Refusable;
        if queue.has_backlog()
            && is_new
            && starts_turn(queue, &read, priority)
            && !queue.can_serve_in_time()
        {
            return Err(StoreError::Overloaded);
        }
        self.enqueue(read, priority);
        Ok(())
    }

    /// Reads a SKU again, without the cache.
    pub fn retry(&mut self, request: &Rc<PendingRequest>, sku: SkuIndex, retry: &Retry) {
        let mode = match retry {
            Retry::Ask(_) => ReadMode::Asking,
            _ => ReadMode::Direct,
        };
        self.enqueue(self.new_read(request, sku, mode), Priority::Resumed);
    }

    /// Call it when a read that was sent has its reply or its fence.
    #[inline]
    pub fn on_delivered(&mut self, read: &Read) {
        self.queues[read.width as usize].on_delivered(read.cost as usize + COMMAND_BYTES);
    }

    /// Sends the reads that fit in the windows, and requests one fence for those that use the cache.
    pub fn send_queued(&mut self, now: Instant) {
        let already_awaiting = self.awaiting_fence.len();
        let cache = self.cache.clone();
        let cache = cache.filter(|cache| cache.is_worth_a_fence(self.queued()));
        let round_trip = self.link.min_round_trip.unwrap_or_default();
        for width in [Width::Narrow, Width::Wide] {
            while self.queues[width as usize].can_pop() {
                // Other workers wait for the table only as long as a few lookups take.
                let table = cache.as_ref().map(|cache| cache.table());
                self.send_some(width, table.as_deref(), now);
            }
            self.queues[width as usize].end_flush(now, round_trip);
        }
        let Some(cache) = cache else {
            return;
        };
        if !self.to_fill.is_empty() {
            self.request_fills(&cache, now);
        }
        if let Some((_, entry)) = self.awaiting_fence.get(already_awaiting) {
            let fence = cache.request_fence(entry, &self.wake);
            (self.fences).push_back((fence, self.awaiting_fence.len() - already_awaiting));
        }
    }

    #[inline]
    fn new_read(&self, request: &Rc<PendingRequest>, sku: SkuIndex, mode: ReadMode) -> Read {
        let query = &request.query;
        let key = || (query.sku(sku), query.view());
        let is_wide = request.allowance.bytes_per_sku() >= Some(WIDE_BYTES)
            || (self.wide_skus.size_of(key).is_some() && !query.is_filtered());
        Read {
            request: request.clone(),
            sku,
            mode,
            width: if is_wide { Width::Wide } else { Width::Narrow },
            is_sample: false,
            cost: 0,
        }
    }

    /// The task runs after the other requests that are ready, so their reads share one flush.
    #[inline]
    fn enqueue(&mut self, read: Read, priority: Priority) {
        read.request.buffer().outstanding += 1;
        read.request.queued.update(|queued| queued + 1);
        let queue = &mut self.queues[read.width as usize];
        if queue.len() == 0 {
            self.wake.notify_one();
        }
        let starts_turn = starts_turn(queue, &read, priority);
        queue.push(read, priority, starts_turn);
    }

    fn send_some(&mut self, width: Width, table: Option<&Table>, now: Instant) {
        let keys = self.queues[width as usize].iter().map(Read::key);
        let found = table.map(|table| table.find(keys)).unwrap_or_default();
        for found in found {
            let queue = &mut self.queues[width as usize];
            let Some((read, starts_turn)) = queue.pop() else {
                return;
            };
            read.request.queued.update(|queued| queued - 1);
            if starts_turn {
                begin_turn(queue, &read, now);
            }
            match table {
                _ if read.request.stage.get() == Stage::Abandoned => {}
                _ if read.request.allowance.is_spent() => read.defer(),
                Some(table) if read.mode == ReadMode::Cached => {
                    self.send(table.lookup(found, read.key(), now), read)
                }
                _ => self.send(Lookup::Cold, read),
            }
        }
    }

    /// Uses the cache's entry, requests a fill, reads directly, or defers the read.
    #[inline]
    fn send(&mut self, mut lookup: Lookup, mut read: Read) {
        let PendingRequest {
            query, allowance, ..
        } = &*read.request;
        // A fill fetches every location, and a read of a few has not shown how many there are.
        if matches!(lookup, Lookup::Hot { bytes: None })
            && query.is_filtered()
            && !allowance.take_sample()
        {
            lookup = Lookup::Cold;
        }
        let expected = self.expected_bytes(&read, &lookup);
        let cost = match expected {
            Some(bytes) => {
                allowance.spend(bytes);
                bytes
            }
            None if query.is_filtered() || allowance.take_sample() => {
                self.wide_skus.unknown_bytes()
            }
            None => return read.defer(),
        };
        read.is_sample = expected.is_none();
        read.cost = cost as u32;
        self.queues[read.width as usize].on_sent(cost + COMMAND_BYTES);
        match lookup {
            Lookup::Fresh(entry) => {
                read.log(
                    &self.link.node.address,
                    "cache entry found; waiting for a fence",
                );
                entry.count_served(query);
                if let Some(records) = entry.records() {
                    self.wide_skus.record(|| read.key(), records.heap_bytes());
                }
                self.awaiting_fence.push_back((read, entry));
            }
            Lookup::Hot { .. } => self.to_fill.push(read),
            Lookup::Cold => self.send_direct(read),
        }
    }

    /// `None` if the reply may be of any size.
    #[inline]
    fn expected_bytes(&self, read: &Read, lookup: &Lookup) -> Option<usize> {
        let is_filtered = read.request.query.is_filtered();
        let estimate = read.request.allowance.bytes_per_sku();
        let wide = || self.wide_skus.size_of(|| read.key());
        match lookup {
            Lookup::Hot { bytes } => bytes.or_else(wide).or(estimate.filter(|_| !is_filtered)),
            _ if is_filtered => estimate,
            Lookup::Fresh(entry) => {
                let bytes = entry.records().map(Records::heap_bytes);
                // Its fill has been requested, and costs Redis nothing more.
                bytes.or_else(wide).or(estimate).or(Some(0))
            }
            Lookup::Cold => wide().or(estimate),
        }
    }

    fn send_direct(&mut self, read: Read) {
        let request = read.request.clone();
        let sku = read.sku;
        let node = &self.link.node.address;
        if read.mode == ReadMode::Cached && self.cache.as_ref().is_some_and(|cache| cache.is_on()) {
            read.log(node, "cache miss");
            METRICS.cache_misses.inc();
        }
        match request.query.is_filtered() {
            true => read.log(node, "sending HMGET"),
            false => read.log(node, "sending HVALS"),
        }
        if read.mode == ReadMode::Asking {
            (self.link.push(Command::Asking)).extend_from_slice(commands::ASKING);
        }
        commands::read(self.link.push(Command::Direct(read)), &request.query, sku);
    }

    fn request_fills(&mut self, cache: &Cache, now: Instant) {
        let node = &self.link.node.address;
        cache.request_fills(
            self.to_fill.drain(..),
            Read::key,
            now,
            |mut read, entry, is_new| {
                if is_new {
                    read.log(node, "cache miss; sending HGETALL to fill it");
                    read.mode = ReadMode::Filling;
                } else {
                    read.log(node, "cache entry found; waiting for a fence");
                    entry.count_served(&read.request.query);
                }
                self.awaiting_fence.push_back((read, entry));
            },
        );
    }
}

#[inline]
fn starts_turn(queue: &Queue<Read>, read: &Read, priority: Priority) -> bool {
    let last = queue.last(priority);
    last.is_none_or(|last| !Rc::ptr_eq(&last.request, &read.request))
}

/// Behind a backlog, a request is refused if it has waited too long or its client has hung up.
#[inline]
fn begin_turn(queue: &Queue<Read>, read: &Read, now: Instant) {
    let request = &read.request;
    request.allowance.limit_to(max_round_bytes());
    if queue.has_backlog() && request.stage.get() == Stage::Refusable {
        let waited = now.saturating_duration_since(request.round_started_at.get());
        if queue.is_too_late(waited) || request.requester.has_hung_up.get() {
            request.stage.set(Stage::Abandoned);
            read.fail(StoreError::Overloaded);
        }
    }
}

/// Reads are safe to repeat, so those without a reply go back to their requests to be routed again.
impl Drop for Pipeline {
    fn drop(&mut self) {
        let sent = self.link.unanswered().filter_map(|command| match command {
            Command::Direct(read) => Some(read),
            Command::Asking => None,
        });
        let awaiting_fence = self.awaiting_fence.iter().map(|(read, _)| read);
        let queued = self.queues.iter().flat_map(Queue::iter);
        let queued = queued.inspect(|read| read.request.queued.update(|queued| queued - 1));
        for read in sent.chain(awaiting_fence).chain(queued) {
            read.retry(Retry::Reroute);
        }
    }
}
