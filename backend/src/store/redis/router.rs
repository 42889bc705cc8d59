//! A worker's links to the nodes, and the choice among them.

use std::cell::{Cell, Ref, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyhop_redis::{Address, Topology};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::connection::{Link, PROBE_INTERVAL};
use super::request::Lookup;
use super::{Deployment, ReadFrom};
use crate::query::Query;

/// How often the deadlines of waiting requests are looked at.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// Pessimistic, until the first answers correct it.
const FIRST_GUESS_BYTES: usize = 4096;

pub struct Router {
    pub deployment: Arc<Deployment>,
    routes: RefCell<Routes>,
    /// Those of `routes`, and any that a redirect has named since.
    links: RefCell<HashMap<Address, Rc<Link>>>,
    /// One timer serves them all: a timer each would cost a system call whenever the worker was idle.
    watched: RefCell<Vec<Weak<Lookup>>>,
    is_watching: Cell<bool>,
    /// The recent bytes per SKU, for each view with and without a filter.
    sku_bytes: [[Cell<usize>; 2]; 2],
}

pub(super) struct Routes {
    topology: Arc<Topology>,
    shards: Vec<Route>,
}

/// The nodes of one shard that may be read, primary first.
pub(super) struct Route {
    links: Vec<Rc<Link>>,
    nearest: Cell<usize>,
}

impl Router {
    /// Starts to connect at once.
    pub fn start(deployment: Arc<Deployment>) -> Rc<Self> {
        let mut topologies = deployment.topology.subscribe();
        let topology = topologies.borrow_and_update().clone();
        let router = Rc::new(Self {
            deployment,
            routes: RefCell::new(Routes {
                topology: topology.clone(),
                shards: Vec::new(),
            }),
            links: RefCell::default(),
            watched: RefCell::default(),
            is_watching: Cell::new(false),
            sku_bytes: [[FIRST_GUESS_BYTES; 2]; 2].map(|guesses| guesses.map(Cell::new)),
        });
        router.adopt(topology);
        spawn_local(Self::maintain(Rc::downgrade(&router), topologies));
        router
    }

    pub(super) fn routes(&self) -> Ref<'_, Routes> {
        self.routes.borrow()
    }

    pub(super) fn link(&self, address: &Address) -> Rc<Link> {
        let open = || Rc::new(Link::open(address.clone(), self.deployment.clone()));
        self.links
            .borrow_mut()
            .entry(address.clone())
            .or_insert_with(open)
            .clone()
    }

    pub(super) fn sku_bytes(&self, query: &Query) -> &Cell<usize> {
        &self.sku_bytes[query.view() as usize][usize::from(query.is_filtered())]
    }

    /// Holds a lookup to its deadlines until it expects nothing more.
    pub(super) fn watch(self: &Rc<Self>, lookup: &Rc<Lookup>) {
        self.watched.borrow_mut().push(Rc::downgrade(lookup));
        if !self.is_watching.replace(true) {
            spawn_local(self.clone().apply_deadlines());
        }
    }

    async fn apply_deadlines(self: Rc<Self>) {
        while !self.watched.borrow().is_empty() {
            sleep(WATCH_INTERVAL).await;
            let now = Instant::now();
            // Replies that came while this process was paused are read before anyone is judged late.
            tokio::task::yield_now().await;
            self.watched.borrow_mut().retain(|lookup| {
                let watched = lookup.upgrade().map_or(Ok(false), |lookup| {
                    lookup.watch(now, self.deployment.timeout)
                });
                watched
                    .inspect_err(|_| self.deployment.doubt_topology())
                    .unwrap_or(false)
            });
        }
        self.is_watching.set(false);
    }

    async fn maintain(router: Weak<Self>, mut topologies: watch::Receiver<Arc<Topology>>) {
        loop {
            let changed = timeout(PROBE_INTERVAL, topologies.changed()).await;
            let Some(router) = router.upgrade() else {
                return;
            };
            if let Ok(Ok(())) = changed {
                router.adopt(topologies.borrow_and_update().clone());
            }
            router.routes().shards.iter().for_each(Route::choose);
        }
    }

    fn adopt(&self, topology: Arc<Topology>) {
        let replicas = if self.deployment.read_from == ReadFrom::Nearest {
            usize::MAX
        } else {
            0
        };
        let shards = topology.shards().iter().map(|shard| {
            let addresses = [&shard.primary]
                .into_iter()
                .chain(shard.replicas.iter().take(replicas));
            Route {
                links: addresses.map(|address| self.link(address)).collect(),
                nearest: Cell::new(0),
            }
        });
        let shards = shards.collect();
        self.routes.replace(Routes { topology, shards });
        self.links
            .borrow_mut()
            .retain(|_, link| Rc::strong_count(link) > 1);
    }
}

impl Routes {
    #[inline]
    pub fn of(&self, sku: &[u8]) -> Option<&Route> {
        self.shards.get(self.topology.shard_of(sku)?)
    }
}

impl Route {
    pub fn primary(&self) -> &Rc<Link> {
        &self.links[0]
    }

    /// The nearest node that is up. With none, the primary.
    #[inline]
    pub fn reader(&self) -> &Rc<Link> {
        if self.links.len() > 1 && self.distance(self.nearest.get()).is_none() {
            self.choose();
        }
        &self.links[self.nearest.get()]
    }

    /// A listed replica that calls itself a primary has left this shard, or is not yet known to lead it.
    fn distance(&self, index: usize) -> Option<Duration> {
        self.links[index]
            .is_up(index > 0)
            .then(|| self.links[index].round_trip())
    }

    fn choose(&self) {
        let distances = (0..self.links.len()).map(|index| self.distance(index));
        self.nearest.set(nearest(self.nearest.get(), distances));
    }
}

/// Moving costs a warm cache, and may step back in time, so only a clear gain is worth it.
fn nearest(current: usize, distances: impl Iterator<Item = Option<Duration>> + Clone) -> usize {
    let up = distances
        .clone()
        .enumerate()
        .filter_map(|(index, distance)| Some((distance?, index)));
    match (up.min(), distances.into_iter().nth(current).flatten()) {
        (Some((best, _)), Some(now)) if now - best < now / 4 + Duration::from_micros(100) => {
            current
        }
        (Some((_, index)), _) => index,
        (None, _) => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_move_only_to_a_clearly_nearer_node_or_off_one_that_is_down() {
        let choose = |current, micros: [Option<u64>; 3]| {
            nearest(
                current,
                micros
                    .into_iter()
                    .map(|micros| micros.map(Duration::from_micros)),
            )
        };
        assert_eq!(choose(0, [Some(1000), Some(900), Some(800)]), 0);
        assert_eq!(choose(0, [Some(1000), Some(900), Some(200)]), 2);
        assert_eq!(choose(2, [Some(1000), Some(900), None]), 1);
        assert_eq!(choose(2, [None, None, None]), 0);
    }
}
