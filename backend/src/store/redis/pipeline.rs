//! The protocol state of one Redis connection: the commands to send, and the replies that are due.
//! It does no I/O. This file decides what is sent, and `replies.rs` acts on what comes back.

use std::collections::VecDeque;
use std::mem::swap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use everyhop_redis::Address;

use super::cache::{Cache, PREFETCH_KEYS, Plan};
use super::cache_entry::Entry;
use super::commands;
use super::queue::{Priority, Queue};
use super::read::{Path, Read, Width};
use super::request::{PendingRequest, Retry, Stage};
use super::wide_skus::{WIDE_BYTES, WideSkus};
use crate::metrics::METRICS;
use crate::query::SkuIndex;
use crate::store::batch::max_round_bytes;
use crate::store::error::StoreError;

/// The windows of the two queues. A narrow read waits behind no more wide ones than fill theirs.
const MAX_NARROW_WINDOW: usize = 4 << 20;
const MAX_WIDE_WINDOW: usize = 1 << 20;
/// What a read counts for in a window while its size is unknown, or known only not to be wide.
const UNKNOWN_BYTES: usize = WIDE_BYTES / 2;
const NARROW_BYTES: usize = 2 << 10;
/// A command costs Redis and the worker about as much as this many bytes of a reply.
const COMMAND_BYTES: usize = 256;
/// Sending this much of a slot map costs a node about as much as one read.
const SLOT_MAP_BYTES_PER_READ: usize = 1024;

/// What a node said of itself when the connection was set up.
#[derive(Clone, Debug)]
pub struct NodeInfo {
    pub address: Address,
    pub is_cluster: bool,
    pub is_replica: bool,
    pub speaks_resp3: bool,
    /// How many reads cost the node as much as a fence, however short its slot map.
    pub reads_per_fence: usize,
    pub role_check: RoleCheck,
}

/// When to ask a node for its role. A standalone primary that was demoted and a replica that has
/// lost its primary both still answer reads, with old data or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoleCheck {
    /// For a Cluster primary, which redirects once it is demoted, and a node that will not say.
    Never,
    /// For a standalone primary that has no replica to fail over to.
    EachHeartbeat,
    /// This command goes ahead of the reads, so that a change closes the connection first.
    EachFlush(&'static [u8]),
}

pub struct Pipeline {
    pub node: NodeInfo,
    pub cache: Option<Cache>,
    pub wide_skus: WideSkus,
    /// The reads that have not been sent, for each [`Width`].
    queues: [Queue<Read>; 2],
    /// The shortest that a heartbeat has taken, which is that of an idle link.
    pub min_round_trip: Option<Duration>,
    /// The commands of the next flush.
    write_buf: Vec<u8>,
    /// One for each command that has no reply yet, oldest first.
    pub expected: VecDeque<Expected>,
    /// How many of `expected` have been flushed.
    pub flushed: usize,
    /// The reads that found a cache entry, oldest first.
    pub awaiting_fence: VecDeque<(Read, Rc<Entry>)>,
    /// The last reply to `CLUSTER SLOTS`.
    pub slot_map: Vec<u8>,
    pub events: Events,
    pub error_logged_at: Option<Instant>,
}

/// What replies have shown that concerns the connection's task, which takes it after each read.
#[derive(Default)]
pub struct Events {
    pub errors: u64,
    pub got_heartbeat: bool,
    pub is_topology_stale: bool,
}

/// The command that a reply answers.
pub enum Expected {
    /// `HVALS` or `HMGET`, without the cache.
    Direct(Read),
    Asking,
    /// The three commands of a fill: `CLIENT CACHING`, `HGETALL` and `PTTL`.
    FillTracking(Rc<Entry>),
    FillRecords(Read, Rc<Entry>),
    FillTtl(Rc<Entry>),
    /// The fence for this many of [`Pipeline::awaiting_fence`].
    Fence(usize),
    RoleCheck,
    Heartbeat,
}

impl NodeInfo {
    /// The command that checks an idle connection. In a Cluster it names no key, since a node
    /// redirects a read of a key that it does not own.
    pub fn heartbeat(&self) -> &'static [u8] {
        match (self.is_cluster, self.speaks_resp3) {
            (false, _) => commands::PROBE,
            (true, true) => commands::HELLO,
            (true, false) => commands::PING,
        }
    }
}

impl Pipeline {
    pub fn new(node: NodeInfo, cache: Option<Cache>, timeout: Duration, now: Instant) -> Self {
        let mut pipeline = Self {
            node,
            cache,
            wide_skus: WideSkus::default(),
            queues: [MAX_NARROW_WINDOW, MAX_WIDE_WINDOW].map(|max| Queue::new(timeout, max, now)),
            min_round_trip: None,
            write_buf: Vec::new(),
            expected: VecDeque::new(),
            flushed: 0,
            awaiting_fence: VecDeque::new(),
            slot_map: Vec::new(),
            events: Events::default(),
            error_logged_at: None,
        };
        if pipeline.node.is_cluster && pipeline.cache.is_some() {
            // Later fences are compared with this first slot map.
            pipeline.check_role();
            pipeline.push(commands::CLUSTER_SLOTS, Expected::Fence(0));
        }
        pipeline
    }

    /// How many reads have not been sent.
    pub fn queued(&self) -> usize {
        self.queues.iter().map(Queue::len).sum()
    }

    /// Whether the last flush left reads behind.
    pub fn has_backlog(&self) -> bool {
        self.queues.iter().any(Queue::has_backlog)
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.queues.iter().any(Queue::can_pop) || !self.write_buf.is_empty()
    }

    /// Reads a SKU through the cache, if there is one. It refuses a new request that would wait too long.
    #[inline]
    pub fn read(
        &mut self,
        request: &Rc<PendingRequest>,
        sku: SkuIndex,
        priority: Priority,
    ) -> Result<(), StoreError> {
        let read = self.new_read(request, sku, Path::Cached);
        let queue = &self.queues[read.width as usize];
        let is_new = priority == Priority::Waiting && request.stage.get() == Stage::Refusable;
        if is_new && starts_turn(queue, &read, priority) && !queue.admits() {
            return Err(StoreError::Overloaded);
        }
        self.enqueue(read, priority);
        Ok(())
    }

    /// Reads a SKU again, without the cache.
    pub fn retry(&mut self, request: &Rc<PendingRequest>, sku: SkuIndex, retry: &Retry) {
        let path = match retry {
            Retry::Ask(_) => Path::Asking,
            _ => Path::Direct,
        };
        self.enqueue(self.new_read(request, sku, path), Priority::Resumed);
    }

    /// Call it when a read that was sent has its reply.
    #[inline]
    pub fn on_delivered(&mut self, read: &Read) {
        self.queues[read.width as usize].on_delivered(read.cost as usize + COMMAND_BYTES);
    }

    /// Asks whether the node is alive and still has the same role.
    pub fn heartbeat(&mut self) {
        self.check_role();
        if self.node.role_check == RoleCheck::EachHeartbeat {
            self.push(commands::ROLE, Expected::RoleCheck);
        }
        self.push(self.node.heartbeat(), Expected::Heartbeat);
    }

    /// Swaps the commands for the reads that the windows admit, and one fence for all of them, into
    /// the empty `bytes`. Returns the number of commands.
    pub fn flush(&mut self, bytes: &mut Vec<u8>, now: Instant) -> usize {
        let already_awaiting = self.awaiting_fence.len();
        let fence_cost = self.node.reads_per_fence + self.slot_map.len() / SLOT_MAP_BYTES_PER_READ;
        let path = match self.cache.is_some() && self.queued() >= fence_cost {
            true => Path::Cached,
            false => Path::Direct,
        };
        if self.needs_flush() {
            self.check_role();
        }
        let misses =
            self.send_queue(Width::Narrow, path, now) + self.send_queue(Width::Wide, path, now);

        let reads = self.awaiting_fence.len() - already_awaiting;
        if let Some((read, _)) = self.awaiting_fence.get(already_awaiting) {
            // The slot map shows a slot that has moved. A key makes a Redis proxy pass the fence on.
            match self.node.is_cluster {
                true => self.write_buf.extend_from_slice(commands::CLUSTER_SLOTS),
                false => commands::ttl(&mut self.write_buf, &read.request.query, read.sku),
            }
            self.expected.push_back(Expected::Fence(reads));
        }
        if misses > 0 && self.cache.is_some() {
            METRICS.cache_misses.inc_by(misses);
        }
        swap(&mut self.write_buf, bytes);
        let commands = self.expected.len() - self.flushed;
        self.flushed = self.expected.len();
        commands
    }

    #[inline]
    fn new_read(&self, request: &Rc<PendingRequest>, sku: SkuIndex, path: Path) -> Read {
        let query = &request.query;
        let key = || (query.sku(sku), query.view());
        let is_wide = request.allowance.bytes_per_sku() >= Some(WIDE_BYTES)
            || (self.wide_skus.size_of(key).is_some() && !query.is_filtered());
        Read {
            request: request.clone(),
            sku,
            path,
            width: if is_wide { Width::Wide } else { Width::Narrow },
            cost: 0,
        }
    }

    #[inline]
    fn enqueue(&mut self, read: Read, priority: Priority) {
        read.request.buffer().outstanding += 1;
        read.request.queued.update(|queued| queued + 1);
        let queue = &mut self.queues[read.width as usize];
        let starts_turn = starts_turn(queue, &read, priority);
        queue.push(read, priority, starts_turn);
    }

    /// Sends what one window admits, and returns how many reads missed the cache. `path` says
    /// whether this flush uses the cache.
    fn send_queue(&mut self, width: Width, path: Path, now: Instant) -> u64 {
        let mut misses = 0;
        for count in 0.. {
            let queue = &mut self.queues[width as usize];
            if let Some(cache) = &self.cache
                && count % PREFETCH_KEYS == 0
                && path == Path::Cached
                && queue.can_pop()
            {
                cache.prefetch(queue.iter().map(Read::key));
            }
            let Some((read, starts_turn)) = queue.pop() else {
                break;
            };
            let request = &read.request;
            request.queued.update(|queued| queued - 1);
            if starts_turn {
                begin_turn(queue, &read, now);
            }
            if request.stage.get() != Stage::Abandoned {
                misses += u64::from(self.send(read, path, now));
            }
        }
        self.queues[width as usize].end_flush(now, self.min_round_trip.unwrap_or_default());
        misses
    }

    /// Looks a read up in the cache, asks Redis for it, or defers it. Returns whether it was a miss.
    #[inline]
    fn send(&mut self, mut read: Read, path: Path, now: Instant) -> bool {
        let PendingRequest {
            query, allowance, ..
        } = &*read.request;
        if allowance.is_spent() {
            read.defer();
            return false;
        }
        // A fill fetches every location, and a read of a few has not shown how many there are.
        let may_fill = || !query.is_filtered() || allowance.take_sample(read.sku);
        let plan = match (&mut self.cache, path, read.path) {
            (Some(cache), Path::Cached, Path::Cached) => cache.plan(query, read.sku, now, may_fill),
            _ => Plan::Direct,
        };
        let cost = match self.expected_bytes(&read, &plan) {
            Some(bytes) => {
                allowance.spend(bytes);
                bytes
            }
            None if allowance.take_sample(read.sku) => UNKNOWN_BYTES,
            None => {
                read.defer();
                return false;
            }
        };
        read.cost = cost as u32;
        self.queues[read.width as usize].on_sent(cost + COMMAND_BYTES);
        let is_miss = read.path == Path::Cached && !matches!(plan, Plan::Fence(_));
        self.follow(plan, read);
        is_miss
    }

    /// `None` if the reply may be of any size.
    #[inline]
    fn expected_bytes(&self, read: &Read, plan: &Plan) -> Option<usize> {
        let estimate = read.request.allowance.bytes_per_sku();
        let wide = || self.wide_skus.size_of(|| read.key());
        match plan {
            // The SKU has been read before, or is a sample.
            Plan::Fill(_) => wide().or(Some(NARROW_BYTES)),
            _ if read.request.query.is_filtered() => estimate,
            Plan::Fence(entry) => match entry.records() {
                Some(records) => Some(records.heap_bytes()),
                None => wide().or(Some(NARROW_BYTES)),
            },
            Plan::Direct => wide().or(estimate),
        }
    }

    fn check_role(&mut self) {
        if let RoleCheck::EachFlush(command) = self.node.role_check
            && self.write_buf.is_empty()
        {
            self.push(command, Expected::RoleCheck);
        }
    }

    #[inline]
    fn follow(&mut self, plan: Plan, read: Read) {
        let node = &self.node.address;
        let query = &read.request.query;
        match plan {
            Plan::Fence(entry) => {
                read.log(node, "cache entry found; waiting for a fence");
                self.awaiting_fence.push_back((read, entry));
            }
            Plan::Fill(entry) => {
                read.log(node, "cache miss; sending HGETALL to fill it");
                commands::fill(&mut self.write_buf, query, read.sku);
                self.expected.extend([
                    Expected::FillTracking(entry.clone()),
                    Expected::FillRecords(read, entry.clone()),
                    Expected::FillTtl(entry),
                ]);
            }
            Plan::Direct => {
                if self.cache.is_some() && read.path == Path::Cached {
                    read.log(node, "cache miss");
                }
                match query.is_filtered() {
                    true => read.log(node, "sending HMGET"),
                    false => read.log(node, "sending HVALS"),
                }
                if read.path == Path::Asking {
                    self.push(commands::ASKING, Expected::Asking);
                }
                commands::read(&mut self.write_buf, query, read.sku);
                self.expected.push_back(Expected::Direct(read));
            }
        }
    }

    fn push(&mut self, command: &[u8], expected: Expected) {
        self.write_buf.extend_from_slice(command);
        self.expected.push_back(expected);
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
        let sent = self.expected.iter().filter_map(|expected| match expected {
            Expected::Direct(read) | Expected::FillRecords(read, _) => Some(read),
            _ => None,
        });
        let awaiting_fence = self.awaiting_fence.iter().map(|(read, _)| read);
        let queued = self.queues.iter().flat_map(Queue::iter);
        let queued = queued.inspect(|read| read.request.queued.update(|queued| queued - 1));
        for read in sent.chain(awaiting_fence).chain(queued) {
            read.retry(Retry::Reroute);
        }
    }
}
