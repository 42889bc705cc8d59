//! What all workers share of one Redis deployment: the settings, the cache's budget, and the
//! topology, which one task keeps current.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use everyhop_redis::ErrorKind::{CommandDenied, Unauthenticated};
use everyhop_redis::{Address, Dialer, Discovery, ErrorKind, Topology, call};
use futures_util::future::select_ok;
use service::hops::Hop;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::cache::{Cache, CacheHandle};
use super::cache_entry::CacheBudget;
use super::commands::PROBE;

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// A reload waits for the check, and the next revocation waits for the reload.
const LOGIN_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// The deployment counts as lost once no node has answered for this long.
const MAX_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ReadFrom {
    /// Each shard's primary, so responses reflect every completed write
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
    /// Weak, so that a node's cache ends with the last worker's connection to it.
    caches: Mutex<HashMap<Address, Weak<CacheHandle>>>,
    workers: AtomicUsize,
    pub topology: watch::Sender<Arc<Topology>>,
    refresh_requested: Arc<Notify>,
    has_answered: AtomicBool,
    /// When a connection that may be read last received anything.
    last_reply_at: Mutex<Option<Instant>>,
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
            caches: Mutex::default(),
            workers: AtomicUsize::new(1),
            topology: watch::Sender::new(Arc::new(topology)),
            refresh_requested: Arc::default(),
            has_answered: AtomicBool::new(false),
            last_reply_at: Mutex::default(),
            connected: Mutex::default(),
        }
    }

    pub fn has_settings_of(&self, other: &Self) -> bool {
        let cache_size = |it: &Self| it.cache_budget.as_ref().map(|budget| budget.limit);
        self.dialer.has_settings_of(&other.dialer)
            && self.timeout == other.timeout
            && self.read_from == other.read_from
            && cache_size(self) == cache_size(other)
    }

    /// Takes over what was known before a reload. The seeds may be long gone, and the first of them
    /// may be an old primary.
    pub fn inherit(&self, previous: &Self) {
        let seeds = self.dialer.seeds();
        let topology = previous.topology();
        if seeds == previous.dialer.seeds() || seeds.contains(&topology.shards()[0].primary) {
            self.topology.send_replace(topology);
            self.has_answered.store(previous.has_answered(), Relaxed);
        }
    }

    /// Succeeds as soon as one node accepts the login, and lets it read.
    pub async fn check_login(&self) -> Result<()> {
        let check = async |node: &Address| {
            let mut socket = self.dialer.dial(node).await?;
            let read = call(&mut *socket, PROBE, |reply| {
                reply.error().map(str::to_owned)
            });
            let error = match read.await {
                Ok(Some(error))
                    if matches!(ErrorKind::of(&error, node), Unauthenticated | CommandDenied) =>
                {
                    anyhow!(error)
                }
                Ok(_) => return Ok(()),
                Err(error) => error,
            };
            Err(self.dialer.record_failure(node, &error))
        };
        let topology = self.topology();
        let primaries = topology.shards().iter().map(|shard| &shard.primary);
        let nodes: BTreeSet<_> = primaries.chain(self.dialer.seeds()).collect();
        let checks = select_ok(nodes.into_iter().map(|node| Box::pin(check(node))));
        let silent = || format!("no node accepted the login within {LOGIN_CHECK_TIMEOUT:?}");
        timeout(LOGIN_CHECK_TIMEOUT, checks)
            .await
            .ok()
            .with_context(silent)??;
        Ok(())
    }

    /// Keeps the topology current for as long as the deployment is in use.
    pub fn start(self: &Arc<Self>, workers: usize) {
        self.workers.store(workers, Relaxed);
        let known = self.has_answered().then(|| self.topology());
        let discovery = Discovery::new(self.dialer.clone(), known.as_deref());
        tokio::task::spawn_local(refresh_topology(Arc::downgrade(self), discovery));
    }

    pub fn workers(&self) -> usize {
        self.workers.load(Relaxed)
    }

    /// The node's cache, unless caching is off. `track` gets one that is new, with what completes
    /// when its last handle is dropped.
    pub fn cache_handle(
        &self,
        node: &Address,
        track: impl FnOnce(Arc<Cache>, oneshot::Receiver<()>),
    ) -> Option<Arc<CacheHandle>> {
        let budget = self.cache_budget.as_ref()?;
        let mut caches = lock(&self.caches);
        caches.retain(|_, cache| cache.strong_count() > 0);
        let existing = caches.get(node).and_then(Weak::upgrade);
        Some(existing.unwrap_or_else(|| {
            let cache = Arc::new(Cache::new(budget.clone(), Instant::now()));
            let (handle, ended) = CacheHandle::new(cache.clone());
            caches.insert(node.clone(), Arc::downgrade(&handle));
            track(cache, ended);
            handle
        }))
    }

    /// Each node that is read, and each other that discovery has reached.
    pub fn hops(&self) -> Vec<Hop> {
        let hop_with_state = |address, role| {
            let is_up = lock(&self.connected).contains_key(address);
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

    pub fn is_responding(&self) -> bool {
        lock(&self.last_reply_at).is_some_and(|at| at.elapsed() < MAX_SILENCE)
    }

    pub fn record_reply(&self, at: Instant) {
        let mut latest = lock(&self.last_reply_at);
        *latest = latest.max(Some(at));
    }

    /// Call it on any sign that the topology has changed.
    pub fn request_topology_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    pub fn on_connected(&self, node: &Address) {
        *lock(&self.connected).entry(node.clone()).or_default() += 1;
    }

    pub fn on_disconnected(&self, node: &Address) {
        lock(&self.connected).retain(|address, workers| {
            *workers -= usize::from(address == node);
            *workers > 0
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
