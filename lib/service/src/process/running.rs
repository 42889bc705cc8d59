//! The main thread of a running server: it answers signals and changed files.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use certs::{CertLoader, Files};
use sd_notify::NotifyState;
use socket2::Socket;
use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::handover::{Handover, open_control};
use super::listeners::{Bound, Listeners};
use super::load::{Loaded, Reload, ReloadScope, load, refresh_trust, until_due};
use super::replace;
use super::workers::Workers;
use crate::acceptor::Acceptor;
use crate::admin::{self, Admin};
use crate::change;
use crate::client::CONTROL_LISTENER;
use crate::control::server::{Control, Via};
use crate::phase::{Phase, phase};
use crate::process_args::ProcessArgs;
use crate::reporter::Reporter;
use crate::server::Server;
use crate::settings::Flags;
use crate::telemetry::metrics::{self, LAST_RELOAD_OK, RELOADS};
use crate::telemetry::statsd;

/// Ctrl-C comes from someone who is waiting.
const INTERRUPT_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Running<S: Server> {
    flags: Arc<Flags<S::Args>>,
    process: ProcessArgs,
    at_start: ProcessArgs,
    /// It has the files that the last load read, whether or not that succeeded.
    certs: CertLoader,
    server: Arc<S>,
    workers: Arc<Workers>,
    listeners: Listeners,
    reporter: Arc<Reporter<S>>,
    admin: Arc<Admin<S>>,
    control: Arc<Control<S>>,
}

pub(super) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    user2: Signal,
}

pub(super) fn reload_signals() -> io::Result<[Signal; 2]> {
    Ok([
        signal(SignalKind::hangup())?,
        signal(SignalKind::user_defined2())?,
    ])
}

impl Signals {
    pub(super) fn new([hangup, user2]: [Signal; 2]) -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup,
            user2,
        })
    }
}

impl<S: Server> Running<S> {
    pub(super) async fn start(
        flags: Flags<S::Args>,
        loaded: Loaded<S>,
        mut certs: CertLoader,
        inherited: Vec<Socket>,
        statsd_address: Option<SocketAddr>,
    ) -> Result<Self> {
        metrics::start(S::ROLE);
        for error in &certs.faults {
            error!(error, "starting without a file that has a fault");
            LAST_RELOAD_OK.set(0);
        }
        certs.commit();
        let listeners = Listeners::default();
        let bound = listeners.bind(&loaded.listeners, inherited)?;
        let predecessor = replace::inherit_from_predecessor();
        let server = Arc::new(S::start(loaded.config).await);
        let reporter = Arc::new(Reporter::new(server.clone()));
        (reporter.faults).store(Arc::new(certs.faults.iter().cloned().collect()));
        let workers = Workers::start(&server, loaded.process.threads())?;
        // The process that this one replaces keeps serving until this one can.
        while replace::is_successor() && !server.is_ready() {
            sleep(Duration::from_millis(10)).await;
        }
        let mut running = Self {
            flags: flags.into(),
            at_start: loaded.process.clone(),
            process: loaded.process,
            certs,
            admin: Admin::new(reporter.clone()).into(),
            control: Control::new(reporter.clone(), predecessor).into(),
            reporter,
            server,
            workers,
            listeners,
        };
        running.listen(bound, loaded.admin).await;
        if let Some(address) = statsd_address {
            spawn_local(statsd::run(address));
        }
        replace::release_predecessor();
        notify(&[NotifyState::Ready]);
        Ok(running)
    }

    /// Returns when the process has drained.
    pub(super) async fn serve(mut self, mut signals: Signals) {
        let mut successor = JoinSet::new();
        let (delay, drain_timeout) = loop {
            tokio::select! {
                _ = signals.terminate.recv() => break (self.process.drain_delay, self.process.drain_timeout),
                _ = signals.interrupt.recv() => break (Duration::ZERO, INTERRUPT_DRAIN_TIMEOUT),
                due = self.next_reload(&mut signals.hangup) => self.reload(due).await,
                _ = signals.user2.recv(), if successor.is_empty() => {
                    let sockets = self.listeners.all().map(|bound| bound.socket.clone());
                    let handover = Handover::begin(&self.control, self.process.control.as_deref());
                    let starting = replace::start_successor(sockets.collect());
                    successor.spawn_local(async { Ok::<_, anyhow::Error>((starting.await?, handover)) });
                }
                Some(Ok(started)) = successor.join_next() => match started {
                    Ok((pid, _handover)) => {
                        info!(pid, "replaced");
                        notify(&[NotifyState::MainPid(pid)]);
                        self.listeners.close(|_| true).await;
                        return self.drain(Duration::ZERO, self.process.drain_timeout, signals).await;
                    }
                    Err(fault) => error!("the binary was not replaced, and this process goes on: {fault:#}"),
                },
            }
        };
        // A replacement that is not ready yet must not outlive the order to stop.
        successor.shutdown().await;
        notify(&[NotifyState::Stopping]);
        self.drain(delay, drain_timeout, signals).await;
    }

    async fn reload(&mut self, due: Reload) {
        let next_files = self.certs.files.for_next_load(due.polled);
        if let ReloadScope::TrustOnly = due.scope {
            let files = std::mem::take(&mut self.certs.files);
            self.with_certs_off_thread(|certs| refresh_trust(certs, next_files))
                .await;
            self.certs.files = files;
            warn!("a file keeps changing, so this reload covers only CAs and CRLs");
            return;
        }
        // Once it is stopping or replaced, this process must not tell systemd that it is ready.
        let is_serving = phase() == Phase::Serving;
        if is_serving && let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        let result = self.try_reload(next_files).await;
        let is_ok = result.is_ok() && self.certs.faults.is_empty();
        LAST_RELOAD_OK.set(is_ok.into());
        (RELOADS.with_label_values(&[if is_ok { "ok" } else { "failed" }])).inc();
        let failure = result.as_ref().err().map(|fault| format!("{fault:#}"));
        let faults = failure.into_iter().chain(self.certs.faults.iter().cloned());
        self.reporter.faults.store(Arc::new(faults.collect()));
        match result {
            Ok(()) => {
                for error in &self.certs.faults {
                    error!(error, "reload failed in part, and the other changes apply");
                }
                info!("reloaded");
            }
            Err(fault) => error!(
                error = format!("{fault:#}"),
                "reload failed, and the settings have not changed"
            ),
        }
        if is_serving {
            notify(&[NotifyState::Ready]);
        }
    }

    async fn try_reload(&mut self, files: Files) -> Result<()> {
        let flags = self.flags.clone();
        let server = self.server.clone();
        let loading = self.with_certs_off_thread(move |certs| {
            refresh_trust(certs, files);
            load(&flags, certs, Some(&*server))
        });
        let loaded = loading.await?;
        // A process that is draining opens no listener.
        let bound = (phase() < Phase::Draining)
            .then(|| self.listeners.bind(&loaded.listeners, Vec::new()))
            .transpose()?;
        self.server.reload(loaded.config).await;
        if restart_only(&loaded.process) != restart_only(&self.at_start) {
            warn!(
                "threads, log-level and statsd change at the next start or replacement (SIGUSR2)"
            );
        }
        self.process = loaded.process;
        self.certs.commit();
        if let Some(bound) = bound {
            self.listen(bound, loaded.admin).await;
        }
        change::announce();
        Ok(())
    }

    /// Reading files can take seconds, in which the admin endpoint and health checks must go on.
    async fn with_certs_off_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut CertLoader) -> T + Send + 'static,
    ) -> T {
        let mut certs = std::mem::take(&mut self.certs);
        let task = spawn_blocking(move || (work(&mut certs), certs));
        let (result, certs) = task.await.expect("a load does not panic");
        self.certs = certs;
        result
    }

    /// Makes `bound` the open listeners.
    async fn listen(&mut self, bound: Vec<Bound>, admin_acceptor: Option<Acceptor>) {
        self.reporter.set_expiries(self.certs.files.expiries());
        (self.workers).set_limit(self.process.max_connections, S::DESCRIPTORS_PER_CLIENT);
        if let Some(acceptor) = admin_acceptor {
            self.admin.acceptor.store(Some(acceptor.into()));
        }
        let addresses = bound
            .iter()
            .map(|it| (it.spec.name.clone(), it.local.clone()));
        self.reporter
            .listener_addresses
            .store(Arc::new(addresses.collect()));
        (self
            .listeners
            .close(|old| bound.iter().all(|new| new.spec != old.spec)))
        .await;
        for bound in bound.iter().cloned() {
            if bound.spec.name == admin::NAME {
                let admin = self.admin.clone();
                self.listeners
                    .open(bound, &Handle::current(), move |accepted| {
                        if let Ok(client) = accepted.into_client() {
                            spawn_local(admin.clone().serve(client));
                        }
                    });
            } else if bound.spec.name == CONTROL_LISTENER {
                open_control(
                    &mut self.listeners,
                    bound,
                    &self.control,
                    Via::ControlSocket,
                );
            } else {
                let workers = self.workers.clone();
                let runtime = self.workers.accepting_runtime();
                (self.listeners).open(bound, runtime, move |accepted| workers.assign(accepted));
            }
        }
        self.listeners.order_as(&bound);
    }

    /// A second SIGTERM or Ctrl-C cuts it short. Reloads go on, so that revocations still arrive.
    async fn drain(&mut self, delay: Duration, drain_timeout: Duration, mut signals: Signals) {
        let workers = self.workers.clone();
        info!(open = workers.open_connections(), "draining");
        let drained = async {
            Phase::DrainDelay.begin();
            self.reload_until(sleep(delay), &mut signals.hangup).await;
            let stay_open = [admin::NAME, CONTROL_LISTENER];
            (self
                .listeners
                .close(|it| !stay_open.contains(&&*it.spec.name)))
            .await;
            Phase::Draining.begin();
            let closed = timeout(drain_timeout, all_closed(&workers));
            self.reload_until(closed, &mut signals.hangup).await;
        };
        tokio::select! {
            () = drained => {}
            _ = signals.terminate.recv() => {}
            _ = signals.interrupt.recv() => {}
        }
        let cut = workers.open_connections();
        Phase::Stopping.begin();
        let _ = timeout(Duration::from_secs(1), all_closed(&workers)).await;
        info!(cut, "stopped");
    }

    async fn next_reload(&self, hangup: &mut Signal) -> Reload {
        tokio::select! {
            _ = hangup.recv() => Reload::NOW,
            () = self.server.reload_due() => Reload::NOW,
            due = until_due(&self.certs, self.process.config.as_deref()) => due,
        }
    }

    async fn reload_until(&mut self, end: impl Future, hangup: &mut Signal) {
        let mut end = std::pin::pin!(end);
        loop {
            tokio::select! {
                _ = &mut end => return,
                due = self.next_reload(hangup) => self.reload(due).await,
            }
        }
    }
}

fn restart_only(args: &ProcessArgs) -> impl PartialEq {
    (args.threads, args.log_level, &args.statsd)
}

async fn all_closed(workers: &Workers) {
    while workers.open_connections() > 0 {
        sleep(Duration::from_millis(10)).await;
    }
}

/// Does nothing outside systemd.
fn notify(states: &[NotifyState]) {
    if let Err(fault) = sd_notify::notify(states) {
        warn!("cannot notify systemd: {fault}");
    }
}
