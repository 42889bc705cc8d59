//! Target connections that are opened ahead of need, so that a client waits for one handshake.
//!
//! Only a finished client handshake adds to a pool, so it is empty when nothing happens, and a
//! peer that merely sends hellos cannot make it grow.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use service::{Phase, change, phase};
use tokio::task::{AbortHandle, spawn_local};

use crate::group::{Connector, Dial, Link, Target};
use crate::metrics::WARM;

/// Shorter than any server waits for its first request.
const LIFE: Duration = Duration::from_secs(1);
const MOST_OFFERS: usize = 8;
const LONGEST_GREETING: usize = 4096;

/// One worker's pools: for each target, one for each ALPN offer.
#[derive(Default)]
pub(crate) struct Warm(RefCell<HashMap<*const Target, Vec<Rc<Pool>>, foldhash::fast::RandomState>>);

struct Pool {
    target: Arc<Target>,
    /// The settings that its connections were verified under.
    connector: Arc<Connector>,
    offer: Vec<Vec<u8>>,
    demand: RefCell<Demand>,
    /// Oldest first. One that is still being dialled has no link yet.
    slots: RefCell<VecDeque<Rc<Slot>>>,
}

#[derive(Default)]
struct Slot {
    link: RefCell<Option<Link>>,
    keeper: RefCell<Option<AbortHandle>>,
}

impl Warm {
    pub(crate) fn take(&self, target: &Arc<Target>, offer: &[Vec<u8>]) -> Option<Link> {
        let pools = self.0.borrow();
        let pool = pools
            .get(&Arc::as_ptr(target))?
            .iter()
            .find(|pool| pool.offer == offer && pool.is_current())?;
        let mut slots = pool.slots.borrow_mut();
        loop {
            let ready = slots.iter().position(|slot| slot.link.borrow().is_some())?;
            let slot = slots.remove(ready)?;
            slot.keeper.take()?.abort();
            let mut link = slot.link.take()?;
            let is_sound =
                poll_spoiled(&mut link, &mut Context::from_waker(Waker::noop())).is_pending();
            WARM.with_label_values(&[if is_sound { "used" } else { "discarded" }])
                .inc();
            if is_sound {
                return Some(link);
            }
        }
    }

    /// Notes a finished client handshake that led to `target`, and tops up its pool.
    pub(crate) fn refill(
        &self,
        target: &Arc<Target>,
        offer: &[Vec<u8>],
        most: usize,
        patience: Duration,
    ) {
        let now = Instant::now();
        let Some(pool) = (most > 0).then(|| self.pool(target, offer, now)).flatten() else {
            return;
        };
        let wanted = pool.demand.borrow_mut().count_client(now).min(most);
        let mut slots = pool.slots.borrow_mut();
        while slots.len() < wanted {
            let slot = Rc::new(Slot::default());
            let keeper = spawn_local(pool.clone().keep(slot.clone(), patience));
            slot.keeper.replace(Some(keeper.abort_handle()));
            slots.push_back(slot);
        }
    }

    fn pool(&self, target: &Arc<Target>, offer: &[Vec<u8>], now: Instant) -> Option<Rc<Pool>> {
        let mut all = self.0.borrow_mut();
        let is_live = |pool: &Rc<Pool>| pool.is_current() && !pool.demand.borrow().has_lapsed(now);
        if !all.contains_key(&Arc::as_ptr(target)) {
            all.retain(|_, pools| pools.iter().any(is_live));
        }
        let pools = all.entry(Arc::as_ptr(target)).or_default();
        pools.retain(is_live);
        if pools.len() < MOST_OFFERS && pools.iter().all(|pool| pool.offer != offer) {
            pools.push(Rc::new(Pool {
                target: target.clone(),
                connector: target.connector()?,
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
            && !self.target.is_removed()
            && self.target.connector().as_ref().is_some_and(is_same)
    }

    /// Dials, then reads the connection while it waits. Taking it aborts this task.
    async fn keep(self: Rc<Self>, slot: Rc<Slot>, patience: Duration) {
        let began = Instant::now();
        // A failure is left for the next client's own attempt to find and report.
        if let Ok(link) = self
            .target
            .dial(
                Dial {
                    offer: Some(&self.offer),
                    ..Dial::default()
                },
                patience,
            )
            .await
        {
            self.demand.borrow_mut().dial_time = began.elapsed();
            slot.link.replace(Some(link));
            tokio::select! {
                () = poll_fn(|cx| slot.link.borrow_mut().as_mut().map_or(Poll::Pending, |link| poll_spoiled(link, cx))) => {}
                () = tokio::time::sleep(LIFE) => {}
                () = change::until(|| (!self.is_current()).then_some(())) => {}
            }
            WARM.with_label_values(&["discarded"]).inc();
            if let Some(mut link) = slot.link.take() {
                let _ = link
                    .stream
                    .poll_finish(&mut Context::from_waker(Waker::noop()), true);
            }
        }
        self.slots
            .borrow_mut()
            .retain(|other| !Rc::ptr_eq(other, &slot));
    }
}

/// Ready once the target has closed, sent an alert, or said more than a greeting.
fn poll_spoiled(link: &mut Link, cx: &mut Context) -> Poll<()> {
    while std::task::ready!(link.stream.poll_hold(cx)).is_ok()
        && link.stream.held().len() <= LONGEST_GREETING
    {}
    Poll::Ready(())
}

/// How many connections are worth keeping ready.
struct Demand {
    /// Clients a second, as an average that forgets with a time constant of one second.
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

    fn count_client(&mut self, now: Instant) -> usize {
        self.rate = self.rate * (-(now - self.last_client).as_secs_f64()).exp() + 1.0;
        self.last_client = now;
        // Enough for bunched arrivals while replacements are dialled, but no more than will be used.
        let needed = 2.0 + (3.0 * self.rate * self.dial_time.as_secs_f64()).ceil();
        needed.min(self.rate * LIFE.as_secs_f64() / 2.0) as usize
    }

    fn has_lapsed(&self, now: Instant) -> bool {
        now - self.last_client > 5 * LIFE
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
        arrivals.map(|now| demand.count_client(now)).last().unwrap()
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
