//! A connection to one Redis node, and the task that does its I/O and reconnects it.

use std::cell::{Cell, RefCell, RefMut};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use everyhop_redis::{Address, CONNECT_TIMEOUT, Scanner, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, sleep_until, timeout};

use super::deployment::Deployment;
use super::link::{NodeInfo, ReplyHandler};
use crate::metrics::NodeMetrics;
use crate::store::error::StoreError;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
const READ_BYTES: usize = 128 << 10;
const MAX_YIELDS_BEFORE_FLUSH: usize = 4;

/// Makes a socket that has just logged in ready for its purpose.
pub trait SetUp: 'static {
    type ReplyHandler: ReplyHandler;
    /// Whether requests depend on it, so that it counts toward readiness and the metrics.
    const SERVES_REQUESTS: bool;

    /// `wake` has the connection's task call [`ReplyHandler::on_wake`], and flush.
    async fn set_up(
        &self,
        socket: &mut dyn Socket,
        address: &Address,
        deployment: &Arc<Deployment>,
        wake: &Arc<Notify>,
    ) -> Result<Self::ReplyHandler>;
}

/// Dropping it stops the task and closes the socket.
pub struct NodeConnection<S: SetUp> {
    shared: Rc<Shared<S>>,
    task: AbortHandle,
}

/// Shared by the task and its owner, on one thread.
struct Shared<S: SetUp> {
    set_up: S,
    address: Address,
    deployment: Arc<Deployment>,
    metrics: Arc<NodeMetrics>,
    /// `None` while the connection is down.
    handler: RefCell<Option<S::ReplyHandler>>,
    /// Wakes the task to flush or, while the connection is down, to dial again.
    wake: Arc<Notify>,
    down_since: Cell<Instant>,
    last_failed_attempt_at: Cell<Option<Instant>>,
    outage_error: RefCell<StoreError>,
    last_read_at: Cell<Instant>,
    heartbeat_sent_at: Cell<Option<Instant>>,
    /// The round trips of the latest heartbeats, newest first.
    round_trips: Cell<[Duration; 5]>,
}

#[derive(Debug, thiserror::Error)]
#[error("it did not answer within {0:?}")]
struct TimedOut(Duration);

impl<S: SetUp> NodeConnection<S> {
    pub fn open(set_up: S, address: Address, deployment: Arc<Deployment>) -> Self {
        let now = Instant::now();
        let shared = Rc::new(Shared {
            metrics: NodeMetrics::shared(&address),
            set_up,
            address,
            deployment,
            handler: RefCell::new(None),
            wake: Arc::default(),
            down_since: Cell::new(now),
            last_failed_attempt_at: Cell::new(None),
            outage_error: RefCell::new(StoreError::Timeout),
            last_read_at: Cell::new(now),
            heartbeat_sent_at: Cell::new(None),
            round_trips: Cell::new([Duration::MAX; 5]),
        });
        Self {
            task: spawn_local(shared.clone().run()).abort_handle(),
            shared,
        }
    }

    /// `None` while the connection is down, which then dials again without waiting out its backoff.
    #[inline]
    pub fn handler_or_redial(&self) -> Option<RefMut<'_, S::ReplyHandler>> {
        let handler = RefMut::filter_map(self.shared.handler.borrow_mut(), Option::as_mut).ok();
        if handler.is_none() {
            self.shared.wake.notify_one();
        }
        handler
    }

    pub fn is_up(&self) -> bool {
        self.shared.handler.borrow().is_some()
    }

    /// Whether it is up, and `test` holds for its node.
    pub fn is_up_and(&self, test: impl FnOnce(&NodeInfo) -> bool) -> bool {
        let mut handler = self.shared.handler.borrow_mut();
        handler.as_mut().is_some_and(|it| test(&it.link().node))
    }

    pub fn has_been_down_for(&self, time: Duration) -> bool {
        !self.is_up() && self.shared.down_since.get().elapsed() >= time
    }

    /// The shortest of the latest heartbeats, which leaves out time spent behind other commands.
    pub fn round_trip(&self) -> Duration {
        let round_trips = self.shared.round_trips.get();
        round_trips.into_iter().fold(Duration::MAX, Duration::min)
    }

    /// The error for a request that gives up while the connection is down.
    pub fn outage_error(&self) -> StoreError {
        self.shared.outage_error.borrow().clone()
    }

    /// Whether a request should give up before its timeout. A new outage may be a failover, so
    /// requests wait. Once it is older than the timeout, each waits for only one more attempt.
    pub fn should_fail_fast(&self, waiting_since: Instant) -> bool {
        let shared = &self.shared;
        let earliest = waiting_since.max(shared.down_since.get() + shared.deployment.timeout);
        shared.last_failed_attempt_at.get() >= Some(earliest)
    }
}

impl<S: SetUp> Drop for NodeConnection<S> {
    fn drop(&mut self) {
        self.task.abort();
        self.shared.disconnect();
    }
}

impl<S: SetUp> Shared<S> {
    /// The connection's task.
    async fn run(self: Rc<Self>) {
        let mut backoff = MIN_BACKOFF;
        let mut logged_error = None;
        loop {
            let attempt_at = Instant::now();
            let error = match self.connect().await {
                Ok(socket) => {
                    if logged_error.take().is_some() {
                        tracing::info!(node = %self.address, "Redis is back");
                    }
                    let error = self.serve(socket).await;
                    self.disconnect();
                    self.down_since.set(Instant::now());
                    backoff = MIN_BACKOFF;
                    error
                }
                Err(error) => {
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                    error
                }
            };
            self.record_failure(&error, attempt_at);

            // The warning waits, because discovery may drop this node meanwhile, as it does a seed
            // that is a replica.
            sleep_until((attempt_at + MIN_BACKOFF).into()).await;
            let error = format!("{error:#}");
            if logged_error.as_ref() != Some(&error) {
                tracing::warn!(node = %self.address, error, "cannot read from Redis; reconnecting");
                logged_error = Some(error);
            }
            _ = timeout(backoff - MIN_BACKOFF, self.wake.notified()).await;
        }
    }

    async fn connect(&self) -> Result<Box<dyn Socket>> {
        let dialer = &self.deployment.dialer;
        let connecting = async {
            let mut socket = dialer.dial(&self.address).await?;
            let set_up =
                (self.set_up).set_up(&mut *socket, &self.address, &self.deployment, &self.wake);
            let mut handler =
                (set_up.await).map_err(|error| dialer.record_failure(&self.address, &error))?;
            self.last_read_at.set(Instant::now());
            if S::SERVES_REQUESTS {
                self.deployment.record_reply(self.last_read_at.get());
                // A Cluster has answered only once it has given a slot map.
                if !handler.link().node.is_cluster {
                    self.deployment.mark_answered();
                }
                self.deployment.on_connected(&self.address);
                self.metrics.connections.inc();
                tracing::debug!(node = %self.address, "connected to Redis");
            }
            self.handler.replace(Some(handler));
            Ok(socket)
        };
        let limit = CONNECT_TIMEOUT.max(self.deployment.timeout);
        timeout(limit, connecting)
            .await
            .map_err(|_| TimedOut(limit))?
    }

    fn disconnect(&self) {
        if self.handler.take().is_some() && S::SERVES_REQUESTS {
            self.deployment.on_disconnected(&self.address);
            self.metrics.connections.dec();
        }
        self.heartbeat_sent_at.set(None);
        self.round_trips.set([Duration::MAX; 5]);
    }

    fn record_failure(&self, error: &anyhow::Error, attempt_at: Instant) {
        self.metrics.failures.inc();
        self.deployment.request_topology_refresh();
        self.last_failed_attempt_at.set(Some(attempt_at));
        *self.outage_error.borrow_mut() = match error.downcast_ref() {
            Some(TimedOut(_)) => StoreError::Timeout,
            None => StoreError::Unavailable,
        };
    }

    /// Runs until the connection fails.
    async fn serve(&self, socket: Box<dyn Socket>) -> anyhow::Error {
        let (reader, writer) = tokio::io::split(socket);
        // Reading comes first, so that a pause of this process does not look like a silent node.
        let Err(error) = tokio::select! {
            biased;
            ended = self.read_loop(reader) => ended,
            ended = self.heartbeat_loop() => ended,
            ended = self.write_loop(writer) => ended,
        };
        error
    }

    async fn write_loop(&self, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible> {
        let mut bytes = Vec::new();
        loop {
            self.wake.notified().await;
            // Each yield polls the sockets without sleeping, so requests that have just arrived
            // share this flush. It adds 9% to capacity on requests for 10 cached SKUs, and 8% on
            // requests for one uncached SKU.
            let mut queued = 0;
            for _ in 0..MAX_YIELDS_BEFORE_FLUSH {
                let before = std::mem::replace(&mut queued, self.handler()?.on_wake());
                if queued <= before {
                    break;
                }
                yield_now().await;
            }
            let commands = self.handler()?.flush(&mut bytes, Instant::now());
            if commands == 0 {
                continue;
            }
            self.metrics.commands.inc_by(commands as u64);
            writer.write_all(&bytes).await?;
            writer.flush().await?;
            bytes.clear();
            bytes.shrink_to(1 << 20);
        }
    }

    async fn read_loop(&self, mut reader: impl AsyncRead + Unpin) -> Result<Infallible> {
        let mut read_buf = Vec::with_capacity(READ_BYTES);
        let mut scanner = Scanner::default();
        loop {
            read_buf.reserve(READ_BYTES / 2);
            let read = reader.read_buf(&mut read_buf).await?;
            ensure!(read > 0, "it closed the connection");
            let now = Instant::now();
            self.last_read_at.set(now);
            let used = self.handler()?.receive(&mut scanner, &read_buf, now)?;
            let events = std::mem::take(&mut self.handler()?.link().events);
            if self.handler()?.has_backlog() {
                self.wake.notify_one();
            }
            read_buf.drain(..used);
            if read_buf.is_empty() {
                read_buf.shrink_to(READ_BYTES);
            }
            self.metrics.errors.inc_by(events.errors);
            if events.is_topology_stale {
                self.deployment.request_topology_refresh();
            }
            if events.got_heartbeat {
                self.record_round_trip(now)?;
            }
        }
    }

    /// A slow node keeps its connection. Only one that sends nothing for a whole timeout loses it.
    async fn heartbeat_loop(&self) -> Result<Infallible> {
        let limit = self.deployment.timeout;
        loop {
            let now = Instant::now();
            if S::SERVES_REQUESTS {
                self.deployment.record_reply(self.last_read_at.get());
            }
            self.handler()?.on_tick(now);
            if let Some(sent_at) = self.heartbeat_sent_at.get() {
                let silent_since = sent_at.max(self.last_read_at.get());
                ensure!(now < silent_since + limit, TimedOut(limit));
            } else {
                self.handler()?.link().heartbeat();
                self.heartbeat_sent_at.set(Some(Instant::now()));
                self.wake.notify_one();
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    fn record_round_trip(&self, now: Instant) -> Result<()> {
        if let Some(sent_at) = self.heartbeat_sent_at.take() {
            let mut round_trips = self.round_trips.get();
            round_trips.rotate_right(1);
            round_trips[0] = now - sent_at;
            self.round_trips.set(round_trips);
            self.metrics.round_trip.set(round_trips[0].as_secs_f64());
            let mut handler = self.handler()?;
            let min = &mut handler.link().min_round_trip;
            *min = Some(min.map_or(round_trips[0], |min| min.min(round_trips[0])));
        }
        Ok(())
    }

    fn handler(&self) -> Result<RefMut<'_, S::ReplyHandler>> {
        let handler = RefMut::filter_map(self.handler.borrow_mut(), Option::as_mut);
        handler.ok().context("the connection was closed")
    }
}
