//! The worker threads, the connection limit, and the choice of a worker for each new connection.

use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc as std_mpsc};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle, LocalOptions, LocalRuntime};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::listeners::Accepted;
use crate::server::Server;
use crate::telemetry::metrics::{CONNECTIONS_LIMIT, CONNECTIONS_OPEN, CONNECTIONS_REFUSED};
use crate::{fairness, live};

const REFUSALS_PER_WARNING: u64 = 10_000;

pub(super) struct Workers {
    workers: Vec<Worker>,
    accepting: Handle,
    refused: AtomicU64,
}

struct Worker {
    runtime: Handle,
    /// Bounded by the connection limit, which counts what is queued here.
    queue: mpsc::UnboundedSender<(Accepted, ConnectionPermit)>,
    open: Arc<AtomicUsize>,
}

/// Counts one connection against its worker.
struct ConnectionPermit(Arc<AtomicUsize>);

impl Workers {
    pub(super) fn start<S: Server>(server: &Arc<S>, threads: usize) -> Result<Arc<Self>> {
        raise_descriptor_limit();
        let workers = (0..threads).map(|number| Worker::start(server.clone(), number));
        let workers: Vec<_> =
            (workers.collect::<Result<_>>()).context("cannot start a worker thread")?;
        let accepting = match &workers[..] {
            [only] => only.runtime.clone(),
            _ => start_accepting_thread().context("cannot start the accepting thread")?,
        };
        Ok(Arc::new(Self {
            workers,
            accepting,
            refused: AtomicU64::new(0),
        }))
    }

    /// A lone worker accepts for itself, so no connection changes threads. Several share a thread that
    /// only accepts, so a busy worker keeps no client from an idle one.
    pub(super) fn accepting_runtime(&self) -> &Handle {
        &self.accepting
    }

    pub(super) fn set_limit(&self, configured: Option<u32>, descriptors_per_client: u64) {
        let descriptors = descriptor_limit().min(u32::MAX.into());
        // Reloads, health checks, Redis and the admin endpoint need some too.
        let reserve = (descriptors / 16).clamp(32, 4096) + 8 * self.workers.len() as u64;
        let clients = descriptors.saturating_sub(reserve) / descriptors_per_client;
        let allowed = clients.max(2) - fairness::reserve(clients as usize) as u64;
        let limit = configured.map_or(allowed, u64::from);
        fairness::set_limit(limit as usize);
        CONNECTIONS_LIMIT.set(limit as i64);
    }

    pub(super) fn open_connections(&self) -> usize {
        self.workers.iter().map(|it| it.open.load(Relaxed)).sum()
    }

    /// Gives a connection to the worker that has the fewest, or resets it at the limit.
    pub(super) fn assign(&self, mut accepted: Accepted) {
        let least_loaded = self.workers.iter().min_by_key(|it| it.open.load(Relaxed));
        let Some(worker) = least_loaded.filter(|_| accepted.acquire_permit()) else {
            if (self.refused.fetch_add(1, Relaxed)).is_multiple_of(REFUSALS_PER_WARNING) {
                tracing::warn!(
                    limit = fairness::limit(),
                    "refusing clients at --max-connections"
                );
            }
            CONNECTIONS_REFUSED.inc();
            return accepted.reset();
        };
        let _ = (worker.queue).send((accepted, ConnectionPermit::new(&worker.open)));
    }
}

impl Worker {
    fn start<S: Server>(server: Arc<S>, number: usize) -> Result<Self> {
        let (queue, mut incoming) = mpsc::unbounded_channel::<(Accepted, ConnectionPermit)>();
        let (started, outcome) = std_mpsc::channel();
        let thread = std::thread::Builder::new().name(format!("worker-{number}"));
        thread.spawn(move || {
            let runtime = match local_runtime() {
                Ok(runtime) => runtime,
                Err(error) => return drop(started.send(Err(error))),
            };
            let dispatch = async move {
                live::wake_on_changes();
                live::answer_surveys();
                let worker = Rc::new(server.worker());
                let _ = started.send(Ok(Handle::current()));
                while let Some((accepted, permit)) = incoming.recv().await {
                    let Ok(mut client) = accepted.into_client() else {
                        continue;
                    };
                    let worker = worker.clone();
                    spawn_local(async move {
                        S::serve(&worker, &mut client).await;
                        drop((client, permit));
                    });
                }
            };
            let _ = runtime.block_on(runtime.spawn_local(dispatch));
        })?;
        Ok(Self {
            runtime: outcome.recv()??,
            queue,
            open: Arc::default(),
        })
    }
}

impl ConnectionPermit {
    fn new(open: &Arc<AtomicUsize>) -> Self {
        CONNECTIONS_OPEN.inc();
        open.fetch_add(1, Relaxed);
        Self(open.clone())
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
        CONNECTIONS_OPEN.dec();
    }
}

fn start_accepting_thread() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("accept".into());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// A runtime for the calling thread alone.
pub fn local_runtime() -> io::Result<LocalRuntime> {
    (Builder::new_current_thread().enable_all()).build_local(LocalOptions::default())
}

fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The soft limit is often 1,024, for the sake of select(2), which nothing here uses.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    // Each time that Linux doubles a threaded process's descriptor table, the caller waits
    // milliseconds for an RCU grace period. So grow it now, and not in the first burst of clients.
    let highest = descriptor_limit().min(1 << 17) - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest as i32);
}
