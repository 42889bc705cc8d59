//! One request and its response, from the headers to the last byte. The metrics and the access log
//! are written on drop, so no path can forget them.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::{HeaderMap, Request, StatusCode, Uri};
use service::memory::{Account, Reservation};

use super::api::Limits;
use super::log_entry::LogEntry;
use super::route::Route;
use super::state::{Connection, ResponseProgress};
use crate::in_flight::InFlight;
use crate::metrics::METRICS;
use crate::query::Query;
use crate::requester::{RequestId, next_request_id};
use crate::store::{Answer, Chunk, StoreError};

/// About what a request's task and state take, and a header beyond its text.
const REQUEST_BYTES: usize = 3 << 10;
const HEADER_BYTES: usize = 128;
/// nginx's code for a client that left before there was a status.
const CLIENT_LEFT: u16 = 499;

pub struct Exchange {
    pub id: RequestId,
    pub connection: Rc<Connection>,
    /// Finds this request's [`ResponseProgress`] in the connection's state.
    key: usize,
    started_at: Instant,
    /// A health check is neither counted nor logged.
    pub is_health_check: bool,
    in_flight: Cell<Option<InFlight>>,
    log_entry: Option<Box<LogEntry>>,
    status: Cell<u16>,
    skus: Cell<u16>,
    head_bytes: usize,
    /// The head, and the form body or later the query.
    reservation: RefCell<Reservation>,
    /// The time spent on the answer, without the waits for the client: `computed_ms` in the log.
    service_time: Cell<Duration>,
    timed_since: Cell<Option<Instant>>,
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
    pub fn begin<B>(
        request: &Request<B>,
        connection: &Rc<Connection>,
        limits: &Limits,
    ) -> Rc<Self> {
        let id = next_request_id();
        let now = Instant::now();
        let is_counted = !Route::of(request.uri().path()).is_health_check();
        let head_bytes = head_bytes(request.uri(), request.headers());
        let open = connection.state.borrow().responses.len() + 1;
        connection.input.borrow_mut().on_request(head_bytes, open);
        if is_counted {
            tracing::debug!(
                request = id,
                client = %connection.client,
                method = request.method().as_str(),
                path = log_path(request.uri()),
                protocol = ?request.version(),
                "received"
            );
        }
        Rc::new(Self {
            id,
            connection: connection.clone(),
            key: connection.state.borrow_mut().begin_response(),
            started_at: now,
            is_health_check: !is_counted,
            in_flight: Cell::new(is_counted.then(InFlight::begin)),
            log_entry: (is_counted && limits.access_log).then(|| LogEntry::new(request).into()),
            status: Cell::new(CLIENT_LEFT),
            skus: Cell::new(0),
            head_bytes,
            reservation: RefCell::new(connection.requester.account.reserve(head_bytes)),
            service_time: Cell::default(),
            timed_since: Cell::new(Some(now)),
            body: Cell::new(BodyState::Partial),
        })
    }

    pub fn account(&self) -> &Rc<Account> {
        &self.connection.requester.account
    }

    /// Sets how much the request holds beside its head.
    pub fn reserve(&self, bytes: usize) {
        self.reservation
            .borrow_mut()
            .resize(self.head_bytes + bytes);
    }

    /// While its refusal waits, a shed request must not cause more of them.
    pub fn record_shed(&self, limit: &str) {
        METRICS.shed.with_label_values(&[limit]).inc();
        self.in_flight.take();
        self.reserve(0);
        self.stop_service_timer();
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

    /// Waits for the store, and times that for the access log.
    pub async fn next_chunk(&self, answer: &mut Answer) -> Result<Chunk, StoreError> {
        let entry = self.log_entry.as_deref().filter(|_| answer.is_from_redis());
        let _timer = entry.map(LogEntry::time_redis);
        answer.next_chunk().await
    }

    pub fn record_status(&self, status: StatusCode) {
        if !self.is_health_check {
            tracing::debug!(request = self.id, status = status.as_u16(), "responding");
        }
        self.status.set(status.as_u16());
    }

    /// The timer stops when a chunk is produced.
    pub fn start_service_timer(&self) {
        self.timed_since.set(Some(Instant::now()));
    }

    fn stop_service_timer(&self) {
        if let Some(since) = self.timed_since.take() {
            self.service_time
                .set(self.service_time.get() + since.elapsed());
        }
    }

    pub fn on_produced(&self, bytes: usize) {
        self.stop_service_timer();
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
        if self.is_health_check {
            return;
        }
        self.in_flight.take();
        self.stop_service_timer();
        let service_time = self.service_time.get().as_secs_f64();
        let delivered = self.started_at.elapsed().as_secs_f64();
        let status = self.status.get();
        let bytes = progress.written;
        let cut_by = match self.body.get() {
            BodyState::Complete if bytes == progress.produced => None,
            BodyState::Failed => Some("store"),
            _ if self.account().is_evicted() => Some("memory"),
            _ => Some("client"),
        };
        tracing::debug!(request = self.id, status, bytes, cut_by, "finished");
        let metrics = &*METRICS;
        metrics.computed.observe(service_time);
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
        if let Some(entry) = &self.log_entry {
            let proxy_header = self.connection.proxy_header.as_deref();
            tracing::info!(
                client = %self.connection.client,
                client_identity = self.connection.identity.get().and_then(Option::as_deref),
                forwarded_identity = proxy_header.and_then(|it| it.identity.as_deref()),
                vpc_endpoint_id = proxy_header.and_then(|it| it.vpc_endpoint_id.as_deref()),
                proxy_tlvs = proxy_header.and_then(|it| it.tlvs.as_deref()),
                request_id = entry.request_id,
                traceparent = entry.traceparent,
                method = entry.method.as_str(),
                path = log_path(&entry.uri),
                protocol = ?entry.version,
                status,
                skus = self.skus.get(),
                bytes,
                redis_ms = entry.redis_time.get().map(|it| it.as_micros() as f64 / 1e3),
                computed_ms = (service_time * 1e6).round() / 1e3,
                delivered_ms = (delivered * 1e6).round() / 1e3,
                cut_by,
                "request"
            );
        }
    }
}

fn head_bytes(uri: &Uri, headers: &HeaderMap) -> usize {
    let url = uri.path_and_query().map_or(0, |url| url.as_str().len());
    let host = uri.authority().map_or(0, |host| host.as_str().len());
    let headers = headers.iter();
    let headers = headers.map(|(name, value)| name.as_str().len() + value.len() + HEADER_BYTES);
    REQUEST_BYTES + url + host + headers.sum::<usize>()
}

fn log_path(uri: &Uri) -> &str {
    let path = uri.path();
    &path[..path.floor_char_boundary(1024)]
}
