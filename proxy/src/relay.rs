//! Moves bytes both ways, and passes each kind of end on as what it is.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use service::Client;
use service::memory::{self, UNCOUNTED_BYTES};
use tokio::time::{Instant, Sleep, sleep};
use transport::{End, ReadSize, Received, Stream, TlsError};

use crate::listener::Route;
use crate::outcome::{Outcome, Side};
use crate::queues::Queues;

/// One direction yields to the worker's other connections after this many bytes. tokio's own
/// budget counts reads, and would allow 64 MiB.
const MAX_BYTES_PER_POLL: u64 = 512 << 10;
/// A slow reader can spend longer than the idle timeout on what the kernel holds for it, and no
/// event shows its progress. So the kernel is asked this many times in each timeout.
const CHECKS_PER_IDLE_TIMEOUT: u32 = 8;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Relay {
    pub(crate) route: Arc<Route>,
    /// Set while a peer is no longer trusted, which is rare.
    drain_deadline: Option<Box<Instant>>,
    pub(crate) queues: Queues,
    from_client: Direction,
    from_target: Direction,
    last_activity: Instant,
    /// It is set again when it fires and when a drain starts. Traffic never touches it.
    timer: Pin<Box<Sleep>>,
    /// What the peers had not acknowledged when the idle timer last fired.
    unacked: u32,
    /// The outcome names this side, since the other often closes only in response.
    first_to_end: Option<Side>,
}

#[derive(Default)]
struct Direction {
    bytes: u64,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Open,
    /// The source has ended, and the destination is still to be told.
    Ending(End),
    Closed,
    Truncated,
    /// The destination takes no more. What it has sent may still be read.
    WriteFailed(io::Error),
}

#[derive(PartialEq)]
enum Finished {
    ThisDirection,
    /// Both sides must be reset.
    Connection,
}

impl Relay {
    pub(crate) fn new(route: Arc<Route>) -> Self {
        Self {
            timer: Box::pin(sleep(check_interval(&route))),
            route,
            drain_deadline: None,
            queues: Queues::default(),
            from_client: Direction::default(),
            from_target: Direction::default(),
            last_activity: Instant::now(),
            unacked: 0,
            first_to_end: None,
        }
    }

    /// From the client, and from the target.
    pub(crate) fn bytes(&self) -> [u64; 2] {
        [self.from_client.bytes, self.from_target.bytes]
    }

    /// Ends the connection after `timeout`, unless an earlier drain is under way.
    pub(crate) fn start_drain(&mut self, timeout: Duration) {
        self.drain_deadline
            .get_or_insert(Box::new(Instant::now() + timeout));
        self.reset_timer();
    }

    pub(crate) fn cancel_drain(&mut self) {
        self.drain_deadline = None;
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context,
        client: &mut Client,
        target: &mut Stream,
    ) -> Poll<Outcome> {
        let before = self.bytes();
        let mut on_forwarded = |source: Side, count: usize, from: &Stream, to: &Stream| {
            self.route.bytes[source as usize].inc_by(count as u64);
            self.queues.on_forwarded(source, count, from, to);
        };
        let up = (self.from_client).poll(cx, &mut client.stream, target, |count, from, to| {
            on_forwarded(Side::Client, count, from, to)
        });
        let down = (self.from_target).poll(cx, target, &mut client.stream, |count, from, to| {
            on_forwarded(Side::Target, count, from, to)
        });
        if let Err(evicted) = self.queues.measure(cx, &client.stream, target) {
            return Poll::Ready(evicted);
        }
        let must_reset = [&up, &down].contains(&&Poll::Ready(Finished::Connection));
        if must_reset || (up.is_ready() && down.is_ready()) {
            return Poll::Ready(self.outcome());
        }
        if self.first_to_end.is_none() && (up.is_ready() || down.is_ready()) {
            let (side, direction) = match up.is_ready() {
                true => (Side::Client, &self.from_client),
                false => (Side::Target, &self.from_target),
            };
            let (peer, stopped) = match direction.state {
                State::WriteFailed(_) => (side.other(), "receiving"),
                _ => (side, "sending"),
            };
            tracing::debug!(client = %client.address, "the {} has stopped {stopped}", peer.name());
            self.first_to_end = Some(side);
        }
        if self.bytes() != before {
            self.last_activity = Instant::now();
        }
        self.poll_deadlines(cx, [&client.stream, target])
    }

    fn reset_timer(&mut self) {
        let next_check = Instant::now() + check_interval(&self.route);
        let idle = self.idle_deadline().min(next_check);
        let deadline = (self.drain_deadline.as_ref()).map_or(idle, |drain| idle.min(**drain));
        self.timer.as_mut().reset(deadline);
    }

    fn idle_deadline(&self) -> Instant {
        self.last_activity + self.route.settings.idle_timeout
    }

    fn poll_deadlines(&mut self, cx: &mut Context, streams: [&Stream; 2]) -> Poll<Outcome> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = Instant::now();
            if (self.drain_deadline.as_ref()).is_some_and(|deadline| **deadline <= now) {
                return Poll::Ready(Outcome::DrainTimeout);
            }
            // A side that has stopped sending is no longer read, so no event shows that it is gone.
            if (self.first_to_end).is_some_and(|side| !streams[side as usize].is_connected()) {
                return Poll::Ready(self.outcome());
            }
            let unacked = streams.iter().map(|stream| stream.unacked()).sum::<usize>() as u32;
            if std::mem::replace(&mut self.unacked, unacked) != unacked {
                self.last_activity = now;
            } else if self.idle_deadline() <= now {
                return Poll::Ready(Outcome::IdleTimeout);
            }
            self.reset_timer();
        }
    }

    /// Of the two directions' ends, the more severe.
    fn outcome(&mut self) -> Outcome {
        let first_to_end = self.first_to_end.unwrap_or(Side::Client);
        let with_severity =
            |direction: &mut Direction, source: Side| match std::mem::take(&mut direction.state) {
                State::WriteFailed(error) if is_record_limit(&error) => {
                    (5, Outcome::RecordLimit(source.other(), error))
                }
                State::Ending(End::Broken(error)) => (4, Outcome::Reset(source, error)),
                State::WriteFailed(error) => (3, Outcome::Reset(source.other(), error)),
                State::Ending(End::Truncated) | State::Truncated => (
                    if source == first_to_end { 2 } else { 1 },
                    Outcome::Truncated(source),
                ),
                _ => (0, Outcome::Closed),
            };
        let up = with_severity(&mut self.from_client, Side::Client);
        let down = with_severity(&mut self.from_target, Side::Target);
        std::cmp::max_by_key(up, down, |(severity, _)| *severity).1
    }
}

impl Direction {
    fn poll(
        &mut self,
        cx: &mut Context,
        from: &mut Stream,
        to: &mut Stream,
        mut on_forwarded: impl FnMut(usize, &Stream, &Stream),
    ) -> Poll<Finished> {
        // While memory is short, a connection is measured before it can queue much.
        let (size, max_bytes) = match memory::spare() {
            0 => (ReadSize::Small, UNCOUNTED_BYTES as u64),
            _ => (ReadSize::Large, MAX_BYTES_PER_POLL),
        };
        let yield_at = self.bytes + max_bytes;
        loop {
            if self.bytes >= yield_at || memory::is_overrun() {
                // Unlike a plain wake, this lets the runtime poll for I/O first.
                let _ = pin!(tokio::task::yield_now()).poll(cx);
                return Poll::Pending;
            }
            self.state = match &self.state {
                State::Open => match ready!(to.poll_flush(cx)) {
                    Err(error) => State::WriteFailed(error),
                    Ok(()) => match ready!(from.poll_forward(cx, to, size)) {
                        Received::End(end) => State::Ending(end),
                        Received::Bytes(count) => {
                            self.bytes += count as u64;
                            on_forwarded(count, from, to);
                            continue;
                        }
                    },
                },
                // If these two fail, the peer has closed already.
                State::Ending(End::Clean) => {
                    let _ = ready!(to.poll_close(cx));
                    State::Closed
                }
                State::Ending(End::Truncated) if to.is_tls() => {
                    let _ = ready!(to.poll_truncate(cx));
                    State::Truncated
                }
                // Without TLS, a FIN would say that a truncated stream was whole.
                State::Ending(End::Truncated | End::Broken(_)) => {
                    return Poll::Ready(Finished::Connection);
                }
                State::WriteFailed(error) if is_record_limit(error) => {
                    return Poll::Ready(Finished::Connection);
                }
                State::Closed | State::Truncated | State::WriteFailed(_) => {
                    return Poll::Ready(Finished::ThisDirection);
                }
            };
        }
    }
}

fn check_interval(route: &Route) -> Duration {
    (route.settings.idle_timeout / CHECKS_PER_IDLE_TIMEOUT).min(MAX_CHECK_INTERVAL)
}

fn is_record_limit(error: &io::Error) -> bool {
    TlsError::of(error) == Some(TlsError::RecordLimit)
}
