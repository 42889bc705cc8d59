//! The read-only admin endpoint. It runs beside the workers, so load cannot silence it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{Notify, Semaphore, SetOnce};

use super::hops::{self, Direction, Report, Tally};
use crate::{Client, Door, Phase, Server, phase};

const MOST_CONNECTIONS: usize = 64;
/// Longer than the usual scrape intervals, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const LONGEST_CONNECTION: Duration = Duration::from_secs(15 * 60);
const TEXT: &str = "text/plain; charset=utf-8";

pub(crate) struct Admin<S> {
    server: Arc<S>,
    pub(crate) door: ArcSwapOption<Door>,
    /// Each listener's name, and the address that it really has.
    pub(crate) bound: ArcSwap<Vec<(String, SocketAddr)>>,
    places: Semaphore,
    make_way: Notify,
    tally: Tally,
}

impl<S: Server> Admin<S> {
    pub(crate) fn new(server: Arc<S>) -> Self {
        let (places, tally) = (
            Semaphore::new(MOST_CONNECTIONS),
            Tally::new(Direction::Inbound),
        );
        Self {
            server,
            door: ArcSwapOption::empty(),
            bound: ArcSwap::default(),
            places,
            make_way: Notify::new(),
            tally,
        }
    }

    /// Past the limit, the oldest connection makes way, so that idle ones cannot lock a probe out.
    pub(crate) async fn serve(self: Arc<Self>, client: Client) {
        if self.places.available_permits() == 0 {
            self.make_way.notify_one();
        }
        let _place = self.places.acquire().await;
        tokio::select! {
            () = self.converse(client) => {}
            () = self.make_way.notified() => {}
        }
    }

    async fn converse(&self, mut client: Client) {
        let Some(door) = self.door.load_full() else {
            return;
        };
        let Ok(watch) = door.admit(&mut client, &["http/1.1"], &self.tally).await else {
            return;
        };
        let chain = client.stream.peer_chain().to_vec();
        let drain = SetOnce::new();
        let current = || (self.door.load_full(), Duration::ZERO);
        let untrusted = Door::watch_client(watch, client.address, &chain, &drain, current);
        let answer =
            service_fn(|request| std::future::ready(Ok::<_, Infallible>(self.answer(&request))));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(client.stream), answer);
        tokio::select! {
            biased;
            () = untrusted => {}
            _ = tokio::time::timeout(LONGEST_CONNECTION, connection) => {}
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        let (status, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => (
                StatusCode::METHOD_NOT_ALLOWED,
                TEXT,
                "the admin endpoint is read-only\n".into(),
            ),
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" if phase() != Phase::Serving => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into())
            }
            "/readyz" if !self.server.is_ready() => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting\n".into())
            }
            "/readyz" => (StatusCode::OK, TEXT, "ready\n".into()),
            "/metrics" => {
                let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather());
                (
                    StatusCode::OK,
                    prometheus::TEXT_FORMAT,
                    text.unwrap_or_default(),
                )
            }
            "/hops" => {
                let json = serde_json::to_string_pretty(&self.report()).unwrap_or_default();
                (StatusCode::OK, "application/json", json + "\n")
            }
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /healthz, /readyz, /metrics or /hops\n".into(),
            ),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        response
            .headers_mut()
            .insert(header::ALLOW, header::HeaderValue::from_static("GET, HEAD"));
        response
    }

    fn report(&self) -> Report {
        let (mut hops, bound) = (self.server.hops(), self.bound.load());
        for hop in &mut hops {
            if let Some((_, address)) = bound
                .iter()
                .find(|(name, _)| Some(name) == hop.listener.as_ref())
            {
                hop.address = address.to_string();
            }
        }
        Report {
            format: hops::FORMAT,
            role: S::ROLE.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            hops,
        }
    }
}
