//! One view of one SKU in a cache, and the memory budget that all caches share.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use inventory::format::View;
use smallvec::SmallVec;

use super::records::Records;
use crate::metrics::METRICS;
use crate::query::Query;

/// About what an entry takes in its cache's hash table, spare capacity included.
const TABLE_BYTES_PER_ENTRY: usize = 64;

pub struct Entry {
    pub sku: SmallVec<[u8; 24]>,
    pub view: View,
    pub state: Cell<EntryState>,
    /// How many records have been asked of it since its fill.
    pub served: Cell<u32>,
    contents: OnceCell<(Records, Arc<CacheBudget>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryState {
    /// The replies to its fill have not all arrived.
    Filling,
    Valid,
    /// It has left its cache.
    Invalid,
}

/// The bytes that all the caches of the process may hold.
#[derive(Debug)]
pub struct CacheBudget {
    pub limit: usize,
    used: AtomicUsize,
}

impl Entry {
    pub fn new(sku: &[u8], view: View) -> Self {
        Self {
            sku: SmallVec::from_slice(sku),
            view,
            state: Cell::new(EntryState::Filling),
            served: Cell::new(0),
            contents: OnceCell::new(),
        }
    }

    /// Whether it is filled, and no reply so far has invalidated it.
    pub fn is_valid(&self) -> bool {
        self.state.get() == EntryState::Valid
    }

    /// They never change, so an entry that was valid at a request's fence stays good for that request.
    pub fn records(&self) -> Option<&Records> {
        self.contents.get().map(|(records, _)| records)
    }

    /// Does nothing if the entry has been invalidated meanwhile, or the records do not fit.
    pub fn fill(&self, records: Records, budget: &Arc<CacheBudget>) {
        let bytes = self.bytes_with(&records);
        if self.state.get() == EntryState::Filling && budget.try_reserve(bytes) {
            METRICS.cache_bytes.add(bytes as i64);
            self.contents.get_or_init(|| (records, budget.clone()));
        }
    }

    pub fn count_served(&self, query: &Query) {
        let served = match query.locations().len() {
            0 => u32::MAX,
            locations => self.served.get().saturating_add(locations as u32),
        };
        self.served.set(served);
    }

    fn bytes_with(&self, records: &Records) -> usize {
        records.heap_bytes() + self.sku.len() + size_of::<Self>() + TABLE_BYTES_PER_ENTRY
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some((records, budget)) = self.contents.get() {
            let bytes = self.bytes_with(records);
            budget.used.fetch_sub(bytes, Relaxed);
            METRICS.cache_bytes.sub(bytes as i64);
        }
    }
}

impl CacheBudget {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            used: AtomicUsize::new(0),
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn is_nearly_full(&self) -> bool {
        self.free() < self.limit / 4
    }

    pub fn fits_largest_entry(&self) -> bool {
        self.free() >= self.max_entry_bytes()
    }

    fn free(&self) -> usize {
        self.limit - self.used()
    }

    fn max_entry_bytes(&self) -> usize {
        self.limit / 16
    }

    fn try_reserve(&self, bytes: usize) -> bool {
        let fits = |used: usize| Some(used + bytes).filter(|&used| used <= self.limit);
        bytes <= self.max_entry_bytes() && self.used.fetch_update(Relaxed, Relaxed, fits).is_ok()
    }
}
