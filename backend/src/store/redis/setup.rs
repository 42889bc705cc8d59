//! The commands that follow the login on a new connection: learn what the node is, check that it
//! may be read, and turn tracking on.

use std::time::Instant;

use anyhow::{Result, ensure};
use everyhop_redis::{Address, ErrorKind, Reply, Socket, call, require, try_call};
use redis::cmd;

use super::cache::Cache;
use super::deployment::{Deployment, ReadFrom};
use super::pipeline::{NodeInfo, Pipeline};
use super::replies::{is_in_sync, is_replica, warn_cache_disabled};

/// Succeeds only for a node that may be read now.
pub async fn set_up(
    socket: &mut dyn Socket,
    address: &Address,
    deployment: &Deployment,
) -> Result<Pipeline> {
    let node = call(socket, cmd("HELLO").arg(3), |hello| {
        node_info(hello, address)
    })
    .await?;
    if node.is_replica {
        ensure!(
            deployment.read_from == ReadFrom::Nearest,
            "it is a replica; name the primary, or set --read-from nearest"
        );
        require(socket, &cmd("ROLE")).await?;
        ensure!(
            call(socket, &cmd("ROLE"), is_in_sync).await?,
            "it is a replica that is not in sync with its primary"
        );
        if node.is_cluster {
            require(socket, &cmd("READONLY")).await?;
        }
    }
    // This is where a node that is loading, or wants a password, says so.
    let mut cache_error = try_call(socket, &cmd("PING")).await?;
    if let Some(error) = &cache_error {
        ensure!(ErrorKind::of(error, address).rejects_command(), "{error}");
    }
    let Some(budget) = &deployment.cache_budget else {
        return Ok(Pipeline::new(node, None));
    };
    if !node.speaks_resp3 {
        cache_error = Some("it does not speak RESP3".to_owned());
    } else if cache_error.is_none() {
        cache_error = try_call(socket, cmd("CLIENT").arg(&["TRACKING", "ON", "OPTIN"])).await?;
    }
    if let Some(error) = cache_error {
        warn_cache_disabled(address, &error);
        return Ok(Pipeline::new(node, None));
    }
    let cache = Cache::new(budget.clone(), Instant::now());
    Ok(Pipeline::new(node, Some(cache)))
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
        reads_per_fence: if is_cluster && is_redis { 8 } else { 0 },
    }
}
