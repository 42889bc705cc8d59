//! `everyhop backend` as a server: its flags, its configuration, and each worker's part.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwap;
use certs::Stamp;
use everyhop_redis::{Dialer, RedisArgs};
use inventory::{Catalogue, FileArgs, Inventory};
use service::hops::{Direction, HandshakeCounter, Hop};
use service::{
    Acceptor, Client, ListenArgs, ListenerId, Loader, ProcessArgs, Refusal, Server, change, units,
};
use tokio::sync::SetOnce;

use crate::budget;
use crate::http::{self, Api, Limits};
use crate::metrics::METRICS;
use crate::store::Store;
use crate::store::redis::{Deployment, ReadFrom, Router};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    listener: ListenArgs,

    #[command(flatten)]
    redis: RedisArgs,

    /// How long a request waits for Redis before it gets a 504
    #[arg(long, value_name = "D", default_value = "500ms", value_parser = units::positive_duration, help_heading = "Redis")]
    redis_timeout: Duration,

    /// Which nodes to read
    #[arg(
        long,
        value_name = "NODE",
        default_value = "primary",
        help_heading = "Redis"
    )]
    read_from: ReadFrom,

    /// Memory for hot SKUs, which are as fresh as a direct read; 0 turns the cache off
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = units::size, help_heading = "Redis")]
    cache_size: usize,

    /// Serve this file from memory, with no Redis; it is read again when it changes
    #[arg(long, value_name = "FILE", help_heading = "Embedded store")]
    inventory: Option<PathBuf>,

    #[command(flatten)]
    limits: Limits,

    #[command(flatten)]
    process: ProcessArgs,

    #[command(flatten)]
    columns: FileArgs,
}

pub struct Config {
    acceptor: Arc<Acceptor>,
    drain_timeout: Duration,
    limits: Limits,
    source: Source,
}

enum Source {
    Embedded(Arc<EmbeddedFile>),
    Redis(Arc<Deployment>),
}

/// The `--inventory` file, and what it was read with.
struct EmbeddedFile {
    catalogue: Arc<Catalogue>,
    stamp: Stamp,
    columns: FileArgs,
}

pub struct Backend {
    config: ArcSwap<Config>,
    handshakes: HandshakeCounter,
}

pub struct Worker {
    backend: Arc<Backend>,
    api: Rc<Api>,
}

impl Server for Backend {
    const ROLE: &'static str = "backend";

    type Args = Args;
    type Config = Config;
    type Worker = Worker;

    fn load(args: Args, loader: &mut Loader, running: Option<&Self>) -> Result<Config> {
        let acceptor = Acceptor::load(&args.listener, "default", loader)?;
        Ok(Config {
            acceptor: acceptor.into(),
            drain_timeout: args.process.drain_timeout,
            limits: args.limits,
            source: Source::load(&args, loader, running)?,
        })
    }

    fn listeners(config: &Config) -> Vec<ListenerId> {
        vec![config.acceptor.id.clone()]
    }

    async fn start(config: Config) -> Self {
        LazyLock::force(&METRICS);
        config.begin(None);
        Self {
            config: ArcSwap::from_pointee(config),
            handshakes: HandshakeCounter::new(Direction::Inbound),
        }
    }

    /// Every reload dials Redis afresh, so no connection outlives the trust or password it had.
    async fn reload(&self, config: Config) {
        config.begin(Some(&self.config.load()));
        self.config.store(Arc::new(config));
    }

    fn worker(self: Arc<Self>) -> Worker {
        let config = self.config.load_full();
        let api = Rc::new(Api {
            store: RefCell::new(config.source.open()),
            limits: Cell::new(config.limits),
        });
        tokio::task::spawn_local(self.clone().follow_reloads(config, api.clone()));
        Worker { backend: self, api }
    }

    async fn serve(worker: &Worker, client: &mut Client) {
        let backend = &worker.backend;
        let acceptor = backend.config.load().acceptor.clone();
        let protocols = ["h2", "http/1.1", "http/1.0"];
        let trust = match Box::pin(acceptor.admit(client, &protocols, &backend.handshakes)).await {
            Ok(trust) => trust,
            Err(refusal) => return record_refusal(client, &refusal),
        };
        drop(acceptor);
        let chain = client.stream.peer_chain().to_vec();
        let drain = SetOnce::new();
        let must_reset = Acceptor::watch_client(trust, client.address, &chain, &drain, || {
            let config = backend.config.load();
            (Some(config.acceptor.clone()), config.drain_timeout)
        });
        tokio::select! {
            biased;
            () = must_reset => {}
            () = http::serve(&worker.api, client, &drain) => return,
        }
        client.stream.reset_on_close();
    }

    fn is_ready(&self) -> bool {
        match &self.config.load().source {
            Source::Embedded(..) => true,
            Source::Redis(deployment) => deployment.has_answered(),
        }
    }

    fn hops(&self) -> Vec<Hop> {
        let config = self.config.load();
        let mut hops = vec![config.acceptor.hop(&self.handshakes)];
        if let Source::Redis(deployment) = &config.source {
            hops.extend(deployment.hops());
        }
        hops
    }
}

impl Backend {
    async fn follow_reloads(self: Arc<Self>, mut known: Arc<Config>, api: Rc<Api>) {
        loop {
            known = change::until(|| {
                Some(self.config.load_full()).filter(|config| !Arc::ptr_eq(config, &known))
            })
            .await;
            api.store.replace(known.source.open());
            api.limits.set(known.limits);
        }
    }
}

impl Config {
    fn begin(&self, previous: Option<&Self>) {
        budget::set_limit(self.limits.buffer_size);
        match (&self.source, previous.map(|previous| &previous.source)) {
            (Source::Redis(deployment), Some(Source::Redis(previous))) => {
                deployment.start(Some(previous))
            }
            (Source::Redis(deployment), _) => deployment.start(None),
            (Source::Embedded(_), _) => {}
        }
    }
}

impl Source {
    fn load(args: &Args, loader: &mut Loader, running: Option<&Backend>) -> Result<Self> {
        match (&args.inventory, args.redis.redis.is_empty()) {
            (None, true) => bail!(
                "there is no store; add --redis URL, or --inventory FILE to serve a file from memory"
            ),
            (Some(_), false) => bail!(
                "--inventory and --redis are two stores; keep one, and use `everyhop ingest` to put a file in Redis"
            ),
            (Some(path), true) => {
                ensure!(
                    path != "-",
                    "--inventory needs a file, which a reload can read again"
                );
                let stamp = loader.certs.files.watch(path);
                let running = running.map(|backend| backend.config.load_full());
                match running.as_ref().map(|config| &config.source) {
                    Some(Self::Embedded(file))
                        if file.stamp == stamp && file.columns == args.columns =>
                    {
                        Ok(Self::Embedded(file.clone()))
                    }
                    _ => Ok(Self::Embedded(
                        EmbeddedFile::read(path, stamp, &args.columns)?.into(),
                    )),
                }
            }
            (None, false) => {
                let dialer =
                    Dialer::load(&args.redis, loader.certs, args.listener.allow_plaintext)?;
                Ok(Self::Redis(Arc::new(Deployment::new(
                    dialer,
                    args.redis_timeout,
                    args.read_from,
                    args.cache_size,
                ))))
            }
        }
    }

    /// Call it on the worker that will use the store.
    fn open(&self) -> Store {
        match self {
            Self::Embedded(file) => Store::Embedded(file.catalogue.clone()),
            Self::Redis(deployment) => Store::Redis(Router::start(deployment.clone())),
        }
    }
}

impl EmbeddedFile {
    fn read(path: &Path, stamp: Stamp, columns: &FileArgs) -> Result<Self> {
        let Inventory { catalogue, skipped } = inventory::read(path, columns)?;
        tracing::info!(
            skus = catalogue.skus().len(),
            records = catalogue.records(),
            rows_without_sku = skipped.blank_sku,
            rows_without_quantity = skipped.blank_quantity,
            repeated_rows = skipped.repeated,
            "serving the embedded store"
        );
        Ok(Self {
            catalogue: catalogue.into(),
            stamp,
            columns: columns.clone(),
        })
    }
}

fn record_refusal(client: &Client, refusal: &Refusal) {
    METRICS
        .refused_clients
        .with_label_values(&[refusal.outcome()])
        .inc();
    if !matches!(
        refusal,
        Refusal::Probe | Refusal::QueueFull | Refusal::BufferBudget
    ) {
        tracing::warn!(client = %client.address, outcome = refusal.outcome(), error = %refusal, "refused a client");
    }
}
