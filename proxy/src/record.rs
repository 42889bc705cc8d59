//! How a connection ended, and the one place where that is counted and logged.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use certs::{Negotiated, Summary};
use service::{Client, Refusal};

use crate::connection::Open;
use crate::group::Unserved;
use crate::listener::{Listener, Route};
use crate::metrics::CLOSED;

#[derive(Debug)]
pub(crate) enum Outcome {
    /// Cleanly, both ways.
    Closed,
    /// Without close_notify.
    Truncated(Side),
    Reset(Side, io::Error),
    IdleTimeout,
    /// Its time to drain ran out.
    Drained,
    Revoked(Side),
    Refused(Refusal),
    NoRoute,
    /// With the fault in its files.
    RouteUnavailable(String),
    Unserved(Unserved),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Client,
    Target,
}

/// What is learnt about a connection as it opens.
pub(crate) struct Record {
    pub(crate) listener: Arc<Listener>,
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) route: Option<Arc<Route>>,
    /// In the client's handshake, in reaching a target, and from accept until both were done.
    pub(crate) handshake: Option<Elapsed>,
    pub(crate) connect: Option<Elapsed>,
    pub(crate) opening: Option<Elapsed>,
}

/// A time of up to an hour, to the microsecond. An optional one takes a quarter of a `Duration`'s room.
#[derive(Clone, Copy)]
pub(crate) struct Elapsed(NonZeroU32);

impl Record {
    pub(crate) fn new(listener: Arc<Listener>) -> Self {
        listener.metrics.accepted.inc();
        listener.metrics.open.inc();
        Self {
            listener,
            server_name: None,
            route: None,
            handshake: None,
            connect: None,
            opening: None,
        }
    }

    pub(crate) fn finish(&self, client: &Client, open: Option<&Open>, outcome: &Outcome) {
        let listener = &self.listener.endpoint.name;
        CLOSED.with_label_values(&[listener, outcome.name()]).inc();
        if !self.listener.has_access_log || matches!(outcome, Outcome::Refused(Refusal::Probe)) {
            return;
        }
        let finished = |tls: &&rustls::CommonState| !tls.is_handshaking();
        let (hop1, target) = (
            client.stream.tls().filter(finished),
            open.map(|open| &open.target),
        );
        let leaf = hop1.and_then(|tls| Summary::of(tls.peer_certificates()?.first()?).ok());
        let hop1 = hop1.map(Negotiated::of);
        let hop2 = target
            .and_then(|target| target.link.stream.tls())
            .map(Negotiated::of);
        let (hop1, hop2, route) = (hop1.as_ref(), hop2.as_ref(), self.route.as_ref());
        let connector = hop2
            .and(target)
            .and_then(|target| target.target.connector());
        let [from_client, from_target] = open.map_or([0, 0], |open| open.relay.bytes());
        tracing::info!(
            listener,
            client = %client.address,
            server_name = self.server_name.as_deref(),
            mode = route.map(|route| route.handling.mode().name()),
            client_version = hop1.map(|tls| &*tls.version),
            client_cipher = hop1.map(|tls| &*tls.cipher),
            client_group = hop1.map(|tls| &*tls.group),
            client_alpn = hop1.and_then(|tls| tls.alpn.as_deref()),
            client_resumed = hop1.map(|tls| tls.resumed),
            client_identity = leaf.as_ref().map(Summary::label),
            client_serial = leaf.as_ref().map(|leaf| leaf.serial.as_str()),
            group = route.map(|route| route.group.name.as_str()),
            target = target.map(|target| display(target.target.address)),
            target_version = hop2.map(|tls| &*tls.version),
            target_cipher = hop2.map(|tls| &*tls.cipher),
            target_group = hop2.map(|tls| &*tls.group),
            target_alpn = hop2.and_then(|tls| tls.alpn.as_deref()),
            target_resumed = hop2.map(|tls| tls.resumed),
            target_identity = connector.as_ref().map(|connector| connector.name.to_str()).as_deref(),
            target_warm = hop2.and(target).map(|target| target.was_warm),
            attempts = target.map(|target| target.attempts),
            bytes_from_client = from_client,
            bytes_from_target = from_target,
            handshake_ms = self.handshake.map(Elapsed::millis),
            connect_ms = self.connect.map(Elapsed::millis),
            opening_ms = self.opening.map(Elapsed::millis),
            duration_ms = client.accepted.elapsed().as_micros() as f64 / 1e3,
            outcome = outcome.name(),
            error = outcome.error(),
            "connection"
        );
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.listener.metrics.open.dec();
    }
}

impl Outcome {
    fn name(&self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Truncated(Side::Client) => "client_truncated",
            Self::Truncated(Side::Target) => "target_truncated",
            Self::Reset(Side::Client, _) => "client_reset",
            Self::Reset(Side::Target, _) => "target_reset",
            Self::IdleTimeout => "idle_timeout",
            Self::Drained => "drained",
            Self::Revoked(Side::Client) => "client_revoked",
            Self::Revoked(Side::Target) => "target_revoked",
            Self::Refused(refusal) => refusal.outcome(),
            Self::NoRoute => "no_route",
            Self::RouteUnavailable(_) => "route_unavailable",
            Self::Unserved(Unserved::ProtocolRefused) => "alpn_refused",
            Self::Unserved(Unserved::NoTarget(_)) => "no_target",
        }
    }

    fn error(&self) -> Option<String> {
        Some(match self {
            Self::Reset(Side::Client, error) => format!(
                "the client {}",
                certs::explain_io(error, "--client-ca", None)
            ),
            Self::Reset(Side::Target, error) => format!(
                "the target {}",
                certs::explain_io(error, "--target-ca", None)
            ),
            Self::Refused(refusal) => refusal.to_string(),
            Self::NoRoute => {
                "no route has this server name, and the listener has no default".into()
            }
            Self::RouteUnavailable(fault) => fault.clone(),
            Self::Unserved(unserved) => unserved.to_string(),
            _ => return None,
        })
    }
}

impl From<Refusal> for Outcome {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Unserved> for Outcome {
    fn from(unserved: Unserved) -> Self {
        Self::Unserved(unserved)
    }
}

impl Side {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Client => Self::Target,
            Self::Target => Self::Client,
        }
    }
}

impl From<Duration> for Elapsed {
    fn from(time: Duration) -> Self {
        let micros = u32::try_from(time.as_micros()).unwrap_or(u32::MAX);
        Self(NonZeroU32::new(micros).unwrap_or(NonZeroU32::MIN))
    }
}

impl Elapsed {
    fn millis(self) -> f64 {
        f64::from(self.0.get()) / 1e3
    }
}

impl From<Elapsed> for Duration {
    fn from(time: Elapsed) -> Self {
        Self::from_micros(time.0.get().into())
    }
}
