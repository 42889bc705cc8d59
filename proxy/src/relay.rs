//! Moves bytes both ways, and passes each kind of end on as what it is.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use prometheus::IntCounter;
use service::{End, Received, Stream};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::listener::Route;
use crate::record::{Outcome, Side};

/// Before a reset, how long a peer may make no progress with what is still on its way to it.
const DELIVERY_STALL: Duration = Duration::from_secs(5);
/// What one direction moves before the worker's other connections have their turn. tokio's own
/// budget counts reads, and would allow 32 MiB.
const TURN_BYTES: u64 = 512 << 10;

pub(crate) struct Relay {
    /// From the client, and from the target.
    flows: [Flow; 2],
    route: Arc<Route>,
    last_activity: Instant,
    /// Set while a peer is no longer trusted.
    pub(crate) drain_deadline: Option<Instant>,
    /// What was on its way to the peers when the idle timer last fired.
    undelivered: u32,
    /// The other side's end is often just its answer to this one's.
    first_to_end: Side,
}

#[derive(Default)]
struct Flow {
    bytes: u64,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Open,
    /// The source has ended, and the destination is still to be told.
    Ending(End),
    Ended {
        is_clean: bool,
    },
    /// The destination takes no more. What it has sent may still be read.
    Refused(io::Error),
}

impl Relay {
    pub(crate) fn new(route: Arc<Route>) -> Self {
        Self {
            flows: Default::default(),
            route,
            last_activity: Instant::now(),
            drain_deadline: None,
            undelivered: 0,
            first_to_end: Side::Client,
        }
    }

    /// The timer to pass to each [`Self::poll`].
    pub(crate) fn timer(&self) -> Sleep {
        sleep_until(self.next_deadline())
    }

    /// From the client, and from the target.
    pub(crate) fn bytes(&self) -> [u64; 2] {
        self.flows.each_ref().map(|flow| flow.bytes)
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context,
        [client, target]: [&mut Stream; 2],
        timer: Pin<&mut Sleep>,
    ) -> Poll<Outcome> {
        let before = self.bytes();
        let ([up, down], counters) = (&mut self.flows, &self.route.bytes);
        let is_up_broken = up.poll(cx, client, target, &counters[0]) == Poll::Ready(false);
        let is_down_broken = down.poll(cx, target, client, &counters[1]) == Poll::Ready(false);
        if is_up_broken || is_down_broken || (up.is_over() && down.is_over()) {
            return Poll::Ready(self.outcome());
        } else if down.is_over() {
            self.first_to_end = Side::Target;
        }
        if self.bytes() != before {
            self.last_activity = Instant::now();
        }
        self.poll_deadlines(cx, [client, target], timer)
    }

    /// The timer is set again only when it fires, so traffic never touches it.
    fn poll_deadlines(
        &mut self,
        cx: &mut Context,
        ends: [&Stream; 2],
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<Outcome> {
        loop {
            ready!(timer.as_mut().poll(cx));
            let (now, undelivered) = (
                Instant::now(),
                ends.iter().map(|end| end.undelivered()).sum::<usize>() as u32,
            );
            if self.drain_deadline.is_some_and(|deadline| deadline <= now) {
                return Poll::Ready(Outcome::Drained);
            }
            // A slow reader can spend longer than the timeout on what the kernel holds for it.
            let is_draining = std::mem::replace(&mut self.undelivered, undelivered) != undelivered;
            if self.idle_at() <= now {
                if !is_draining {
                    return Poll::Ready(Outcome::IdleTimeout);
                }
                self.last_activity = now;
            }
            timer.as_mut().reset(self.next_deadline());
        }
    }

    fn next_deadline(&self) -> Instant {
        self.drain_deadline
            .map_or(self.idle_at(), |deadline| deadline.min(self.idle_at()))
    }

    fn idle_at(&self) -> Instant {
        self.last_activity + self.route.settings.idle_timeout
    }

    fn outcome(&mut self) -> Outcome {
        let states = self
            .flows
            .each_mut()
            .map(|flow| std::mem::take(&mut flow.state));
        let outcomes = states.into_iter().zip([Side::Client, Side::Target]).map(
            |(state, source)| match state {
                State::Ending(End::Broken(error)) => (4, Outcome::Reset(source, error)),
                State::Refused(error) => (3, Outcome::Reset(source.other(), error)),
                State::Ending(End::Truncated) | State::Ended { is_clean: false } => (
                    1 + u8::from(source == self.first_to_end),
                    Outcome::Truncated(source),
                ),
                _ => (0, Outcome::Closed),
            },
        );
        outcomes
            .max_by_key(|(gravity, _)| *gravity)
            .map_or(Outcome::Closed, |(_, outcome)| outcome)
    }
}

impl Flow {
    /// Ready with `true` when this direction is over, and with `false` when both must be reset.
    fn poll(
        &mut self,
        cx: &mut Context,
        from: &mut Stream,
        to: &mut Stream,
        counter: &IntCounter,
    ) -> Poll<bool> {
        let end_of_turn = self.bytes + TURN_BYTES;
        loop {
            if self.bytes >= end_of_turn {
                // Unlike a plain wake, this lets the runtime poll for I/O first.
                let _ = std::pin::pin!(tokio::task::yield_now()).poll(cx);
                return Poll::Pending;
            }
            self.state = match &self.state {
                State::Open => match ready!(to.poll_flush(cx)) {
                    Err(error) => State::Refused(error),
                    Ok(()) => match ready!(from.poll_forward(cx, to)) {
                        Received::End(end) => State::Ending(end),
                        Received::Bytes(count) => {
                            self.bytes += count as u64;
                            counter.inc_by(count as u64);
                            continue;
                        }
                    },
                },
                State::Ending(End::Broken(_)) => return Poll::Ready(false),
                // Without TLS, a FIN would say that the stream was whole.
                State::Ending(End::Truncated) if to.tls().is_none() => return Poll::Ready(false),
                State::Ending(end) => {
                    let is_clean = matches!(end, End::Clean);
                    // A peer that has closed already needs no telling.
                    let _ = ready!(to.poll_finish(cx, is_clean));
                    State::Ended { is_clean }
                }
                State::Ended { .. } | State::Refused(_) => return Poll::Ready(true),
            };
        }
    }

    fn is_over(&self) -> bool {
        matches!(self.state, State::Ended { .. } | State::Refused(_))
    }
}

/// Waits until the peer has what was sent to it, since a reset would discard the rest.
pub(crate) async fn deliver(to: &mut Stream) {
    let (mut left, mut last_progress, mut pause) =
        (usize::MAX, Instant::now(), Duration::from_millis(1));
    while last_progress.elapsed() < DELIVERY_STALL {
        let _ = poll_fn(|cx| Poll::Ready(to.poll_flush(cx))).await;
        match to.undelivered() {
            0 => return,
            now if now < left => (left, last_progress) = (now, Instant::now()),
            _ => pause = (pause * 2).min(Duration::from_millis(100)),
        }
        sleep(pause).await;
    }
}
