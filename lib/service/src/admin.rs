//! The read-only admin endpoint. It runs beside the workers, so load cannot silence it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use certs::{Policy, TrustFiles};
use http_body_util::Full;
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{Notify, Semaphore};
use transport::net::Address;
use transport::{KeyPairFiles, ServerTlsSettings};

use crate::acceptor::Acceptor;
use crate::access::Access;
use crate::client::{Client, ListenerSpec};
use crate::phase::{Phase, phase};
use crate::process_args::ProcessArgs;
use crate::reporter::Reporter;
use crate::server::Server;
use crate::session::{Session, SessionState};
use crate::settings::Loader;
use crate::telemetry::hops::{Direction, HandshakeCounter};
use crate::telemetry::metrics;
use crate::{live, status};

/// The name of its listener.
pub(crate) const NAME: &str = crate::client::ADMIN_LISTENER;
const MAX_CONNECTIONS: usize = 64;
/// Longer than the usual scrape intervals, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(15 * 60);
const TEXT: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
const REFRESH_SECONDS: u32 = 5;

pub(crate) struct Admin<S> {
    reporter: Arc<Reporter<S>>,
    pub(crate) acceptor: ArcSwapOption<Acceptor>,
    permits: Semaphore,
    close_oldest: Notify,
    handshakes: HandshakeCounter,
}

pub(crate) fn listener(args: &ProcessArgs) -> Option<ListenerSpec> {
    args.admin
        .map(|address| ListenerSpec::new(NAME, Address::Tcp(address)))
}

/// `None` also when its files have a fault, which must harm nothing else.
pub(crate) fn load_acceptor(args: &ProcessArgs, loader: &mut Loader) -> Result<Option<Acceptor>> {
    let Some((spec, address)) = listener(args).zip(args.admin) else {
        return Ok(None);
    };
    let key_pair = KeyPairFiles::new(&args.admin_cert, &args.admin_key, "--admin-", NAME)?;
    ensure!(
        key_pair.is_some() || args.allows_plaintext_at(address),
        "--admin {address} is off loopback, so it needs --admin-cert and --admin-key, \
             or --allow-plaintext-telemetry"
    );
    ensure!(
        key_pair.is_some() || args.admin_client_ca.is_empty(),
        "--admin-client-ca needs TLS: add --admin-cert and --admin-key"
    );
    ensure!(
        args.admin_client_crl.is_empty() || !args.admin_client_ca.is_empty(),
        "--admin-client-crl needs --admin-client-ca, the CA whose certificates it revokes"
    );
    let settings = key_pair.map(|key_pair| ServerTlsSettings {
        policy: Policy::default(),
        key_pairs: vec![key_pair],
        clients: (!args.admin_client_ca.is_empty()).then(|| TrustFiles {
            cas: args.admin_client_ca.clone(),
            crls: args.admin_client_crl.clone(),
            ca_flag: "--admin-client-ca",
            are_pins: false,
        }),
    });
    match settings
        .as_ref()
        .map(|tls| loader.server_tls(tls, NAME))
        .transpose()
    {
        Ok(tls) => Ok(Some(Acceptor {
            spec,
            tls,
            alpn: vec![b"http/1.1".into()],
            access: Access::default(),
            handshake_timeout: Duration::from_secs(10),
            tls_settings: settings,
            is_fallback: false,
        })),
        Err(fault) => {
            (loader.certs.faults).insert(format!("the admin endpoint: {fault:#}"));
            Ok(None)
        }
    }
}

impl<S: Server> Admin<S> {
    pub(crate) fn new(reporter: Arc<Reporter<S>>) -> Self {
        live::wake_on_changes();
        Self {
            reporter,
            acceptor: ArcSwapOption::empty(),
            permits: Semaphore::new(MAX_CONNECTIONS),
            close_oldest: Notify::new(),
            handshakes: HandshakeCounter::new(Direction::Inbound),
        }
    }

    /// Past the limit, the oldest connection is closed, so that idle ones cannot lock a probe out.
    pub(crate) async fn serve(self: Arc<Self>, client: Client) {
        if self.permits.available_permits() == 0 {
            self.close_oldest.notify_one();
        }
        let _permit = self.permits.acquire().await;
        tokio::select! {
            () = self.serve_http(client) => {}
            () = self.close_oldest.notified() => {}
        }
    }

    async fn serve_http(&self, mut client: Client) {
        let Some(acceptor) = self.acceptor.load_full() else {
            return;
        };
        let checks_host = acceptor.tls.is_none() && acceptor.spec.address.is_local();
        let Ok(mut session) = Session::admit(acceptor, &mut client, &self.handshakes).await else {
            return;
        };
        let state = SessionState::default();
        let reset = session.watch(&state, || (self.acceptor.load_full(), Duration::ZERO));
        let answer = service_fn(|request| {
            let is_misdirected = checks_host && has_foreign_host(&request);
            std::future::ready(Ok::<_, Infallible>(self.answer(&request, is_misdirected)))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(client.stream), answer);
        tokio::select! {
            biased;
            _ = reset => {}
            _ = tokio::time::timeout(MAX_CONNECTION_AGE, connection) => {}
        }
    }

    fn answer<B>(&self, request: &Request<B>, is_misdirected: bool) -> Response<Full<Bytes>> {
        let refresh = (request.uri().query() != Some("paused")).then_some(REFRESH_SECONDS);
        let (status, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => (
                StatusCode::METHOD_NOT_ALLOWED,
                TEXT,
                "the admin endpoint is read-only\n".into(),
            ),
            "/" | "/metrics" | "/hops" if is_misdirected => (
                StatusCode::MISDIRECTED_REQUEST,
                TEXT,
                "any web page could use that host name to reach this port; \
                 ask for localhost or the IP address, or add --admin-cert and --admin-key\n"
                    .into(),
            ),
            "/" => (
                StatusCode::OK,
                HTML,
                status::page(&self.reporter.status(), refresh),
            ),
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" if phase() != Phase::Serving => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into())
            }
            "/readyz" if !self.reporter.server.is_ready() => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting\n".into())
            }
            "/readyz" => (StatusCode::OK, TEXT, "ready\n".into()),
            "/metrics" => {
                let text = prometheus::TextEncoder::new().encode_to_string(&metrics::gather());
                (
                    StatusCode::OK,
                    prometheus::TEXT_FORMAT,
                    text.unwrap_or_default(),
                )
            }
            "/hops" => {
                let json =
                    serde_json::to_string_pretty(&self.reporter.report()).unwrap_or_default();
                (StatusCode::OK, "application/json", json + "\n")
            }
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /, /healthz, /readyz, /metrics or /hops\n".into(),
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
        if let Some(seconds) = refresh.filter(|_| kind == HTML) {
            response
                .headers_mut()
                .insert(header::REFRESH, seconds.into());
        }
        response
    }
}

/// Whether the request names a host that public DNS could answer for. A web page reads a loopback
/// port by pointing its own name there, which is called DNS rebinding.
fn has_foreign_host<B>(request: &Request<B>) -> bool {
    let is_local = |authority: Authority| {
        let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
        !host.contains('.')
            || host.ends_with(".localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let mut hosts = request.headers().get_all(header::HOST).iter();
    hosts.any(|host| !host.is_empty() && !Authority::try_from(host.as_bytes()).is_ok_and(is_local))
}
