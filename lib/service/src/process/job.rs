//! For a command that is not a server: a server's sources of settings, and its admin endpoint.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use certs::CertLoader;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use tokio::runtime::Handle;
use tokio::task::spawn_local;

use super::listeners::Listeners;
use super::load::{refresh_trust, until_due};
use super::workers;
use crate::acceptor::Acceptor;
use crate::admin::{self, Admin};
use crate::client::{Client, ListenerSpec};
use crate::process_args::ProcessArgs;
use crate::reporter::Reporter;
use crate::server::Server;
use crate::settings::{Flags, Loader};
use crate::telemetry::hops::Hop;
use crate::telemetry::{log, metrics};

/// `--config` and `--log-level`.
pub type ConfigArgs = SomeProcessArgs<false>;
/// `--admin` and the flags that secure it.
pub type AdminArgs = SomeProcessArgs<true>;

/// Declares some flags of [`ProcessArgs`]. The [`Job`] reads their values.
pub struct SomeProcessArgs<const IS_ADMIN: bool>;

/// What the admin endpoint says of a job.
pub trait Status: Send + Sync + 'static {
    const ROLE: &'static str;

    fn is_ready(&self) -> bool;
    fn hops(&self) -> Vec<Hop>;
}

pub struct Job<T> {
    flags: Flags<T>,
    role: &'static str,
    certs: CertLoader,
    admin: Option<Acceptor>,
}

/// Runs a job's work on this thread, where `spawn_local` works too.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = workers::local_runtime()?;
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

impl<T: Args + 'static> Job<T> {
    /// Takes each flag from the command line, the environment or `--config`, and starts the log.
    pub fn load(flags: Flags<T>, role: &'static str) -> Result<(Self, T)> {
        let mut job = Self {
            flags,
            role,
            certs: CertLoader::default(),
            admin: None,
        };
        let loader = job.loader()?;
        let settings = loader.parse(&[])?;
        log::init_at(loader.parse::<ProcessArgs>(&[])?.log_level);
        Ok((job, settings))
    }

    /// Whether a flag is on the command line. The environment may be shared with a server.
    pub fn was_typed(&self, flag: &str) -> bool {
        self.flags.has(flag)
    }

    /// Validates `--admin`, if it is set, and reads its files.
    pub fn load_admin(&mut self) -> Result<()> {
        let mut loader = self.loader()?;
        let acceptor = admin::load_acceptor(&loader.parse(&[])?, &mut loader)?;
        self.admin = acceptor;
        let faults = Vec::from_iter(std::mem::take(&mut self.certs.faults));
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        self.certs.commit();
        Ok(())
    }

    /// Serves what [`Self::load_admin`] found, and takes up its files again when they change.
    pub fn start_admin<S: Status>(mut self, status: Arc<S>) -> Result<()> {
        let Some(acceptor) = self.admin.take() else {
            return Ok(());
        };
        metrics::start(self.role);
        let mut listeners = Listeners::default();
        let bound = listeners.bind(std::slice::from_ref(&acceptor.spec), Vec::new())?;
        let reporter = Arc::new(Reporter::new(Arc::new(AsServer(status))));
        let admin = Arc::new(Admin::new(reporter.clone()));
        admin.acceptor.store(Some(acceptor.into()));
        for bound in bound {
            let admin = admin.clone();
            listeners.open(bound, &Handle::current(), move |accepted| {
                if let Ok(client) = accepted.into_client() {
                    spawn_local(admin.clone().serve(client));
                }
            });
        }
        spawn_local(async move {
            let _open = listeners;
            loop {
                reporter.set_expiries(self.certs.files.expiries());
                let due = until_due(&self.certs, None).await;
                let files = self.certs.files.for_next_load(due.polled);
                refresh_trust(&mut self.certs, files);
                let result = self.load_admin();
                metrics::LAST_RELOAD_OK.set(result.is_ok().into());
                if let Err(error) = result {
                    tracing::error!("cannot reload the admin endpoint: {error:#}");
                }
                if let Some(acceptor) = self.admin.take() {
                    admin.acceptor.store(Some(acceptor.into()));
                }
            }
        });
        Ok(())
    }

    fn loader(&mut self) -> Result<Loader<'_>> {
        let mut loader = Loader::new(&self.flags, self.role, &mut self.certs)?;
        if let Some(path) = loader.parse::<ProcessArgs>(&[])?.config {
            loader.read_file(&path)?;
            loader.file().check_keys::<T>(&[])?;
        }
        Ok(loader)
    }
}

impl<const IS_ADMIN: bool> Args for SomeProcessArgs<IS_ADMIN> {
    fn augment_args(command: Command) -> Command {
        let all = ProcessArgs::augment_args(Command::new(""));
        let wanted = all.get_arguments().filter(|arg| match arg.get_long() {
            Some("config" | "log-level") => !IS_ADMIN,
            Some("allow-plaintext-telemetry") => IS_ADMIN,
            flag => IS_ADMIN && flag.is_some_and(|flag| flag.starts_with("admin")),
        });
        command.args(wanted.cloned())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const IS_ADMIN: bool> FromArgMatches for SomeProcessArgs<IS_ADMIN> {
    fn from_arg_matches(_: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

/// A server with no listeners, of which the admin endpoint asks only the [`Status`].
struct AsServer<S>(Arc<S>);

impl<S: Status> Server for AsServer<S> {
    const ROLE: &'static str = S::ROLE;

    type Args = ProcessArgs;
    type Config = Self;
    type Worker = ();

    fn load(_: ProcessArgs, _: &mut Loader, _: Option<&Self>) -> Result<Self> {
        bail!("a job is not loaded as a server")
    }

    fn listeners(_: &Self) -> Vec<ListenerSpec> {
        Vec::new()
    }

    async fn start(config: Self) -> Self {
        config
    }

    async fn reload(&self, _: Self) {}

    fn worker(self: Arc<Self>) {}

    async fn serve((): &(), _: &mut Client) {}

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn hops(&self) -> Vec<Hop> {
        self.0.hops()
    }
}
