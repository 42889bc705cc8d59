//! `everyhop backend` as a server: its flags, its configuration, and each worker's part.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use arc_swap::{ArcSwap, ArcSwapOption};
use inventory::FileArgs;
use service::hops::{Direction, HandshakeCounter, Hop};
use service::{
    Acceptor, Client, ListenArgs, ListenerId, Loader, ProcessArgs, Refusal, Server, change, memory,
};
use tokio::sync::SetOnce;

use crate::http::{self, Api, Limits};
use crate::metrics::METRICS;
use crate::source::{Deferred, Source, SourceArgs};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    listener: ListenArgs,

    #[command(flatten)]
    source: SourceArgs,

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
    workers: usize,
    limits: Limits,
    source: Source,
    deferred: ArcSwapOption<Deferred>,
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
        let running_workers = running.map(|backend| backend.config.load().workers);
        let running = running.map(|backend| backend.config.load().source.clone());
        let certs = &mut *loader.certs;
        let allow_plaintext = args.listener.allow_plaintext;
        let (source, deferred) =
            args.source
                .load(&args.columns, allow_plaintext, certs, running)?;
        Ok(Config {
            acceptor: acceptor.into(),
            drain_timeout: args.process.drain_timeout,
            // A reload does not change the number of threads.
            workers: running_workers.unwrap_or_else(|| args.process.threads()),
            limits: args.limits,
            source,
            deferred: ArcSwapOption::from_pointee(deferred),
        })
    }

    fn listeners(config: &Config) -> Vec<ListenerId> {
        vec![config.acceptor.id.clone()]
    }

    async fn start(config: Config) -> Self {
        LazyLock::force(&METRICS);
        memory::set_limit(config.limits.buffer_size);
        config.source.start(config.workers);
        Self {
            config: ArcSwap::from_pointee(config),
            handshakes: HandshakeCounter::new(Direction::Inbound),
        }
    }

    async fn reload(&self, config: Config) {
        memory::set_limit(config.limits.buffer_size);
        if !config.source.is_same(&self.config.load().source) {
            config.source.start(config.workers);
        }
        self.config.store(Arc::new(config));
    }

    async fn reload_due(&self) {
        let config = self.config.load_full();
        match config.deferred.load_full() {
            Some(deferred) => deferred.wait_until_usable().await,
            None => std::future::pending().await,
        }
        // A reload that fails for another reason is not repeated.
        config.deferred.store(None);
    }

    fn worker(self: Arc<Self>) -> Worker {
        let config = self.config.load_full();
        let api = Rc::new(Api::new(config.source.open(), config.limits));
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
        let watcher = Acceptor::watch_client(trust, client.address, &chain, &drain, || {
            let config = backend.config.load();
            (Some(config.acceptor.clone()), config.drain_timeout)
        });
        // The watcher returns when the connection must be reset.
        tokio::select! {
            biased;
            () = watcher => {}
            () = http::serve(&worker.api, client, &drain) => return,
        }
        client.stream.reset_on_close();
    }

    fn is_ready(&self) -> bool {
        self.config.load().source.has_answered()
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
            let config = change::until(|| {
                Some(self.config.load_full()).filter(|config| !Arc::ptr_eq(config, &known))
            })
            .await;
            api.limits.set(config.limits);
            if !config.source.is_same(&known.source) {
                let store = config.source.open();
                // The old store serves meanwhile.
                store.wait_until_connected().await;
                api.store.borrow_mut().replace(store);
            }
            known = config;
        }
    }
}

fn record_refusal(client: &Client, refusal: &Refusal) {
    METRICS
        .refused_clients
        .with_label_values(&[refusal.outcome()])
        .inc();
    if !matches!(
        refusal,
        Refusal::Probe
            | Refusal::Left
            | Refusal::QueueFull
            | Refusal::BufferBudget
            | Refusal::Evicted
    ) {
        tracing::warn!(client = %client.address, outcome = refusal.outcome(), error = %refusal, "refused a client");
    }
}
