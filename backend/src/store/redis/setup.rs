//! The commands that follow the login on a new connection: learn what the node is, check that it
//! may be read, and turn tracking on.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use everyhop_redis::{Address, ErrorKind, Socket};
use redis::{Cmd, cmd};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::cache::Cache;
use super::deployment::{Deployment, ReadFrom};
use super::pipeline::{NodeInfo, Pipeline};
use super::replies::{is_in_sync, is_replica, warn_cache_disabled};
use crate::resp::{Reply, Scanner};

/// Succeeds only for a node that may be read now.
pub async fn set_up(
    socket: &mut dyn Socket,
    address: &Address,
    deployment: &Deployment,
) -> Result<Pipeline> {
    let mut setup = Setup {
        socket,
        scanner: Scanner::default(),
        read_buf: Vec::new(),
    };
    let node = setup
        .call(cmd("HELLO").arg(3), |hello| node_info(hello, address))
        .await?;
    if node.is_replica {
        ensure!(
            deployment.read_from == ReadFrom::Nearest,
            "it is a replica; name the primary, or set --read-from nearest"
        );
        setup.require(&cmd("ROLE")).await?;
        ensure!(
            setup.call(&cmd("ROLE"), is_in_sync).await?,
            "it is a replica that is not in sync with its primary"
        );
        if node.is_cluster {
            setup.require(&cmd("READONLY")).await?;
        }
    }
    // This is where a node that is loading, or wants a password, says so.
    let mut cache_error = setup.error_from(&cmd("PING")).await?;
    if let Some(error) = &cache_error {
        ensure!(ErrorKind::of(error, address).rejects_command(), "{error}");
    }
    let Some(budget) = &deployment.cache_budget else {
        return Ok(Pipeline::new(node, None));
    };
    if !node.speaks_resp3 {
        cache_error = Some("it does not speak RESP3".to_owned());
    } else if cache_error.is_none() {
        cache_error = setup
            .error_from(cmd("CLIENT").arg(&["TRACKING", "ON", "OPTIN"]))
            .await?;
    }
    if let Some(error) = cache_error {
        warn_cache_disabled(address, &error);
        return Ok(Pipeline::new(node, None));
    }
    Ok(Pipeline::new(
        node,
        Some(Cache::new(budget.clone(), Instant::now())),
    ))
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

/// Sends one command at a time, and waits for its reply.
struct Setup<'a> {
    socket: &'a mut dyn Socket,
    scanner: Scanner,
    read_buf: Vec<u8>,
}

impl Setup<'_> {
    async fn call<T>(&mut self, command: &Cmd, parse: impl FnOnce(Reply) -> T) -> Result<T> {
        self.socket.write_all(&command.get_packed_command()).await?;
        self.socket.flush().await?;
        loop {
            if let Some(reply) = self.scanner.scan(&self.read_buf)? {
                let length = reply.raw.len();
                let parsed = parse(reply);
                self.read_buf.drain(..length);
                return Ok(parsed);
            }
            self.read_buf.reserve(1024);
            let read = self.socket.read_buf(&mut self.read_buf).await?;
            ensure!(read > 0, "it closed the connection");
        }
    }

    async fn error_from(&mut self, command: &Cmd) -> Result<Option<String>> {
        self.call(command, |reply| reply.error().map(str::to_owned))
            .await
    }

    async fn require(&mut self, command: &Cmd) -> Result<()> {
        match self.error_from(command).await? {
            Some(error) => bail!("{error}"),
            None => Ok(()),
        }
    }
}
