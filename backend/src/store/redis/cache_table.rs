//! Which SKUs a node's cache keeps, and for how long. It does no I/O, and takes no lock.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hashbrown::HashTable;
use inventory::format::View;

use super::cache_entry::{CacheBudget, Entry};
use super::records::Records;

/// Redis sends no invalidation for `SWAPDB`, an expired hash field or a changed ACL. So an entry is
/// refilled after this long.
pub const MAX_AGE: Duration = Duration::from_secs(1);
/// While the budget has space, an expired entry stays this long, as evidence that its SKU is hot.
const EXPIRED_RETENTION: Duration = Duration::from_secs(30);
/// The same when the budget is nearly full, for an entry that served as many records as it fetched.
/// Against none, it adds 19% to capacity on a catalogue four times the cache, read by Zipf's law.
const FULL_RETENTION: Duration = Duration::from_millis(600);
/// A SKU that could not be cached, for its TTL or its size, is read directly for this long.
const UNCACHEABLE_BACKOFF: Duration = Duration::from_secs(10);
/// Each record that a fill fetched and no request wanted delays the SKU's next fill by this much.
const UNUSED_RECORD_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_BACKOFF_SKUS: usize = 1 << 16;
const RECENT_READS_LEN: usize = 1 << 15;
const FIND_KEYS: usize = 32;

/// A SKU, and one of its views.
pub type Key<'a> = (&'a [u8], View);

pub struct Table {
    items: HashTable<Item>,
    budget: Arc<CacheBudget>,
    pub recent_reads: Arc<RecentReads>,
    last_tick: Instant,
    /// By key hash, the time before which a SKU is not filled again.
    backoff_until: HashMap<u64, Instant>,
}

/// Dropping it invalidates the entry, which an invalidation from Redis could no longer find.
struct Item {
    hash: u64,
    filled_at: Instant,
    entry: Arc<Entry>,
}

/// Decides which SKUs are hot: one is filled only on its second read. It is a lossy set of the keys that
/// were read in this generation or the one before. Each cell holds 16 bits of a hash, plus the
/// generation in which it was inserted.
pub struct RecentReads {
    hasher: foldhash::fast::RandomState,
    cells: Box<[AtomicU16]>,
    generation: AtomicU16,
}

/// The item that has a key's hash, if there is one.
#[derive(Clone, Copy, Default)]
pub struct Found<'a> {
    hash: u64,
    item: Option<&'a Item>,
}

pub enum Lookup {
    /// Use it if it is valid at the fence. If it is still filling, that ends first.
    Fresh(Arc<Entry>),
    /// It should be filled. An expired entry tells the size.
    Hot {
        bytes: Option<usize>,
    },
    Cold,
}

pub enum Fill {
    /// Another request began one meanwhile.
    Begun(Arc<Entry>),
    First(Arc<Entry>),
    /// No invalidation has come since the last fill, so Redis still tracks the key.
    Refill(Arc<Entry>),
}

impl Table {
    pub fn new(budget: Arc<CacheBudget>, now: Instant) -> Self {
        Self {
            items: HashTable::new(),
            budget,
            recent_reads: Arc::new(RecentReads {
                hasher: Default::default(),
                cells: (0..RECENT_READS_LEN).map(|_| AtomicU16::new(0)).collect(),
                generation: AtomicU16::new(0),
            }),
            last_tick: now,
            backoff_until: HashMap::default(),
        }
    }

    /// Finds the first [`FIND_KEYS`] keys by their hashes, and loads their entries into the CPU's cache.
    /// In loops this short the cache misses overlap, which they would not in [`Self::lookup`]. With
    /// `Records::prefetch`, that adds 10% to capacity on requests for 10 cached SKUs at 3 locations.
    pub fn find<'a>(&self, keys: impl Iterator<Item = Key<'a>>) -> [Found<'_>; FIND_KEYS] {
        let mut all = [Found::default(); FIND_KEYS];
        let mut count = 0;
        for (found, key) in all.iter_mut().zip(keys) {
            found.hash = self.hash(key);
            count += 1;
        }
        for Found { hash, item } in &mut all[..count] {
            *item = self.items.find(*hash, |item| item.hash == *hash);
        }
        for Item { entry, .. } in all[..count].iter().filter_map(|found| found.item) {
            std::hint::black_box((Arc::strong_count(entry), entry.unused_records()));
        }
        all
    }

    #[inline]
    pub fn lookup(&self, Found { hash, item }: Found, key: Key, now: Instant) -> Lookup {
        let backoff_until = match item.filter(|item| item.matches(hash, key)) {
            Some(item) if item.is_fresh(now) => return Lookup::Fresh(item.entry.clone()),
            Some(item) if item.entry.unused_records() == 0 => {
                let bytes = item.entry.records().map(Records::heap_bytes);
                return Lookup::Hot { bytes };
            }
            Some(item) => Some(item.backoff_until()),
            None => None,
        };
        let is_hot = self.recent_reads.contains(hash)
            && backoff_until.or_else(|| self.backoff_until.get(&hash).copied()) <= Some(now)
            && self.budget.fits_largest_entry();
        match is_hot {
            true => Lookup::Hot { bytes: None },
            false => Lookup::Cold,
        }
    }

    pub fn begin_fill(&mut self, key: Key, now: Instant) -> Fill {
        let hash = self.hash(key);
        let new_item = || Item {
            hash,
            filled_at: now,
            entry: Arc::new(Entry::new(key.0, key.1)),
        };
        match self.items.find_mut(hash, |item| item.matches(hash, key)) {
            Some(item) if item.is_fresh(now) => Fill::Begun(item.entry.clone()),
            Some(item) => match std::mem::replace(item, new_item()).entry.is_valid() {
                true => Fill::Refill(item.entry.clone()),
                false => Fill::First(item.entry.clone()),
            },
            None => {
                let item = self.items.insert_unique(hash, new_item(), |item| item.hash);
                Fill::First(item.get().entry.clone())
            }
        }
    }

    /// Ends the fill of a key that cannot be cached.
    pub fn abort_fill(&mut self, entry: &Entry, now: Instant) {
        if entry.is_filling() {
            let key = (&*entry.sku, entry.view);
            self.remove(key);
            self.back_off(self.hash(key), now + UNCACHEABLE_BACKOFF);
        }
    }

    pub fn invalidate(&mut self, key: Key) {
        if let Some(item) = self.remove(key)
            && self.evict(item)
        {
            self.recent_reads.record(key);
        }
    }

    pub fn clear(&mut self) {
        self.items.clear();
    }

    /// Frees the entries that no request has refilled. No other eviction is needed: hot SKUs are
    /// refilled in time and keep their space, and the others make room.
    pub fn evict_expired(&mut self, now: Instant) {
        let is_nearly_full = self.budget.is_nearly_full();
        if now >= self.last_tick + MAX_AGE {
            self.last_tick = now;
            self.recent_reads.generation.fetch_add(1, Relaxed);
            self.backoff_until.retain(|_, until| now < *until);
        } else if !is_nearly_full {
            return;
        }
        let expired = self.items.extract_if(|item| {
            let retention = match (is_nearly_full, item.entry.unused_records()) {
                (false, _) => EXPIRED_RETENTION,
                (true, 0) => FULL_RETENTION,
                (true, _) => Duration::ZERO,
            };
            now >= item.filled_at + MAX_AGE + retention
        });
        for item in expired.collect::<Vec<_>>() {
            self.evict(item);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Item> {
        let hash = self.hash(key);
        let found = self.items.find_entry(hash, |item| item.matches(hash, key));
        Some(found.ok()?.remove().0)
    }

    /// Drops a removed entry, and returns whether it served as many records as it fetched.
    fn evict(&mut self, item: Item) -> bool {
        let served_all_records = item.entry.unused_records() == 0;
        if !served_all_records {
            self.back_off(item.hash, item.backoff_until());
        }
        served_all_records
    }

    fn back_off(&mut self, hash: u64, until: Instant) {
        if self.backoff_until.len() < MAX_BACKOFF_SKUS {
            self.backoff_until.insert(hash, until);
        }
    }

    #[inline]
    fn hash(&self, key: Key) -> u64 {
        self.recent_reads.hash(key)
    }
}

impl Item {
    #[inline]
    fn matches(&self, hash: u64, (sku, view): Key) -> bool {
        self.hash == hash && self.entry.view == view && *self.entry.sku == *sku
    }

    #[inline]
    fn is_fresh(&self, now: Instant) -> bool {
        now < self.filled_at + MAX_AGE
    }

    /// An entry that served fewer records than it fetched delays its next fill, as for a SKU at
    /// thousands of locations that is asked for at one.
    fn backoff_until(&self) -> Instant {
        self.filled_at + (UNUSED_RECORD_BACKOFF * self.entry.unused_records()).min(MAX_BACKOFF)
    }
}

impl Drop for Item {
    fn drop(&mut self) {
        self.entry.invalidate();
    }
}

impl RecentReads {
    /// A direct read found this SKU, so it is filled if it is asked for again soon.
    pub fn record(&self, key: Key) {
        self.insert(self.hash(key));
    }

    #[inline]
    fn hash(&self, (sku, view): Key) -> u64 {
        self.hasher.hash_one((sku, view as u8))
    }

    fn insert(&self, hash: u64) {
        self.cells[hash as usize % RECENT_READS_LEN].store(self.fingerprint(hash), Relaxed);
    }

    fn contains(&self, hash: u64) -> bool {
        let cell = self.cells[hash as usize % RECENT_READS_LEN].load(Relaxed);
        cell != 0 && self.fingerprint(hash).wrapping_sub(cell) <= 1
    }

    fn fingerprint(&self, hash: u64) -> u16 {
        ((hash >> 48) as u16).wrapping_add(self.generation.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Query;

    fn cache(size: usize) -> (Table, Instant) {
        let now = Instant::now();
        (Table::new(Arc::new(CacheBudget::new(size)), now), now)
    }

    /// Reads a SKU that is stored at `stored` locations, as a pipeline and a tracker would.
    fn read(table: &mut Table, params: &str, stored: usize, now: Instant) -> &'static str {
        let query = Query::parse(None, &[params.as_bytes()]).unwrap();
        let key = (query.sku(0), query.view());
        match table.lookup(table.find([key].into_iter())[0], key, now) {
            Lookup::Fresh(entry) => {
                entry.count_served(&query);
                "hit"
            }
            Lookup::Cold => {
                table.recent_reads.record(key);
                "direct"
            }
            Lookup::Hot { .. } => {
                let (Fill::First(entry) | Fill::Refill(entry)) = table.begin_fill(key, now) else {
                    panic!("a fresh entry was not found");
                };
                let pairs = std::iter::repeat_n((&b"L"[..], &b"{}"[..]), stored);
                entry.fill(Records::new(pairs).unwrap(), &table.budget);
                assert!(entry.commit());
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

    #[test]
    fn a_full_cache_keeps_the_space_of_a_hot_sku_until_its_refill() {
        let (mut cache, now) = cache(64 << 10);
        for params in ["sku=hot", "sku=gone"].repeat(3) {
            read(&mut cache, params, 8, now);
        }
        let fill_up = |cache: &mut Table, now| {
            for number in 0..4000 {
                read(cache, &format!("sku={}", number / 2), 8, now);
            }
        };
        fill_up(&mut cache, now);
        cache.evict_expired(now + MAX_AGE);
        fill_up(&mut cache, now + MAX_AGE);
        assert_eq!(read(&mut cache, "sku=hot", 8, now + MAX_AGE), "fill");

        let later = now + MAX_AGE + FULL_RETENTION;
        cache.evict_expired(later);
        assert_eq!(read(&mut cache, "sku=hot", 8, later), "hit");
        assert!(cache.remove((b"gone", View::default())).is_none());
    }
}
