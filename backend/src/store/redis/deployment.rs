//! What all workers share of one Redis deployment: the settings, the cache's budget, and the
//! topology, which one task keeps current.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use everyhop_redis::{Address, Dialer, Discovery, Topology};
use service::hops::Hop;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::cache_entry::CacheBudget;

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ReadFrom {
    /// Each shard's primary, so answers reflect every finished write
    Primary,
    /// Each shard's lowest-latency node that is in sync, which may lag its primary
    Nearest,
}

pub struct Deployment {
    pub dialer: Arc<Dialer>,
    pub timeout: Duration,
    pub read_from: ReadFrom,
    /// `None` when the cache is off.
    pub cache_budget: Option<Arc<CacheBudget>>,
    pub topology: watch::Sender<Arc<Topology>>,
    refresh_requested: Arc<Notify>,
    has_answered: AtomicBool,
    /// How many workers are connected to each node, for those that have any.
    connected: Mutex<HashMap<Address, usize>>,
}

impl Deployment {
    /// Until discovery finishes, the first seed is assumed to be a standalone primary. If it is a
    /// Cluster node, its redirects lead to the others.
    pub fn new(dialer: Dialer, timeout: Duration, read_from: ReadFrom, cache_size: usize) -> Self {
        let topology = Topology::standalone(dialer.seeds()[0].clone(), Vec::new());
        Self {
            dialer: Arc::new(dialer),
            timeout,
            read_from,
            cache_budget: (cache_size > 0).then(|| Arc::new(CacheBudget::new(cache_size))),
            topology: watch::Sender::new(Arc::new(topology)),
            refresh_requested: Arc::default(),
            has_answered: AtomicBool::new(false),
            connected: Mutex::default(),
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
        discovery.update_candidates(&self.topology());
        tokio::task::spawn_local(refresh_topology(Arc::downgrade(self), discovery));
    }

    /// Each node that is read, and each other that discovery has reached.
    pub fn hops(&self) -> Vec<Hop> {
        let hop_with_state = |address, role| {
            let is_up = self.connected().contains_key(address);
            self.dialer.hop(address, if is_up { role } else { "down" })
        };
        let topology = self.topology();
        let mut hops = Vec::new();
        for shard in topology.shards() {
            hops.push(hop_with_state(&shard.primary, "primary"));
            for replica in &shard.replicas {
                if self.read_from == ReadFrom::Nearest {
                    hops.push(hop_with_state(replica, "replica"));
                } else if self.dialer.has_reached(replica) {
                    hops.push(self.dialer.hop(replica, "replica"));
                }
            }
        }
        hops
    }

    fn topology(&self) -> Arc<Topology> {
        self.topology.borrow().clone()
    }

    /// Whether Redis has ever been readable, which is what makes the backend ready.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    pub fn mark_answered(&self) {
        self.has_answered.store(true, Relaxed);
    }

    /// Call it on any sign that the topology has changed.
    pub fn request_topology_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    pub fn on_connected(&self, node: &Address) {
        *self.connected().entry(node.clone()).or_default() += 1;
    }

    pub fn on_disconnected(&self, node: &Address) {
        self.connected().retain(|address, workers| {
            *workers -= usize::from(address == node);
            *workers > 0
        });
    }

    fn connected(&self) -> MutexGuard<'_, HashMap<Address, usize>> {
        self.connected
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

async fn refresh_topology(deployment: Weak<Deployment>, mut discovery: Discovery) {
    let mut logged_error = String::new();
    loop {
        let found = discovery.discover().await;
        let Some(deployment) = deployment.upgrade() else {
            return;
        };
        if found.as_ref().is_ok_and(Topology::is_cluster) {
            deployment.mark_answered();
        }
        match found.map_err(|error| format!("{error:#}")) {
            Ok(topology) if topology == *deployment.topology() => logged_error.clear(),
            Ok(topology) => {
                log_topology(&topology);
                deployment.topology.send_replace(Arc::new(topology));
            }
            Err(error) if error == logged_error => {}
            Err(error) => {
                tracing::warn!(error, "cannot discover the Redis topology");
                logged_error = error;
            }
        }
        let refresh_requested = deployment.refresh_requested.clone();
        drop(deployment);
        sleep(MIN_REFRESH_INTERVAL).await;
        _ = timeout(REFRESH_INTERVAL, refresh_requested.notified()).await;
    }
}

fn log_topology(topology: &Topology) {
    let shards = topology.shards();
    let primaries: Vec<_> = shards.iter().map(|it| it.primary.to_string()).collect();
    tracing::info!(
        cluster = topology.is_cluster(),
        primaries = primaries.join(" "),
        replicas = shards.iter().map(|it| it.replicas.len()).sum::<usize>(),
        "Redis topology"
    );
}
