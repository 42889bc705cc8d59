//! The configured store: its flags, and what a reload does with it.
//!
//! A reload keeps the running source if nothing about it has changed, or if the new one cannot be
//! used. The second is reported as a fault, and the rest of the reload applies.

mod file;
mod freshness;
mod writers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use certs::CertLoader;
use everyhop_redis::{Dialer, RedisArgs};
use inventory::FileArgs;
use service::units;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::store::Store;
use crate::store::redis::{Deployment, ReadFrom, Router};
use file::InventoryFile;
use writers::Writers;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct SourceArgs {
    #[command(flatten)]
    redis: RedisArgs,

    /// How long a request waits for Redis before it fails with status 504
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = units::positive_duration, help_heading = "Redis")]
    redis_timeout: Duration,

    /// Which Redis nodes to read from
    #[arg(
        long,
        value_name = "NODE",
        default_value = "primary",
        help_heading = "Redis"
    )]
    read_from: ReadFrom,

    /// Memory for the cache of frequently read SKUs, which Redis invalidates on each write; 0 turns
    /// the cache off
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = units::size, help_heading = "Redis")]
    cache_size: usize,

    /// Serve this inventory file from memory instead of from Redis. It is read again when it
    /// changes
    #[arg(long, value_name = "FILE", help_heading = "Embedded store")]
    inventory: Option<PathBuf>,

    /// Serve a changed --inventory file even if it looks truncated, as when it has lost over half
    /// of its records
    #[arg(long, help_heading = "Embedded store")]
    allow_shrink: bool,
}

#[derive(Clone)]
pub enum Source {
    Embedded(Arc<InventoryFile>),
    Redis(Arc<Deployment>),
}

/// A fault that can end without a change to any file, and is then due for a reload.
#[derive(Clone)]
pub enum PendingFault {
    OpenForWriting(Arc<Writers>),
    LoginFailed(Arc<Deployment>),
}

impl SourceArgs {
    /// A reload must call it on a thread that may block.
    pub fn load(
        &self,
        columns: &FileArgs,
        allow_plaintext: bool,
        certs: &mut CertLoader,
        running: Option<Source>,
    ) -> Result<(Source, Option<PendingFault>)> {
        match (&self.inventory, self.redis.redis.is_empty()) {
            (None, true) => bail!(
                "there is no store; add --redis URL, or --inventory FILE to serve a file from memory"
            ),
            (Some(_), false) => bail!(
                "--inventory and --redis are two stores; keep one, and use `everyhop ingest` to put a file in Redis"
            ),
            (Some(path), true) => {
                let running = match running {
                    Some(Source::Embedded(file)) => Some(file),
                    _ => None,
                };
                let (file, writers) = file::load(path, columns, self.allow_shrink, certs, running)?;
                Ok((
                    Source::Embedded(file),
                    writers.map(PendingFault::OpenForWriting),
                ))
            }
            (None, false) => {
                let dialer = Dialer::load(&self.redis, certs, allow_plaintext)?;
                let new =
                    Deployment::new(dialer, self.redis_timeout, self.read_from, self.cache_size);
                Ok(match running {
                    Some(running) => running.replace_with(new.into(), certs),
                    None => (Source::Redis(new.into()), None),
                })
            }
        }
    }
}

impl Source {
    fn replace_with(
        self,
        new: Arc<Deployment>,
        certs: &mut CertLoader,
    ) -> (Self, Option<PendingFault>) {
        let mut changes_trust = false;
        if let Self::Redis(old) = &self {
            if new.has_settings_of(old) {
                return (self, None);
            }
            new.inherit(old);
            changes_trust = new.dialer.changes_trust_of(&old.dialer);
        }
        if !self.has_answered() {
            return (Self::Redis(new), None);
        }
        let Err(error) = Handle::current().block_on(new.check_login()) else {
            new.mark_answered();
            return (Self::Redis(new), None);
        };
        // The old connections must not outlive the trust in their nodes.
        let (source, outcome) = match changes_trust {
            true => (
                Self::Redis(new.clone()),
                "they apply, since they change whom to trust",
            ),
            false => (self, "the old ones stay until they work"),
        };
        (certs.faults).insert(format!(
            "the new Redis settings fail, and {outcome}: {error:#}"
        ));
        (source, Some(PendingFault::LoginFailed(new)))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Embedded(this), Self::Embedded(other)) => Arc::ptr_eq(this, other),
            (Self::Redis(this), Self::Redis(other)) => Arc::ptr_eq(this, other),
            _ => false,
        }
    }

    pub fn has_answered(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(deployment) => deployment.has_answered(),
        }
    }

    /// Call it once, on the main thread.
    pub fn start(&self, workers: usize) {
        match self {
            Self::Embedded(file) => {
                file.start();
                freshness::of_file(file);
            }
            Self::Redis(deployment) => {
                deployment.start(workers);
                freshness::of_redis(deployment.clone());
            }
        }
    }

    /// Call it on the worker that will use the store.
    pub fn open(&self) -> Store {
        match self {
            Self::Embedded(file) => Store::embedded(file.catalogue.clone()),
            Self::Redis(deployment) => Store::redis(Router::start(deployment.clone())),
        }
    }
}

impl PendingFault {
    pub async fn wait_until_usable(&self) {
        loop {
            sleep(RETRY_INTERVAL).await;
            let is_usable = match self.clone() {
                Self::OpenForWriting(writers) => {
                    matches!(spawn_blocking(move || writers.any()).await, Ok(false))
                }
                Self::LoginFailed(deployment) => deployment.check_login().await.is_ok(),
            };
            if is_usable {
                return;
            }
        }
    }
}
