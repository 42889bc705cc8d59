//! Loads one whole configuration, and notices when it is due to be loaded again.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use certs::{CertLoader, Files, Stamps, stamp};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;
use transport::net::Address;

use crate::acceptor::Acceptor;
use crate::client::{CONTROL_LISTENER, ListenerSpec};
use crate::control::handover_path;
use crate::process_args::ProcessArgs;
use crate::server::Server;
use crate::settings::{Flags, Loader};
use crate::telemetry::log;
use crate::{admin, change};

/// Files are loaded once they have changed and then stayed the same for this long, so that a
/// half-written one is not taken for the whole.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// While nothing changes, the next poll waits this many times as long as the last one took. The
/// 20,000 files of 10,000 routes then take 1% of a core.
const IDLE_POLL_FACTOR: u32 = 100;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a file that keeps changing may delay the others.
const MAX_UNSETTLED_POLLS: u32 = 3;
/// Linux gives out none higher.
const MAX_PID: u32 = 1 << 22;

pub(super) struct Loaded<S: Server> {
    pub(super) process: ProcessArgs,
    pub(super) admin: Option<Acceptor>,
    /// The admin endpoint's and the control socket are among them.
    pub(super) listeners: Vec<ListenerSpec>,
    pub(super) config: S::Config,
}

pub(super) fn load<S: Server>(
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
    loader.check_environment::<S::Args>()?;
    if let Some(path) = &process.ticket_keys {
        loader.read_ticket_keys(path)?;
    }
    let config = S::load(loader.parse(&[])?, loader, running)?;
    let admin = admin::load_acceptor(&process, loader)?;
    log_warnings(certs);

    let mut listeners = S::listeners(&config);
    ensure!(
        listeners
            .iter()
            .all(|listener| ![admin::NAME, CONTROL_LISTENER].contains(&&*listener.name)),
        "no listener may be named {:?} or {CONTROL_LISTENER:?}",
        admin::NAME
    );
    listeners.extend(admin::listener(&process));
    if let Some(path) = &process.control {
        let longest = handover_path(path, MAX_PID);
        ensure!(
            Address::socket_path(&longest.to_string_lossy()).is_ok(),
            "--control {} is too long; give a path of at most 99 bytes",
            path.display()
        );
        listeners.push(ListenerSpec::new(
            CONTROL_LISTENER,
            Address::Unix(path.clone()),
        ));
    }
    for (at, listener) in listeners.iter().enumerate() {
        for earlier in &listeners[..at] {
            let names = [&earlier.name, &listener.name];
            ensure!(
                !earlier.is_same_socket(listener),
                "the listeners {names:?} both use {}",
                listener.address
            );
            ensure!(
                earlier.name != listener.name,
                "two listeners are named {:?}",
                listener.name
            );
        }
    }
    Ok(Loaded {
        process,
        admin,
        listeners,
        config,
    })
}

/// Puts the current CAs and CRLs into force. No fault in the rest of a load can undo that.
pub(super) fn refresh_trust(certs: &mut CertLoader, files: Files) {
    certs.reload_trust_with(files);
    change::announce();
    log_warnings(certs);
}

fn log_warnings(certs: &mut CertLoader) {
    for warning in std::mem::take(&mut certs.warnings) {
        tracing::warn!("{warning}");
    }
}

pub(super) struct Reload {
    pub(super) scope: ReloadScope,
    /// The stamps one poll earlier. A certificate, key or CA file that has changed since keeps its
    /// last good contents. Without them, every file is taken as it is.
    pub(super) polled: Option<Stamps>,
}

impl Reload {
    pub(super) const NOW: Self = Self {
        scope: ReloadScope::Everything,
        polled: None,
    };
}

pub(super) enum ReloadScope {
    Everything,
    /// A file keeps changing: the settings file, or the only one that has changed.
    TrustOnly,
}

/// Waits until the files of the last load have changed, or a date in one of them has passed.
pub(super) async fn until_due(certs: &CertLoader, settings: Option<&Path>) -> Reload {
    let files = &certs.files;
    let mut previous: Option<Stamps> = None;
    let mut unsettled_polls = 0;
    let mut interval = POLL_INTERVAL;
    loop {
        let settings_before = settings.map(stamp);
        sleep(interval).await;
        let began = thread_cpu_time();
        let now = files.stamps_now();
        interval = match now == *files.stamps_when_read() {
            true => (thread_cpu_time() - began) * IDLE_POLL_FACTOR,
            false => Duration::ZERO,
        }
        .clamp(POLL_INTERVAL, MAX_POLL_INTERVAL);
        if previous.as_ref() != Some(&now) {
            unsettled_polls += 1;
        } else if now != *files.stamps_when_read() || files.is_reload_due() {
            return Reload {
                scope: ReloadScope::Everything,
                polled: previous,
            };
        } else {
            unsettled_polls = 0;
        }
        if unsettled_polls > MAX_UNSETTLED_POLLS {
            // Half a settings file may still parse. Other files fall back to their last good contents.
            let has_change =
                (previous.as_ref()).is_some_and(|it| files.has_settled_change(it, &now));
            let scope = match settings.map(stamp) == settings_before
                && (has_change || files.is_reload_due())
            {
                true => ReloadScope::Everything,
                false => ReloadScope::TrustOnly,
            };
            return Reload {
                scope,
                polled: previous,
            };
        }
        previous = Some(now);
    }
}

fn thread_cpu_time() -> Duration {
    (clock_gettime(ClockId::ThreadCPUTime).try_into()).unwrap_or_default()
}
