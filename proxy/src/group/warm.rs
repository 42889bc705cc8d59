//! Target connections that are opened ahead of need, so that a client waits for one handshake.
//!
//! Only a client's connection adds to a pool, so it is empty when nothing happens. In `reencrypt`,
//! the client must finish its handshake first, so a peer that only sends hellos cannot grow a pool.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use service::{Phase, change, phase};
use tokio::task::{AbortHandle, spawn_local};
use transport::{Connector, Stream, TrustWatch};

use super::target::{DialMode, DialOptions, Target};
use crate::config::GroupConfig;
use crate::metrics::WARM;

/// Shorter than any server waits for its first request.
const MAX_IDLE: Duration = Duration::from_secs(1);
const MAX_OFFERS: usize = 8;
/// What a target that speaks first may send before it has a client.
const MAX_EARLY_BYTES: usize = 4096;

/// One worker's pools: for each target, one for each ALPN offer.
#[derive(Default)]
pub(crate) struct WarmPools(
    RefCell<HashMap<*const Target, Vec<Rc<Pool>>, foldhash::fast::RandomState>>,
);

struct Pool {
    target: Arc<Target>,
    /// The settings that its connections were verified under.
    connector: Arc<Connector>,
    offer: Vec<Vec<u8>>,
    demand: RefCell<Demand>,
    /// Oldest first. One that is still being dialled has no connection yet.
    slots: RefCell<VecDeque<Rc<Slot>>>,
}

#[derive(Default)]
struct Slot {
    connection: RefCell<Option<(Stream, TrustWatch)>>,
    task: RefCell<Option<AbortHandle>>,
}

impl WarmPools {
    pub(super) fn take(
        &self,
        target: &Arc<Target>,
        offer: &[Vec<u8>],
    ) -> Option<(Stream, TrustWatch)> {
        let pools = self.0.borrow();
        let pool = pools
            .get(&Arc::as_ptr(target))?
            .iter()
            .find(|pool| pool.offer == offer && pool.is_current())?;
        let mut slots = pool.slots.borrow_mut();
        loop {
            let ready = slots
                .iter()
                .position(|slot| slot.connection.borrow().is_some())?;
            let slot = slots.remove(ready)?;
            slot.task.take()?.abort();
            let mut connection = slot.connection.take()?;
            let is_open = poll_closed(&mut connection.0, &mut Context::from_waker(Waker::noop()))
                .is_pending();
            WARM.with_label_values(&[if is_open { "used" } else { "discarded" }])
                .inc();
            if is_open {
                return Some(connection);
            }
        }
    }

    /// Counts a finished client handshake that led to `target`, and tops up its pool.
    pub(crate) fn refill(&self, target: &Arc<Target>, offer: &[Vec<u8>], config: &GroupConfig) {
        let now = Instant::now();
        let max_size = config.args.warm_connections.into();
        let Some(pool) = (max_size > 0)
            .then(|| self.get_or_insert(target, offer, now))
            .flatten()
        else {
            return;
        };
        let wanted = pool.demand.borrow_mut().record_client(now).min(max_size);
        let mut slots = pool.slots.borrow_mut();
        while slots.len() < wanted {
            let slot = Rc::new(Slot::default());
            let task = spawn_local(
                pool.clone()
                    .fill_slot(slot.clone(), config.args.connect_timeout),
            );
            slot.task.replace(Some(task.abort_handle()));
            slots.push_back(slot);
        }
    }

    fn get_or_insert(
        &self,
        target: &Arc<Target>,
        offer: &[Vec<u8>],
        now: Instant,
    ) -> Option<Rc<Pool>> {
        let mut all = self.0.borrow_mut();
        let is_live = |pool: &Rc<Pool>| pool.is_current() && !pool.demand.borrow().is_idle(now);
        if !all.contains_key(&Arc::as_ptr(target)) {
            all.retain(|_, pools| pools.iter().any(is_live));
        }
        let pools = all.entry(Arc::as_ptr(target)).or_default();
        pools.retain(is_live);
        if pools.len() < MAX_OFFERS && pools.iter().all(|pool| pool.offer != offer) {
            pools.push(Rc::new(Pool {
                target: target.clone(),
                connector: target.refresh_connector()?,
                offer: offer.to_vec(),
                demand: RefCell::new(Demand::new(now)),
                slots: RefCell::default(),
            }));
        }
        pools
            .iter()
            .find(|pool| pool.offer == offer && pool.is_current())
            .cloned()
    }
}

impl Pool {
    fn is_current(&self) -> bool {
        let is_same = |now: &Arc<Connector>| Arc::ptr_eq(now, &self.connector);
        phase() == Phase::Serving
            && self.target.is_in_service()
            && !self.connector.is_stale()
            && self.target.connector().as_ref().is_some_and(is_same)
    }

    /// Dials, then reads the connection while it waits. Taking the connection aborts this task.
    async fn fill_slot(self: Rc<Self>, slot: Rc<Slot>, connect_timeout: Duration) {
        let began = Instant::now();
        let options = DialOptions {
            proxy_header: &[],
            mode: DialMode::TlsOffering(&self.offer),
            must_be_local: false,
        };
        // A failure is left for the next client's own attempt to find and report.
        if let Ok(connection) = self
            .target
            .dial(options, (began + connect_timeout).into())
            .await
        {
            self.demand.borrow_mut().dial_time = began.elapsed();
            slot.connection.replace(Some(connection));
            let closed = poll_fn(|cx| match &mut *slot.connection.borrow_mut() {
                Some((stream, _)) => poll_closed(stream, cx),
                None => Poll::Pending,
            });
            tokio::select! {
                () = closed => {}
                () = tokio::time::sleep(MAX_IDLE) => {}
                () = change::until(|| (!self.is_current()).then_some(())) => {}
            }
            WARM.with_label_values(&["discarded"]).inc();
            if let Some((mut stream, _)) = slot.connection.take() {
                let _ = stream.poll_close(&mut Context::from_waker(Waker::noop()));
            }
        }
        self.slots
            .borrow_mut()
            .retain(|other| !Rc::ptr_eq(other, &slot));
    }
}

/// Ready once the target has closed, sent an alert, or sent too much to keep.
fn poll_closed(stream: &mut Stream, cx: &mut Context) -> Poll<()> {
    stream.poll_peek_until_end(cx, MAX_EARLY_BYTES).map(drop)
}

/// How many connections are worth keeping ready.
struct Demand {
    /// Clients a second, as an exponential moving average with a time constant of one second.
    rate: f64,
    last_client: Instant,
    dial_time: Duration,
}

impl Demand {
    fn new(now: Instant) -> Self {
        Self {
            rate: 0.0,
            last_client: now,
            dial_time: Duration::ZERO,
        }
    }

    fn record_client(&mut self, now: Instant) -> usize {
        self.rate = self.rate * (-(now - self.last_client).as_secs_f64()).exp() + 1.0;
        self.last_client = now;
        // Enough for bursts while replacements are dialled, but no more than will be used.
        let needed = 2.0 + (3.0 * self.rate * self.dial_time.as_secs_f64()).ceil();
        needed.min(self.rate * MAX_IDLE.as_secs_f64() / 2.0) as usize
    }

    fn is_idle(&self, now: Instant) -> bool {
        now - self.last_client > 5 * MAX_IDLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(per_second: u32, dial_millis: u64) -> usize {
        let start = Instant::now();
        let mut demand = Demand {
            dial_time: Duration::from_millis(dial_millis),
            ..Demand::new(start)
        };
        let arrivals =
            (0..10 * per_second).map(|n| start + Duration::from_secs(n.into()) / per_second);
        arrivals
            .map(|now| demand.record_client(now))
            .last()
            .unwrap()
    }

    #[test]
    fn rare_clients_keep_nothing_warm() {
        assert_eq!(wanted(1, 20), 0);
    }

    #[test]
    fn the_pool_covers_the_clients_that_arrive_during_a_dial() {
        assert_eq!(
            [
                wanted(3, 20),
                wanted(50, 1),
                wanted(50, 20),
                wanted(50, 100)
            ],
            [1, 3, 6, 18]
        );
    }
}
