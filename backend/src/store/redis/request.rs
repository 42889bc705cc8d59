//! Where a request meets its replies: connections land records here, and the request takes them.

use std::cell::RefCell;
use std::mem::take;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use everyhop_redis::Address;
use smallvec::SmallVec;

use super::cache::Entry;
use super::records::Records;
use crate::budget::{self, Held};
use crate::query::{Query, SkuIndex};
use crate::store::Fault;

/// A batch leaves in one piece, and so in one write, unless part of it takes longer than this.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Lookup {
    pub query: Query,
    landing: RefCell<Landing>,
}

/// Where to read a SKU again. A second read never uses the cache, so it cannot miss twice.
#[derive(Clone, Debug)]
pub enum Retry {
    Anywhere,
    Primary,
    Moved(Box<Address>),
    Ask(Box<Address>),
}

/// Every SKU that is expected ends in exactly one of `records`, `hits`, `retries`, `deferred` and `fault`.
struct Landing {
    expected: usize,
    expected_bytes: usize,
    began: Instant,
    records: Vec<u8>,
    held: Held,
    /// The size past which `records` takes no more, set when the first lands.
    limit: usize,
    /// How many SKUs made `records`.
    answered: usize,
    hits: Vec<Rc<Entry>>,
    retries: Vec<(SkuIndex, Retry)>,
    deferred: Vec<SkuIndex>,
    fault: Option<Fault>,
    is_overdue: bool,
    waker: Option<Waker>,
}

impl Lookup {
    pub fn new(query: Query, now: Instant) -> Rc<Self> {
        let landing = Landing {
            expected: 0,
            expected_bytes: 0,
            began: now,
            records: Vec::new(),
            held: Held::default(),
            limit: 0,
            answered: 0,
            hits: Vec::new(),
            retries: Vec::new(),
            deferred: Vec::new(),
            fault: None,
            is_overdue: false,
            waker: None,
        };
        Rc::new(Self {
            query,
            landing: RefCell::new(landing),
        })
    }

    // What a connection calls.

    pub fn expect(&self) {
        self.landing.borrow_mut().expected += 1;
    }

    /// Lets `write` append one SKU's records. When SKUs turn out far larger than was guessed, the
    /// rest of the batch is dropped and read again later, which keeps memory bounded.
    pub fn land(&self, sku: SkuIndex, write: impl FnOnce(&mut Vec<u8>)) {
        let write = |out: &mut Vec<u8>| {
            write(out);
            Some(())
        };
        if self.try_land(write).is_none() {
            let landing = &mut *self.landing.borrow_mut();
            landing.deferred.push(sku);
            landing.arrived();
        }
    }

    /// The SKU is still expected if there is no room for it, or `write` declines.
    #[inline]
    pub fn try_land<T>(&self, write: impl FnOnce(&mut Vec<u8>) -> Option<T>) -> Option<T> {
        let landing = &mut *self.landing.borrow_mut();
        if landing.answered == 0 {
            landing.limit = 2 * budget::batch_bytes();
            landing
                .records
                .reserve(landing.expected_bytes.min(landing.limit));
        }
        if landing.records.len() >= landing.limit {
            return None;
        }
        let written = write(&mut landing.records);
        landing.held.set(landing.records.capacity());
        if written.is_some() {
            landing.answered += 1;
            landing.arrived();
        }
        written
    }

    /// The entry is copied later, by the request, so its bytes are still in the CPU's cache when
    /// they are encrypted.
    pub fn hit(&self, entry: Rc<Entry>) {
        let landing = &mut *self.landing.borrow_mut();
        landing.hits.reserve(landing.expected);
        landing.hits.push(entry);
        landing.arrived();
    }

    pub fn retry(&self, sku: SkuIndex, retry: Retry) {
        let landing = &mut *self.landing.borrow_mut();
        landing.retries.push((sku, retry));
        landing.arrived();
    }

    pub fn fail(&self, fault: Fault) {
        let landing = &mut *self.landing.borrow_mut();
        landing.fault.get_or_insert(fault);
        landing.expected -= 1;
        landing.wake();
    }

    /// Applies the deadlines. The answer is `Ok(false)` once nothing is expected.
    pub fn watch(&self, now: Instant, timeout: Duration) -> Result<bool, Fault> {
        let landing = &mut *self.landing.borrow_mut();
        if landing.expected == 0 || landing.fault.is_some() {
            return Ok(false);
        }
        if now >= landing.began + timeout {
            landing.wake();
            return Err(landing.fault.insert(Fault::Timeout).clone());
        }
        if now >= landing.began + PATIENCE && landing.has_records() {
            landing.is_overdue = true;
            landing.wake();
        }
        Ok(true)
    }

    // What the request calls.

    /// Starts the clock of a batch that is guessed to come to `bytes`.
    pub fn begin(&self, now: Instant, bytes: usize) {
        let landing = &mut *self.landing.borrow_mut();
        (landing.began, landing.expected_bytes) = (now, bytes);
    }

    pub fn began(&self) -> Instant {
        self.landing.borrow().began
    }

    pub fn is_expecting(&self) -> bool {
        self.landing.borrow().expected > 0
    }

    /// Whether everything that was asked for has been taken or deferred.
    pub fn is_idle(&self) -> bool {
        let landing = self.landing.borrow();
        landing.expected == 0
            && !landing.has_records()
            && landing.retries.is_empty()
            && landing.fault.is_none()
    }

    /// Ready when all of the batch has arrived, or some of it has and the rest is overdue.
    pub fn poll_landed(&self, context: &Context) -> Poll<Result<(), Fault>> {
        let landing = &mut *self.landing.borrow_mut();
        if let Some(fault) = &landing.fault {
            return Poll::Ready(Err(fault.clone()));
        }
        if take(&mut landing.is_overdue) || landing.expected == 0 {
            return Poll::Ready(Ok(()));
        }
        landing.waker = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn is_mostly_cached(&self) -> bool {
        let landing = self.landing.borrow();
        landing.hits.len() > landing.answered
    }

    pub fn take_retries(&self) -> Vec<(SkuIndex, Retry)> {
        take(&mut self.landing.borrow_mut().retries)
    }

    pub fn take_deferred(&self) -> Vec<SkuIndex> {
        take(&mut self.landing.borrow_mut().deferred)
    }

    /// Up to about a batch of records, each behind a comma, and how many SKUs made them.
    pub fn take_records(&self) -> (Vec<u8>, usize) {
        let landing = &mut *self.landing.borrow_mut();
        let mut bytes = take(&mut landing.records);
        landing.held.set(0);
        let all = landing.hits.iter().filter_map(|entry| entry.records());
        if self.query.is_filtered() {
            all.clone().take(64).for_each(Records::prefetch);
        }
        // Finding them all first sizes the answer exactly, and lets the copies overlap their waits.
        let (mut parts, limit) = (SmallVec::<[&[u8]; 64]>::new(), budget::batch_bytes());
        let (mut size, mut hits) = (bytes.len(), 0);
        for records in all {
            if size >= limit {
                break;
            }
            records.select(&self.query, |part| {
                size += part.len();
                parts.push(part);
            });
            hits += 1;
        }
        bytes.reserve_exact(size + 2 - bytes.len());
        parts
            .into_iter()
            .for_each(|part| bytes.extend_from_slice(part));
        landing.hits.drain(..hits);
        (bytes, take(&mut landing.answered) + hits)
    }
}

impl Landing {
    fn has_records(&self) -> bool {
        !self.records.is_empty() || !self.hits.is_empty()
    }

    fn arrived(&mut self) {
        self.expected -= 1;
        if self.expected == 0 {
            self.wake();
        }
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
