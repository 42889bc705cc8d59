//! Keeps one address from locking out the others at `--max-connections`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

/// An address with fewer connections than this may use the reserve.
const FEW_CONNECTIONS: usize = 8;
/// The least number of connections that may wait for their PROXY header beyond the reserve.
const MIN_HEADER_ALLOWANCE: usize = 16;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

/// An IPv4 address, or the /64 of an IPv6 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Source(NonZeroU64);

#[derive(Default)]
struct Table {
    limit: usize,
    /// The sum of `open`.
    total: usize,
    open: HashMap<Source, usize>,
    /// Oldest first. Dropping a sender evicts its handshake.
    unfinished: HashMap<Source, BTreeMap<u64, oneshot::Sender<()>>>,
    by_unfinished_count: BTreeSet<(usize, Source)>,
    next_id: u64,
}

/// Counts one connection against its address.
pub(crate) struct AddressPermit(Source);

/// A handshake that may be evicted for as long as this lives.
pub(crate) struct Evictable {
    source: Source,
    id: u64,
    evicted: oneshot::Receiver<()>,
}

/// How many connections may be open beyond `limit`, for addresses that have few.
pub(crate) fn reserve(limit: usize) -> usize {
    (limit / 16).clamp(1, 256)
}

pub(crate) fn set_limit(limit: usize) {
    table().limit = limit;
}

pub(crate) fn open_connections() -> usize {
    table().total
}

pub(crate) fn limit() -> usize {
    table().limit
}

impl AddressPermit {
    /// At the limit, this may evict a handshake.
    pub(crate) fn acquire(address: IpAddr) -> Option<Self> {
        let source = Source::of(address);
        let is_admitted = table().admit(source);
        is_admitted.then(|| Self(source))
    }

    /// For a connection from a trusted proxy, until its PROXY header gives the client's address.
    pub(crate) fn awaiting_header() -> Option<Self> {
        let is_admitted = table().admit_awaiting_header();
        is_admitted.then(|| Self(Source::AWAITING_HEADER))
    }
}

impl Drop for AddressPermit {
    fn drop(&mut self) {
        table().release(self.0);
    }
}

impl Evictable {
    pub(crate) fn new(permit: &AddressPermit) -> Self {
        let source = permit.0;
        let (id, evicted) = table().begin_handshake(source);
        Self {
            source,
            id,
            evicted,
        }
    }

    /// Must not be called again once it has completed.
    pub(crate) async fn evicted(&mut self) {
        let _ = (&mut self.evicted).await;
    }

    /// False if it was evicted first.
    pub(crate) fn finish(self) -> bool {
        table().end_handshake(self.source, self.id)
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        table().end_handshake(self.source, self.id);
    }
}

impl Table {
    fn admit(&mut self, source: Source) -> bool {
        let limit = self.limit;
        let open = self.total - self.count(Source::AWAITING_HEADER);
        let own = self.count(source);
        let has_few = own < FEW_CONNECTIONS.min(limit.div_ceil(2));
        // A lone handshake is probably an honest one, so it is evicted last.
        let is_admitted = open < limit
            || self.evict_for(own.max(1))
            || (has_few && open < limit + reserve(limit))
            || self.evict_for(own);
        if is_admitted {
            self.add(source);
        }
        is_admitted
    }

    fn admit_awaiting_header(&mut self) -> bool {
        let reserve = reserve(self.limit);
        let is_admitted = self.total < self.limit + reserve + reserve.max(MIN_HEADER_ALLOWANCE)
            || self.evict_oldest(Source::AWAITING_HEADER);
        if is_admitted {
            self.add(Source::AWAITING_HEADER);
        }
        is_admitted
    }

    fn count(&self, source: Source) -> usize {
        self.open.get(&source).copied().unwrap_or(0)
    }

    fn add(&mut self, source: Source) {
        *self.open.entry(source).or_default() += 1;
        self.total += 1;
    }

    /// Evicts the oldest handshake of the address that has most, if they outnumber the newcomer's
    /// `own` connections. So an address that holds many connections evicts nobody.
    ///
    /// A connection that awaits its PROXY header is outside the limit, so evicting it frees nothing.
    fn evict_for(&mut self, own: usize) -> bool {
        let mut counts = self.by_unfinished_count.iter().copied();
        let most = counts.rfind(|(_, source)| *source != Source::AWAITING_HEADER);
        most.is_some_and(|(count, source)| count > own && self.evict_oldest(source))
    }

    fn evict_oldest(&mut self, source: Source) -> bool {
        let oldest = (self.unfinished.get(&source)).and_then(|it| it.keys().next().copied());
        oldest.is_some_and(|id| self.end_handshake(source, id))
    }

    fn release(&mut self, source: Source) {
        self.total -= 1;
        match self.open.get_mut(&source) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.open.remove(&source),
        }
    }

    fn begin_handshake(&mut self, source: Source) -> (u64, oneshot::Receiver<()>) {
        let (sender, evicted) = oneshot::channel();
        self.next_id += 1;
        let handshakes = self.unfinished.entry(source).or_default();
        self.by_unfinished_count.remove(&(handshakes.len(), source));
        handshakes.insert(self.next_id, sender);
        self.by_unfinished_count.insert((handshakes.len(), source));
        (self.next_id, evicted)
    }

    /// False if it has ended already.
    fn end_handshake(&mut self, source: Source, id: u64) -> bool {
        let handshakes = self.unfinished.get_mut(&source);
        let Some(left) = handshakes.and_then(|it| it.remove(&id).map(|_| it.len())) else {
            return false;
        };
        self.by_unfinished_count.remove(&(left + 1, source));
        match left {
            0 => _ = self.unfinished.remove(&source),
            _ => _ = self.by_unfinished_count.insert((left, source)),
        }
        true
    }
}

impl Source {
    /// Stands for every connection whose PROXY header has not yet given its address. It is a
    /// multicast prefix, which no client has.
    const AWAITING_HEADER: Self = Self(NonZeroU64::MAX);

    pub(crate) fn of(address: IpAddr) -> Self {
        let bits = match address.to_canonical() {
            // This lies in the reserved ::/8, so it cannot collide with a real /64.
            IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits() as u64,
            IpAddr::V6(v6) => (v6.to_bits() >> 64) as u64,
        };
        Self(NonZeroU64::MIN.saturating_add(bits.min(u64::MAX - 2)))
    }
}

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn source(host: u8) -> Source {
        Source::of([192, 0, 2, host].into())
    }

    #[test]
    fn an_ipv6_client_is_its_64() {
        let source = |text: &str| Source::of(text.parse().unwrap());
        assert_eq!(source("2001:db8::1"), source("2001:db8::ffff:2"));
        assert_ne!(source("2001:db8::1"), source("2001:db8:0:1::1"));
        assert_ne!(source("192.0.2.1"), source("192.0.2.2"));
    }

    #[test]
    fn a_lone_handshake_is_spared_while_the_reserve_has_room() {
        let mut table = Table {
            limit: 100,
            total: 101,
            ..Table::default()
        };
        let (id, _) = table.begin_handshake(source(1));
        assert!(table.admit(source(2)));
        assert!(table.end_handshake(source(1), id));
    }

    #[test]
    fn connections_that_await_their_header_evict_only_each_other() {
        let mut table = Table {
            limit: 100,
            ..Table::default()
        };
        assert!(table.admit(source(1)));
        let (known, _) = table.begin_handshake(source(1));
        let admitted = (0..200).filter(|_| table.admit_awaiting_header()).count();
        assert_eq!(admitted, 121);

        let (silent, _) = table.begin_handshake(Source::AWAITING_HEADER);
        assert!(table.admit_awaiting_header());
        assert!(!table.end_handshake(Source::AWAITING_HEADER, silent));
        assert!(table.end_handshake(source(1), known));
    }

    proptest! {
        #![proptest_config(seed::proptest(64))]
        #[test]
        fn one_address_never_locks_out_or_evicts_another(
            limit in 1..40usize,
            finishes in prop::collection::vec(any::<bool>(), 100),
        ) {
            let [flooder, other] = [source(1), source(2)];
            let mut table = Table { limit, ..Table::default() };
            let flood = |table: &mut Table| {
                for finishes in &finishes {
                    if table.admit(flooder) {
                        let (id, _) = table.begin_handshake(flooder);
                        if *finishes {
                            table.end_handshake(flooder, id);
                        }
                    }
                }
            };
            flood(&mut table);
            prop_assert_eq!(table.total, limit);

            prop_assert!(table.admit(other));
            let (id, _) = table.begin_handshake(other);
            flood(&mut table);
            prop_assert!(table.end_handshake(other, id));
        }
    }
}
