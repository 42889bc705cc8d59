//! One request and its response, from the headers to the last byte. The outcome is recorded on
//! drop, so no path can forget it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::{Method, Request, Uri, Version};

use super::state::Activity;
use crate::budget::Held;
use crate::metrics::METRICS;

/// nginx's code for a client that left before there was a status.
const CLIENT_LEFT: u16 = 499;

pub struct Exchange {
    activity: Rc<Activity>,
    began: Instant,
    /// Health checks are neither counted nor logged.
    is_counted: bool,
    /// Kept only for the access log.
    request_line: Option<Box<(Method, Uri, Version)>>,
    pub status: Cell<u16>,
    pub skus: Cell<u16>,
    /// The request's own share of the budget.
    pub held: RefCell<Held>,
    computed: Cell<Duration>,
    computing_since: Cell<Option<Instant>>,
    produced: Cell<usize>,
    written: Cell<usize>,
    progress: Cell<Progress>,
    /// How long the client has taken nothing.
    stalled: Cell<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Partial,
    Whole,
    Failed,
}

impl Exchange {
    pub fn begin<B>(
        request: &Request<B>,
        activity: &Rc<Activity>,
        is_counted: bool,
        is_logged: bool,
    ) -> Rc<Self> {
        let began = Instant::now();
        let request_line = || {
            Box::new((
                request.method().clone(),
                request.uri().clone(),
                request.version(),
            ))
        };
        let exchange = Rc::new(Self {
            activity: activity.clone(),
            began,
            is_counted,
            request_line: (is_counted && is_logged).then(request_line),
            status: Cell::new(CLIENT_LEFT),
            skus: Cell::new(0),
            held: RefCell::default(),
            computed: Cell::default(),
            computing_since: Cell::new(Some(began)),
            produced: Cell::new(0),
            written: Cell::new(0),
            progress: Cell::new(Progress::Partial),
            stalled: Cell::default(),
        });
        if is_counted {
            METRICS.in_flight.inc();
        }
        activity.open(&exchange);
        exchange
    }

    /// Starts the computed clock, which stands still while it is the client's turn.
    pub fn resume(&self) {
        self.computing_since.set(Some(Instant::now()));
    }

    fn pause(&self) {
        if let Some(since) = self.computing_since.take() {
            self.computed.set(self.computed.get() + since.elapsed());
        }
    }

    pub fn produced(&self, bytes: usize, is_last: bool) {
        self.pause();
        self.produced.set(self.produced.get() + bytes);
        if is_last {
            self.progress.set(Progress::Whole);
        }
    }

    /// The response to `HEAD` is whole without it.
    pub fn omit_body(&self) {
        self.produced.set(0);
        self.progress.set(Progress::Whole);
    }

    pub fn failed(&self) {
        self.progress.set(Progress::Failed);
    }

    pub fn wrote(&self, bytes: usize) {
        self.written.set(self.written.get() + bytes);
        self.stalled.set(Duration::ZERO);
    }

    /// For how long the client has taken nothing, once `elapsed` more has passed.
    pub fn stalled_after(&self, elapsed: Duration) -> Duration {
        let is_waiting = self.written.get() < self.produced.get();
        self.stalled.replace(if is_waiting {
            self.stalled.get() + elapsed
        } else {
            Duration::ZERO
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.activity.close();
        if !self.is_counted {
            return;
        }
        self.pause();
        let (computed, delivered) = (
            self.computed.get().as_secs_f64(),
            self.began.elapsed().as_secs_f64(),
        );
        let cut_by = match self.progress.get() {
            Progress::Whole if self.written == self.produced => None,
            Progress::Failed => Some("store"),
            _ => Some("client"),
        };
        let metrics = &*METRICS;
        metrics.in_flight.dec();
        metrics.computed.observe(computed);
        metrics.delivered.observe(delivered);
        metrics.response_bytes.inc_by(self.written.get() as u64);
        metrics.count_request(self.status.get());
        if let Some(cause) = cut_by {
            metrics.unfinished.with_label_values(&[cause]).inc();
        }
        if let Some((method, uri, version)) = self.request_line.as_deref() {
            let path = uri.path();
            tracing::info!(
                client = %self.activity.client,
                method = method.as_str(),
                path = &path[..path.floor_char_boundary(1024)],
                protocol = ?version,
                status = self.status.get(),
                skus = self.skus.get(),
                bytes = self.written.get(),
                computed_ms = (computed * 1e6).round() / 1e3,
                delivered_ms = (delivered * 1e6).round() / 1e3,
                cut_by,
                "request"
            );
        }
    }
}
