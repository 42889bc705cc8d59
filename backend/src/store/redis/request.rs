//! The state that a request shares with the connection tasks. They put the result of each read
//! here and wake the request, which takes the results out.

use std::cell::{Cell, RefCell, RefMut};
use std::mem::take;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use everyhop_redis::Address;
use service::memory::Reservation;
use smallvec::SmallVec;

use super::allowance::Allowance;
use super::cache_entry::Entry;
use super::records::Records;
use crate::query::{Query, SkuIndex};
use crate::requester::{RequestId, Requester};
use crate::store::batch::{batch_bytes, counted_bytes, max_round_bytes};
use crate::store::error::StoreError;

/// A batch becomes one chunk, and so one write, unless part of it takes longer than this.
const PARTIAL_BATCH_DELAY: Duration = Duration::from_millis(20);

pub struct PendingRequest {
    pub id: RequestId,
    pub query: Query,
    pub requester: Rc<Requester>,
    pub stage: Cell<Stage>,
    pub round_started_at: Cell<Instant>,
    pub allowance: Allowance,
    /// How many of its reads are in a queue.
    pub queued: Cell<usize>,
    buffer: RefCell<ReplyBuffer>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Nothing has been sent to the client, so the request can still be refused.
    Refusable,
    /// It waits in a queue for as long as that takes, since an abort is worse than a delay.
    Responding,
    /// Nobody awaits its reads.
    Abandoned,
}

/// Where to read a SKU again. A retry never uses the cache, so it cannot miss twice.
#[derive(Clone, Debug)]
pub enum Retry {
    /// On the node that the router chooses.
    Reroute,
    Primary,
    Moved(Address),
    Ask(Address),
}

/// Unless the request is abandoned, each outstanding read ends in exactly one of `records`, `hits`,
/// `retries`, `deferred` and `error`.
pub struct ReplyBuffer {
    pub outstanding: usize,
    /// Comma-prefixed, from Redis's replies.
    records: Vec<u8>,
    /// How many SKUs are in `records`.
    skus: usize,
    /// The size past which `records` takes no more.
    max_bytes: usize,
    reservation: Reservation,
    hits: Vec<Arc<Entry>>,
    /// About what `hits` will add to the chunk.
    hit_bytes: usize,
    /// How many SKUs had arrived when the round began.
    earlier_skus: usize,
    pub retries: Vec<(SkuIndex, Retry)>,
    /// SKUs that were not allowed or did not fit, and which a later round reads.
    pub deferred: Vec<SkuIndex>,
    error: Option<StoreError>,
    /// Whether what has arrived should be sent without the rest of its batch.
    is_overdue: bool,
    waker: Option<Waker>,
}

impl PendingRequest {
    pub fn new(id: RequestId, query: Query, requester: &Rc<Requester>) -> Rc<Self> {
        Rc::new(Self {
            id,
            query,
            requester: requester.clone(),
            stage: Cell::new(Stage::Refusable),
            round_started_at: Cell::new(Instant::now()),
            allowance: Allowance::default(),
            queued: Cell::new(0),
            buffer: RefCell::new(ReplyBuffer::new(requester.account.reserve(0))),
        })
    }

    /// Frees what has arrived. The query stays in memory until its last read has ended.
    pub fn abandon(&self) {
        self.stage.set(Stage::Abandoned);
        let mut buffer = self.buffer();
        if buffer.outstanding > 0 {
            buffer.records = Vec::new();
            buffer.hits = Vec::new();
            buffer.max_bytes = 0;
            buffer.reservation.resize(self.query.heap_bytes());
        }
    }

    /// Fails a round that is as old as `timeout`, and lets an overdue one go on with what it has.
    pub fn check_age(&self, now: Instant, timeout: Duration) {
        if self.stage.get() == Stage::Responding && self.queued.get() > 0 {
            self.round_started_at.set(now);
        }
        let age = now.saturating_duration_since(self.round_started_at.get());
        let mut buffer = self.buffer();
        if age >= timeout {
            buffer.error = Some(StoreError::Timeout);
            buffer.wake();
        } else if age >= PARTIAL_BATCH_DELAY && buffer.has_new_records() {
            buffer.is_overdue = true;
            buffer.wake();
        }
    }

    pub fn buffer(&self) -> RefMut<'_, ReplyBuffer> {
        self.buffer.borrow_mut()
    }
}

/// What a connection's task calls, once for each read.
impl ReplyBuffer {
    /// Lets `write` append one SKU's records, of about `bytes`. If the batch is already far larger
    /// than estimated, the SKU is deferred instead, which keeps memory bounded.
    pub fn push_records(&mut self, sku: SkuIndex, bytes: usize, write: impl FnOnce(&mut Vec<u8>)) {
        if self.records.len() < self.max_bytes {
            // Room is made for this round alone. A buffer for the whole batch, allocated at the
            // sample, would have left the CPU's cache before the next round filled it.
            if self.records.capacity() - self.records.len() < bytes {
                self.max_bytes = self.max_bytes.min(max_round_bytes());
                let expected = self.outstanding * bytes;
                self.records
                    .reserve(expected.min(self.max_bytes / 2).max(bytes));
            }
            write(&mut self.records);
            self.reservation
                .resize(counted_bytes(self.records.capacity()));
            self.skus += 1;
        } else {
            self.deferred.push(sku);
        }
        self.finish_read();
    }

    /// The request copies the entry later, so that the bytes are still in the CPU's cache when they
    /// are encrypted.
    pub fn push_hit(&mut self, entry: Arc<Entry>, bytes: usize) {
        self.hit_bytes += bytes;
        self.hits.reserve(self.outstanding);
        self.hits.push(entry);
        self.finish_read();
    }

    pub fn push_retry(&mut self, sku: SkuIndex, retry: Retry) {
        self.retries.push((sku, retry));
        self.finish_read();
    }

    pub fn push_deferred(&mut self, sku: SkuIndex) {
        self.deferred.reserve(self.outstanding);
        self.deferred.push(sku);
        self.finish_read();
    }

    pub fn push_error(&mut self, error: StoreError) {
        self.error.get_or_insert(error);
        self.finish_read();
    }

    fn finish_read(&mut self) {
        self.outstanding -= 1;
        if self.outstanding == 0 || self.error.is_some() {
            self.wake();
        }
    }
}

/// What the request's own task calls.
impl ReplyBuffer {
    fn new(reservation: Reservation) -> Self {
        Self {
            outstanding: 0,
            records: Vec::new(),
            skus: 0,
            max_bytes: 0,
            reservation,
            hits: Vec::new(),
            hit_bytes: 0,
            earlier_skus: 0,
            retries: Vec::new(),
            deferred: Vec::new(),
            error: None,
            is_overdue: false,
            waker: None,
        }
    }

    pub fn begin_round(&mut self) {
        self.max_bytes = max_round_bytes();
        self.earlier_skus = self.arrived_skus();
    }

    /// The mean size of the SKUs that have come from Redis and are not yet taken.
    pub fn mean_reply_bytes(&self) -> Option<usize> {
        self.records.len().checked_div(self.skus)
    }

    pub fn arrived_bytes(&self) -> usize {
        self.records.len() + self.hit_bytes
    }

    /// Whether every read so far has been taken or deferred.
    pub fn is_idle(&self) -> bool {
        !self.is_waiting() && !self.has_records() && self.retries.is_empty() && self.error.is_none()
    }

    pub fn is_waiting(&self) -> bool {
        self.outstanding > 0 && self.error.is_none()
    }

    /// Ready when all of the batch's round has arrived, or some of it has and the rest is overdue.
    pub fn poll_batch(&mut self, context: &Context) -> Poll<Result<(), StoreError>> {
        if take(&mut self.is_overdue) || !self.is_waiting() {
            return Poll::Ready(self.error.clone().map_or(Ok(()), Err));
        }
        self.waker = Some(context.waker().clone());
        Poll::Pending
    }

    /// Up to about a batch of comma-prefixed records, and the number of their SKUs.
    pub fn take_records(&mut self, query: &Query) -> (Vec<u8>, usize) {
        let mut bytes = take(&mut self.records);
        let cached = self.hits.iter().filter_map(|entry| entry.records());
        if query.is_filtered() {
            cached.clone().take(64).for_each(Records::prefetch);
        }
        // The cached records are found first, so that the chunk grows once.
        let limit = batch_bytes();
        let mut parts = SmallVec::<[&[u8]; 64]>::new();
        let mut size = bytes.len();
        let mut hits = 0;
        for records in cached {
            if size >= limit {
                break;
            }
            records.select(query, |part| {
                size += part.len();
                parts.push(part);
            });
            hits += 1;
        }
        bytes.reserve_exact(size + "[]".len() - bytes.len());
        for part in parts {
            bytes.extend_from_slice(part);
        }
        self.hits.drain(..hits);
        let left = self.hits.iter().filter_map(|entry| entry.records());
        self.hit_bytes = left.map(Records::heap_bytes).sum();
        self.earlier_skus = 0;
        self.reservation.resize(counted_bytes(self.hit_bytes));
        (bytes, take(&mut self.skus) + hits)
    }

    fn arrived_skus(&self) -> usize {
        self.skus + self.hits.len()
    }

    /// Whether this round has brought anything. A sample alone is not worth a chunk.
    fn has_new_records(&self) -> bool {
        self.has_records() && self.arrived_skus() > self.earlier_skus
    }

    fn has_records(&self) -> bool {
        !self.records.is_empty() || !self.hits.is_empty()
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
