//! Asking the nodes what the deployment looks like.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Value, cmd};

use super::dial::CONNECT_TIMEOUT;
use super::topology::{node, parse};
use super::{Address, Dialer, Topology};

/// How long one node has to itself before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(100);

/// Keeps its connections and the nodes it has heard of, so asking again is cheap and outlives the seeds.
pub struct Discovery {
    dialer: Arc<Dialer>,
    candidates: Vec<Address>,
    idle: Mutex<HashMap<Address, MultiplexedConnection>>,
    asked: usize,
}

enum Testimony {
    Firsthand(Topology),
    /// From a standalone replica, which may follow a primary that is gone.
    Hearsay(Topology),
}

impl Discovery {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            candidates: dialer.seeds().to_vec(),
            dialer,
            idle: Mutex::default(),
            asked: 0,
        }
    }

    /// The view of the first node to give one. The error is that of the first to fail.
    pub async fn topology(&mut self) -> Result<Topology> {
        let topology = self.survey().await?;
        self.learn(&topology);
        Ok(topology)
    }

    /// Takes the nodes of a Cluster as further seeds.
    pub fn learn(&mut self, topology: &Topology) {
        self.candidates = self.dialer.seeds().to_vec();
        if topology.is_cluster() {
            for shard in topology.shards() {
                self.candidates
                    .extend(shard.replicas.iter().chain([&shard.primary]).cloned());
            }
            self.candidates.sort();
            self.candidates.dedup();
            // Taking turns keeps one cut-off node from being believed for long.
            self.asked += 1;
            let turn = self.asked % self.candidates.len();
            self.candidates.rotate_left(turn);
        } else {
            // A former primary that comes back unaware must not displace its successor.
            self.candidates
                .sort_by_key(|seed| *seed != topology.shards()[0].primary);
        }
        self.idle()
            .retain(|address, _| self.candidates.contains(address));
    }

    async fn survey(&self) -> Result<Topology> {
        let mut waiting = self.candidates.iter();
        let mut asking = futures_util::stream::FuturesUnordered::new();
        let (mut hearsay, mut failure) = (None, None);
        loop {
            asking.extend(waiting.next().map(|address| self.ask(address)));
            match tokio::time::timeout(HEAD_START, asking.next()).await {
                Ok(Some(Ok(Testimony::Firsthand(topology)))) => return Ok(topology),
                Ok(Some(Ok(Testimony::Hearsay(topology)))) => hearsay = hearsay.or(Some(topology)),
                Ok(Some(Err(error))) => failure = failure.or(Some(error)),
                Ok(None) => break,
                Err(_) if hearsay.is_some() && waiting.len() == 0 => break,
                Err(_) => {}
            }
        }
        hearsay
            .map(Ok)
            .or(failure.map(Err))
            .context("no Redis is named")?
    }

    async fn ask(&self, address: &Address) -> Result<Testimony> {
        let (description, connection) = self.describe(address).await?;
        let testimony = match description.map_err(|error| self.dialer.explain(address, &error))? {
            Description::Slots(slots) => Testimony::Firsthand(Topology::cluster(&slots, address)?),
            Description::Role(role) => standalone(&role, address),
        };
        // A name that leads to a replica is resolved again next time: it may be about to move.
        if let Testimony::Firsthand(_) = testimony {
            self.idle().insert(address.clone(), connection);
        }
        Ok(testimony)
    }

    /// Uses the connection that was kept. One that was closed while idle says nothing about the node.
    async fn describe(
        &self,
        address: &Address,
    ) -> Result<(RedisResult<Description>, MultiplexedConnection)> {
        let kept = self.idle().remove(address);
        if let Some(mut connection) = kept {
            match describe(&mut connection).await {
                Err(error) if error.is_connection_dropped() => {}
                description => return Ok((description, connection)),
            }
        }
        let mut connection = self.dialer.connect(address, CONNECT_TIMEOUT).await?;
        Ok((describe(&mut connection).await, connection))
    }

    fn idle(&self) -> MutexGuard<'_, HashMap<Address, MultiplexedConnection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Description {
    Slots(Value),
    Role(Value),
}

/// `HELLO` needs no permission. A server or proxy that lacks it or refuses `ROLE` is a lone primary.
async fn describe(connection: &mut MultiplexedConnection) -> RedisResult<Description> {
    let hello = connection.send_packed_command(cmd("HELLO").arg(2)).await?;
    if let Value::ServerError(error) = &hello
        && error.code() == "NOAUTH"
    {
        return Err(error.clone().into());
    }
    let mode = parse::<HashMap<String, Value>>(&hello).and_then(|mut hello| hello.remove("mode"));
    if mode.and_then(|mode| parse::<String>(&mode)).as_deref() == Some("cluster") {
        cmd("CLUSTER")
            .arg("SLOTS")
            .query_async(connection)
            .await
            .map(Description::Slots)
    } else {
        connection
            .send_packed_command(&cmd("ROLE"))
            .await
            .map(Description::Role)
    }
}

fn standalone(role: &Value, asked: &Address) -> Testimony {
    let role = role.as_sequence().unwrap_or_default();
    if let [name, rest @ ..] = role
        && parse::<String>(name).as_deref() == Some("slave")
        && let Some(primary) = node(&Value::Array(rest.to_vec()), asked)
    {
        return Testimony::Hearsay(Topology::standalone(primary, vec![asked.clone()]));
    }
    let replicas = role.get(2).and_then(Value::as_sequence).unwrap_or_default();
    let replicas = replicas
        .iter()
        .filter_map(|replica| node(replica, asked))
        .collect();
    Testimony::Firsthand(Topology::standalone(asked.clone(), replicas))
}
