//! A worker's connections to the Redis nodes, and the choice of one for each SKU.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyhop_redis::{Address, CONNECT_TIMEOUT, Topology};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::connection::{HEARTBEAT_INTERVAL, NodeConnection};
use super::deployment::{Deployment, ReadFrom};
use super::request::PendingRequest;
use super::setup::ForReads;

const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const CONNECTED_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// A node that only a redirect has named is forgotten once it has been down for this long.
const REDIRECT_TARGET_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Connection = NodeConnection<ForReads>;

pub struct Router {
    pub deployment: Arc<Deployment>,
    shards: RefCell<ShardMap>,
    /// Those of `shards`, and any that a redirect has named since the topology changed.
    connections: RefCell<HashMap<Address, Rc<Connection>>>,
    /// The requests with a batch in flight. One timer serves them all, since a timer for each would
    /// cost a system call whenever the worker was idle.
    waiting: RefCell<VecDeque<Weak<PendingRequest>>>,
}

pub struct ShardMap {
    topology: Arc<Topology>,
    /// In the order of the topology's shards.
    shards: Vec<ShardNodes>,
}

/// The nodes of one shard that may be read, primary first.
pub struct ShardNodes {
    connections: Vec<Rc<Connection>>,
    nearest: Cell<usize>,
}

impl Router {
    /// Starts to connect at once.
    pub fn start(deployment: Arc<Deployment>) -> Rc<Self> {
        let mut topologies = deployment.topology.subscribe();
        let topology = topologies.borrow_and_update().clone();
        let router = Rc::new(Self {
            deployment,
            shards: RefCell::new(ShardMap {
                topology: topology.clone(),
                shards: Vec::new(),
            }),
            connections: RefCell::default(),
            waiting: RefCell::default(),
        });
        router.set_topology(topology);
        spawn_local(Self::follow_topology(Rc::downgrade(&router), topologies));
        router
    }

    /// Waits until every shard can be read, or an attempt to connect has had its time.
    pub async fn wait_until_connected(&self) {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        while !self.shards().is_connected() && Instant::now() < deadline {
            sleep(CONNECTED_CHECK_INTERVAL).await;
        }
    }

    pub(super) fn shards(&self) -> Ref<'_, ShardMap> {
        self.shards.borrow()
    }

    /// Returns the connection to a node, which is opened if there is none.
    pub(super) fn connect(&self, address: &Address) -> Rc<Connection> {
        let open =
            || NodeConnection::open(ForReads, address.clone(), self.deployment.clone()).into();
        let mut connections = self.connections.borrow_mut();
        Rc::clone(connections.entry(address.clone()).or_insert_with(open))
    }

    /// Checks a request's deadlines periodically, until it has no outstanding reads.
    pub(super) fn enforce_deadlines(self: &Rc<Self>, request: &Rc<PendingRequest>) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.is_empty() {
            spawn_local(self.clone().deadline_loop());
        }
        // A `Weak` keeps its allocation, which the next request should reuse while it is in the CPU's cache.
        while waiting.pop_front_if(|it| it.strong_count() == 0).is_some() {}
        waiting.push_back(Rc::downgrade(request));
    }

    /// Runs for as long as `waiting` is not empty.
    async fn deadline_loop(self: Rc<Self>) {
        while !self.waiting.borrow().is_empty() {
            sleep(DEADLINE_CHECK_INTERVAL).await;
            let now = Instant::now();
            // Replies that came while this process was paused are read before any request times out.
            tokio::task::yield_now().await;
            self.waiting.borrow_mut().retain(|request| {
                let Some(request) = request.upgrade().filter(|it| it.buffer().is_waiting()) else {
                    return false;
                };
                request.check_age(now, self.deployment.timeout);
                true
            });
        }
    }

    async fn follow_topology(router: Weak<Self>, mut topologies: watch::Receiver<Arc<Topology>>) {
        loop {
            let changed = timeout(HEARTBEAT_INTERVAL, topologies.changed()).await;
            let Some(router) = router.upgrade() else {
                return;
            };
            if let Ok(Ok(())) = changed {
                router.set_topology(topologies.borrow_and_update().clone());
            }
            router.connections.borrow_mut().retain(|_, connection| {
                is_in_shard(connection) || !connection.has_been_down_for(REDIRECT_TARGET_TIMEOUT)
            });
            for shard in &router.shards().shards {
                shard.update_nearest();
            }
        }
    }

    fn set_topology(&self, topology: Arc<Topology>) {
        let shards = topology.shards().iter().map(|shard| {
            let replicas = match self.deployment.read_from {
                ReadFrom::Primary => &[],
                ReadFrom::Nearest => &shard.replicas[..],
            };
            let addresses = [&shard.primary].into_iter().chain(replicas);
            ShardNodes {
                connections: addresses.map(|address| self.connect(address)).collect(),
                nearest: Cell::new(0),
            }
        });
        let shards = shards.collect();
        self.shards.replace(ShardMap { topology, shards });
        self.connections
            .borrow_mut()
            .retain(|_, connection| is_in_shard(connection));
    }
}

/// Apart from [`Router::connections`], only a [`ShardNodes`] keeps a reference.
fn is_in_shard(connection: &Rc<Connection>) -> bool {
    Rc::strong_count(connection) > 1
}

impl ShardMap {
    /// `None` if no node serves the SKU's slot.
    #[inline]
    pub fn of(&self, sku: &[u8]) -> Option<&ShardNodes> {
        self.shards.get(self.topology.shard_of(sku)?)
    }

    /// A Cluster's seed is not enough, though it passes for a standalone primary until discovery ends.
    fn is_connected(&self) -> bool {
        let mut readers = self.shards.iter().map(ShardNodes::choose_reader);
        readers.all(|reader| reader.is_up_and(|node| node.is_cluster == self.topology.is_cluster()))
    }
}

impl ShardNodes {
    pub fn primary(&self) -> &Rc<Connection> {
        &self.connections[0]
    }

    /// The nearest node that is up. With none, the primary.
    #[inline]
    pub fn choose_reader(&self) -> &Rc<Connection> {
        if self.connections.len() > 1 && self.round_trip(self.nearest.get()).is_none() {
            self.update_nearest();
        }
        &self.connections[self.nearest.get()]
    }

    /// `None` for a node that must not be read. That includes a listed replica that says it is a
    /// primary: it has left the shard, or the topology is out of date.
    fn round_trip(&self, index: usize) -> Option<Duration> {
        let connection = &self.connections[index];
        let is_readable = match index {
            0 => connection.is_up(),
            _ => connection.is_up_and(|node| node.is_replica),
        };
        is_readable.then(|| connection.round_trip())
    }

    fn update_nearest(&self) {
        let round_trips = (0..self.connections.len()).map(|index| self.round_trip(index));
        self.nearest.set(nearest(self.nearest.get(), round_trips));
    }
}

/// Another node has a cold cache and may have older data, so reads move only for a clear gain.
fn nearest(current: usize, round_trips: impl Iterator<Item = Option<Duration>> + Clone) -> usize {
    let up = round_trips
        .clone()
        .enumerate()
        .filter_map(|(index, round_trip)| Some((round_trip?, index)));
    match (up.min(), round_trips.into_iter().nth(current).flatten()) {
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
