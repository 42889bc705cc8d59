//! Makes Redis, standalone or Cluster, hold a catalogue. Every step compares before it writes,
//! so any step can be repeated: after a redirect, an outage or an interrupted run.

mod backoff;
mod batches;
mod connection;
mod error;
mod key_scan;
mod plan;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use certs::CertLoader;
use everyhop_redis::{Address, Dialer, Discovery, RedisArgs, Topology};
use futures_util::future;
use indicatif::ProgressBar;
use inventory::Catalogue;

use backoff::Backoff;
pub use backoff::RetryPolicy;
use batches::{Backlog, Outcome, write_batches};
use connection::NodeConnection;
use error::{Route, Severity, WriteError};
use key_scan::KeyScan;
pub use plan::{Changes, Mode, Update};

pub struct Settings {
    pub redis: RedisArgs,
    pub allow_plaintext: bool,
    pub dry_run: bool,
    pub retry: RetryPolicy,
}

pub struct Writer {
    settings: Settings,
    certs: CertLoader,
    dialer: Arc<Dialer>,
    discovery: Discovery,
    topology: Option<Topology>,
    connections: HashMap<Address, NodeConnection>,
    pub changes: Changes,
    /// The SKUs that were left alone because a key of theirs is not a hash.
    pub refused: u64,
}

impl Writer {
    /// Validates the flags and reads their files. It opens no connection.
    pub fn new(settings: Settings) -> Result<Self> {
        let mut certs = CertLoader::default();
        let dialer = load(&settings, &mut certs)?;
        Ok(Self {
            settings,
            certs,
            discovery: Discovery::new(dialer.clone(), None),
            dialer,
            topology: None,
            connections: HashMap::new(),
            changes: Changes::default(),
            refused: 0,
        })
    }

    /// Discovers the nodes. It waits while Redis is busy, and a feed also while it cannot be reached.
    /// A refused login or certificate at the start is a mistake in the flags.
    pub async fn connect(&mut self) -> Result<()> {
        let mut backoff = Backoff::new(self.settings.retry);
        let is_feed = self.settings.retry == RetryPolicy::Forever;
        let should_wait =
            |error: &io::Error| is_feed || error.kind() == io::ErrorKind::ResourceBusy;
        loop {
            match self.discovery.discover().await {
                Ok(topology) => {
                    self.topology = Some(topology);
                    backoff.reset();
                    return Ok(());
                }
                Err(error) if error.downcast_ref().is_some_and(should_wait) => {
                    backoff.wait(WriteError::Unavailable(error)).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Compares the keys on every primary with a catalogue.
    pub async fn scan_keys(&mut self, catalogue: &Catalogue) -> Result<KeyScan> {
        let mut backoff = Backoff::new(self.settings.retry);
        loop {
            let shards = self.topology.iter().flat_map(Topology::shards);
            let addresses: Vec<_> = shards.map(|shard| shard.primary.clone()).collect();
            let attempt = async {
                let mut primaries = Vec::new();
                for address in &addresses {
                    primaries.push(self.connection_to(address).await?);
                }
                KeyScan::run(&primaries, catalogue).await
            };
            match attempt.await {
                Ok(scan) => return Ok(scan),
                Err(error) => self.recover(error, &mut backoff).await?,
            }
        }
    }

    /// Writes every SKU of a catalogue.
    pub async fn write(
        &mut self,
        catalogue: &Catalogue,
        mode: Mode,
        bar: &ProgressBar,
    ) -> Result<()> {
        let update_at = |index| {
            let sku = catalogue.sku(index as u32);
            Update {
                name: sku.name().as_bytes(),
                sku: Some(sku),
                mode,
            }
        };
        self.apply(catalogue.skus().len(), update_at, bar).await
    }

    /// Applies the updates at indexes `0..count`, with retries.
    pub async fn apply<'a>(
        &mut self,
        count: usize,
        update_at: impl Fn(usize) -> Update<'a>,
        bar: &ProgressBar,
    ) -> Result<()> {
        let mut backlog = Backlog::from([(None, (0..count).collect())]);
        let mut backoff = Backoff::new(self.settings.retry);
        let mut remaining = count;
        while remaining > 0 {
            self.reload_changed_files();
            let error = self.attempt(&mut backlog, &update_at, bar).await;
            let before = remaining;
            remaining = backlog.values().map(Vec::len).sum();
            if remaining < before {
                backoff.reset();
            }
            if let Some(error) = error {
                self.recover(error, &mut backoff).await?;
            }
        }
        Ok(())
    }

    /// Sends each update of the backlog to its node, all nodes at once. Returns the worst error.
    async fn attempt<'a>(
        &mut self,
        backlog: &mut Backlog,
        update_at: &impl Fn(usize) -> Update<'a>,
        bar: &ProgressBar,
    ) -> Option<WriteError> {
        let total = RefCell::new(Outcome::default());
        let Some(topology) = &self.topology else {
            return Some(WriteError::Unavailable(anyhow!("no node has answered yet")));
        };
        let mut by_shard = vec![Vec::new(); topology.shards().len()];
        for index in backlog.remove(&None).unwrap_or_default() {
            let unassigned = || WriteError::Unavailable(anyhow!("no node serves a slot"));
            match topology.shard_of(update_at(index).name) {
                Some(shard) => by_shard[shard].push(index),
                None => total.borrow_mut().requeue(&[index], unassigned()),
            }
        }
        for (shard, indexes) in topology.shards().iter().zip(by_shard) {
            if !indexes.is_empty() {
                let route = Route::Owner(shard.primary.clone());
                backlog.entry(Some(route)).or_default().extend(indexes);
            }
        }

        let mut writes = Vec::new();
        for (route, indexes) in backlog.drain() {
            let Some(route @ (Route::Owner(address) | Route::Asking(address))) = &route else {
                continue;
            };
            match self.connection_to(address).await {
                Ok(node) => writes.push(write_batches(
                    node,
                    route.clone(),
                    indexes,
                    update_at,
                    &total,
                    bar,
                )),
                Err(error) => total.borrow_mut().requeue(&indexes, error),
            }
        }
        future::join_all(writes).await;
        let total = total.into_inner();
        self.changes += total.changes;
        self.refused += total.refused;
        *backlog = total.backlog;
        total.worst_error
    }

    /// Prepares the next attempt, or fails if there is to be none.
    async fn recover(&mut self, error: WriteError, backoff: &mut Backoff) -> Result<()> {
        if error.severity() > Severity::OneSku {
            // A name may lead to another server now.
            self.connections.clear();
            self.reload_changed_files();
        }
        backoff.wait(error).await?;
        // If no node answers, the next attempt reports why.
        if let Ok(topology) = self.discovery.discover().await {
            self.topology = Some(topology);
        }
        Ok(())
    }

    /// A feed outlives its certificates, CAs, CRLs and password.
    fn reload_changed_files(&mut self) {
        let files = &self.certs.files;
        if files.stamps_now() == *files.stamps_when_read() && !files.is_reload_due() {
            return;
        }
        self.certs.reload_trust();
        match load(&self.settings, &mut self.certs) {
            Ok(dialer) => {
                self.connections.clear();
                self.discovery = Discovery::new(dialer.clone(), self.topology.as_ref());
                self.dialer = dialer;
            }
            Err(error) => tracing::error!("only CAs and CRLs were reloaded: {error:#}"),
        }
    }

    async fn connection_to(&mut self, address: &Address) -> Result<NodeConnection, WriteError> {
        if !self.connections.contains_key(address) {
            let node = NodeConnection::open(&self.dialer, address, self.settings.dry_run).await?;
            self.connections.insert(address.clone(), node);
        }
        Ok(self.connections[address].clone())
    }
}

fn load(settings: &Settings, certs: &mut CertLoader) -> Result<Arc<Dialer>> {
    let dialer = Dialer::load(&settings.redis, certs, settings.allow_plaintext)?;
    for finding in certs.faults.iter().chain(&certs.warnings) {
        tracing::warn!("{finding}");
    }
    Ok(dialer.into())
}
