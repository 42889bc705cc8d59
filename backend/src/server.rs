//! `everyhop backend` as a server: its flags, its configuration, and each worker's part.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwap;
use everyhop_redis::{Dialer, RedisArgs};
use inventory::{Catalogue, FileArgs, Inventory, Skipped};
use service::hops::{Direction, Hop, Tally};
use service::{
    Client, Door, Endpoint, ListenArgs, Loader, Phase, ProcessArgs, Refusal, Server, change, units,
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
    door: Arc<Door>,
    drain_timeout: Duration,
    limits: Limits,
    source: Source,
}

enum Source {
    Embedded(Arc<Catalogue>, Skipped),
    Redis(Arc<Deployment>),
}

pub struct Backend {
    config: ArcSwap<Config>,
    tally: Tally,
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

    fn load(args: Args, loader: &mut Loader, _running: Option<&Self>) -> Result<Config> {
        let door = Door::load(&args.listener, "default", loader)?;
        Ok(Config {
            door: door.into(),
            drain_timeout: args.process.drain_timeout,
            limits: args.limits,
            source: Source::load(&args, loader)?,
        })
    }

    fn endpoints(config: &Config) -> Vec<Endpoint> {
        vec![config.door.endpoint.clone()]
    }

    async fn start(config: Config) -> Result<Self> {
        LazyLock::force(&METRICS);
        config.begin(None);
        Ok(Self {
            config: ArcSwap::from_pointee(config),
            tally: Tally::new(Direction::Inbound),
        })
    }

    /// Every reload dials Redis afresh, so no connection outlives the trust or password it had.
    async fn reload(&self, config: Config) -> Result<()> {
        config.begin(Some(&self.config.load()));
        self.config.store(Arc::new(config));
        Ok(())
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

    async fn serve(worker: Rc<Worker>, mut client: Client) {
        let backend = &worker.backend;
        let door = backend.config.load().door.clone();
        let protocols = ["h2", "http/1.1", "http/1.0"];
        let watch = match Box::pin(door.admit(&mut client, &protocols, &backend.tally)).await {
            Ok(watch) => watch,
            Err(refusal) => return note_refusal(&client, &refusal),
        };
        drop(door);
        let chain = client.stream.peer_chain().to_vec();
        let drain = SetOnce::new();
        let untrusted = Door::watch_client(watch, client.address, &chain, &drain, || {
            let config = backend.config.load();
            (Some(config.door.clone()), config.drain_timeout)
        });
        tokio::select! {
            biased;
            () = untrusted => {}
            () = http::serve(&worker.api, &mut client, &drain) => return,
            () = Phase::Stopping.reached() => {}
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
        let mut hops = vec![config.door.hop(&self.tally)];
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
            (Source::Embedded(catalogue, skipped), _) => {
                tracing::info!(
                    skus = catalogue.skus().len(),
                    records = catalogue.records(),
                    rows_without_sku = skipped.blank_sku,
                    rows_without_quantity = skipped.blank_quantity,
                    repeated_rows = skipped.repeated,
                    "serving the embedded store"
                );
            }
        }
    }
}

impl Source {
    fn load(args: &Args, loader: &mut Loader) -> Result<Self> {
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
                loader.certs.files.watch(path);
                let Inventory { catalogue, skipped } = inventory::read(path, &args.columns)?;
                Ok(Self::Embedded(Arc::new(catalogue), skipped))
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
            Self::Embedded(catalogue, _) => Store::Embedded(catalogue.clone()),
            Self::Redis(deployment) => Store::Redis(Router::start(deployment.clone())),
        }
    }
}

fn note_refusal(client: &Client, refusal: &Refusal) {
    METRICS
        .refused_clients
        .with_label_values(&[refusal.outcome()])
        .inc();
    if !matches!(refusal, Refusal::Probe | Refusal::Shed) {
        tracing::warn!(client = %client.address, outcome = refusal.outcome(), error = %refusal, "refused a client");
    }
}
