//! The fenced cache of one connection: what is kept, and for how long. It does no I/O.
//!
//! An entry may be promised to a request at any time. It may be used only if it is still
//! [`Entry::kept`] when a fence that was sent after the request arrived comes back.

mod entry;
mod lookout;

use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hashbrown::HashTable;
use smallvec::SmallVec;

use entry::State;
pub use entry::{Entry, Room};
use lookout::Lookout;
pub use lookout::{Duty, WATCH_LIFE, Watch};

use super::records::Records;
use inventory::format::View;

/// Redis does not announce `SWAPDB`, an expired field or a changed ACL. They show after this long,
/// when an entry is renewed or refilled.
pub const MAX_AGE: Duration = Duration::from_secs(1);
/// While there is room, an old entry stays this long in case its SKU is asked for again.
const LINGER: Duration = Duration::from_secs(30);
/// A SKU that could not be kept, for its TTL or its size, is read directly for this long.
const UNFIT_PENALTY: Duration = Duration::from_secs(10);
/// A fill that fetched more records than it served delays the next by this much for each.
const WASTE_PENALTY: Duration = Duration::from_millis(10);
const MAX_PENALTIES: usize = 1 << 16;
const DOOR_SIZE: usize = 1 << 15;

pub struct Cache {
    slots: HashTable<Slot>,
    hasher: foldhash::fast::RandomState,
    room: Arc<Room>,
    pub lookout: Lookout,
    /// A lossy note of the SKUs that were read, and found, in this generation or the last.
    door: Box<[u16]>,
    generation: u16,
    generation_began: Instant,
    /// Until when each of these hashes is not filled again.
    penalties: HashMap<u64, Instant>,
}

/// Leaving the table, for any reason, ends the entry: invalidations could no longer find it.
struct Slot {
    hash: u64,
    /// When its fill or its latest renewal was sent.
    asked_at: Instant,
    entry: Rc<Entry>,
}

pub enum Plan {
    /// Wait for a fence. A fill that is still on the wire lands before it.
    Promise(Rc<Entry>),
    /// Check what Redis does not announce, [discard](Cache::discard) the entry if that fails, and
    /// otherwise treat it as a promise.
    Renew {
        entry: Rc<Entry>,
        is_first: bool,
    },
    /// Read the whole hash with tracking on, then call [`Cache::fill`] and [`Cache::settle`].
    Fill(Rc<Entry>, Option<Duty>),
    Direct,
}

impl Cache {
    pub fn new(room: Arc<Room>, now: Instant) -> Self {
        Self {
            slots: HashTable::new(),
            hasher: Default::default(),
            room,
            lookout: Lookout::new(now),
            door: vec![0; DOOR_SIZE].into(),
            generation: 0,
            generation_began: now,
            penalties: HashMap::default(),
        }
    }

    /// Loads the entries of the first few `keys` into the CPU's cache, and returns how many that was.
    /// In so short a loop the waits for memory overlap, which they would not in [`Self::plan`].
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = (&'a [u8], View)>) -> usize {
        let hashes: SmallVec<[u64; 32]> = keys
            .take(32)
            .map(|(sku, view)| self.hash(sku, view))
            .collect();
        let slots: SmallVec<[&Slot; 32]> = hashes
            .iter()
            .filter_map(|&hash| self.slots.find(hash, |slot| slot.hash == hash))
            .collect();
        for Slot { entry, .. } in slots {
            std::hint::black_box((Rc::strong_count(entry), entry.sku.len(), entry.state.get()));
        }
        hashes.len()
    }

    /// How to read a SKU at `locations` locations, or at all of them if that is zero.
    pub fn plan(&mut self, sku: &[u8], view: View, locations: usize, now: Instant) -> Plan {
        let hash = self.hash(sku, view);
        let (is_old, is_proven) = match self
            .slots
            .find_entry(hash, |slot| slot.holds(hash, sku, view))
        {
            Ok(found) if now < found.get().asked_at + MAX_AGE => {
                found.get().entry.serve(locations);
                return Plan::Promise(found.get().entry.clone());
            }
            Ok(mut found) => {
                let Slot {
                    asked_at, entry, ..
                } = found.get_mut();
                if entry.kept()
                    && let Some(at) = self.lookout.vouch(entry.filled_under, now)
                {
                    *asked_at = at;
                    entry.serve(locations);
                    let (entry, is_first) = (entry.clone(), !entry.was_renewed.replace(true));
                    return Plan::Renew { entry, is_first };
                }
                let (slot, _) = found.remove();
                (true, self.retire(slot))
            }
            Err(_) => (false, false),
        };
        let is_wanted = is_proven
            || self.was_noted(hash) && self.penalties.get(&hash).is_none_or(|&until| now >= until);
        if !is_wanted || !self.room.fits_any_entry() {
            return Plan::Direct;
        }
        let duty = is_old.then(|| self.lookout.duty(now)).flatten();
        let entry = Rc::new(Entry::new(sku, view, self.lookout.watch()));
        self.slots.insert_unique(
            hash,
            Slot {
                hash,
                asked_at: now,
                entry: entry.clone(),
            },
            |slot| slot.hash,
        );
        Plan::Fill(entry, duty)
    }

    /// A direct read found this SKU, so it is filled if it is asked for again soon.
    pub fn note(&mut self, sku: &[u8], view: View) {
        self.note_hash(self.hash(sku, view));
    }

    pub fn fill(&self, entry: &Entry, records: Records) {
        entry.fill(records, &self.room);
    }

    /// Ends a fill. Only a key that never expires is kept, since Redis announces expiry late or never.
    pub fn settle(&mut self, entry: &Entry, is_lasting: bool, now: Instant) {
        if entry.state.get() != State::Filling {
            return;
        }
        if is_lasting && entry.records().is_some() {
            return entry.state.set(State::Kept);
        }
        let hash = self.hash(&entry.sku, entry.view);
        self.remove(hash, &entry.sku, entry.view);
        self.penalise(hash, now + UNFIT_PENALTY);
    }

    pub fn invalidate(&mut self, sku: &[u8], view: View) {
        let hash = self.hash(sku, view);
        if self
            .remove(hash, sku, view)
            .is_some_and(|slot| self.retire(slot))
        {
            self.note_hash(hash);
        }
    }

    /// Ends this very entry, and not one that has taken its place.
    pub fn discard(&mut self, entry: &Entry) {
        if entry.kept() {
            self.invalidate(&entry.sku, entry.view);
        }
    }

    pub fn clear(&mut self) {
        self.slots.clear();
    }

    /// Frees what nobody has asked for lately. No other eviction is needed: the SKUs that are asked
    /// for most are renewed first, and win the freed room.
    pub fn sweep(&mut self, now: Instant) {
        let is_crowded = self.room.is_crowded();
        if now >= self.generation_began + MAX_AGE {
            self.generation = self.generation.wrapping_add(1);
            self.generation_began = now;
            self.penalties.retain(|_, until| now < *until);
        } else if !is_crowded {
            return;
        }
        let age = if is_crowded { MAX_AGE } else { LINGER };
        let old: Vec<Slot> = self
            .slots
            .extract_if(|slot| now >= slot.asked_at + age)
            .collect();
        for slot in old {
            let hash = slot.hash;
            if self.retire(slot) && is_crowded {
                self.note_hash(hash);
            }
        }
    }

    fn remove(&mut self, hash: u64, sku: &[u8], view: View) -> Option<Slot> {
        Some(
            self.slots
                .find_entry(hash, |slot| slot.holds(hash, sku, view))
                .ok()?
                .remove()
                .0,
        )
    }

    /// Whether the entry paid for its fill. A SKU at thousands of locations that is asked for at
    /// one does not, unless it is very hot.
    fn retire(&mut self, slot: Slot) -> bool {
        let fetched = slot.entry.records().map_or(0, Records::count) as u32;
        let wasted = fetched.saturating_sub(slot.entry.served.get());
        if wasted > 0 {
            self.penalise(slot.hash, slot.asked_at + WASTE_PENALTY * wasted.min(6_000));
        }
        wasted == 0
    }

    fn penalise(&mut self, hash: u64, until: Instant) {
        if self.penalties.len() < MAX_PENALTIES {
            self.penalties.insert(hash, until);
        }
    }

    fn hash(&self, sku: &[u8], view: View) -> u64 {
        self.hasher.hash_one((sku, view as u8))
    }

    fn note_hash(&mut self, hash: u64) {
        self.door[hash as usize % DOOR_SIZE] = self.stamp(hash);
    }

    fn was_noted(&self, hash: u64) -> bool {
        let noted = self.door[hash as usize % DOOR_SIZE];
        noted != 0 && self.stamp(hash).wrapping_sub(noted) <= 1
    }

    fn stamp(&self, hash: u64) -> u16 {
        ((hash >> 48) as u16).wrapping_add(self.generation)
    }
}

impl Slot {
    fn holds(&self, hash: u64, sku: &[u8], view: View) -> bool {
        self.hash == hash && self.entry.view == view && *self.entry.sku == *sku
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.entry.state.set(State::Ended);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(size: usize) -> (Cache, Instant) {
        let now = Instant::now();
        (Cache::new(Arc::new(Room::new(size)), now), now)
    }

    /// Reads a SKU that is stored at `stored` locations, as a session would.
    fn read(
        cache: &mut Cache,
        sku: &str,
        stored: usize,
        named: usize,
        now: Instant,
    ) -> &'static str {
        match cache.plan(sku.as_bytes(), View::Full, named, now) {
            Plan::Promise(_) => "hit",
            Plan::Renew { .. } => "renew",
            Plan::Direct => {
                cache.note(sku.as_bytes(), View::Full);
                "direct"
            }
            Plan::Fill(entry, _) => {
                let pairs = std::iter::repeat_n((&b"L"[..], &b"{}"[..]), stored);
                cache.fill(&entry, Records::new(pairs).unwrap());
                cache.settle(&entry, true, now);
                "fill"
            }
        }
    }

    #[test]
    fn a_sku_is_kept_from_its_second_read_and_refilled_each_second() {
        let (mut cache, now) = cache(1 << 20);
        let reads = [0, 1, 2, 1000, 1001]
            .map(|ms| read(&mut cache, "A", 8, 0, now + Duration::from_millis(ms)));
        assert_eq!(reads, ["direct", "fill", "hit", "hit", "fill"]);
    }

    #[test]
    fn one_refill_each_second_lets_the_other_skus_be_renewed() {
        let (mut cache, now) = cache(1 << 20);
        let mut read_all = |ms| {
            ["A", "B", "C"].map(|sku| read(&mut cache, sku, 8, 0, now + Duration::from_millis(ms)))
        };
        for (ms, expected) in [
            (0, ["direct"; 3]),
            (1, ["fill"; 3]),
            (1001, ["fill"; 3]),
            (2001, ["fill", "renew", "renew"]),
            (3000, ["hit"; 3]),
            (3001, ["fill", "renew", "renew"]),
            (61_001, ["fill"; 3]),
        ] {
            assert_eq!(read_all(ms), expected, "at {ms} ms");
        }
    }

    #[test]
    fn a_second_read_long_after_the_first_is_direct() {
        let (mut cache, now) = cache(1 << 20);
        read(&mut cache, "A", 8, 0, now);
        (1..=2).for_each(|seconds| cache.sweep(now + MAX_AGE * seconds));
        assert_eq!(read(&mut cache, "A", 8, 0, now + MAX_AGE * 2), "direct");
    }

    #[test]
    fn a_wide_sku_that_is_read_narrowly_is_seldom_filled() {
        let (mut cache, now) = cache(1 << 20);
        let reads =
            (0..100).map(|tenth| read(&mut cache, "A", 2000, 1, now + MAX_AGE / 10 * tenth));
        assert_eq!(reads.filter(|&how| how == "fill").count(), 1);
    }

    #[test]
    fn the_size_is_never_exceeded_and_all_of_it_comes_back() {
        let (mut cache, now) = cache(64 << 10);
        for number in 0..4000 {
            read(&mut cache, &(number / 2).to_string(), 8, 0, now);
            assert!(cache.room.used() <= 64 << 10);
        }
        assert!(cache.room.used() > 48 << 10);
        cache.sweep(now + MAX_AGE);
        assert_eq!(cache.room.used(), 0);
    }
}
