//! The main thread of a running server: it answers signals and changed files.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use certs::{CertLoader, Stamps};
use sd_notify::NotifyState;
use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::args::ADMIN;
use super::listeners::{Bound, Listeners};
use super::workers::Workers;
use super::{Loaded, Phase, ProcessArgs, Server, load, replace};
use crate::telemetry::admin::Admin;
use crate::telemetry::metrics::{self, CONNECTIONS_OPEN, LAST_RELOAD_OK, RELOADS};
use crate::telemetry::statsd;
use crate::{Door, Flags, change};

/// Files are reloaded once they have changed and then stayed the same for this long, so that a
/// half-written one is not taken for the whole.
const FILE_POLL: Duration = Duration::from_millis(500);
const MAX_UNSETTLED_POLLS: u32 = 3;
/// Ctrl-C comes from someone who is waiting.
const INTERRUPT_DRAIN: Duration = Duration::from_secs(2);

struct Running<S: Server> {
    flags: Flags<S::Args>,
    process: ProcessArgs,
    /// It has the files that the last load read, whether or not that succeeded.
    certs: CertLoader,
    server: Arc<S>,
    workers: Arc<Workers>,
    listeners: Listeners,
    admin: Arc<Admin<S>>,
}

pub(super) async fn serve<S: Server>(
    flags: Flags<S::Args>,
    loaded: Loaded<S>,
    certs: CertLoader,
    inherited: Vec<TcpListener>,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let (mut hangup, mut user2) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::user_defined2())?,
    );
    let mut running = Running::<S>::start(flags, loaded, certs, inherited).await?;
    let mut successor = JoinSet::new();
    let (delay, limit) = loop {
        tokio::select! {
            _ = terminate.recv() => break (running.process.drain_delay, running.process.drain_timeout),
            _ = interrupt.recv() => break (Duration::ZERO, INTERRUPT_DRAIN),
            _ = hangup.recv() => running.reload().await,
            () = changed(&mut running.certs) => running.reload().await,
            _ = user2.recv(), if successor.is_empty() => {
                let sockets = running.listeners.all().map(|bound| bound.socket.clone());
                successor.spawn_local(replace::start_successor(sockets.collect()));
            }
            Some(Ok(started)) = successor.join_next() => match started {
                Ok(pid) => {
                    running.hand_over(pid, [terminate, interrupt], hangup).await;
                    return Ok(());
                }
                Err(fault) => error!("the binary was not replaced, and this process goes on: {fault:#}"),
            },
        }
    };
    // A replacement that is not ready yet must not outlive the order to stop.
    successor.shutdown().await;
    notify(&[NotifyState::Stopping]);
    running
        .drain(delay, limit, [terminate, interrupt], hangup)
        .await;
    Ok(())
}

impl<S: Server> Running<S> {
    async fn start(
        flags: Flags<S::Args>,
        loaded: Loaded<S>,
        certs: CertLoader,
        inherited: Vec<TcpListener>,
    ) -> Result<Self> {
        metrics::start(S::ROLE);
        let listeners = Listeners::default();
        let bound = listeners.bind(&loaded.endpoints, inherited)?;
        let server = Arc::new(S::start(loaded.config).await?);
        let workers = Workers::start(&server, &loaded.process)?;
        // The process that this one replaces keeps serving until this one can.
        while replace::is_successor() && !server.is_ready() {
            sleep(Duration::from_millis(10)).await;
        }
        let (admin, process) = (Arc::new(Admin::new(server.clone())), loaded.process);
        let mut running = Self {
            flags,
            process,
            certs,
            server,
            workers,
            listeners,
            admin,
        };
        for fault in &running.certs.faults {
            error!(
                error = fault,
                "a file has a fault, and what does not need it is served"
            );
            LAST_RELOAD_OK.set(0);
        }
        running.apply(bound, loaded.admin).await;
        if let Some(server) = loaded.statsd {
            spawn_local(statsd::run(server));
        }
        replace::release_predecessor();
        notify(&[NotifyState::Ready]);
        Ok(running)
    }

    async fn reload(&mut self) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        self.reload_quietly().await;
        notify(&[NotifyState::Ready]);
    }

    /// CAs and CRLs take effect first, whatever becomes of the rest.
    async fn reload_quietly(&mut self) {
        self.certs.begin_load();
        change::announce();
        let result = self.try_reload().await;
        let is_ok = result.is_ok() && self.certs.faults.is_empty();
        LAST_RELOAD_OK.set(is_ok.into());
        (RELOADS.with_label_values(&[if is_ok { "ok" } else { "failed" }])).inc();
        self.certs
            .warnings
            .iter()
            .for_each(|warning| warn!("{warning}"));
        if let Err(fault) = result {
            let error = format!("{fault:#}");
            return error!(error, "reload failed, and only CAs and CRLs have changed");
        }
        for error in &self.certs.faults {
            error!(
                error,
                "reload failed for one file, and the other changes apply"
            );
        }
        info!("reloaded");
    }

    async fn try_reload(&mut self) -> Result<()> {
        let loaded = load(&self.flags, &mut self.certs, Some(&*self.server));
        let loaded = loaded?;
        // A process that is closing takes new trust, but opens no listener.
        let is_closing = super::phase() >= Phase::Closing;
        let bound = (!is_closing)
            .then(|| self.listeners.bind(&loaded.endpoints, Vec::new()))
            .transpose()?;
        self.server.reload(loaded.config).await?;
        let fixed =
            |process: &ProcessArgs| (process.threads, process.log_level, process.statsd.clone());
        if fixed(&loaded.process) != fixed(&self.process) {
            warn!(
                "threads, log-level and statsd change at the next start or replacement (SIGUSR2)"
            );
        }
        self.process = loaded.process;
        self.certs.commit_load();
        if let Some(bound) = bound {
            self.apply(bound, loaded.admin).await;
        }
        change::announce();
        Ok(())
    }

    async fn apply(&mut self, bound: Vec<Bound>, admin: Option<Door>) {
        metrics::set_expiries(self.certs.files.expiries());
        self.workers
            .limit(self.process.max_connections, S::DESCRIPTORS_PER_CLIENT);
        if let Some(door) = admin {
            self.admin.door.store(Some(door.into()));
        }
        self.admin.bound.store(Arc::new(
            bound
                .iter()
                .map(|b| (b.endpoint.name.clone(), b.local))
                .collect(),
        ));
        self.listeners
            .close(|old| !bound.iter().any(|new| new.endpoint == old.endpoint))
            .await;
        for bound in bound.iter().cloned() {
            let (admin, workers) = (self.admin.clone(), self.workers.clone());
            if bound.endpoint.name == ADMIN {
                self.listeners
                    .open(bound, &Handle::current(), move |accepted| {
                        accepted
                            .register()
                            .map(|client| spawn_local(admin.clone().serve(client)))
                            .ok();
                    });
            } else {
                self.listeners
                    .open(bound, self.workers.acceptor(), move |accepted| {
                        workers.assign(accepted)
                    });
            }
        }
        self.listeners.order_as(&bound);
    }

    async fn hand_over(&mut self, pid: u32, stops: [Signal; 2], hangup: Signal) {
        info!(pid, "replaced");
        notify(&[NotifyState::MainPid(pid)]);
        self.listeners.close(|_| true).await;
        self.drain(Duration::ZERO, self.process.drain_timeout, stops, hangup)
            .await;
    }

    /// A second SIGTERM or Ctrl-C cuts it short. Reloads go on, so that revocation still arrives.
    async fn drain(
        &mut self,
        delay: Duration,
        limit: Duration,
        stops: [Signal; 2],
        mut hangup: Signal,
    ) {
        let [mut terminate, mut interrupt] = stops;
        info!(open = CONNECTIONS_OPEN.get(), "draining");
        let drained = async {
            Phase::Leaving.begin();
            sleep(delay).await;
            self.listeners
                .close(|bound| bound.endpoint.name != ADMIN)
                .await;
            Phase::Closing.begin();
            let _ = timeout(limit, async {
                loop {
                    tokio::select! {
                        () = all_closed() => return,
                        _ = hangup.recv() => {}
                        () = changed(&mut self.certs) => {}
                    }
                    self.reload_quietly().await;
                }
            })
            .await;
        };
        tokio::select! {
            () = drained => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        let cut = CONNECTIONS_OPEN.get();
        Phase::Stopping.begin();
        let _ = timeout(Duration::from_secs(1), all_closed()).await;
        info!(cut, "stopped");
    }
}

/// Waits until a reload is due. A file that keeps changing delays it, but not the CAs and CRLs.
async fn changed(certs: &mut CertLoader) {
    let mut previous: Option<Stamps> = None;
    let mut unsettled_polls = 0;
    loop {
        sleep(FILE_POLL).await;
        let now = certs.files.stamps_now();
        let has_settled = previous.as_ref() == Some(&now);
        if has_settled && (now != *certs.files.stamps_when_read() || certs.files.is_reload_due()) {
            return;
        }
        unsettled_polls = if has_settled { 0 } else { unsettled_polls + 1 };
        if unsettled_polls > MAX_UNSETTLED_POLLS {
            unsettled_polls = 0;
            let watched = std::mem::take(&mut certs.files);
            certs.begin_load();
            certs.files = watched;
            change::announce();
        }
        previous = Some(now);
    }
}

async fn all_closed() {
    while CONNECTIONS_OPEN.get() > 0 {
        sleep(Duration::from_millis(10)).await;
    }
}

/// Does nothing outside systemd.
fn notify(states: &[NotifyState]) {
    if let Err(fault) = sd_notify::notify(states) {
        warn!("cannot notify systemd: {fault}");
    }
}
