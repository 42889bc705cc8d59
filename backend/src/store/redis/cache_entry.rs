//! One view of one SKU in a cache, and the memory budget that all caches share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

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
    state: AtomicU8,
    /// How many records have been asked of it since its fill. Workers may lose each other's counts.
    served: AtomicU32,
    /// With the budget, if they fit into it.
    contents: OnceLock<(Records, Option<Arc<CacheBudget>>)>,
}

/// The replies to its fill have not all arrived.
const FILLING: u8 = 0;
const VALID: u8 = 1;
/// It has left its cache.
const INVALID: u8 = 2;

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
            state: AtomicU8::new(FILLING),
            served: AtomicU32::new(0),
            contents: OnceLock::new(),
        }
    }

    /// Whether it is filled, and no reply so far has invalidated it.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.state.load(Acquire) == VALID
    }

    pub fn is_filling(&self) -> bool {
        self.state.load(Acquire) == FILLING
    }

    pub fn invalidate(&self) {
        self.state.store(INVALID, Release);
    }

    /// They never change, so an entry that was valid at a request's fence stays good for that request.
    #[inline]
    pub fn records(&self) -> Option<&Records> {
        self.contents.get().map(|(records, _)| records)
    }

    /// Records that cannot be kept still serve the request that asked for the fill.
    pub fn fill(&self, records: Records, budget: &Arc<CacheBudget>) {
        let bytes = self.bytes_with(&records);
        let is_kept = self.is_filling() && budget.try_reserve(bytes);
        if is_kept {
            METRICS.cache_bytes.add(bytes as i64);
        }
        (self.contents).get_or_init(|| (records, is_kept.then(|| budget.clone())));
    }

    /// Ends a fill, and returns whether the entry is now valid.
    pub fn commit(&self) -> bool {
        matches!(self.contents.get(), Some((_, Some(_))))
            && (self
                .state
                .compare_exchange(FILLING, VALID, Release, Relaxed))
            .is_ok()
    }

    #[inline]
    pub fn count_served(&self, query: &Query) {
        // Once it has served as many records as it fetched, no worker writes here.
        if self.records().is_none() || self.unused_records() > 0 {
            let served = match query.locations().len() {
                0 => u32::MAX,
                locations => self.served.load(Relaxed).saturating_add(locations as u32),
            };
            self.served.store(served, Relaxed);
        }
    }

    /// How many more records its fill fetched than it has served.
    #[inline]
    pub fn unused_records(&self) -> u32 {
        let fetched = self.records().map_or(0, Records::count) as u32;
        fetched.saturating_sub(self.served.load(Relaxed))
    }

    fn bytes_with(&self, records: &Records) -> usize {
        records.heap_bytes() + self.sku.len() + size_of::<Self>() + TABLE_BYTES_PER_ENTRY
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some((records, Some(budget))) = self.contents.get() {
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
