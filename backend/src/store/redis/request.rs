//! The state that a request shares with the connection tasks. They put the result of each read
//! here and wake the request, which takes the results out.

use std::cell::{Cell, RefCell, RefMut};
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
    pub batch_started_at: Cell<Instant>,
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
pub struct ReplyBuffer {
    pub outstanding: usize,
    /// The bytes that the batch is expected to bring.
    pub estimate: usize,
    /// Comma-prefixed, from Redis's replies.
    records: Vec<u8>,
    /// How many SKUs are in `records`.
    skus: usize,
    /// The size past which `records` takes no more, set at the first reply.
    max_bytes: usize,
    reservation: Reservation,
    hits: Vec<Rc<Entry>>,
    pub retries: Vec<(SkuIndex, Retry)>,
    /// SKUs whose records did not fit, and which a later batch reads again.
    pub deferred: Vec<SkuIndex>,
    error: Option<StoreError>,
    /// Whether what has arrived should be sent without the rest of its batch.
    is_overdue: bool,
    waker: Option<Waker>,
}

impl PendingRequest {
    pub fn new(id: RequestId, query: Query) -> Rc<Self> {
        Rc::new(Self {
            id,
            query,
            batch_started_at: Cell::new(Instant::now()),
            buffer: RefCell::default(),
        })
    }

    pub fn buffer(&self) -> RefMut<'_, ReplyBuffer> {
        self.buffer.borrow_mut()
    }
}

/// What a connection's task calls, once for each read.
impl ReplyBuffer {
    /// Lets `write` append one SKU's records. If the batch is already far larger than estimated,
    /// the SKU is deferred instead, which keeps memory bounded.
    pub fn push_records(&mut self, sku: SkuIndex, write: impl FnOnce(&mut Vec<u8>)) {
        if self.skus == 0 {
            self.max_bytes = 2 * budget::batch_bytes();
            self.records.reserve(self.estimate.min(self.max_bytes));
        }
        if self.records.len() < self.max_bytes {
            write(&mut self.records);
            self.reservation.resize(self.records.capacity());
            self.skus += 1;
        } else {
            self.deferred.push(sku);
        }
        self.finish_read();
    }

    /// The request copies the entry later, so that the bytes are still in the CPU's cache when they
    /// are encrypted.
    pub fn push_hit(&mut self, entry: Rc<Entry>) {
        self.hits.reserve(self.outstanding);
        self.hits.push(entry);
        self.finish_read();
    }

    pub fn push_retry(&mut self, sku: SkuIndex, retry: Retry) {
        self.retries.push((sku, retry));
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

/// What the request's own task and the router's timer call.
impl ReplyBuffer {
    /// Whether every read so far has been taken or deferred.
    pub fn is_idle(&self) -> bool {
        !self.is_waiting() && !self.has_records() && self.retries.is_empty() && self.error.is_none()
    }

    pub fn is_waiting(&self) -> bool {
        self.outstanding > 0 && self.error.is_none()
    }

    /// Ready when all of the batch has arrived, or some of it has and the rest is overdue.
    pub fn poll_batch(&mut self, context: &Context) -> Poll<Result<(), StoreError>> {
        if take(&mut self.is_overdue) || !self.is_waiting() {
            return Poll::Ready(self.error.clone().map_or(Ok(()), Err));
        }
        self.waker = Some(context.waker().clone());
        Poll::Pending
    }

    /// Fails a batch that is as old as `timeout`, and lets an overdue one go on with what it has.
    pub fn check_age(&mut self, age: Duration, timeout: Duration) {
        if age >= timeout {
            self.error = Some(StoreError::Timeout);
            self.wake();
        } else if age >= PARTIAL_BATCH_DELAY && self.has_records() {
            self.is_overdue = true;
            self.wake();
        }
    }

    /// Up to about a batch of comma-prefixed records, and the number of their SKUs.
    pub fn take_records(&mut self, query: &Query) -> (Vec<u8>, usize) {
        let mut bytes = take(&mut self.records);
        self.reservation.resize(0);
        let cached = self.hits.iter().filter_map(|entry| entry.records());
        if query.is_filtered() {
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
        (bytes, take(&mut self.skus) + hits)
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
