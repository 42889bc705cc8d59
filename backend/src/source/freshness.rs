//! The metrics of the store's contents: how old its data is, and how many keys it has.
//!
//! A series is absent while its value is unknown, so that an outage does not look like an empty store.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use everyhop_redis::{Address, CONNECT_TIMEOUT, Dialer};
use inventory::format::{STATE_KEY, View, WRITTEN_FIELD};
use prometheus::IntGaugeVec;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, cmd};
use service::metrics::gauges;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use super::file::InventoryFile;
use crate::store::redis::Deployment;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Discovery has normally finished by then.
const FIRST_POLL_DELAY: Duration = Duration::from_secs(1);

service::declare_metrics! {
    /// Seconds since a load or a feed last brought the store up to date, or since the --inventory file was written
    DATA_AGE: IntGaugeVec = gauges("everyhop_backend_data_age_seconds", &[]);
    /// Keys on all Redis primaries, or those that the --inventory file would take there
    KEYS: IntGaugeVec = gauges("everyhop_backend_store_keys", &[]);
}

thread_local! {
    static WATCHER: RefCell<Option<JoinHandle<()>>> = const { RefCell::new(None) };
}

/// Keeps the metrics current for a file. Call it on the main thread.
pub fn of_file(file: &InventoryFile) {
    let stocked = (file.catalogue.skus()).filter(|sku| sku.records().next().is_some());
    replace_watcher(watch_file(file.modified, stocked.count() * View::ALL.len()));
}

/// The same for Redis.
pub fn of_redis(deployment: Arc<Deployment>) {
    replace_watcher(watch_redis(deployment));
}

fn replace_watcher(watching: impl Future<Output = ()> + 'static) {
    let watcher = spawn_local(watching);
    if let Some(earlier) = WATCHER.replace(Some(watcher)) {
        earlier.abort();
    }
}

async fn watch_file(modified: SystemTime, keys: usize) {
    loop {
        publish(Some(modified), Some(keys as i64));
        sleep(POLL_INTERVAL).await;
    }
}

async fn watch_redis(deployment: Arc<Deployment>) {
    let mut nodes = Nodes {
        dialer: &deployment.dialer,
        connections: HashMap::new(),
    };
    sleep(FIRST_POLL_DELAY).await;
    loop {
        let topology = deployment.topology.borrow().clone();
        let primaries: Vec<_> = topology.shards().iter().map(|it| &it.primary).collect();
        (nodes.connections).retain(|address, _| primaries.contains(&address));
        let mut written = None;
        let mut keys = None;
        if deployment.is_responding() {
            let read = cmd("HMGET").arg(STATE_KEY).arg(WRITTEN_FIELD).clone();
            if let Some(shard) = topology.shard_of(b"") {
                let fields: Option<Vec<Option<u32>>> = nodes.query(primaries[shard], &read).await;
                written = fields.and_then(|fields| *fields.first()?);
            }
            // The key that has that field holds no inventory.
            keys = Some(-i64::from(written.is_some()));
            for primary in primaries {
                let more: Option<i64> = nodes.query(primary, &cmd("DBSIZE")).await;
                keys = keys.zip(more).map(|(keys, more)| keys + more);
            }
        }
        let since_1970 = written.map(|seconds| Duration::from_secs(seconds.into()));
        publish(since_1970.map(|time| SystemTime::UNIX_EPOCH + time), keys);
        sleep(POLL_INTERVAL).await;
    }
}

fn publish(written: Option<SystemTime>, keys: Option<i64>) {
    let age = written.map(|time| time.elapsed().unwrap_or_default().as_secs() as i64);
    for (gauge, value) in [(&DATA_AGE, age), (&KEYS, keys)] {
        match value {
            Some(value) => gauge.with_label_values::<&str>(&[]).set(value),
            None => gauge.reset(),
        }
    }
}

struct Nodes<'a> {
    dialer: &'a Dialer,
    connections: HashMap<Address, MultiplexedConnection>,
}

impl Nodes<'_> {
    /// `None` if the node is away, or the ACL does not allow the command.
    async fn query<T: FromRedisValue>(&mut self, address: &Address, command: &Cmd) -> Option<T> {
        let mut connection = match self.connections.remove(address) {
            Some(connection) => connection,
            None => self.dialer.connect(address, CONNECT_TIMEOUT).await.ok()?,
        };
        let reply = connection.send_packed_command(command).await.ok()?;
        self.connections.insert(address.clone(), connection);
        redis::from_redis_value(reply.extract_error().ok()?).ok()
    }
}
