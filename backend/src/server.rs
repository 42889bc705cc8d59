//! `everyhop backend` as a server: its flags, its configuration, and each worker's part.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_swap::{ArcSwap, ArcSwapOption};
use certs::Summary;
use inventory::FileArgs;
use service::access::AccessArgs;
use service::hops::{Direction, HandshakeCounter, Hop};
use service::{
    Acceptor, Client, ListenArgs, ListenerSpec, Loader, ProcessArgs, Refusal, Reset, Server,
    Session, SessionState, change, memory,
};

use crate::http::{self, Api, Limits, Visibility};
use crate::metrics::METRICS;
use crate::source::{PendingFault, Source, SourceArgs};

const PROTOCOLS: [&str; 3] = ["h2", "http/1.1", "http/1.0"];

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    listener: ListenArgs,

    /// ALPN protocols to offer, in order of preference: h2, http/1.1, http/1.0 [default: all]
    #[arg(long, value_name = "PROTOCOL,…", value_delimiter = ',', help_heading = "Listener", value_parser = protocol)]
    alpn: Vec<String>,

    #[command(flatten)]
    access: AccessArgs,

    #[command(flatten)]
    visibility: Visibility,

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
    visibility: Visibility,
    source: Source,
    pending_fault: ArcSwapOption<PendingFault>,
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
        let running_workers = running.map(|backend| backend.config.load().workers);
        ensure!(
            args.alpn.is_empty() || !args.listener.cert.is_empty(),
            "--alpn is part of TLS; add --cert and --key, or remove it"
        );
        let all = PROTOCOLS.map(String::from);
        let alpn = if args.alpn.is_empty() {
            &all[..]
        } else {
            &args.alpn
        };
        let previous = running.map(|backend| backend.config.load_full());
        let running = previous.as_ref().map(|config| &*config.acceptor);
        let acceptor = Acceptor::load(
            &args.listener,
            &args.access,
            alpn,
            "default",
            loader,
            running,
        )?;
        // Wider views may rely on the rules that could not be loaded.
        let visibility = match &previous {
            Some(previous) if acceptor.is_fallback => previous.visibility.clone(),
            _ => args.visibility,
        };
        let running = previous.map(|config| config.source.clone());
        let certs = &mut *loader.certs;
        let allow_plaintext = args.listener.allow_plaintext;
        let (source, pending_fault) =
            args.source
                .load(&args.columns, allow_plaintext, certs, running)?;
        Ok(Config {
            acceptor: acceptor.into(),
            drain_timeout: args.process.drain_timeout,
            // A reload does not change the number of threads.
            workers: running_workers.unwrap_or_else(|| args.process.threads()),
            limits: args.limits,
            visibility,
            source,
            pending_fault: ArcSwapOption::from_pointee(pending_fault),
        })
    }

    fn listeners(config: &Config) -> Vec<ListenerSpec> {
        vec![config.acceptor.spec.clone()]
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
        match config.pending_fault.load_full() {
            Some(pending_fault) => pending_fault.wait_until_usable().await,
            None => std::future::pending().await,
        }
        // A reload that fails for another reason is not repeated.
        config.pending_fault.store(None);
    }

    fn worker(self: Arc<Self>) -> Worker {
        let config = self.config.load_full();
        let api = Rc::new(Api::new(
            config.source.open(),
            config.limits,
            config.visibility.clone(),
        ));
        tokio::task::spawn_local(self.clone().follow_reloads(config, api.clone()));
        Worker { backend: self, api }
    }

    async fn serve(worker: &Worker, client: &mut Client) {
        let backend = &worker.backend;
        let acceptor = backend.config.load().acceptor.clone();
        let mut session =
            match Box::pin(Session::admit(acceptor, client, &backend.handshakes)).await {
                Ok(session) => session,
                Err(refusal) => return refuse(client, &refusal),
            };
        let state = SessionState::default();
        let watcher = session.watch(&state, || {
            let config = backend.config.load();
            (Some(config.acceptor.clone()), config.drain_timeout)
        });
        tokio::select! {
            biased;
            cause = watcher => reset(client, cause),
            () = http::serve(&worker.api, client, &state) => {}
        }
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
            api.visibility.replace(config.visibility.clone());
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

fn protocol(text: &str) -> Result<String, &'static str> {
    let known = PROTOCOLS.into_iter().find(|name| *name == text.trim());
    known
        .map(String::from)
        .ok_or("the protocols are h2, http/1.1 and http/1.0")
}

fn reset(client: &Client, cause: Reset) {
    client.stream.reset_on_close();
    let address = client.address;
    match cause {
        Reset::DrainTimeout => {}
        Reset::Revoked => {
            tracing::warn!(client = %address, "closed the connection of a revoked client")
        }
        Reset::Denied(denial) => refuse(client, &denial.into()),
        Reset::Killed => {
            tracing::info!(client = %address, outcome = "killed", "killed a connection")
        }
    }
}

fn refuse(client: &Client, refusal: &Refusal) {
    if let Refusal::Denied(_) = refusal {
        client.stream.reset_on_close();
    }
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
            | Refusal::ConnectionLimit
    ) {
        let leaf = client
            .stream
            .negotiated()
            .and(client.stream.peer_chain().first());
        let leaf = leaf.and_then(|der| Summary::of(der).ok());
        let client_identity = leaf.as_ref().map(Summary::identity);
        tracing::warn!(client = %client.address, client_identity, outcome = refusal.outcome(), error = %refusal, "refused a client");
    }
}
