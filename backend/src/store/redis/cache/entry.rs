//! One view of one SKU in a cache, and the room that the entries of all caches share.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use inventory::format::View;
use smallvec::SmallVec;

use super::Slot;
use super::lookout::Watch;
use crate::metrics::METRICS;
use crate::store::redis::records::Records;

pub struct Entry {
    pub(super) sku: SmallVec<[u8; 24]>,
    pub(super) view: View,
    pub(super) state: Cell<State>,
    /// How many records it has been promised for.
    pub(super) served: Cell<u32>,
    pub filled_under: Option<Watch>,
    pub(super) was_renewed: Cell<bool>,
    filling: OnceCell<(Records, Arc<Room>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Filling,
    Kept,
    Ended,
}

/// The bytes that all the caches of the process may hold.
#[derive(Debug)]
pub struct Room {
    size: usize,
    used: AtomicUsize,
}

impl Entry {
    pub(super) fn new(sku: &[u8], view: View, filled_under: Option<Watch>) -> Self {
        Self {
            sku: SmallVec::from_slice(sku),
            view,
            state: Cell::new(State::Filling),
            served: Cell::new(0),
            filled_under,
            was_renewed: Cell::new(false),
            filling: OnceCell::new(),
        }
    }

    /// Whether nothing that Redis has said so far outdates it.
    pub fn kept(&self) -> bool {
        self.state.get() == State::Kept
    }

    /// They never change, so an entry that has passed a request's fence stays good for that request.
    pub fn records(&self) -> Option<&Records> {
        self.filling.get().map(|(records, _)| records)
    }

    pub(super) fn fill(&self, records: Records, room: &Arc<Room>) {
        let weight = self.weight(&records);
        if self.state.get() == State::Filling && room.take(weight) {
            METRICS.cache_bytes.add(weight as i64);
            self.filling.get_or_init(|| (records, room.clone()));
        }
    }

    /// Counts a promise for `locations` locations, or for all of them if that is zero.
    pub(super) fn serve(&self, locations: usize) {
        let served = match locations {
            0 => u32::MAX,
            _ => locations as u32,
        };
        self.served.set(self.served.get().saturating_add(served));
    }

    fn weight(&self, records: &Records) -> usize {
        records.weight() + self.sku.len() + size_of::<Self>() + 2 * size_of::<Slot>()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some((records, room)) = self.filling.get() {
            let weight = self.weight(records);
            room.used.fetch_sub(weight, Relaxed);
            METRICS.cache_bytes.sub(weight as i64);
        }
    }
}

impl Room {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            used: AtomicUsize::new(0),
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.free() < self.size / 4
    }

    pub(super) fn fits_any_entry(&self) -> bool {
        self.free() >= self.largest_entry()
    }

    fn free(&self) -> usize {
        self.size - self.used()
    }

    fn largest_entry(&self) -> usize {
        self.size / 16
    }

    fn take(&self, bytes: usize) -> bool {
        let fits = |used: usize| Some(used + bytes).filter(|&used| used <= self.size);
        bytes <= self.largest_entry() && self.used.fetch_update(Relaxed, Relaxed, fits).is_ok()
    }
}
