//! A worker's one connection to one node, and the task that keeps it up.

use std::cell::{Cell, RefCell, RefMut};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use everyhop_redis::{Address, CONNECT_TIMEOUT, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Deployment;
use super::session::Session;
use super::setup::greet;
use crate::metrics::NodeMetrics;
use crate::store::Fault;

pub const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const SHORTEST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
const READ_BYTES: usize = 128 << 10;
/// A flush is put off while requests keep coming, but only this many times.
const MOST_LOOKS: usize = 4;

/// Dropping it closes the connection.
pub struct Link {
    state: Rc<State>,
    task: AbortHandle,
}

struct State {
    address: Address,
    deployment: Arc<Deployment>,
    metrics: NodeMetrics,
    session: RefCell<Option<Session>>,
    /// Wakes the task to flush or, while the link is down, to dial again.
    wanted: Notify,
    outage: RefCell<Outage>,
    heard_at: Cell<Instant>,
    probe_sent_at: Cell<Option<Instant>>,
    /// The round trips of the latest probes, newest first.
    round_trips: Cell<[Duration; 5]>,
    /// The best of all on this connection, which is what the network alone takes.
    shortest_trip: Cell<Duration>,
}

struct Outage {
    began: Instant,
    /// When the latest attempt that failed was started.
    tried_at: Option<Instant>,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
#[error("it did not answer within {0:?}")]
struct Silent(Duration);

impl Link {
    pub fn open(address: Address, deployment: Arc<Deployment>) -> Self {
        let now = Instant::now();
        let state = Rc::new(State {
            metrics: NodeMetrics::of(&address),
            address,
            deployment,
            session: RefCell::new(None),
            wanted: Notify::new(),
            outage: RefCell::new(Outage {
                began: now,
                tried_at: None,
                fault: Fault::Timeout,
            }),
            heard_at: Cell::new(now),
            probe_sent_at: Cell::new(None),
            round_trips: Cell::new([Duration::MAX; 5]),
            shortest_trip: Cell::new(Duration::MAX),
        });
        Self {
            task: tokio::task::spawn_local(state.clone().keep_up()).abort_handle(),
            state,
        }
    }

    /// The session, if the link is up. The flush that this schedules runs after the other requests
    /// that are ready, so they share it.
    #[inline]
    pub fn session(&self) -> Option<RefMut<'_, Session>> {
        let session = RefMut::filter_map(self.state.session.borrow_mut(), Option::as_mut).ok();
        if !session.as_ref().is_some_and(|session| session.has_output()) {
            self.state.wanted.notify_one();
        }
        session
    }

    /// Whether it is up, and to a replica if it has to be.
    pub fn is_up(&self, as_replica: bool) -> bool {
        self.state
            .session
            .borrow()
            .as_ref()
            .is_some_and(|session| !as_replica || session.node().is_replica)
    }

    /// The best of the latest probes, which leaves out time spent behind other commands.
    pub fn round_trip(&self) -> Duration {
        self.state
            .round_trips
            .get()
            .into_iter()
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// What a request that has waited `since` then is told if this link stays down, and whether to
    /// tell it now. A fresh outage may be a failover, so it gets the whole timeout to end. In an
    /// old one, a request waits for one more attempt.
    pub fn outage(&self, since: Instant) -> (Fault, bool) {
        let outage = self.state.outage.borrow();
        let is_final = outage
            .tried_at
            .is_some_and(|at| at >= since && at >= outage.began + self.state.deployment.timeout);
        (outage.fault.clone(), is_final)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
        self.state.hang_up();
    }
}

impl State {
    async fn keep_up(self: Rc<Self>) {
        let (mut backoff, mut logged) = (SHORTEST_BACKOFF, String::new());
        loop {
            let tried_at = Instant::now();
            let (error, was_up) = match self.connect().await {
                Ok(socket) => {
                    if !std::mem::take(&mut logged).is_empty() {
                        tracing::info!(node = %self.address, "Redis is back");
                    }
                    (self.converse(socket).await, true)
                }
                Err(error) => (error, false),
            };
            self.hang_up();
            self.metrics.failures.inc();
            self.deployment.doubt_topology();
            let fault = if error.is::<Silent>() {
                Fault::Timeout
            } else {
                Fault::Unavailable
            };
            let began = if was_up {
                Instant::now()
            } else {
                self.outage.borrow().began
            };
            self.outage.replace(Outage {
                began,
                tried_at: Some(tried_at),
                fault,
            });

            // A node that discovery rules out meanwhile, such as a seed that is a replica, is no news.
            tokio::time::sleep_until((tried_at + SHORTEST_BACKOFF).into()).await;
            let error = format!("{error:#}");
            if error != logged {
                tracing::warn!(node = %self.address, error, "cannot read from Redis; reconnecting");
                logged = error;
            }
            backoff = if was_up {
                SHORTEST_BACKOFF
            } else {
                (backoff * 2).min(LONGEST_BACKOFF)
            };
            _ = timeout(backoff - SHORTEST_BACKOFF, self.wanted.notified()).await;
        }
    }

    async fn connect(&self) -> Result<Box<dyn Socket>> {
        let dialer = &self.deployment.dialer;
        let connecting = async {
            let mut socket = dialer.dial(&self.address).await?;
            let greeted = greet(&mut *socket, &self.address, &self.deployment).await;
            let session = greeted.map_err(|error| dialer.explain(&self.address, &error))?;
            // A Cluster has answered only once it has given a slot map.
            if !session.node().is_cluster {
                self.deployment.mark_answered();
            }
            self.session.replace(Some(session));
            self.metrics.connections.inc();
            Ok(socket)
        };
        let limit = CONNECT_TIMEOUT.max(self.deployment.timeout);
        timeout(limit, connecting)
            .await
            .map_err(|_| Silent(limit))?
    }

    fn hang_up(&self) {
        if self.session.take().is_some() {
            self.metrics.connections.dec();
        }
        self.probe_sent_at.set(None);
        self.round_trips.set([Duration::MAX; 5]);
        self.shortest_trip.set(Duration::MAX);
    }

    async fn converse(&self, socket: Box<dyn Socket>) -> anyhow::Error {
        let (reader, writer) = tokio::io::split(socket);
        // Reading comes first, so that a pause of this process is not taken for the node's silence.
        let Err(error) = tokio::select! {
            biased;
            ended = self.receive(reader) => ended,
            ended = self.probe() => ended,
            ended = self.send(writer) => ended,
        };
        error
    }

    async fn send(&self, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible> {
        let mut bytes = Vec::new();
        loop {
            self.wanted.notified().await;
            if self.session()?.can_flush_later(self.shortest_trip.get()) {
                continue;
            }
            // A look at the sockets, without waiting, lets requests that have just come share this.
            for _ in 0..MOST_LOOKS {
                let backlog = self.session()?.backlog();
                tokio::task::yield_now().await;
                if self.session()?.backlog() <= backlog {
                    break;
                }
            }
            let commands = self.session()?.flush(&mut bytes, Instant::now());
            self.metrics.commands.inc_by(commands as u64);
            writer.write_all(&bytes).await?;
            writer.flush().await?;
            bytes.clear();
            bytes.shrink_to(1 << 20);
        }
    }

    async fn receive(&self, mut reader: impl AsyncRead + Unpin) -> Result<Infallible> {
        let mut input = Vec::with_capacity(READ_BYTES);
        let mut unbroken = 0;
        loop {
            input.reserve(READ_BYTES / 2);
            let read = reader.read_buf(&mut input).await?;
            ensure!(read > 0, "it closed the connection");
            let now = Instant::now();
            self.heard_at.set(now);
            let (used, news) = self.session()?.receive(&input, now)?;
            input.drain(..used);
            if input.is_empty() {
                input.shrink_to(READ_BYTES);
            }
            // A flush that was put off may be due now.
            if self.session()?.has_output() {
                self.wanted.notify_one();
            }
            if news.errors > 0 {
                self.metrics.errors.inc_by(news.errors);
            }
            if news.topology_is_suspect {
                self.deployment.doubt_topology();
            }
            if news.probe_came_back {
                self.note_round_trip(now);
            }
            // Requests send what has landed before more is read, which keeps it in the CPU's cache.
            unbroken = if read < 16 << 10 { 0 } else { unbroken + read };
            if unbroken >= READ_BYTES {
                unbroken = 0;
                tokio::task::yield_now().await;
            }
        }
    }

    /// A node that is slow keeps its connection, and only one that is silent loses it.
    async fn probe(&self) -> Result<Infallible> {
        let limit = self.deployment.timeout;
        loop {
            let now = Instant::now();
            self.session()?.sweep(now);
            match self.probe_sent_at.get() {
                Some(sent_at) => ensure!(
                    now < sent_at.max(self.heard_at.get()) + limit,
                    Silent(limit)
                ),
                None => {
                    self.session()?.probe();
                    self.probe_sent_at.set(Some(Instant::now()));
                    self.wanted.notify_one();
                }
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    fn note_round_trip(&self, now: Instant) {
        if let Some(sent_at) = self.probe_sent_at.take() {
            let mut round_trips = self.round_trips.get();
            round_trips.rotate_right(1);
            round_trips[0] = now - sent_at;
            self.round_trips.set(round_trips);
            self.shortest_trip.update(|best| best.min(round_trips[0]));
            self.metrics.round_trip.set(round_trips[0].as_secs_f64());
        }
    }

    fn session(&self) -> Result<RefMut<'_, Session>> {
        RefMut::filter_map(self.session.borrow_mut(), Option::as_mut)
            .map_err(|_| anyhow!("the link was closed"))
    }
}
