//! The worker threads, and the choice of one for each new connection.

use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc as std_mpsc};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::listeners::Accepted;
use super::{ProcessArgs, Server};
use crate::telemetry::metrics::{CONNECTIONS_LIMIT, CONNECTIONS_OPEN, CONNECTIONS_REFUSED};

pub(super) struct Workers(Vec<Worker>);

struct Worker {
    runtime: Handle,
    /// Bounded by the connection limit, which counts what is queued here.
    queue: mpsc::UnboundedSender<(Accepted, Place)>,
    open: Arc<AtomicUsize>,
}

/// One connection's share of the limit and of its worker's load.
struct Place(Arc<AtomicUsize>);

impl Workers {
    pub(super) fn start<S: Server>(server: &Arc<S>, process: &ProcessArgs) -> Result<Arc<Self>> {
        let most = getrlimit(Resource::Nofile).maximum;
        // The soft limit is often 1,024, for the sake of select(), which nothing here uses.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most,
                maximum: most,
            },
        );
        grow_descriptor_table();
        let workers = (0..process.threads()).map(|number| Worker::start(server.clone(), number));
        Ok(Arc::new(Self(
            workers
                .collect::<Result<_>>()
                .context("cannot start a worker thread")?,
        )))
    }

    /// Accepting on a worker spares a lone worker any hand-over between threads.
    pub(super) fn acceptor(&self) -> &Handle {
        &self.0[0].runtime
    }

    pub(super) fn limit(&self, chosen: Option<u32>, descriptors_per_client: u64) {
        let descriptors = getrlimit(Resource::Nofile)
            .current
            .unwrap_or(u64::MAX)
            .min(u32::MAX.into());
        // Reloads, health checks, Redis and the admin endpoint need some too.
        let reserve = (descriptors / 16).clamp(32, 4096) + 8 * self.0.len() as u64;
        let allowed = (descriptors.saturating_sub(reserve) / descriptors_per_client).max(1);
        CONNECTIONS_LIMIT.set(chosen.map_or(allowed as i64, i64::from));
    }

    pub(super) fn assign(&self, accepted: Accepted) {
        let idlest = self.0.iter().min_by_key(|worker| worker.open.load(Relaxed));
        let Some(worker) = idlest.filter(|_| CONNECTIONS_OPEN.get() < CONNECTIONS_LIMIT.get())
        else {
            if CONNECTIONS_REFUSED.get().is_multiple_of(10_000) {
                tracing::warn!(
                    limit = CONNECTIONS_LIMIT.get(),
                    "refusing clients at --max-connections"
                );
            }
            CONNECTIONS_REFUSED.inc();
            return accepted.reset();
        };
        let _ = worker.queue.send((accepted, Place::new(&worker.open)));
    }
}

impl Worker {
    fn start<S: Server>(server: Arc<S>, number: usize) -> Result<Self> {
        let (queue, mut incoming) = mpsc::unbounded_channel::<(Accepted, Place)>();
        let (started, outcome) = std_mpsc::channel();
        std::thread::Builder::new()
            .name(format!("worker-{number}"))
            .spawn(move || {
                let runtime = match super::runtime() {
                    Ok(runtime) => runtime,
                    Err(error) => return drop(started.send(Err(error))),
                };
                let dispatch = async move {
                    let worker = Rc::new(server.worker());
                    let _ = started.send(Ok(Handle::current()));
                    while let Some((accepted, place)) = incoming.recv().await {
                        if let Ok(client) = accepted.register() {
                            tokio::task::spawn_local(
                                S::serve(worker.clone(), client).map(|()| drop(place)),
                            );
                        }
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

/// Each time that Linux doubles a threaded process's table, the caller waits milliseconds for an
/// RCU grace period. That must not be a worker, in the first burst of clients.
fn grow_descriptor_table() {
    const MOST: u64 = 1 << 17;
    let size = getrlimit(Resource::Nofile)
        .current
        .unwrap_or(MOST)
        .min(MOST);
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), size as i32 - 1);
}

impl Place {
    fn new(open: &Arc<AtomicUsize>) -> Self {
        CONNECTIONS_OPEN.inc();
        open.fetch_add(1, Relaxed);
        Self(open.clone())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
        CONNECTIONS_OPEN.dec();
    }
}
