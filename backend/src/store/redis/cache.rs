//! The cache of one Redis connection: what is kept, and for how long. It does no I/O.
//!
//! Redis sends invalidations in order with its replies. A *fence* is a command sent after a request
//! arrived: once its reply is read, so is every invalidation from before the request. A request may
//! therefore use an entry only if it is still [valid](Entry::is_valid) when its fence returns.

use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hashbrown::HashTable;
use inventory::format::View;
use smallvec::SmallVec;

use super::cache_entry::{CacheBudget, Entry, EntryState};
use super::records::Records;
use crate::query::{Query, SkuIndex};

/// Redis sends no invalidation for `SWAPDB`, an expired hash field or a changed ACL. So an entry is
/// refilled after this long.
pub const MAX_AGE: Duration = Duration::from_secs(1);
/// While the budget has space, an expired entry stays this long, as evidence that its SKU is hot.
const EXPIRED_RETENTION: Duration = Duration::from_secs(30);
/// A SKU that could not be cached, for its TTL or its size, is read directly for this long.
const UNCACHEABLE_BACKOFF: Duration = Duration::from_secs(10);
/// Each record that a fill fetched and no request wanted delays the SKU's next fill by this much.
const UNUSED_RECORD_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_BACKOFF_SKUS: usize = 1 << 16;
const RECENT_READS_LEN: usize = 1 << 15;
pub const PREFETCH_KEYS: usize = 32;

pub struct Cache {
    table: HashTable<TableItem>,
    hasher: foldhash::fast::RandomState,
    budget: Arc<CacheBudget>,
    /// The admission filter: a SKU is filled only on its second read.
    recent_reads: RecentReads,
    last_tick: Instant,
    /// By key hash, the time before which a SKU is not filled again.
    backoff_until: HashMap<u64, Instant>,
}

/// Dropping it invalidates the entry, which an invalidation from Redis could no longer find.
struct TableItem {
    hash: u64,
    fill_sent_at: Instant,
    entry: Rc<Entry>,
}

/// A lossy set of the key hashes that were read in this generation or the one before. Each cell
/// holds 16 bits of a hash, plus the generation in which it was inserted.
struct RecentReads {
    cells: Box<[u16]>,
    generation: u16,
}

/// How to read one SKU.
pub enum Plan {
    /// Use the entry if it is valid at the fence. If it is still filling, that ends first.
    Fence(Rc<Entry>),
    /// Read the whole hash with tracking on, then call [`Cache::fill`] and [`Cache::commit`].
    Fill(Rc<Entry>),
    /// Read it without the cache.
    Direct,
}

impl Cache {
    pub fn new(budget: Arc<CacheBudget>, now: Instant) -> Self {
        Self {
            table: HashTable::new(),
            hasher: Default::default(),
            budget,
            recent_reads: RecentReads {
                cells: vec![0; RECENT_READS_LEN].into(),
                generation: 0,
            },
            last_tick: now,
            backoff_until: HashMap::default(),
        }
    }

    /// Loads the entries of the first [`PREFETCH_KEYS`] keys into the CPU's cache. In loops this short
    /// the cache misses overlap, which they would not in [`Self::plan`]. With `Records::prefetch`,
    /// it adds 10% to capacity on requests for 10 cached SKUs at 3 locations.
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = (&'a [u8], View)>) {
        let hashes: SmallVec<[u64; PREFETCH_KEYS]> = keys
            .take(PREFETCH_KEYS)
            .map(|(sku, view)| self.hash(sku, view))
            .collect();
        let items: SmallVec<[&TableItem; PREFETCH_KEYS]> = hashes
            .iter()
            .filter_map(|&hash| self.table.find(hash, |item| item.hash == hash))
            .collect();
        for TableItem { entry, .. } in items {
            std::hint::black_box((Rc::strong_count(entry), entry.sku.len(), entry.state.get()));
        }
    }

    /// `may_fill` is asked before the first fill of a SKU.
    #[inline]
    pub fn plan(
        &mut self,
        query: &Query,
        sku: SkuIndex,
        now: Instant,
        may_fill: impl FnOnce() -> bool,
    ) -> Plan {
        let sku = query.sku(sku);
        let view = query.view();
        let hash = self.hash(sku, view);
        let matches = |item: &TableItem| item.matches(hash, sku, view);
        let is_hot = match self.table.find_entry(hash, matches) {
            Ok(found) if now < found.get().fill_sent_at + MAX_AGE => {
                found.get().entry.count_served(query);
                return Plan::Fence(found.get().entry.clone());
            }
            Ok(expired) => {
                let (item, _) = expired.remove();
                self.evict(item)
            }
            Err(_) => false,
        };
        if !(is_hot || (self.should_fill(hash, now) && may_fill()))
            || !self.budget.fits_largest_entry()
        {
            return Plan::Direct;
        }
        let entry = Rc::new(Entry::new(sku, view));
        let item = TableItem {
            hash,
            fill_sent_at: now,
            entry: entry.clone(),
        };
        self.table.insert_unique(hash, item, |item| item.hash);
        Plan::Fill(entry)
    }

    /// A direct read found this SKU, so it is filled if it is asked for again soon.
    pub fn record_direct_read(&mut self, sku: &[u8], view: View) {
        self.recent_reads.insert(self.hash(sku, view));
    }

    pub fn fill(&self, entry: &Entry, records: Records) {
        entry.fill(records, &self.budget);
    }

    /// Ends the fill of a key that has no TTL.
    pub fn commit(&mut self, entry: &Entry, now: Instant) {
        if entry.state.get() == EntryState::Filling && entry.records().is_some() {
            entry.state.set(EntryState::Valid);
        } else {
            self.abort_fill(entry, now);
        }
    }

    /// Ends the fill of a key that cannot be cached.
    pub fn abort_fill(&mut self, entry: &Entry, now: Instant) {
        if entry.state.get() == EntryState::Filling {
            let hash = self.hash(&entry.sku, entry.view);
            self.remove(hash, &entry.sku, entry.view);
            self.back_off(hash, now + UNCACHEABLE_BACKOFF);
        }
    }

    pub fn invalidate(&mut self, sku: &[u8], view: View) {
        let hash = self.hash(sku, view);
        if let Some(item) = self.remove(hash, sku, view)
            && self.evict(item)
        {
            self.recent_reads.insert(hash);
        }
    }

    pub fn clear(&mut self) {
        self.table.clear();
    }

    /// Frees the entries that no request has refilled. No other eviction is needed: the hottest
    /// SKUs are refilled first, and so take the freed space.
    pub fn evict_expired(&mut self, now: Instant) {
        let is_nearly_full = self.budget.is_nearly_full();
        if now >= self.last_tick + MAX_AGE {
            self.last_tick = now;
            self.recent_reads.next_generation();
            self.backoff_until.retain(|_, until| now < *until);
        } else if !is_nearly_full {
            return;
        }
        let age = match is_nearly_full {
            true => MAX_AGE,
            false => EXPIRED_RETENTION,
        };
        let expired = self.table.extract_if(|item| now >= item.fill_sent_at + age);
        for item in expired.collect::<Vec<_>>() {
            let hash = item.hash;
            if self.evict(item) && is_nearly_full {
                self.recent_reads.insert(hash);
            }
        }
    }

    fn should_fill(&self, hash: u64, now: Instant) -> bool {
        self.recent_reads.contains(hash) && self.backoff_until.get(&hash) <= Some(&now)
    }

    fn remove(&mut self, hash: u64, sku: &[u8], view: View) -> Option<TableItem> {
        let matches = |item: &TableItem| item.matches(hash, sku, view);
        Some(self.table.find_entry(hash, matches).ok()?.remove().0)
    }

    /// Drops a removed entry, and returns whether it served as many records as it fetched. If not,
    /// as for a SKU at thousands of locations that is asked for at one, the next fill is delayed.
    fn evict(&mut self, item: TableItem) -> bool {
        let fetched = item.entry.records().map_or(0, Records::count) as u32;
        let unused = fetched.saturating_sub(item.entry.served.get());
        if unused > 0 {
            let backoff = (UNUSED_RECORD_BACKOFF * unused).min(MAX_BACKOFF);
            self.back_off(item.hash, item.fill_sent_at + backoff);
        }
        unused == 0
    }

    fn back_off(&mut self, hash: u64, until: Instant) {
        if self.backoff_until.len() < MAX_BACKOFF_SKUS {
            self.backoff_until.insert(hash, until);
        }
    }

    fn hash(&self, sku: &[u8], view: View) -> u64 {
        self.hasher.hash_one((sku, view as u8))
    }
}

impl TableItem {
    fn matches(&self, hash: u64, sku: &[u8], view: View) -> bool {
        self.hash == hash && self.entry.view == view && *self.entry.sku == *sku
    }
}

impl Drop for TableItem {
    fn drop(&mut self) {
        self.entry.state.set(EntryState::Invalid);
    }
}

impl RecentReads {
    fn insert(&mut self, hash: u64) {
        self.cells[hash as usize % RECENT_READS_LEN] = self.fingerprint(hash);
    }

    fn contains(&self, hash: u64) -> bool {
        let cell = self.cells[hash as usize % RECENT_READS_LEN];
        cell != 0 && self.fingerprint(hash).wrapping_sub(cell) <= 1
    }

    fn next_generation(&mut self) {
        self.generation = self.generation.wrapping_add(1);
    }

    fn fingerprint(&self, hash: u64) -> u16 {
        ((hash >> 48) as u16).wrapping_add(self.generation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(size: usize) -> (Cache, Instant) {
        let now = Instant::now();
        (Cache::new(Arc::new(CacheBudget::new(size)), now), now)
    }

    /// Reads a SKU that is stored at `stored` locations, as a pipeline would.
    fn read(cache: &mut Cache, params: &str, stored: usize, now: Instant) -> &'static str {
        let query = Query::parse(None, &[params.as_bytes()]).unwrap();
        match cache.plan(&query, 0, now, || true) {
            Plan::Fence(_) => "hit",
            Plan::Direct => {
                cache.record_direct_read(query.sku(0), query.view());
                "direct"
            }
            Plan::Fill(entry) => {
                let pairs = std::iter::repeat_n((&b"L"[..], &b"{}"[..]), stored);
                cache.fill(&entry, Records::new(pairs).unwrap());
                cache.commit(&entry, now);
                "fill"
            }
        }
    }

    #[test]
    fn a_sku_is_cached_from_its_second_read_and_refilled_each_second() {
        let (mut cache, now) = cache(1 << 20);
        let reads = [0, 1, 2, 1000, 1001, 2000, 2001]
            .map(|ms| read(&mut cache, "sku=A", 8, now + Duration::from_millis(ms)));
        assert_eq!(
            reads,
            ["direct", "fill", "hit", "hit", "fill", "hit", "fill"]
        );
    }

    #[test]
    fn a_second_read_long_after_the_first_is_direct() {
        let (mut cache, now) = cache(1 << 20);
        read(&mut cache, "sku=A", 8, now);
        (1..=2).for_each(|seconds| cache.evict_expired(now + MAX_AGE * seconds));
        assert_eq!(read(&mut cache, "sku=A", 8, now + MAX_AGE * 2), "direct");
    }

    #[test]
    fn a_wide_sku_that_is_read_narrowly_is_seldom_filled() {
        let (mut cache, now) = cache(1 << 20);
        let reads = (0..100).map(|tenth| {
            read(
                &mut cache,
                "sku=A&location=L",
                2000,
                now + MAX_AGE / 10 * tenth,
            )
        });
        assert_eq!(reads.filter(|&how| how == "fill").count(), 1);
    }

    #[test]
    fn the_size_is_never_exceeded_and_all_of_it_comes_back() {
        let (mut cache, now) = cache(64 << 10);
        for number in 0..4000 {
            read(&mut cache, &format!("sku={}", number / 2), 8, now);
            assert!(cache.budget.used() <= 64 << 10);
        }
        assert!(cache.budget.used() > 48 << 10);
        cache.evict_expired(now + MAX_AGE);
        assert_eq!(cache.budget.used(), 0);
    }
}
