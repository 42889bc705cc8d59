//! Answers the control socket. It runs on the main thread, and a worker only describes its own
//! connections, a few at a time.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use socket2::Socket;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{debug, info};

use super::connections::select;
use super::protocol::{Answer, Connection, Reply, Request, Selector, TargetState};
use crate::reporter::Reporter;
use crate::server::Server;
use crate::telemetry::hops::Hop;
use crate::{change, drained, live};

const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// For a client to send its request, and again to take the reply.
const IO_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TARGETS_IN_ERROR: usize = 20;

pub(crate) struct Control<S> {
    reporter: Arc<Reporter<S>>,
    /// Set from when a successor is started, unless it fails. It has the list of drained targets
    /// as it was then, so a later change must reach it directly.
    pub(crate) is_replacing: AtomicBool,
    predecessor: Option<u32>,
    permits: Semaphore,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    ControlSocket,
    /// The socket that this process alone answers on, once it is being replaced.
    HandoverSocket,
}

/// Who sent a request, for the log.
#[derive(Clone, Copy)]
struct Caller {
    uid: u32,
    pid: Option<i32>,
}

impl<S: Server> Control<S> {
    pub(crate) fn new(reporter: Arc<Reporter<S>>, predecessor: Option<u32>) -> Self {
        Self {
            reporter,
            is_replacing: AtomicBool::new(false),
            predecessor,
            permits: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, socket: Socket, via: Via) {
        if let Err(error) = self.exchange(socket, via).await {
            debug!("a connection to the control socket failed: {error:#}");
        }
    }

    async fn exchange(&self, socket: Socket, via: Via) -> Result<()> {
        let _permit = self.permits.try_acquire()?;
        let mut stream = UnixStream::from_std(OwnedFd::from(socket).into())?;
        let credentials = stream.peer_cred()?;
        let caller = Caller {
            uid: credentials.uid(),
            pid: credentials.pid(),
        };
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
        timeout(IO_TIMEOUT, reader.read_until(b'\n', &mut line)).await??;
        let answer = match serde_json::from_slice(&line) {
            _ if via == Via::ControlSocket && self.is_replacing.load(SeqCst) => Answer::Replacing,
            Ok(request) => self.answer(request, caller).await?,
            Err(_) => Answer::Error(format!(
                "the server does not know this request; use `everyhop ctl` of version {}",
                env!("CARGO_PKG_VERSION")
            )),
        };
        let reply = Reply {
            pid: std::process::id(),
            predecessor: (self.predecessor)
                .filter(|pid| *pid == std::os::unix::process::parent_id()),
            answer,
        };
        let mut json = spawn_blocking(move || serde_json::to_vec(&reply)).await??;
        json.push(b'\n');
        Ok(timeout(IO_TIMEOUT, stream.write_all(&json)).await??)
    }

    async fn answer(&self, request: Request, caller: Caller) -> Result<Answer> {
        let Caller { uid, pid } = caller;
        let log = |action: &str, subject: Option<&str>| {
            info!(
                action,
                subject,
                caller_uid = uid,
                caller_pid = pid,
                "control"
            );
        };
        Ok(match request {
            Request::Status => {
                log("status", None);
                Answer::Status(self.reporter.status().into())
            }
            Request::Connections(selector) => {
                log("connections", selector.text());
                Answer::Connections(without_serials(
                    selected(live::describe().await, selector).await?,
                ))
            }
            Request::Kill(selector) => {
                log("kill", selector.text());
                let found = selected(live::describe().await, selector).await?;
                let killed = live::kill(found.iter().map(|(serial, _)| *serial).collect()).await;
                Answer::Connections(without_serials(selected(killed, Selector::All).await?))
            }
            Request::Drain(target) => {
                log("drain", Some(&target));
                self.change_drained(&target, |names, _| _ = names.insert(target.clone()))
            }
            Request::Resume(target) => {
                log("resume", Some(&target));
                match drained::names_of(&target).first() {
                    Some(name) => Answer::Error(format!(
                        "{target} is drained as part of {name}; resume that"
                    )),
                    None => self.change_drained(&target, |names, hops| {
                        // A name resumes each of its addresses.
                        names.retain(|name| {
                            *name != target && hops.iter().all(|hop| hop.address != *name)
                        });
                    }),
                }
            }
            Request::Target(target) => Answer::Target(self.state_of(&target)),
        })
    }

    /// `edit` gets the list of drained targets, and the hops that `target` stands for.
    fn change_drained(
        &self,
        target: &str,
        edit: impl FnOnce(&mut BTreeSet<String>, &[Hop]),
    ) -> Answer {
        let hops = self.hops_of(target);
        if hops.is_empty() && !drained::contains(target) {
            return Answer::Error(self.describe_unknown(target));
        }
        edit(&mut drained::names(), &hops);
        self.reporter.server.apply_drained();
        change::announce();
        Answer::Target(self.state_of(target))
    }

    fn state_of(&self, target: &str) -> TargetState {
        let hops = self.hops_of(target);
        let addresses = BTreeSet::from_iter(hops.iter().map(|hop| hop.address.clone()));
        TargetState {
            target: target.to_owned(),
            addresses: addresses.into_iter().collect(),
            drained: drained::contains(target),
            open_connections: hops.iter().flat_map(|hop| hop.open_connections).sum(),
        }
    }

    fn hops_of(&self, target: &str) -> Vec<Hop> {
        let mut hops = self.reporter.targets();
        hops.retain(|hop| {
            hop.target
                .as_ref()
                .is_some_and(|it| it == target || hop.address == target)
                || drained::names_of(&hop.address)
                    .iter()
                    .any(|it| it == target)
        });
        hops
    }

    fn describe_unknown(&self, target: &str) -> String {
        let hops = self.reporter.targets();
        let names = hops
            .iter()
            .flat_map(|hop| Some([hop.target.as_deref()?, &hop.address]));
        let known = BTreeSet::from_iter(names.flatten());
        let shown = Vec::from_iter(known.into_iter().take(MAX_TARGETS_IN_ERROR)).join(", ");
        match shown.is_empty() {
            true => format!(
                "this {} has no targets; drain it at its proxy, or send it SIGTERM",
                S::ROLE
            ),
            false => {
                format!("there is no target {target:?}; give one that `ctl status` lists: {shown}")
            }
        }
    }
}

/// Parsing thousands of certificates must not delay health checks.
async fn selected(
    described: Vec<(u64, live::Description)>,
    selector: Selector,
) -> Result<Vec<(u64, Connection)>> {
    Ok(spawn_blocking(move || select(&described, &selector)).await?)
}

fn without_serials<T>(connections: Vec<(u64, T)>) -> Vec<T> {
    connections.into_iter().map(|(_, it)| it).collect()
}

impl Selector {
    fn text(&self) -> Option<&str> {
        match self {
            Self::All => None,
            Self::Id(text) | Self::Client(text) => Some(text),
        }
    }
}
