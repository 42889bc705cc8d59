//! What a client connection is doing, and which timeout that runs into. It does no I/O.
//!
//! Requests only record their progress here. One coarse timer for each connection measures the
//! time, so a timeout is never early and can be late by two ticks.

use std::cell::{OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::api::Limits;
use super::input::Input;
use crate::requester::Requester;

/// An HTTP/2 client that reads only when it has a request to make never answers a GOAWAY.
const GOAWAY_GRACE: Duration = Duration::from_secs(2);
/// With this much in the socket's send queue, writes say nothing about the client's progress.
const LONG_SEND_QUEUE: usize = 32 << 10;

/// Shared by the connection's task and its requests.
pub struct Connection {
    pub client: SocketAddr,
    /// From the client's certificate. It is read when the access log first needs it.
    pub identity: OnceCell<Option<Box<str>>>,
    pub proxy_header: Option<Box<transport::proxy_protocol::Header>>,
    pub requester: Rc<Requester>,
    pub input: RefCell<Input>,
    pub state: RefCell<ConnectionState>,
}

#[derive(Default)]
pub struct ConnectionState {
    /// Once it is set, each HTTP/1 response says `Connection: close`.
    pub is_draining: bool,
    /// Whether a request was shed, and the connection has not paused since.
    pub should_pause: bool,
    /// When the latest refusal was, or will be, sent.
    pub refused_at: Option<Instant>,
    /// One for each open request.
    pub responses: Slab<ResponseProgress>,
    pub wrote_since_tick: bool,
    idle_for: Duration,
    /// How long ago the first byte of unfinished HTTP/1 headers came.
    reading_headers_for: Option<Duration>,
    /// The bytes that the client had not acknowledged at the last tick.
    unacked: usize,
    unacked_unchanged_for: Duration,
}

/// The bytes of one response's body.
#[derive(Default)]
pub struct ResponseProgress {
    pub produced: usize,
    pub written: usize,
    stalled_for: Duration,
}

/// What to do with the connection. The text names the timeout that passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Continue,
    /// Take no more requests, and let the open ones finish.
    Drain(&'static str),
    /// The connection has drained, and the client has not closed it.
    Close,
    Reset(&'static str),
}

impl ConnectionState {
    /// Bytes that arrive between HTTP/1 requests are the start of the next one's headers.
    pub fn on_http1_read(&mut self) {
        if self.responses.is_empty() {
            self.reading_headers_for.get_or_insert_default();
        }
    }

    /// Whether the connection should pause now. On HTTP/2 that would also stop other requests.
    pub fn take_pause(&mut self) -> bool {
        self.responses.is_empty() && std::mem::take(&mut self.should_pause)
    }

    pub fn begin_drain(&mut self) {
        self.is_draining = true;
        self.idle_for = Duration::ZERO;
    }

    /// Returns the response's key in [`Self::responses`].
    pub fn begin_response(&mut self) -> usize {
        self.reading_headers_for = None;
        self.responses.insert(ResponseProgress::default())
    }

    pub fn end_response(&mut self, key: usize) -> ResponseProgress {
        self.idle_for = Duration::ZERO;
        self.responses.remove(key)
    }

    /// Call it once each `period`. `unacked` reads the length of the socket's send queue.
    pub fn tick(
        &mut self,
        period: Duration,
        limits: &Limits,
        unacked: impl Fn() -> usize,
    ) -> Action {
        let before = self.unacked;
        let wrote = std::mem::take(&mut self.wrote_since_tick);
        self.unacked = if wrote || before > 0 { unacked() } else { 0 };
        if before > 0 && self.unacked == before && !wrote {
            self.unacked_unchanged_for += period;
        } else {
            self.unacked_unchanged_for = Duration::ZERO;
        }

        if self.unacked_unchanged_for >= limits.write_timeout {
            Action::Reset("write")
        } else if self.unacked >= LONG_SEND_QUEUE {
            Action::Continue
        } else if self.responses.is_empty() {
            self.tick_between_requests(period, limits)
        } else {
            self.tick_responses(period, limits)
        }
    }

    fn tick_responses(&mut self, period: Duration, limits: &Limits) -> Action {
        let mut stalled = 0;
        for (_, response) in &mut self.responses {
            stalled += usize::from(response.stalled_for >= limits.write_timeout);
            if response.written < response.produced {
                response.stalled_for += period;
            }
        }
        // hyper cannot end one stalled HTTP/2 stream, so the others finish before the reset.
        match stalled {
            0 => Action::Continue,
            _ if stalled == self.responses.len() => Action::Reset("write"),
            _ if self.is_draining => Action::Continue,
            _ => Action::Drain("write"),
        }
    }

    fn tick_between_requests(&mut self, period: Duration, limits: &Limits) -> Action {
        let action = match self.reading_headers_for {
            Some(time) if time >= limits.request_timeout => Action::Reset("headers"),
            Some(_) => Action::Continue,
            None if self.is_draining && self.idle_for >= GOAWAY_GRACE => Action::Close,
            None if self.is_draining || self.idle_for < limits.idle_timeout => Action::Continue,
            None => Action::Drain("idle"),
        };
        self.idle_for += period;
        self.reading_headers_for = self.reading_headers_for.map(|time| time + period);
        action
    }
}

impl ResponseProgress {
    pub fn on_written(&mut self, bytes: usize) {
        self.written += bytes;
        self.stalled_for = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The first action other than `Continue`, and after how many seconds it came. `each_second`
    /// gives the bytes that are unacked.
    fn first_action(
        state: &mut ConnectionState,
        mut each_second: impl FnMut(&mut ConnectionState) -> usize,
    ) -> Option<(u32, Action)> {
        let limits = Limits {
            max_requests: 1,
            buffer_size: 0,
            compress: false,
            access_log: false,
            request_timeout: 10 * SECOND,
            write_timeout: 30 * SECOND,
            idle_timeout: 60 * SECOND,
            max_connection_age: None,
        };
        let actions = (0..100).map(|second| {
            let unacked = each_second(state);
            (second, state.tick(SECOND, &limits, || unacked))
        });
        actions
            .into_iter()
            .find(|(_, action)| *action != Action::Continue)
    }

    fn responding(state: &mut ConnectionState) -> usize {
        let key = state.begin_response();
        state.responses[key].produced = 1000;
        key
    }

    #[test]
    fn slow_headers_do_not_extend_the_timeout() {
        let mut state = ConnectionState::default();
        assert_eq!(
            first_action(&mut state, |state| {
                state.on_http1_read();
                0
            }),
            Some((10, Action::Reset("headers")))
        );
    }

    #[test]
    fn only_a_connection_without_requests_is_idle() {
        let mut state = ConnectionState::default();
        assert_eq!(
            first_action(&mut state, |state| {
                let key = responding(state);
                state.end_response(key);
                0
            }),
            None
        );
        assert_eq!(
            first_action(&mut state, |_| 0),
            Some((59, Action::Drain("idle")))
        );
    }

    #[test]
    fn a_slow_reader_is_kept_for_as_long_as_it_reads() {
        let mut state = ConnectionState::default();
        let mut unacked = 1 << 20;
        let _response = responding(&mut state);
        state.wrote_since_tick = true;
        assert_eq!(
            first_action(&mut state, |_| {
                unacked -= 100;
                unacked
            }),
            None
        );
        assert_eq!(
            first_action(&mut state, |_| unacked),
            Some((29, Action::Reset("write")))
        );
    }

    #[test]
    fn a_stalled_stream_lets_the_others_finish_first() {
        let mut state = ConnectionState::default();
        let _stalled = responding(&mut state);
        let slow = responding(&mut state);
        assert_eq!(
            first_action(&mut state, |state| {
                state.responses[slow].on_written(1);
                0
            }),
            Some((30, Action::Drain("write")))
        );
        state.end_response(slow);
        assert_eq!(
            first_action(&mut state, |_| 0),
            Some((0, Action::Reset("write")))
        );
    }
}
