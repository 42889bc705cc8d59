//! One request and its response, from the headers to the last byte. The metrics and the access log
//! are written on drop, so no path can forget them.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::http::request::Parts;
use hyper::{Method, StatusCode, Uri, Version};

use super::api::Limits;
use super::route::Route;
use super::state::{Connection, ResponseProgress};
use crate::budget::{InFlight, Reservation};
use crate::metrics::METRICS;
use crate::query::Query;
use crate::request_id::{self, RequestId};

/// nginx's code for a client that left before there was a status.
const CLIENT_LEFT: u16 = 499;

pub struct Exchange {
    pub id: RequestId,
    connection: Rc<Connection>,
    /// Finds this request's [`ResponseProgress`] in the connection's state.
    key: usize,
    started_at: Instant,
    /// `None` for a health check, which is neither counted nor logged.
    in_flight: Option<InFlight>,
    /// Kept only for the access log.
    request_line: Option<(Method, Uri, Version)>,
    status: Cell<u16>,
    skus: Cell<u16>,
    /// The memory of the form body, and then of the query.
    reservation: RefCell<Reservation>,
    /// The time spent on the answer, without the waits for the client.
    computed: Cell<Duration>,
    computing_since: Cell<Option<Instant>>,
    pub body: Cell<BodyState>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyState {
    /// More chunks are to come.
    Partial,
    /// The last chunk has been produced.
    Complete,
    /// The store failed after the first chunk.
    Failed,
}

impl Exchange {
    pub fn begin(
        head: &Parts,
        route: Route,
        connection: &Rc<Connection>,
        limits: &Limits,
    ) -> Rc<Self> {
        let id = request_id::next();
        let now = Instant::now();
        let is_counted = !route.is_health_check();
        if is_counted {
            tracing::debug!(
                request = id,
                client = %connection.client,
                method = head.method.as_str(),
                path = log_path(&head.uri),
                protocol = ?head.version,
                "received"
            );
        }
        let request_line = || (head.method.clone(), head.uri.clone(), head.version);
        Rc::new(Self {
            id,
            connection: connection.clone(),
            key: connection.state.borrow_mut().begin_response(),
            started_at: now,
            in_flight: is_counted.then(InFlight::begin),
            request_line: (is_counted && limits.access_log).then(request_line),
            status: Cell::new(CLIENT_LEFT),
            skus: Cell::new(0),
            reservation: RefCell::default(),
            computed: Cell::default(),
            computing_since: Cell::new(Some(now)),
            body: Cell::new(BodyState::Partial),
        })
    }

    pub fn is_health_check(&self) -> bool {
        self.in_flight.is_none()
    }

    /// Sets how much of the memory budget the request itself holds.
    pub fn reserve(&self, bytes: usize) {
        self.reservation.borrow_mut().resize(bytes);
    }

    pub fn record_query(&self, query: &Query) {
        tracing::debug!(
            request = self.id,
            skus = query.sku_count(),
            locations = query.locations().len(),
            view = query.view().name(),
            "parsed the query"
        );
        self.skus.set(query.sku_count());
        self.reserve(query.heap_bytes());
    }

    pub fn record_status(&self, status: StatusCode) {
        if !self.is_health_check() {
            tracing::debug!(request = self.id, status = status.as_u16(), "responding");
        }
        self.status.set(status.as_u16());
    }

    /// Starts the computed clock from now. It stops when a chunk is produced.
    pub fn start_computing(&self) {
        self.computing_since.set(Some(Instant::now()));
    }

    fn stop_computing(&self) {
        if let Some(since) = self.computing_since.take() {
            self.computed.set(self.computed.get() + since.elapsed());
        }
    }

    pub fn on_produced(&self, bytes: usize) {
        self.stop_computing();
        self.progress().produced += bytes;
    }

    pub fn progress(&self) -> RefMut<'_, ResponseProgress> {
        let state = self.connection.state.borrow_mut();
        RefMut::map(state, |state| &mut state.responses[self.key])
    }

    /// The response to `HEAD` is complete without its body.
    pub fn omit_body(&self) {
        self.progress().produced = 0;
        self.body.set(BodyState::Complete);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let progress = self.connection.state.borrow_mut().end_response(self.key);
        if self.in_flight.take().is_none() {
            return;
        }
        self.stop_computing();
        let computed = self.computed.get().as_secs_f64();
        let delivered = self.started_at.elapsed().as_secs_f64();
        let status = self.status.get();
        let bytes = progress.written;
        let cut_by = match self.body.get() {
            BodyState::Complete if bytes == progress.produced => None,
            BodyState::Failed => Some("store"),
            _ => Some("client"),
        };
        tracing::debug!(request = self.id, status, bytes, cut_by, "finished");
        let metrics = &*METRICS;
        metrics.computed.observe(computed);
        metrics.delivered.observe(delivered);
        metrics.response_bytes.inc_by(bytes as u64);
        match status {
            200 => metrics.requests_ok.inc(),
            _ => metrics
                .requests
                .with_label_values(&[status.to_string()])
                .inc(),
        }
        if let Some(cause) = cut_by {
            metrics.unfinished.with_label_values(&[cause]).inc();
        }
        if let Some((method, uri, version)) = &self.request_line {
            let proxy_header = self.connection.proxy_header.as_deref();
            tracing::info!(
                client = %self.connection.client,
                vpc_endpoint_id = proxy_header.and_then(|it| it.vpc_endpoint_id.as_deref()),
                proxy_tlvs = proxy_header.and_then(|it| it.tlvs.as_deref()),
                method = method.as_str(),
                path = log_path(uri),
                protocol = ?version,
                status,
                skus = self.skus.get(),
                bytes,
                computed_ms = (computed * 1e6).round() / 1e3,
                delivered_ms = (delivered * 1e6).round() / 1e3,
                cut_by,
                "request"
            );
        }
    }
}

fn log_path(uri: &Uri) -> &str {
    let path = uri.path();
    &path[..path.floor_char_boundary(1024)]
}
