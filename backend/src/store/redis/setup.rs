//! The commands that follow the login on a new connection: learn what the node is, check that it
//! may be read, and start the cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use everyhop_redis::{Address, ErrorKind, Reply, Socket, call, require, try_call};
use redis::cmd;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::cache::Cache;
use super::commands::{CLUSTER_SLOTS, HELLO, PING, PROBE, ROLE};
use super::connection::{NodeConnection, SetUp};
use super::deployment::{Deployment, ReadFrom};
use super::link::{NodeInfo, check_heartbeat, is_in_sync, is_replica};
use super::pipeline::Pipeline;
use super::tracker::{Tracker, warn_cache_disabled};

/// A worker waits this long for a new cache's tracker, so that its first reads count toward fills.
const TRACKER_WAIT: Duration = Duration::from_millis(100);

/// Sets up a worker's connection.
pub struct ForReads;

/// Sets up the tracker of this cache.
struct ForTracking(Arc<Cache>);

/// What the reply to `ROLE` says.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Primary,
    ReplicaInSync,
    ReplicaOutOfSync,
    Denied,
    /// Redis Enterprise and proxies lack the command.
    Unsupported,
}

impl SetUp for ForReads {
    type ReplyHandler = Pipeline;
    const SERVES_REQUESTS: bool = true;

    async fn set_up(
        &self,
        socket: &mut dyn Socket,
        address: &Address,
        deployment: &Arc<Deployment>,
        wake: &Arc<Notify>,
    ) -> Result<Pipeline> {
        let (node, _) = identify(socket, address, deployment).await?;
        let cache = deployment.cache_handle(address, |cache, ended| {
            start_tracker(cache, ended, address.clone(), deployment.clone());
        });
        if let Some(cache) = &cache {
            _ = timeout(TRACKER_WAIT, cache.has_started.wait()).await;
        }
        Ok(Pipeline::new(
            node,
            cache,
            wake.clone(),
            deployment.timeout,
            Instant::now(),
        ))
    }
}

impl SetUp for ForTracking {
    type ReplyHandler = Tracker;
    const SERVES_REQUESTS: bool = false;

    async fn set_up(
        &self,
        socket: &mut dyn Socket,
        address: &Address,
        deployment: &Arc<Deployment>,
        wake: &Arc<Notify>,
    ) -> Result<Tracker> {
        let (node, role) = identify(socket, address, deployment).await?;
        let refusal = enable_tracking(socket, &node, role).await?;
        if let Some(reason) = &refusal {
            warn_cache_disabled(address, reason);
        }
        let slot_map = match node.is_cluster {
            true => call(socket, CLUSTER_SLOTS, |slots| slots.raw.to_vec()).await?,
            false => Vec::new(),
        };
        let wake = refusal.is_none().then(|| wake.clone());
        let tracker = Tracker::new(node, self.0.clone(), wake, slot_map);
        _ = self.0.has_started.set(());
        Ok(tracker)
    }
}

/// A lone worker runs the tracker itself. Among several, it gets a thread, so that no worker's
/// fences wait for another that is busy.
fn start_tracker(
    cache: Arc<Cache>,
    ended: oneshot::Receiver<()>,
    address: Address,
    deployment: Arc<Deployment>,
) {
    let has_one_worker = deployment.workers() == 1;
    let track = async move || {
        let _connection = NodeConnection::open(ForTracking(cache), address, deployment);
        _ = ended.await;
    };
    if has_one_worker {
        spawn_local(track());
        return;
    }
    let on_thread = move || {
        service::local_runtime()
            .map(|runtime| runtime.block_on(track()))
            .unwrap_or_else(warn_untracked);
    };
    let thread = std::thread::Builder::new().name("tracker".into());
    thread
        .spawn(on_thread)
        .map(drop)
        .unwrap_or_else(warn_untracked);
}

fn warn_untracked(error: std::io::Error) {
    tracing::warn!(%error, "cannot start the cache's thread, so every read is direct");
}

/// Succeeds only for a node that may be read now.
async fn identify(
    socket: &mut dyn Socket,
    address: &Address,
    deployment: &Deployment,
) -> Result<(NodeInfo, Role)> {
    let mut node = call(socket, HELLO, |hello| node_info(hello, address)).await?;
    if !node.speaks_resp3 {
        node.is_cluster = call(socket, CLUSTER_SLOTS, |slots| slots.error().is_none()).await?;
    }
    let role = call(socket, ROLE, |role| parse_role(role, address)).await??;
    node.is_replica |= matches!(role, Role::ReplicaInSync | Role::ReplicaOutOfSync);
    node.role_check = role_check(&node, role);
    if node.is_replica {
        ensure!(
            deployment.read_from == ReadFrom::Nearest,
            "it is a replica; name the primary, or set --read-from nearest"
        );
        require(socket, &cmd("ROLE")).await?;
        ensure!(
            role == Role::ReplicaInSync,
            "it is a replica that is not in sync with its primary"
        );
        if node.is_cluster {
            require(socket, &cmd("READONLY")).await?;
        }
    }
    // `HELLO` and `ROLE` succeed on a node that is still loading.
    let probe = if node.is_cluster { PING } else { PROBE };
    call(socket, probe, |reply| check_heartbeat(reply, address)).await??;
    Ok((node, role))
}

fn node_info(hello: Reply, address: &Address) -> NodeInfo {
    let is_cluster = hello.value_of("mode") == Some(b"cluster");
    let is_redis = hello.value_of("server") == Some(b"redis");
    NodeInfo {
        address: address.clone(),
        is_cluster,
        is_replica: is_replica(hello),
        speaks_resp3: hello.raw[0] == b'%',
        // Redis walks all 16,384 slots for each `CLUSTER SLOTS`. Valkey caches the reply.
        // A flush with fewer reads than this skips the cache, and so needs no fence.
        reads_per_fence: if is_cluster && is_redis { 8 } else { 0 },
        role_check: None,
    }
}

fn parse_role(reply: Reply, address: &Address) -> Result<Role> {
    Ok(match reply.error() {
        Some(error) => match ErrorKind::of(error, address) {
            ErrorKind::Unavailable | ErrorKind::Unauthenticated => bail!("{error}"),
            ErrorKind::CommandDenied => Role::Denied,
            _ => Role::Unsupported,
        },
        None if is_in_sync(reply) => Role::ReplicaInSync,
        None if is_replica(reply) => Role::ReplicaOutOfSync,
        None => Role::Primary,
    })
}

fn role_check(node: &NodeInfo, role: Role) -> Option<&'static [u8]> {
    match role {
        // A Cluster primary redirects once it is demoted.
        _ if node.is_cluster && !node.is_replica => None,
        Role::Denied | Role::Unsupported => node.speaks_resp3.then_some(HELLO),
        _ => Some(ROLE),
    }
}

/// Returns the reason if this node cannot be cached.
async fn enable_tracking(
    socket: &mut dyn Socket,
    node: &NodeInfo,
    role: Role,
) -> Result<Option<String>> {
    if !node.speaks_resp3 {
        return Ok(Some("it does not speak RESP3".into()));
    }
    if role == Role::Unsupported && !node.is_cluster {
        let reason =
            "it lacks ROLE, so it may be a proxy for several shards, which one fence cannot cover";
        return Ok(Some(reason.into()));
    }
    match try_call(socket, cmd("CLIENT").arg(&["TRACKING", "ON", "OPTIN"])).await? {
        Some(error) if ErrorKind::of(&error, &node.address) == ErrorKind::Unavailable => {
            bail!(error)
        }
        refusal => Ok(refusal),
    }
}
