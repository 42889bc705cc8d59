//! The state that a request shares with the connection tasks. They put the result of each read
//! here and wake the request, which takes the results out.

use std::cell::{Cell, RefCell};
use std::mem::take;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use everyhop_redis::Address;
use smallvec::SmallVec;

use super::cache_entry::Entry;
use super::records::Records;
use crate::budget::{self, Reservation};
use crate::query::{Query, SkuIndex};
use crate::request_id::RequestId;
use crate::store::error::StoreError;

/// A batch becomes one chunk, and so one write, unless part of it takes longer than this.
const PARTIAL_BATCH_DELAY: Duration = Duration::from_millis(20);

pub struct PendingRequest {
    pub id: RequestId,
    pub query: Query,
    batch_started_at: Cell<Instant>,
    buffer: RefCell<ReplyBuffer>,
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

/// Each outstanding read ends in exactly one of `records`, `hits`, `retries`, `deferred` and `error`.
#[derive(Default)]
struct ReplyBuffer {
    outstanding: usize,
    estimated_bytes: usize,
    /// Comma-prefixed, from Redis's replies.
    records: Vec<u8>,
    /// How many SKUs are in `records`.
    skus: usize,
    /// The size past which `records` takes no more, set at the first reply.
    max_bytes: usize,
    reservation: Reservation,
    hits: Vec<Rc<Entry>>,
    retries: Vec<(SkuIndex, Retry)>,
    /// SKUs whose records did not fit, and which a later batch reads again.
    deferred: Vec<SkuIndex>,
    error: Option<StoreError>,
    /// Whether what has arrived should be sent without the rest of its batch.
    is_overdue: bool,
    waker: Option<Waker>,
}

/// What a connection's task calls, once for each read.
impl PendingRequest {
    /// Lets `write` append one SKU's records. If the batch is already far larger than estimated,
    /// the SKU is deferred instead, which keeps memory bounded.
    pub fn push_records(&self, sku: SkuIndex, write: impl FnOnce(&mut Vec<u8>)) {
        let buffer = &mut *self.buffer.borrow_mut();
        if buffer.skus == 0 {
            buffer.max_bytes = 2 * budget::batch_bytes();
            buffer
                .records
                .reserve(buffer.estimated_bytes.min(buffer.max_bytes));
        }
        if buffer.records.len() < buffer.max_bytes {
            write(&mut buffer.records);
            buffer.reservation.resize(buffer.records.capacity());
            buffer.skus += 1;
        } else {
            buffer.deferred.push(sku);
        }
        buffer.finish_read();
    }

    /// The request copies the entry later, so that the bytes are still in the CPU's cache when they
    /// are encrypted.
    pub fn push_hit(&self, entry: Rc<Entry>) {
        let buffer = &mut *self.buffer.borrow_mut();
        buffer.hits.reserve(buffer.outstanding);
        buffer.hits.push(entry);
        buffer.finish_read();
    }

    pub fn push_retry(&self, sku: SkuIndex, retry: Retry) {
        let buffer = &mut *self.buffer.borrow_mut();
        buffer.retries.push((sku, retry));
        buffer.finish_read();
    }

    pub fn push_error(&self, error: StoreError) {
        let buffer = &mut *self.buffer.borrow_mut();
        buffer.error.get_or_insert(error);
        buffer.finish_read();
        buffer.wake();
    }
}

/// What the request's own task calls.
impl PendingRequest {
    pub fn new(id: RequestId, query: Query, now: Instant) -> Rc<Self> {
        Rc::new(Self {
            id,
            query,
            batch_started_at: Cell::new(now),
            buffer: RefCell::default(),
        })
    }

    /// Starts the batch's timeout.
    pub fn begin_batch(&self, now: Instant, estimated_bytes: usize) {
        self.batch_started_at.set(now);
        self.buffer.borrow_mut().estimated_bytes = estimated_bytes;
    }

    pub fn batch_started_at(&self) -> Instant {
        self.batch_started_at.get()
    }

    pub fn begin_read(&self) {
        self.buffer.borrow_mut().outstanding += 1;
    }

    /// For a SKU that could not be sent, because its node is down or unknown.
    pub fn retry_later(&self, sku: SkuIndex, retry: Retry) {
        self.buffer.borrow_mut().retries.push((sku, retry));
    }

    pub fn has_outstanding_reads(&self) -> bool {
        self.buffer.borrow().outstanding > 0
    }

    /// Whether every read so far has been taken or deferred.
    pub fn is_idle(&self) -> bool {
        let buffer = self.buffer.borrow();
        buffer.outstanding == 0
            && !buffer.has_records()
            && buffer.retries.is_empty()
            && buffer.error.is_none()
    }

    /// Ready when all of the batch has arrived, or some of it has and the rest is overdue.
    pub fn poll_batch(&self, context: &Context) -> Poll<Result<(), StoreError>> {
        let buffer = &mut *self.buffer.borrow_mut();
        if let Some(error) = &buffer.error {
            return Poll::Ready(Err(error.clone()));
        }
        if take(&mut buffer.is_overdue) || buffer.outstanding == 0 {
            return Poll::Ready(Ok(()));
        }
        buffer.waker = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn take_retries(&self) -> Vec<(SkuIndex, Retry)> {
        take(&mut self.buffer.borrow_mut().retries)
    }

    pub fn take_deferred(&self) -> Vec<SkuIndex> {
        take(&mut self.buffer.borrow_mut().deferred)
    }

    /// Up to about a batch of comma-prefixed records, and the number of their SKUs.
    pub fn take_records(&self) -> (Vec<u8>, usize) {
        let buffer = &mut *self.buffer.borrow_mut();
        let mut bytes = take(&mut buffer.records);
        buffer.reservation.resize(0);
        let cached = buffer.hits.iter().filter_map(|entry| entry.records());
        if self.query.is_filtered() {
            cached.clone().take(64).for_each(Records::prefetch);
        }
        // The cached records are found first, so that the chunk grows once.
        let limit = budget::batch_bytes();
        let mut parts = SmallVec::<[&[u8]; 64]>::new();
        let mut size = bytes.len();
        let mut hits = 0;
        for records in cached {
            if size >= limit {
                break;
            }
            records.select(&self.query, |part| {
                size += part.len();
                parts.push(part);
            });
            hits += 1;
        }
        bytes.reserve_exact(size + "[]".len() - bytes.len());
        for part in parts {
            bytes.extend_from_slice(part);
        }
        buffer.hits.drain(..hits);
        (bytes, take(&mut buffer.skus) + hits)
    }
}

/// What the router's timer calls.
impl PendingRequest {
    /// Fails the request if its batch has taken `timeout`, and wakes it if part of it is overdue.
    pub fn check_deadlines(&self, now: Instant, timeout: Duration) -> BatchState {
        let buffer = &mut *self.buffer.borrow_mut();
        let elapsed = now.saturating_duration_since(self.batch_started_at());
        if buffer.outstanding == 0 || buffer.error.is_some() {
            return BatchState::Finished;
        }
        if elapsed >= timeout {
            buffer.error = Some(StoreError::Timeout);
            buffer.wake();
            return BatchState::TimedOut;
        }
        if elapsed >= PARTIAL_BATCH_DELAY && buffer.has_records() {
            buffer.is_overdue = true;
            buffer.wake();
        }
        BatchState::Waiting
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchState {
    Waiting,
    Finished,
    TimedOut,
}

impl ReplyBuffer {
    fn has_records(&self) -> bool {
        !self.records.is_empty() || !self.hits.is_empty()
    }

    fn finish_read(&mut self) {
        self.outstanding -= 1;
        if self.outstanding == 0 {
            self.wake();
        }
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
