//! What a client connection is doing, and which timeout that runs into. It does no I/O.
//!
//! Requests only record their progress here. One coarse timer for each connection measures the
//! time, so a timeout is never early and can be late by two ticks.

use std::cell::{Cell, RefCell, RefMut};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;

use super::api::Limits;

/// An HTTP/2 client that reads only when it has a request to make never answers a GOAWAY.
const GOAWAY_GRACE: Duration = Duration::from_secs(2);
/// With this much in the socket's send queue, writes say nothing about the client's progress.
const LONG_SEND_QUEUE: usize = 32 << 10;

pub struct ConnectionState {
    pub client: SocketAddr,
    is_draining: Cell<bool>,
    /// One for each open request, by [`ResponseKey`].
    responses: RefCell<Slab<ResponseProgress>>,
    idle_for: Cell<Duration>,
    /// How long ago the first byte of unfinished HTTP/1 headers came.
    reading_headers_for: Cell<Option<Duration>>,
    wrote_since_tick: Cell<bool>,
    /// The bytes that the client had not acknowledged at the last tick.
    unacked: Cell<usize>,
    unacked_unchanged_for: Cell<Duration>,
}

#[derive(Clone, Copy)]
pub struct ResponseKey(usize);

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
    pub fn new(client: SocketAddr) -> Rc<Self> {
        Rc::new(Self {
            client,
            is_draining: Cell::new(false),
            responses: RefCell::default(),
            idle_for: Cell::default(),
            reading_headers_for: Cell::new(None),
            wrote_since_tick: Cell::new(false),
            unacked: Cell::new(0),
            unacked_unchanged_for: Cell::default(),
        })
    }

    /// Bytes that arrive between HTTP/1 requests are the start of the next one's headers.
    pub fn on_http1_read(&self) {
        if self.responses.borrow().is_empty() && self.reading_headers_for.get().is_none() {
            self.reading_headers_for.set(Some(Duration::ZERO));
        }
    }

    pub fn on_write(&self) {
        self.wrote_since_tick.set(true);
    }

    /// From now on, each HTTP/1 response says `Connection: close`.
    pub fn begin_drain(&self) {
        self.is_draining.set(true);
        self.idle_for.set(Duration::ZERO);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.get()
    }

    pub fn begin_response(&self) -> ResponseKey {
        self.reading_headers_for.set(None);
        ResponseKey(
            self.responses
                .borrow_mut()
                .insert(ResponseProgress::default()),
        )
    }

    pub fn response(&self, key: ResponseKey) -> RefMut<'_, ResponseProgress> {
        RefMut::map(self.responses.borrow_mut(), |responses| {
            &mut responses[key.0]
        })
    }

    pub fn end_response(&self, key: ResponseKey) -> ResponseProgress {
        self.idle_for.set(Duration::ZERO);
        self.responses.borrow_mut().remove(key.0)
    }

    /// Call it once each `period`. `unacked` reads the length of the socket's send queue.
    pub fn tick(
        &self,
        period: Duration,
        limits: &Limits,
        unacked: impl FnOnce() -> usize,
    ) -> Action {
        self.track_send_queue(period, unacked);
        if self.unacked_unchanged_for.get() >= limits.write_timeout {
            Action::Reset("write")
        } else if self.unacked.get() >= LONG_SEND_QUEUE {
            Action::Continue
        } else if self.responses.borrow().is_empty() {
            self.tick_between_requests(period, limits)
        } else {
            self.tick_responses(period, limits)
        }
    }

    fn track_send_queue(&self, period: Duration, unacked: impl FnOnce() -> usize) {
        let before = self.unacked.get();
        let wrote = self.wrote_since_tick.take();
        let now = if wrote || before > 0 { unacked() } else { 0 };
        self.unacked.set(now);
        if now > 0 && now == before && !wrote {
            self.unacked_unchanged_for.update(|time| time + period);
        } else {
            self.unacked_unchanged_for.set(Duration::ZERO);
        }
    }

    fn tick_responses(&self, period: Duration, limits: &Limits) -> Action {
        let mut responses = self.responses.borrow_mut();
        let mut stalled = 0;
        for (_, response) in responses.iter_mut() {
            stalled += usize::from(response.stalled_for >= limits.write_timeout);
            if response.written < response.produced {
                response.stalled_for += period;
            }
        }
        // hyper cannot end one stalled HTTP/2 stream, so the others finish before the reset.
        match stalled {
            0 => Action::Continue,
            _ if stalled == responses.len() => Action::Reset("write"),
            _ if self.is_draining() => Action::Continue,
            _ => Action::Drain("write"),
        }
    }

    fn tick_between_requests(&self, period: Duration, limits: &Limits) -> Action {
        let idle_for = self.idle_for.get();
        let reading_headers_for = self.reading_headers_for.get();
        self.idle_for.set(idle_for + period);
        self.reading_headers_for
            .set(reading_headers_for.map(|time| time + period));
        match reading_headers_for {
            Some(time) if time >= limits.request_timeout => Action::Reset("headers"),
            Some(_) => Action::Continue,
            None if self.is_draining() && idle_for >= GOAWAY_GRACE => Action::Close,
            None if self.is_draining() || idle_for < limits.idle_timeout => Action::Continue,
            None => Action::Drain("idle"),
        }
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
        state: &ConnectionState,
        mut each_second: impl FnMut() -> usize,
    ) -> Option<(u32, Action)> {
        let limits = Limits {
            max_requests: 1,
            buffer_size: 0,
            access_log: false,
            request_timeout: 10 * SECOND,
            write_timeout: 30 * SECOND,
            idle_timeout: 60 * SECOND,
            max_connection_age: None,
        };
        let actions = (0..100).map(|second| {
            let unacked = each_second();
            (second, state.tick(SECOND, &limits, || unacked))
        });
        actions
            .into_iter()
            .find(|(_, action)| *action != Action::Continue)
    }

    fn new_state() -> Rc<ConnectionState> {
        ConnectionState::new(([127, 0, 0, 1], 1).into())
    }

    fn responding(state: &ConnectionState) -> ResponseKey {
        let key = state.begin_response();
        state.response(key).produced = 1000;
        key
    }

    #[test]
    fn slow_headers_do_not_extend_the_timeout() {
        let state = new_state();
        assert_eq!(
            first_action(&state, || {
                state.on_http1_read();
                0
            }),
            Some((10, Action::Reset("headers")))
        );
    }

    #[test]
    fn only_a_connection_without_requests_is_idle() {
        let state = new_state();
        assert_eq!(
            first_action(&state, || {
                state.end_response(responding(&state));
                0
            }),
            None
        );
        assert_eq!(
            first_action(&state, || 0),
            Some((59, Action::Drain("idle")))
        );
    }

    #[test]
    fn a_slow_reader_is_kept_for_as_long_as_it_reads() {
        let state = new_state();
        let mut unacked = 1 << 20;
        let _response = responding(&state);
        state.on_write();
        assert_eq!(
            first_action(&state, || {
                unacked -= 100;
                unacked
            }),
            None
        );
        assert_eq!(
            first_action(&state, || unacked),
            Some((29, Action::Reset("write")))
        );
    }

    #[test]
    fn a_stalled_stream_lets_the_others_finish_first() {
        let state = new_state();
        let _stalled = responding(&state);
        let slow = responding(&state);
        assert_eq!(
            first_action(&state, || {
                state.response(slow).on_written(1);
                0
            }),
            Some((30, Action::Drain("write")))
        );
        state.end_response(slow);
        assert_eq!(
            first_action(&state, || 0),
            Some((0, Action::Reset("write")))
        );
    }
}
