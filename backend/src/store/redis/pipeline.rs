//! The protocol state of one Redis connection: the commands to send, and the replies that are due.
//! It does no I/O. This file decides what is sent, and `replies.rs` acts on what comes back.

use std::collections::VecDeque;
use std::mem::{swap, take};
use std::rc::Rc;
use std::time::Instant;

use everyhop_redis::Address;
use inventory::format::View;

use super::cache::{Cache, PREFETCH_KEYS, Plan};
use super::cache_entry::Entry;
use super::commands;
use super::request::{PendingRequest, Retry};
use crate::metrics::METRICS;
use crate::query::SkuIndex;
use crate::store::error::StoreError;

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
    /// The reads that the next flush looks up in the cache.
    queued: Vec<Read>,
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

/// One SKU of one request.
pub struct Read {
    pub request: Rc<PendingRequest>,
    pub sku: SkuIndex,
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
    pub fn new(node: NodeInfo, cache: Option<Cache>) -> Self {
        let mut pipeline = Self {
            node,
            cache,
            queued: Vec::new(),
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

    /// How many commands and reads have no reply yet.
    pub fn backlog(&self) -> usize {
        self.expected.len() + self.queued.len() + self.awaiting_fence.len()
    }

    pub fn needs_flush(&self) -> bool {
        !self.write_buf.is_empty() || !self.queued.is_empty()
    }

    /// Reads a SKU through the cache, if there is one.
    pub fn read(&mut self, request: &Rc<PendingRequest>, sku: SkuIndex) {
        let read = self.begin_read(request, sku);
        match self.cache {
            Some(_) => self.queued.push(read),
            None => self.push_direct(read),
        }
    }

    /// Reads a SKU again, without the cache.
    pub fn retry(&mut self, request: &Rc<PendingRequest>, sku: SkuIndex, retry: &Retry) {
        let read = self.begin_read(request, sku);
        if let Retry::Ask(_) = retry {
            self.push(commands::ASKING, Expected::Asking);
        }
        self.push_direct(read);
    }

    /// Asks whether the node is alive and still has the same role.
    pub fn heartbeat(&mut self) {
        self.check_role();
        if self.node.role_check == RoleCheck::EachHeartbeat {
            self.push(commands::ROLE, Expected::RoleCheck);
        }
        self.push(self.node.heartbeat(), Expected::Heartbeat);
    }

    /// Swaps the commands for every read since the last flush, and one fence for all of them, into
    /// the empty `bytes`. Returns the number of commands.
    pub fn flush(&mut self, bytes: &mut Vec<u8>, now: Instant) -> usize {
        let mut queued = take(&mut self.queued);
        let total = queued.len();
        let already_awaiting = self.awaiting_fence.len();
        let fence_cost = self.node.reads_per_fence + self.slot_map.len() / SLOT_MAP_BYTES_PER_READ;
        let mut reads = queued.drain(..);
        while let Some(cache) = &self.cache
            && reads.len() > 0
            && total >= fence_cost
        {
            cache.prefetch(reads.as_slice().iter().map(Read::key));
            for read in reads.by_ref().take(PREFETCH_KEYS) {
                self.push_through_cache(read, now);
            }
        }
        reads.for_each(|read| self.push_direct(read));
        self.queued = queued;

        let reads = self.awaiting_fence.len() - already_awaiting;
        if let Some((read, _)) = self.awaiting_fence.get(already_awaiting) {
            // The slot map shows a slot that has moved. A key makes a Redis proxy pass the fence on.
            match self.node.is_cluster {
                true => self.write_buf.extend_from_slice(commands::CLUSTER_SLOTS),
                false => commands::ttl(&mut self.write_buf, &read.request.query, read.sku),
            }
            self.expected.push_back(Expected::Fence(reads));
        }
        if total > reads {
            METRICS.cache_misses.inc_by((total - reads) as u64);
        }
        swap(&mut self.write_buf, bytes);
        let commands = self.expected.len() - self.flushed;
        self.flushed = self.expected.len();
        commands
    }

    fn begin_read(&mut self, request: &Rc<PendingRequest>, sku: SkuIndex) -> Read {
        self.check_role();
        request.buffer().outstanding += 1;
        let request = request.clone();
        Read { request, sku }
    }

    fn check_role(&mut self) {
        if let RoleCheck::EachFlush(command) = self.node.role_check
            && self.write_buf.is_empty()
        {
            self.push(command, Expected::RoleCheck);
        }
    }

    fn push_through_cache(&mut self, read: Read, now: Instant) {
        let query = &read.request.query;
        let cache = self.cache.as_mut();
        match cache.map(|cache| cache.plan(query, read.sku, now)) {
            Some(Plan::Fence(entry)) => {
                read.log(&self.node, "cache entry found; waiting for a fence");
                self.awaiting_fence.push_back((read, entry));
            }
            Some(Plan::Fill(entry)) => {
                read.log(&self.node, "cache miss; sending HGETALL to fill it");
                commands::fill(&mut self.write_buf, query, read.sku);
                self.expected.extend([
                    Expected::FillTracking(entry.clone()),
                    Expected::FillRecords(read, entry.clone()),
                    Expected::FillTtl(entry),
                ]);
            }
            Some(Plan::Direct) | None => {
                read.log(&self.node, "cache miss");
                self.push_direct(read);
            }
        }
    }

    fn push_direct(&mut self, read: Read) {
        let query = &read.request.query;
        match query.is_filtered() {
            true => read.log(&self.node, "sending HMGET"),
            false => read.log(&self.node, "sending HVALS"),
        }
        commands::read(&mut self.write_buf, query, read.sku);
        self.expected.push_back(Expected::Direct(read));
    }

    fn push(&mut self, command: &[u8], expected: Expected) {
        self.write_buf.extend_from_slice(command);
        self.expected.push_back(expected);
    }
}

impl Read {
    pub fn key(&self) -> (&[u8], View) {
        (self.request.query.sku(self.sku), self.request.query.view())
    }

    pub fn retry(&self, retry: Retry) {
        self.request.buffer().push_retry(self.sku, retry);
    }

    pub fn fail(&self, error: StoreError) {
        self.request.buffer().push_error(error);
    }

    /// Logs one step of the read at the debug level.
    #[inline]
    pub fn log(&self, node: &NodeInfo, step: &str) {
        tracing::debug!(
            request = self.request.id,
            sku = &*String::from_utf8_lossy(self.key().0),
            node = %node.address,
            "{step}"
        );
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
        for read in sent.chain(&self.queued).chain(awaiting_fence) {
            read.retry(Retry::Reroute);
        }
    }
}
