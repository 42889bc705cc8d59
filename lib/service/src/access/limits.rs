//! Counts each client's open and new connections, in one bounded table.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::denial::Denial;

/// The most clients with no open connection whose rate is remembered.
const MAX_DEPARTED: usize = 1 << 16;
const BURST: Duration = Duration::from_secs(1);

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    pub(super) connections: Option<NonZeroU32>,
    pub(super) rate: Option<NonZeroU32>,
}

/// A keyed hash of a client, so that a long name takes no more room than a short one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(NonZeroU64);

/// Counts one connection against its client, if any limit applies.
#[derive(Debug, Default)]
pub struct ClientPermit(Option<Key>);

#[derive(Default)]
struct Table {
    clients: HashMap<Key, Usage>,
    /// The size at which departed clients are next removed.
    prune_at: usize,
}

struct Usage {
    open: u32,
    /// When its whole burst is available again, as in the generic cell rate algorithm.
    refilled_at: Instant,
}

impl Key {
    pub(super) fn of(client: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(NonZeroU64::MIN | HASHER.hash_one(client))
    }
}

impl ClientPermit {
    pub(super) fn acquire(key: Key, limits: Limits) -> Result<Self, Denial> {
        table().acquire(key, limits, Instant::now())?;
        Ok(Self(Some(key)))
    }

    /// Counts an open connection anew, so that one past a lowered limit fails.
    pub(super) fn renew(&mut self, key: Key, limit: NonZeroU32) -> Result<(), Denial> {
        let now = Instant::now();
        let mut table = table();
        if let Some(old) = self.0.take() {
            table.release(old, now);
        }
        let limits = Limits {
            connections: Some(limit),
            rate: None,
        };
        table.acquire(key, limits, now)?;
        self.0 = Some(key);
        Ok(())
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        if let Some(key) = self.0 {
            table().release(key, Instant::now());
        }
    }
}

impl Table {
    fn acquire(&mut self, key: Key, limits: Limits, now: Instant) -> Result<(), Denial> {
        if self.clients.len() >= self.prune_at {
            self.prune(now);
        }
        let usage = self.clients.entry(key).or_insert(Usage {
            open: 0,
            refilled_at: now,
        });
        if limits.connections.is_some_and(|it| usage.open >= it.get()) {
            return Err(Denial::Connections);
        }
        if let Some(rate) = limits.rate {
            let refilled_at = usage.refilled_at.max(now) + BURST / rate.get();
            if refilled_at > now + BURST {
                return Err(Denial::Rate);
            }
            usage.refilled_at = refilled_at;
        }
        usage.open += 1;
        Ok(())
    }

    fn release(&mut self, key: Key, now: Instant) {
        if let Some(usage) = self.clients.get_mut(&key) {
            usage.open -= 1;
            if usage.open == 0 && usage.refilled_at <= now {
                self.clients.remove(&key);
            }
        }
    }

    /// A client that is forgotten early gains one burst. No newcomer is refused for lack of room.
    fn prune(&mut self, now: Instant) {
        let mut departed = 0;
        self.clients.retain(|_, usage| {
            let is_limited = usage.open == 0 && usage.refilled_at > now;
            departed += usize::from(is_limited);
            usage.open > 0 || (is_limited && departed <= MAX_DEPARTED / 2)
        });
        self.prune_at = self.clients.len() + self.clients.len().clamp(1024, MAX_DEPARTED / 2);
    }
}

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rate(per_second: u32) -> Limits {
        Limits {
            connections: None,
            rate: NonZeroU32::new(per_second),
        }
    }

    #[test]
    fn a_flood_of_clients_leaves_the_table_bounded_and_open_ones_counted() {
        let now = Instant::now();
        let mut table = Table::default();
        table.acquire(Key::of("open"), rate(1), now).unwrap();
        for key in (0..2 * MAX_DEPARTED).map(Key::of) {
            table.acquire(key, rate(1), now).unwrap();
            table.release(key, now);
            assert!(table.clients.len() <= MAX_DEPARTED + 1);
        }
        assert!(table.acquire(Key::of("open"), rate(1), now).is_err());
    }

    proptest! {
        #![proptest_config(seed::proptest(32))]
        #[test]
        fn a_client_gets_one_burst_and_then_its_rate(per_second in 1..200u32, seconds in 0..4u32) {
            let start = Instant::now();
            let mut table = Table::default();
            let mut admitted = 0;
            for now in (0..=seconds * 100).map(|tick| start + Duration::from_millis(10) * tick) {
                while table.acquire(Key::of(1), rate(per_second), now).is_ok() {
                    table.release(Key::of(1), now);
                    admitted += 1;
                }
            }
            prop_assert_eq!(admitted, per_second * (seconds + 1));
        }
    }
}
