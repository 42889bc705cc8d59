//! A server's life: load, bind, serve, reload, and drain.
//!
//! The main thread keeps the control work: signals, reloads, health checks and the admin endpoint.
//! Each worker thread has a runtime of its own, and a connection never leaves its worker.

mod args;
mod listeners;
mod replace;
mod running;
mod workers;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, anyhow, ensure};
use certs::CertLoader;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

use crate::hops::Hop;
use crate::{Client, Door, Flags, Loader, change, log, usage};
pub use args::ProcessArgs;

/// What the proxy and the backend each add to the shared life cycle.
///
/// Everything but `worker` and `serve` runs on the main thread, where `spawn_local` works too.
#[expect(async_fn_in_trait, reason = "these futures stay on their thread")]
pub trait Server: Sized + Send + Sync + 'static {
    /// `proxy` or `backend`.
    const ROLE: &'static str;
    /// The keys of the file that hold tables rather than flags.
    const TABLES: &'static [&'static str] = &[];
    /// Sets the default for `--max-connections`.
    const DESCRIPTORS_PER_CLIENT: u64 = 1;

    /// Every flag, with [`ProcessArgs`] flattened in.
    type Args: clap::Args;
    /// A validated configuration, with its files loaded.
    type Config;
    /// The state that each worker thread keeps to itself.
    type Worker: 'static;

    /// Validates everything and changes nothing. `running` is the server, if this is a reload.
    fn load(args: Self::Args, loader: &mut Loader, running: Option<&Self>) -> Result<Self::Config>;
    fn endpoints(config: &Self::Config) -> Vec<Endpoint>;
    async fn start(config: Self::Config) -> Result<Self>;
    /// On an error, the old configuration must stay in force.
    async fn reload(&self, config: Self::Config) -> Result<()>;
    /// Called once on each worker thread, inside its runtime.
    fn worker(self: Arc<Self>) -> Self::Worker;
    /// A connection's whole life. It should wind down at [`Phase::Closing`], and must end at once
    /// at [`Phase::Stopping`].
    async fn serve(worker: Rc<Self::Worker>, client: Client);
    /// Whether it can serve, a drain aside.
    fn is_ready(&self) -> bool;
    fn hops(&self) -> Vec<Hop>;
}

/// A listener, as configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub name: String,
    pub address: SocketAddr,
}

impl Endpoint {
    /// Whether the two mean one socket, as a listener does before and after a reload.
    pub fn is_same_socket(&self, other: &Self) -> bool {
        self.address == other.address && (self.address.port() != 0 || self.name == other.name)
    }
}

/// How far the process is on its way out. Each step is [announced](crate::change).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Readiness fails, but new connections are still served, for `--drain-delay`.
    Leaving,
    /// The listeners are closed, and open connections have `--drain-timeout` to finish.
    Closing,
    /// Time is up.
    Stopping,
}

static PHASE: AtomicU8 = AtomicU8::new(0);

pub fn phase() -> Phase {
    [
        Phase::Serving,
        Phase::Leaving,
        Phase::Closing,
        Phase::Stopping,
    ][usize::from(PHASE.load(Ordering::SeqCst))]
}

impl Phase {
    /// Waits until the process is at least this far. Polling it is cheap.
    pub async fn reached(self) {
        change::until(|| (phase() >= self).then_some(())).await;
    }

    fn begin(self) {
        PHASE.fetch_max(self as u8, Ordering::SeqCst);
        change::announce();
    }
}

/// Runs a server until it has drained.
pub fn run<S: Server>(flags: Flags<S::Args>) -> Result<ExitCode> {
    // This edits the environment, so it comes before any other thread.
    let inherited = replace::inherited_sockets();
    let mut certs = CertLoader::default();
    let loaded = load::<S>(&flags, &mut certs, None).map_err(usage)?;
    certs
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    if loaded.process.check {
        log::flush();
        if !certs.faults.is_empty() {
            return Err(usage(anyhow!(
                Vec::from_iter(certs.faults).join("\nerror: ")
            )));
        }
        println!("The {} configuration is valid.", S::ROLE);
        return Ok(ExitCode::SUCCESS);
    }

    let runtime = runtime()?;
    let result = runtime.block_on(running::serve::<S>(flags, loaded, certs, inherited));
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    log::flush();
    result.map(|()| ExitCode::SUCCESS)
}

struct Loaded<S: Server> {
    process: ProcessArgs,
    admin: Option<Door>,
    statsd: Option<SocketAddr>,
    /// The admin endpoint is among them.
    endpoints: Vec<Endpoint>,
    config: S::Config,
}

fn load<S: Server>(
    flags: &Flags<S::Args>,
    certs: &mut CertLoader,
    running: Option<&S>,
) -> Result<Loaded<S>> {
    let loader = &mut Loader::new(flags, S::ROLE, certs)?;
    if let Some(path) = loader.parse::<ProcessArgs>(&[])?.config {
        loader.read_file(&path)?;
        loader.file().check_keys::<S::Args>(S::TABLES)?;
    }
    let process: ProcessArgs = loader.parse(&[])?;
    log::init_at(process.log_level);
    if let Some(path) = &process.ticket_keys {
        loader.share_tickets(path)?;
    }
    let config = S::load(loader.parse(&[])?, loader, running)?;
    let (admin, statsd) = (process.admin_door(loader)?, process.statsd_address()?);
    let mut endpoints = S::endpoints(&config);
    ensure!(
        endpoints.iter().all(|e| e.name != args::ADMIN),
        "no listener may be named \"admin\""
    );
    endpoints.extend(process.admin_endpoint());
    for (at, endpoint) in endpoints.iter().enumerate() {
        for earlier in &endpoints[..at] {
            let (names, address) = ([&earlier.name, &endpoint.name], endpoint.address);
            ensure!(
                !earlier.is_same_socket(endpoint),
                "the listeners {names:?} both use {address}"
            );
            ensure!(
                earlier.name != endpoint.name,
                "two listeners are named {:?}",
                endpoint.name
            );
        }
    }
    Ok(Loaded {
        process,
        admin,
        statsd,
        endpoints,
        config,
    })
}

fn runtime() -> std::io::Result<LocalRuntime> {
    Builder::new_current_thread()
        .enable_all()
        .build_local(LocalOptions::default())
}
