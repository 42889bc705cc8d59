//! Topology discovery: reads the slot map or the replication roles from the nodes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Value, cmd};

use crate::address::Address;
use crate::dial::{CONNECT_TIMEOUT, Dialer};
use crate::error::ErrorKind;
use crate::topology::{Topology, node_address, node_addresses, parse};

/// How long to wait for one node before the next is queried too.
const HEDGE_DELAY: Duration = Duration::from_millis(100);

/// Keeps its connections and the nodes it has found, so a refresh is cheap and works without the seeds.
pub struct Discovery {
    dialer: Arc<Dialer>,
    candidates: Vec<Address>,
    idle: Mutex<HashMap<Address, MultiplexedConnection>>,
    refreshes: usize,
}

enum Report {
    /// From a Cluster node or a standalone primary.
    Authoritative(Topology),
    /// From a standalone replica, which may follow a primary that is gone.
    FromReplica(Topology),
}

impl Discovery {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            candidates: dialer.seeds().to_vec(),
            dialer,
            idle: Mutex::default(),
            refreshes: 0,
        }
    }

    /// Returns the first authoritative answer, or else a replica's, or else the first error.
    pub async fn discover(&mut self) -> Result<Topology> {
        let topology = self.query_candidates().await?;
        self.update_candidates(&topology);
        Ok(topology)
    }

    /// Chooses the nodes to query next time: the seeds, and every node of a Cluster.
    pub fn update_candidates(&mut self, topology: &Topology) {
        self.candidates = self.dialer.seeds().to_vec();
        if topology.is_cluster() {
            for shard in topology.shards() {
                self.candidates
                    .extend(shard.replicas.iter().chain([&shard.primary]).cloned());
            }
            self.candidates.sort();
            self.candidates.dedup();
            // Rotating the order limits how long the stale map of a partitioned node is used.
            self.refreshes += 1;
            let offset = self.refreshes % self.candidates.len();
            self.candidates.rotate_left(offset);
        } else {
            // The current primary goes first, since an old one may restart and still claim the role.
            self.candidates
                .sort_by_key(|seed| *seed != topology.shards()[0].primary);
        }
        self.idle()
            .retain(|address, _| self.candidates.contains(address));
    }

    /// Asks the candidates in order, with hedged requests, until one gives an authoritative answer.
    async fn query_candidates(&self) -> Result<Topology> {
        let mut remaining = self.candidates.iter();
        let mut in_flight = futures_util::stream::FuturesUnordered::new();
        let mut from_replica = None;
        let mut first_error = None;
        loop {
            in_flight.extend(remaining.next().map(|address| self.query(address)));
            match tokio::time::timeout(HEDGE_DELAY, in_flight.next()).await {
                Ok(Some(Ok(Report::Authoritative(topology)))) => return Ok(topology),
                Ok(Some(Ok(Report::FromReplica(topology)))) => {
                    _ = from_replica.get_or_insert(topology)
                }
                Ok(Some(Err(error))) => _ = first_error.get_or_insert(error),
                Ok(None) => break,
                Err(_) if from_replica.is_some() && remaining.len() == 0 => break,
                Err(_) => {}
            }
        }
        from_replica.ok_or_else(|| first_error.unwrap_or(anyhow!("no Redis is named")))
    }

    /// Uses the idle connection if there is one, and dials again if that has been closed.
    async fn query(&self, address: &Address) -> Result<Report> {
        loop {
            let idle = self.idle().remove(address);
            let was_idle = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.dialer.connect(address, CONNECT_TIMEOUT).await?,
            };
            let report = match describe(&mut connection, address).await {
                Ok(Description::Slots(slots)) => {
                    Report::Authoritative(Topology::cluster(&slots, address)?)
                }
                Ok(Description::Role(role)) => standalone(&role, address),
                Err(error) if was_idle && error.is_connection_dropped() => continue,
                Err(error) => return Err(self.dialer.record_failure(address, &error)),
            };
            // A name that leads to a replica is resolved again next time: it may be about to move.
            if let Report::Authoritative(_) = report {
                self.idle().insert(address.clone(), connection);
            }
            return Ok(report);
        }
    }

    fn idle(&self) -> MutexGuard<'_, HashMap<Address, MultiplexedConnection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Description {
    Slots(Value),
    Role(Value),
}

/// `HELLO` needs no permission. A server or proxy that lacks it or refuses `ROLE` counts as a primary.
async fn describe(node: &mut MultiplexedConnection, address: &Address) -> RedisResult<Description> {
    let hello = node.send_packed_command(cmd("HELLO").arg(2)).await?;
    if let Value::ServerError(error) = &hello
        && ErrorKind::of(error.code(), address) == ErrorKind::Unauthenticated
    {
        return Err(error.clone().into());
    }
    let hello: HashMap<String, Value> = parse(&hello).unwrap_or_default();
    if hello.get("mode").and_then(parse::<String>).as_deref() == Some("cluster") {
        let slots = cmd("CLUSTER").arg("SLOTS").query_async(node).await?;
        return Ok(Description::Slots(slots));
    }
    let role = node.send_packed_command(&cmd("ROLE")).await?;
    Ok(Description::Role(role))
}

fn standalone(role: &Value, source: &Address) -> Report {
    let role = role.as_sequence().unwrap_or_default();
    if let [name, rest @ ..] = role
        && parse::<String>(name).as_deref() == Some("slave")
        && let Some(primary) = node_address(&Value::Array(rest.to_vec()), source)
    {
        return Report::FromReplica(Topology::standalone(primary, vec![source.clone()]));
    }
    let replicas = role.get(2).and_then(Value::as_sequence).unwrap_or_default();
    let replicas = node_addresses(replicas, source);
    Report::Authoritative(Topology::standalone(source.clone(), replicas))
}
