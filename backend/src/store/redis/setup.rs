//! The commands that follow the login on a new connection: learn what the node is, check that it
//! may be read, and turn tracking on.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use everyhop_redis::{Address, ErrorKind, Reply, Socket, call, require, try_call};
use redis::cmd;

use super::cache::Cache;
use super::commands::{CLUSTER_SLOTS, HELLO, PING, PROBE, ROLE};
use super::deployment::{Deployment, ReadFrom};
use super::pipeline::{NodeInfo, Pipeline, RoleCheck};
use super::replies::{check_heartbeat, has_replicas, is_in_sync, is_replica, warn_cache_disabled};

/// What the reply to `ROLE` says.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    LonePrimary,
    PrimaryWithReplicas,
    ReplicaInSync,
    ReplicaOutOfSync,
    Denied,
    /// Redis Enterprise and proxies lack the command.
    Unsupported,
}

/// Succeeds only for a node that may be read now.
pub async fn set_up(
    socket: &mut dyn Socket,
    address: &Address,
    deployment: &Deployment,
) -> Result<Pipeline> {
    let mut node = call(socket, HELLO, |hello| node_info(hello, address)).await?;
    if !node.speaks_resp3 {
        node.is_cluster = call(socket, CLUSTER_SLOTS, |slots| slots.error().is_none()).await?;
    }
    let role = call(socket, ROLE, |role| parse_role(role, address)).await??;
    node.is_replica |= matches!(role, Role::ReplicaInSync | Role::ReplicaOutOfSync);
    node.role_check = role_check(&node, role, deployment);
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

    let now = Instant::now();
    let pipeline = |node, cache| Pipeline::new(node, cache, deployment.timeout, now);
    let Some(budget) = &deployment.cache_budget else {
        return Ok(pipeline(node, None));
    };
    if let Some(reason) = enable_tracking(socket, &node, role).await? {
        warn_cache_disabled(address, &reason);
        return Ok(pipeline(node, None));
    }
    let cache = Cache::new(budget.clone(), now);
    Ok(pipeline(node, Some(cache)))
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
        role_check: RoleCheck::Never,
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
        None if has_replicas(reply) => Role::PrimaryWithReplicas,
        None => Role::LonePrimary,
    })
}

fn role_check(node: &NodeInfo, role: Role, deployment: &Deployment) -> RoleCheck {
    match role {
        _ if node.is_cluster && !node.is_replica => RoleCheck::Never,
        Role::LonePrimary if deployment.dialer.seeds().len() == 1 => RoleCheck::EachHeartbeat,
        Role::Denied | Role::Unsupported if node.speaks_resp3 => RoleCheck::EachFlush(HELLO),
        Role::Denied | Role::Unsupported => RoleCheck::Never,
        _ => RoleCheck::EachFlush(ROLE),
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
