//! The Redis store. Each worker has a [`Router`] with its own connections and caches, and the
//! workers share one [`Deployment`]: the settings, and the topology that one task keeps current.

mod cache;
mod commands;
mod connection;
mod fetch;
#[cfg(test)]
mod model;
mod records;
mod request;
mod router;
mod scanner;
mod session;
mod setup;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use service::hops::Hop;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use cache::Room;
pub use fetch::Fetch;
pub use router::Router;

use crate::metrics::NodeMetrics;
use everyhop_redis::{Dialer, Discovery, Topology};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const SHORTEST_REFRESH_GAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ReadFrom {
    /// Each shard's primary, so answers reflect every finished write
    Primary,
    /// Each shard's lowest-latency node that is in sync, which may lag its primary
    Nearest,
}

pub struct Deployment {
    dialer: Arc<Dialer>,
    timeout: Duration,
    read_from: ReadFrom,
    cache: Option<Arc<Room>>,
    topology: watch::Sender<Arc<Topology>>,
    doubts: Arc<Notify>,
    has_answered: AtomicBool,
}

impl Deployment {
    /// Until discovery says more, the first seed is taken for a standalone primary. If it is a
    /// Cluster node, its redirects lead to the others.
    pub fn new(dialer: Dialer, timeout: Duration, read_from: ReadFrom, cache_size: usize) -> Self {
        let topology = Topology::standalone(dialer.seeds()[0].clone(), Vec::new());
        Self {
            dialer: Arc::new(dialer),
            timeout,
            read_from,
            cache: (cache_size > 0).then(|| Arc::new(Room::new(cache_size))),
            topology: watch::Sender::new(Arc::new(topology)),
            doubts: Arc::default(),
            has_answered: AtomicBool::new(false),
        }
    }

    /// Keeps the topology current for as long as the deployment is in use. What was known before a
    /// reload carries over, since the seeds may be long gone.
    pub fn start(self: &Arc<Self>, previous: Option<&Self>) {
        if let Some(previous) =
            previous.filter(|previous| previous.dialer.seeds() == self.dialer.seeds())
        {
            self.topology.send_replace(previous.topology());
            self.has_answered.store(previous.has_answered(), Relaxed);
        }
        let mut discovery = Discovery::new(self.dialer.clone());
        discovery.learn(&self.topology());
        tokio::task::spawn_local(refresh(
            Arc::downgrade(self),
            discovery,
            self.doubts.clone(),
        ));
    }

    /// Each node that is read, and each other that discovery has reached.
    pub fn hops(&self) -> Vec<Hop> {
        let read = |address, role| {
            let is_up = NodeMetrics::of(address).connections.get() > 0;
            self.dialer.hop(address, if is_up { role } else { "down" })
        };
        let (topology, mut hops) = (self.topology(), Vec::new());
        for shard in topology.shards() {
            hops.push(read(&shard.primary, "primary"));
            hops.extend(shard.replicas.iter().filter_map(|replica| {
                match self.read_from {
                    ReadFrom::Nearest => Some(read(replica, "replica")),
                    ReadFrom::Primary => self
                        .dialer
                        .has_reached(replica)
                        .then(|| self.dialer.hop(replica, "replica")),
                }
            }));
        }
        hops
    }

    fn topology(&self) -> Arc<Topology> {
        self.topology.borrow().clone()
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    fn mark_answered(&self) {
        self.has_answered.store(true, Relaxed);
    }

    fn doubt_topology(&self) {
        self.doubts.notify_one();
    }
}

async fn refresh(deployment: Weak<Deployment>, mut discovery: Discovery, doubts: Arc<Notify>) {
    let mut logged = String::new();
    loop {
        let found = discovery.topology().await;
        let Some(deployment) = deployment.upgrade() else {
            return;
        };
        if found.as_ref().is_ok_and(Topology::is_cluster) {
            deployment.mark_answered();
        }
        match found.map_err(|error| format!("{error:#}")) {
            Ok(topology) if topology == *deployment.topology() => logged.clear(),
            Ok(topology) => {
                let primaries: Vec<_> = topology
                    .shards()
                    .iter()
                    .map(|shard| shard.primary.to_string())
                    .collect();
                let replicas: usize = topology
                    .shards()
                    .iter()
                    .map(|shard| shard.replicas.len())
                    .sum();
                tracing::info!(
                    cluster = topology.is_cluster(),
                    primaries = primaries.join(" "),
                    replicas,
                    "Redis topology"
                );
                deployment.topology.send_replace(Arc::new(topology));
            }
            Err(error) if error == logged => {}
            Err(error) => {
                tracing::warn!(error, "cannot learn the Redis topology");
                logged = error;
            }
        }
        drop(deployment);
        sleep(SHORTEST_REFRESH_GAP).await;
        _ = timeout(REFRESH_INTERVAL, doubts.notified()).await;
    }
}
