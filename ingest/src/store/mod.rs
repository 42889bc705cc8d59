//! The primaries of a Redis, standalone or Cluster: connections to them, and retries.

mod backoff;
mod commit;
mod connection;
mod error;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use arc_swap::ArcSwap;
use certs::CertLoader;
use everyhop_redis::{Address, Dialer, Discovery, Topology};
use service::hops::Hop;
use service::job::Status;
use tokio::sync::Mutex;

use crate::args::Connecting;
use crate::metrics;
use backoff::{Backoff, RetryPolicy};
pub use commit::Commit;
pub use connection::{Connection, REPLY_TIMEOUT, scan_command};
pub use error::{Severity, StoreError};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Load,
    Feed,
}

pub struct Store {
    flags: Connecting,
    purpose: Purpose,
    certs: RefCell<CertLoader>,
    discovery: Mutex<Discovery>,
    nodes: Arc<Nodes>,
    connections: RefCell<HashMap<Address, Rc<Connection>>>,
    resets: Cell<u64>,
}

/// What the admin endpoint can see of a store.
pub struct Nodes {
    dialer: ArcSwap<Dialer>,
    topology: ArcSwap<Topology>,
}

impl Store {
    /// Validates the flags and reads their files. It opens no connection.
    pub fn new(flags: Connecting, purpose: Purpose) -> Result<Self> {
        let mut certs = CertLoader::default();
        let dialer = load(&flags, &mut certs)?;
        let topology = Topology::standalone(dialer.seeds()[0].clone(), Vec::new());
        Ok(Self {
            flags,
            purpose,
            certs: certs.into(),
            discovery: Discovery::new(dialer.clone(), None).into(),
            nodes: Arc::new(Nodes {
                dialer: dialer.into(),
                topology: ArcSwap::from_pointee(topology),
            }),
            connections: RefCell::default(),
            resets: Cell::new(0),
        })
    }

    pub fn status(&self) -> Arc<Nodes> {
        self.nodes.clone()
    }

    pub fn dialer(&self) -> Arc<Dialer> {
        self.nodes.dialer.load_full()
    }

    pub fn topology(&self) -> Arc<Topology> {
        self.nodes.topology.load_full()
    }

    /// How often the connections were dropped. Each time, Redis may have lost data, and a write
    /// may still be on its way to it.
    pub fn resets(&self) -> u64 {
        self.resets.get()
    }

    /// Discovers the nodes, and checks the ACL of each primary that answers. It waits while Redis
    /// is busy, and a feed also while it cannot be reached. A refused login or certificate at the
    /// start is a mistake in the flags.
    pub async fn connect(&self) -> Result<()> {
        let mut backoff = self.backoff();
        let should_wait = |error: &io::Error| {
            self.purpose == Purpose::Feed || error.kind() == io::ErrorKind::ResourceBusy
        };
        while let Err(error) = self.discover().await {
            if !error.downcast_ref().is_some_and(should_wait) {
                return Err(error);
            }
            metrics::errors("redis").inc();
            backoff.wait(StoreError::Unavailable(error)).await?;
        }
        backoff.reset();
        for shard in self.topology().shards() {
            if let Err(StoreError::Fatal(error)) = self.connection_to(&shard.primary).await {
                return Err(error);
            }
        }
        Ok(())
    }

    pub async fn discover(&self) -> Result<()> {
        let topology = self.discovery.lock().await.discover().await?;
        self.nodes.topology.store(topology.into());
        Ok(())
    }

    pub async fn retry<T>(&self, attempt: impl AsyncFnMut() -> Result<T, StoreError>) -> Result<T> {
        self.retry_with_progress(|| 0, attempt).await
    }

    /// Repeats `attempt` until it succeeds. Only a feed waits for long while `progress` stays the same.
    pub async fn retry_with_progress<T>(
        &self,
        progress: impl Fn() -> u64,
        mut attempt: impl AsyncFnMut() -> Result<T, StoreError>,
    ) -> Result<T> {
        let mut backoff = self.backoff();
        loop {
            self.reload_changed_files().await;
            let before = progress();
            let result = attempt().await;
            if result.is_ok() || progress() != before {
                backoff.reset();
            }
            let error = match result {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let severity = error.severity();
            if severity > Severity::OneSku {
                metrics::errors("redis").inc();
                // A name may lead to another server now.
                self.reset();
                self.reload_changed_files().await;
            }
            backoff.wait(error).await?;
            if severity > Severity::Conflict {
                // If no node answers, the next attempt reports why.
                let _ = self.discover().await;
            }
        }
    }

    pub async fn connection_to(&self, address: &Address) -> Result<Rc<Connection>, StoreError> {
        if let Some(connection) = self.connections.borrow().get(address) {
            return Ok(connection.clone());
        }
        let connection = Connection::open(&self.dialer(), address).await?;
        if self.purpose != Purpose::Read {
            connection.check_grants().await?;
        }
        let mut connections = self.connections.borrow_mut();
        Ok((connections
            .entry(address.clone())
            .or_insert(connection.into()))
        .clone())
    }

    /// The connection to the primary that has a SKU.
    pub async fn owner_of(&self, sku: &[u8]) -> Result<Rc<Connection>, StoreError> {
        let topology = self.topology();
        let shard = topology.shard_of(sku).ok_or_else(unassigned_slot)?;
        self.connection_to(&topology.shards()[shard].primary).await
    }

    pub async fn primaries(&self) -> Result<Vec<Rc<Connection>>, StoreError> {
        let mut primaries = Vec::new();
        for shard in self.topology().shards() {
            primaries.push(self.connection_to(&shard.primary).await?);
        }
        Ok(primaries)
    }

    /// Finds out whether a node has gone away since it last answered, which counts as a reset.
    pub async fn check_connections(&self) {
        let connections: Vec<_> = self.connections.borrow().values().cloned().collect();
        for connection in connections {
            if connection.read_clock().await.is_err() {
                self.reset();
            }
        }
    }

    fn reset(&self) {
        self.connections.borrow_mut().clear();
        self.resets.set(self.resets.get() + 1);
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(match self.purpose {
            Purpose::Feed => RetryPolicy::Forever,
            _ => RetryPolicy::UntilStalled,
        })
    }

    /// A feed outlives its certificates, CAs, CRLs and password.
    async fn reload_changed_files(&self) {
        let loaded = {
            let certs = &mut *self.certs.borrow_mut();
            let files = &certs.files;
            if files.stamps_now() == *files.stamps_when_read() && !files.is_reload_due() {
                return;
            }
            certs.reload_trust();
            load(&self.flags, certs)
        };
        match loaded {
            Ok(dialer) => {
                self.reset();
                self.nodes.dialer.store(dialer.clone());
                *self.discovery.lock().await = Discovery::new(dialer, Some(&self.topology()));
            }
            Err(error) => tracing::error!("only CAs and CRLs were reloaded: {error:#}"),
        }
    }
}

impl Status for Nodes {
    const ROLE: &'static str = "ingest";

    fn is_ready(&self) -> bool {
        let topology = self.topology.load();
        let mut shards = topology.shards().iter();
        shards.any(|shard| self.dialer.load().has_reached(&shard.primary))
    }

    fn hops(&self) -> Vec<Hop> {
        let topology = self.topology.load();
        let shards = topology.shards().iter();
        (shards.map(|shard| self.dialer.load().hop(&shard.primary, "primary"))).collect()
    }
}

pub fn unassigned_slot() -> StoreError {
    StoreError::Unavailable(anyhow!("no node serves a slot"))
}

fn load(flags: &Connecting, certs: &mut CertLoader) -> Result<Arc<Dialer>> {
    let dialer = Dialer::load(&flags.redis, certs, flags.allow_plaintext)?;
    for finding in certs.faults.iter().chain(&certs.warnings) {
        tracing::warn!("{finding}");
    }
    Ok(dialer.into())
}
