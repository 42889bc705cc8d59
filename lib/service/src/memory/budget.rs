//! The budget for the memory that clients make the process hold.
//!
//! Each connection has an [`Account`], and whatever is held for it is a [`Reservation`] there. Nothing
//! waits for memory. Past the limit, the connections that hold most are evicted.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;
use tokio::sync::SetOnce;

static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX / 2);
static USED: AtomicUsize = AtomicUsize::new(0);
/// While evicted connections are still closing, no more are chosen until this much is used.
static NEXT_EVICTION_AT: AtomicUsize = AtomicUsize::new(0);
static HOLDERS: Mutex<Slab<Arc<Holder>>> = Mutex::new(Slab::new());

/// What is held for one connection.
pub struct Account {
    holder: Arc<Holder>,
    key: usize,
}

/// The part of an account that other threads see.
#[derive(Default)]
struct Holder {
    bytes: AtomicUsize,
    evicted: SetOnce<()>,
}

/// Bytes that count against an account until this is dropped.
pub struct Reservation {
    account: Rc<Account>,
    bytes: usize,
}

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
    if used() > bytes {
        evict_largest();
    }
}

pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

pub fn used() -> usize {
    USED.load(Relaxed)
}

/// What is left of the first three eighths of the limit. Once that is used, each connection should
/// hold as little as it can, which leaves the rest for many of them.
pub fn spare() -> usize {
    (limit() / 8 * 3).saturating_sub(used())
}

/// Whether clients fill memory faster than evicted connections free it. None should be read then.
pub fn is_overrun() -> bool {
    used() > limit() + limit() / 4
}

impl Account {
    pub fn open() -> Rc<Self> {
        let holder = Arc::<Holder>::default();
        let key = holders().insert(holder.clone());
        Rc::new(Self { holder, key })
    }

    pub fn reserve(self: &Rc<Self>, bytes: usize) -> Reservation {
        let mut reservation = Reservation {
            account: self.clone(),
            bytes: 0,
        };
        reservation.resize(bytes);
        reservation
    }

    /// Completes when the connection must free what it holds.
    pub async fn evicted(&self) {
        self.holder.evicted.wait().await;
    }

    pub fn is_evicted(&self) -> bool {
        self.holder.evicted.initialized()
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        holders().remove(self.key);
        if self.is_evicted() {
            NEXT_EVICTION_AT.store(0, Relaxed);
        }
    }
}

impl Reservation {
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return;
        }
        let change = bytes.wrapping_sub(before);
        // Only this thread writes to the account.
        let held = &self.account.holder.bytes;
        held.store(held.load(Relaxed).wrapping_add(change), Relaxed);
        let used = USED.fetch_add(change, Relaxed).wrapping_add(change);
        if bytes > before && used > limit() && used > NEXT_EVICTION_AT.load(Relaxed) {
            evict_largest();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Frees an eighth of the limit beyond the excess, so that this search is rare.
#[cold]
fn evict_largest() {
    let holders = holders();
    NEXT_EVICTION_AT.store(used() + limit() / 32, Relaxed);
    let staying = (holders.iter().map(|(_, holder)| holder))
        .filter(|holder| !holder.evicted.initialized())
        .map(|holder| (holder.bytes.load(Relaxed), holder));
    for holder in largest_over(staying.collect(), limit() - limit() / 8) {
        let _ = holder.evicted.set(());
    }
}

/// The fewest holders without which the others hold at most `target`.
fn largest_over<T>(mut holders: Vec<(usize, T)>, target: usize) -> impl Iterator<Item = T> {
    let mut total: usize = holders.iter().map(|(bytes, _)| bytes).sum();
    holders.sort_unstable_by_key(|&(bytes, _)| Reverse(bytes));
    holders.into_iter().map_while(move |(bytes, holder)| {
        let is_over = total > target;
        total -= bytes;
        is_over.then_some(holder)
    })
}

fn holders() -> MutexGuard<'static, Slab<Arc<Holder>>> {
    HOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_as_many_of_the_largest_go_as_the_target_needs() {
        let evicted = |target| {
            let holders = vec![(10, 'a'), (50, 'b'), (0, 'c'), (30, 'd')];
            largest_over(holders, target).collect::<String>()
        };
        assert_eq!(
            [90, 89, 40, 39, 0].map(evicted),
            ["", "b", "b", "bd", "bda"]
        );
    }
}
