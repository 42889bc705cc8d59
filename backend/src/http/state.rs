//! What a connection is doing, and which deadline that runs into. It does no I/O.
//!
//! Requests only set flags here. One coarse timer per connection does the counting, so a deadline
//! is never early and can be late by two of its periods.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::Limits;
use super::exchange::Exchange;

/// An HTTP/2 client that reads only when it has a request to make never answers a GOAWAY.
const GOAWAY_GRACE: Duration = Duration::from_secs(2);
const LONG_BACKLOG: usize = 32 << 10;

pub struct Activity {
    pub client: SocketAddr,
    is_closing: Cell<bool>,
    exchanges: RefCell<Vec<Weak<Exchange>>>,
    open: Cell<usize>,
    idle: Cell<Duration>,
    /// How long ago the first byte of unfinished HTTP/1 headers came.
    in_headers: Cell<Option<Duration>>,
    has_written: Cell<bool>,
    /// The bytes that the client had not acknowledged at the last look, and for how long.
    backlog: Cell<(usize, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    CarryOn,
    /// Let the requests in flight finish, for the sake of this deadline.
    Close(&'static str),
    /// The client has been told to go, has no request open, and has not gone.
    Leave,
    Cut(&'static str),
}

impl Activity {
    pub fn new(client: SocketAddr) -> Rc<Self> {
        Rc::new(Self {
            client,
            is_closing: Cell::new(false),
            exchanges: RefCell::default(),
            open: Cell::new(0),
            idle: Cell::default(),
            in_headers: Cell::new(None),
            has_written: Cell::new(false),
            backlog: Cell::default(),
        })
    }

    /// Bytes came on an HTTP/1 connection.
    pub fn heard(&self) {
        if self.open.get() == 0 && self.in_headers.get().is_none() {
            self.in_headers.set(Some(Duration::ZERO));
        }
    }

    /// From now on, each HTTP/1 response is the connection's last.
    pub fn retire(&self) {
        self.is_closing.set(true);
        self.idle.set(Duration::ZERO);
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.get()
    }

    pub fn wrote(&self) {
        self.has_written.set(true);
    }

    pub fn open(&self, exchange: &Rc<Exchange>) {
        let mut exchanges = self.exchanges.borrow_mut();
        if exchanges.len() >= 2 * self.open.get() {
            exchanges.retain(|exchange| exchange.strong_count() > 0);
        }
        exchanges.push(Rc::downgrade(exchange));
        self.open.set(self.open.get() + 1);
        self.in_headers.set(None);
    }

    pub fn close(&self) {
        self.open.set(self.open.get() - 1);
        self.idle.set(Duration::ZERO);
    }

    /// Call it once each `period`.
    pub fn judge(
        &self,
        period: Duration,
        limits: &Limits,
        undelivered: impl FnOnce() -> usize,
    ) -> Verdict {
        let (before, stuck) = self.backlog.get();
        let has_written = self.has_written.take();
        let backlog = if has_written || before > 0 {
            undelivered()
        } else {
            0
        };
        let stuck = if backlog > 0 && backlog == before && !has_written {
            stuck + period
        } else {
            Duration::ZERO
        };
        self.backlog.set((backlog, stuck));
        if stuck >= limits.write_timeout {
            return Verdict::Cut("write");
        }
        // The kernel takes bytes in large gulps, so a slow reader shows its progress only here.
        if backlog >= LONG_BACKLOG {
            return Verdict::CarryOn;
        }
        if self.open.get() > 0 {
            let exchanges = self.exchanges.borrow();
            let stalls = exchanges
                .iter()
                .filter_map(Weak::upgrade)
                .map(|exchange| exchange.stalled_after(period));
            // hyper cannot end one stalled HTTP/2 stream, so the others finish and then all is cut.
            return match stalls
                .filter(|&stall| stall >= limits.write_timeout)
                .count()
            {
                0 => Verdict::CarryOn,
                stalled if stalled == self.open.get() => Verdict::Cut("write"),
                _ if self.is_closing() => Verdict::CarryOn,
                _ => Verdict::Close("write"),
            };
        }
        let idle = self.idle.replace(self.idle.get() + period);
        match self
            .in_headers
            .replace(self.in_headers.get().map(|time| time + period))
        {
            Some(time) if time >= limits.request_timeout => Verdict::Cut("headers"),
            Some(_) => Verdict::CarryOn,
            None if self.is_closing() && idle >= GOAWAY_GRACE => Verdict::Leave,
            None if self.is_closing() || idle < limits.idle_timeout => Verdict::CarryOn,
            None => Verdict::Close("idle"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The first verdict other than `CarryOn`, and after how many seconds it came. `each_second`
    /// gives the bytes that are undelivered.
    fn first_verdict(
        activity: &Activity,
        mut each_second: impl FnMut() -> usize,
    ) -> Option<(u32, Verdict)> {
        let limits = Limits {
            max_requests: 1,
            buffer_size: 0,
            access_log: false,
            request_timeout: 10 * SECOND,
            write_timeout: 30 * SECOND,
            idle_timeout: 60 * SECOND,
            max_connection_age: None,
        };
        let verdicts = (0..100).map(|second| {
            let undelivered = each_second();
            (second, activity.judge(SECOND, &limits, || undelivered))
        });
        verdicts
            .into_iter()
            .find(|(_, verdict)| *verdict != Verdict::CarryOn)
    }

    fn activity() -> Rc<Activity> {
        Activity::new(([127, 0, 0, 1], 1).into())
    }

    fn responding(activity: &Rc<Activity>) -> Rc<Exchange> {
        let exchange = Exchange::begin(&hyper::Request::new(()), activity, false, false);
        exchange.produced(1000, true);
        exchange
    }

    #[test]
    fn trickled_headers_buy_no_time() {
        let activity = activity();
        assert_eq!(
            first_verdict(&activity, || {
                activity.heard();
                0
            }),
            Some((10, Verdict::Cut("headers")))
        );
    }

    #[test]
    fn only_a_connection_without_requests_is_idle() {
        let activity = activity();
        assert_eq!(
            first_verdict(&activity, || {
                responding(&activity);
                0
            }),
            None
        );
        assert_eq!(
            first_verdict(&activity, || 0),
            Some((59, Verdict::Close("idle")))
        );
    }

    #[test]
    fn a_slow_reader_is_kept_for_as_long_as_it_reads() {
        let (activity, mut undelivered) = (activity(), 1 << 20);
        let _response = responding(&activity);
        activity.wrote();
        assert_eq!(
            first_verdict(&activity, || {
                undelivered -= 100;
                undelivered
            }),
            None
        );
        assert_eq!(
            first_verdict(&activity, || undelivered),
            Some((29, Verdict::Cut("write")))
        );
    }

    #[test]
    fn a_stalled_stream_lets_its_neighbour_finish_first() {
        let activity = activity();
        let (_stalled, slow) = (responding(&activity), responding(&activity));
        assert_eq!(
            first_verdict(&activity, || {
                slow.wrote(1);
                0
            }),
            Some((30, Verdict::Close("write")))
        );
        drop(slow);
        assert_eq!(
            first_verdict(&activity, || 0),
            Some((0, Verdict::Cut("write")))
        );
    }
}
