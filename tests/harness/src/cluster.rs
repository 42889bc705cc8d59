//! A real Redis Cluster, private to one test: three primaries with one replica each.

use std::collections::HashMap;

use redis::{Cmd, Connection, FromRedisValue, cmd};

use crate::port::Port;
use crate::redis_server::{Redis, RedisBuilder};
use crate::wait::{wait_for, wait_until};

const SHARDS: usize = 3;
const SLOTS: usize = 16_384;

pub struct Cluster {
    /// At the start, node `n + 3` is the replica of node `n`.
    pub nodes: Vec<Redis>,
    bus_ports: Vec<Port>,
}

/// Sends each command wherever the cluster redirects it. It works on one standalone server too.
pub struct Redirected<'a> {
    nodes: &'a [Redis],
    connections: Vec<Connection>,
    homes: HashMap<String, usize>,
}

impl Cluster {
    #[track_caller]
    pub fn plain() -> Self {
        Self::start(|_| Redis::builder())
    }

    /// For TLS, give each node `--tls-cluster yes --tls-replication yes`.
    ///
    /// Nodes suspect each other only after a long silence, so a loaded machine causes no failover.
    /// A test brings one about with `CLUSTER FAILOVER`.
    #[track_caller]
    pub fn start(node: impl Fn(usize) -> RedisBuilder) -> Self {
        let mut cluster = Self {
            nodes: Vec::new(),
            bus_ports: Vec::new(),
        };
        for index in 0..2 * SHARDS {
            cluster.launch(node(index));
            cluster.ok(index, &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for shard in 0..SHARDS {
            let (first, end) = (shard * SLOTS / SHARDS, (shard + 1) * SLOTS / SHARDS);
            cluster.ok(shard, &format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
        }
        (0..2 * SHARDS).for_each(|index| cluster.meet(index));
        (0..SHARDS).for_each(|shard| cluster.follow(shard + SHARDS, shard));
        for node in &cluster.nodes {
            wait_until("the cluster to form", || {
                node.query::<String>(&["CLUSTER", "INFO"])
                    .contains("cluster_state:ok")
            });
        }
        (SHARDS..2 * SHARDS).for_each(|replica| cluster.nodes[replica].wait_until_in_sync());
        cluster
    }

    /// Adds a replica of node `primary`, and returns its index.
    #[track_caller]
    pub fn add_replica(&mut self, node: RedisBuilder, primary: usize) -> usize {
        let index = self.nodes.len();
        self.launch(node);
        self.meet(index);
        self.follow(index, primary);
        self.nodes[index].wait_until_in_sync();
        index
    }

    /// The flags with which `backend` and `ingest` reach it, through the first node.
    pub fn flags(&self) -> String {
        self.nodes[0].flags()
    }

    pub fn connect(&self) -> Redirected<'_> {
        Redirected::to(&self.nodes)
    }

    pub fn slot(&self, key: &str) -> u16 {
        self.nodes[0].query(&["CLUSTER", "KEYSLOT", key])
    }

    /// The node that `key` belonged to at the start.
    pub fn first_home(&self, key: &str) -> usize {
        let slot = usize::from(self.slot(key));
        (0..SHARDS)
            .find(|shard| slot < (shard + 1) * SLOTS / SHARDS)
            .unwrap()
    }

    /// Moves a slot and its keys as `redis-cli --cluster reshard` does. `midway` runs once the
    /// keys have moved and the slot has not, which is when `ASK` is answered.
    #[track_caller]
    pub fn move_slot(&self, slot: u16, from: usize, to: usize, midway: impl FnOnce()) {
        self.ok(
            to,
            &format!("CLUSTER SETSLOT {slot} IMPORTING {}", self.id(from)),
        );
        self.ok(
            from,
            &format!("CLUSTER SETSLOT {slot} MIGRATING {}", self.id(to)),
        );
        let keys: Vec<String> =
            self.nodes[from].query(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), "100000"]);
        let port = self.nodes[to].addr().port().to_string();
        for key in keys {
            self.nodes[from].query::<()>(&["MIGRATE", "127.0.0.1", &port, &key, "0", "60000"]);
        }
        midway();
        for node in [to, from] {
            self.ok(
                node,
                &format!("CLUSTER SETSLOT {slot} NODE {}", self.id(to)),
            );
        }
    }

    fn launch(&mut self, node: RedisBuilder) {
        let bus = Port::reserve();
        let args = format!(
            "--cluster-enabled yes --cluster-port {} --cluster-node-timeout 30000 \
             --repl-diskless-sync-delay 0 --repl-ping-replica-period 1",
            bus.number()
        );
        self.nodes.push(node.args(&args).start());
        self.bus_ports.push(bus);
    }

    fn meet(&self, index: usize) {
        for other in 0..index {
            let (port, bus) = (
                self.nodes[other].addr().port(),
                self.bus_ports[other].number(),
            );
            self.ok(index, &format!("CLUSTER MEET 127.0.0.1 {port} {bus}"));
        }
    }

    fn follow(&self, replica: usize, primary: usize) {
        let replicate = cmd("CLUSTER")
            .arg("REPLICATE")
            .arg(self.id(primary))
            .clone();
        wait_until("the nodes to meet", || {
            replicate
                .exec(&mut self.nodes[replica].connection())
                .is_ok()
        });
    }

    fn id(&self, index: usize) -> String {
        self.nodes[index].query(&["CLUSTER", "MYID"])
    }

    #[track_caller]
    fn ok(&self, index: usize, line: &str) {
        self.nodes[index].query::<()>(&line.split(' ').collect::<Vec<_>>());
    }
}

impl Redis {
    /// Waits until this replica has all that its primary had when it connected.
    #[track_caller]
    pub fn wait_until_in_sync(&self) {
        wait_until("the replica to sync", || {
            self.query::<String>(&["INFO", "replication"])
                .contains("master_link_status:up")
        });
    }
}

impl<'a> Redirected<'a> {
    pub fn to(nodes: &'a [Redis]) -> Self {
        Self {
            nodes,
            connections: nodes.iter().map(Redis::connection).collect(),
            homes: HashMap::new(),
        }
    }

    /// Runs a command whose second word is its key.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&mut self, words: &[&str]) -> T {
        let command: Cmd = cmd(words[0]).arg(&words[1..]).clone();
        let mut asked = None;
        wait_for("the redirects to end", || {
            let is_asking = asked.is_some();
            let index = asked
                .take()
                .or(self.homes.get(words[1]).copied())
                .unwrap_or(0);
            if is_asking {
                cmd("ASKING").exec(&mut self.connections[index]).unwrap();
            }
            let error = match command.query(&mut self.connections[index]) {
                Ok(value) => return Some(value),
                Err(error) => error,
            };
            let (address, _) = error
                .redirect_node()
                .unwrap_or_else(|| panic!("{words:?}: {error}"));
            let index = self
                .nodes
                .iter()
                .position(|node| address.ends_with(&format!(":{}", node.addr().port())))
                .unwrap();
            if error.code() == Some("ASK") {
                asked = Some(index);
            } else {
                self.homes.insert(words[1].to_owned(), index);
            }
            None
        })
    }
}
