//! Counts and logs each connection of a listener.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use certs::Summary;
use service::{Client, Refusal};

use crate::connection::Connection;
use crate::listener::Listener;
use crate::metrics::CLOSED;
use crate::outcome::Outcome;
use crate::routing::Routed;

/// A connection's listener, and how long each step of its opening took.
pub(crate) struct AccessLog {
    pub(crate) listener: Arc<Listener>,
    /// The time in the client's handshake.
    pub(crate) handshake: Timing,
    /// The time in reaching a target.
    pub(crate) connect: Timing,
    /// The time from accepting the client until both were done.
    pub(crate) opening: Timing,
}

/// Microseconds, up to 71 minutes. Every open connection keeps three, and a `Duration` is four times as large.
#[derive(Default)]
pub(crate) struct Timing(Option<NonZeroU32>);

impl AccessLog {
    pub(crate) fn new(listener: Arc<Listener>) -> Self {
        listener.metrics.accepted.inc();
        listener.metrics.open.inc();
        Self {
            listener,
            handshake: Timing::default(),
            connect: Timing::default(),
            opening: Timing::default(),
        }
    }

    pub(crate) fn finish(
        &self,
        client: &Client,
        routed: &Routed,
        connection: Option<&Connection>,
        outcome: &Outcome,
    ) {
        let listener = &self.listener.spec.name;
        CLOSED.with_label_values(&[listener, outcome.name()]).inc();
        if let Some(connection) = connection {
            let counters = &connection.target_connection.target.metrics.bytes;
            (counters.iter().zip(connection.bytes())).for_each(|(it, bytes)| it.inc_by(bytes));
        }
        if !self.listener.has_access_log || matches!(outcome, Outcome::Refused(Refusal::Probe)) {
            return tracing::debug!(client = %client.address, outcome = outcome.name(), "closed");
        }
        let route = routed.route.as_ref();
        let proxy_header = client.proxy_header.as_deref();
        let hop1 = client.stream.negotiated();
        let hop1 = hop1.as_ref();
        let leaf = hop1.and_then(|_| Summary::of(client.stream.peer_chain().first()?).ok());
        let target = connection.map(|connection| &connection.target_connection);
        let hop2 = target.and_then(|target| target.stream.negotiated());
        let hop2 = hop2.as_ref();
        let [from_client, from_target] = connection.map_or([0, 0], Connection::bytes);
        tracing::info!(
            id = connection.map(|it| display(it.registration.id())),
            listener,
            client = %client.address,
            vpc_endpoint_id = proxy_header.and_then(|it| it.vpc_endpoint_id.as_deref()),
            forwarded_identity = proxy_header.and_then(|it| it.identity.as_deref()),
            proxy_tlvs = proxy_header.and_then(|it| it.tlvs.as_deref()),
            server_name = routed.server_name.as_deref(),
            mode = route.map(|route| route.mode_config.mode().name()),
            client_version = hop1.map(|tls| &*tls.version),
            client_cipher = hop1.map(|tls| &*tls.cipher),
            client_group = hop1.map(|tls| &*tls.key_exchange),
            client_alpn = hop1.and_then(|tls| tls.alpn.as_deref()),
            client_resumed = hop1.map(|tls| tls.resumed),
            client_identity = leaf.as_ref().map(Summary::identity),
            client_serial = leaf.as_ref().map(|leaf| leaf.serial.as_str()),
            group = routed.group.as_ref().map(|group| group.name.as_str()),
            target = target.map(|it| display(&it.target.address)),
            target_source = target.and_then(|it| it.stream.socket().local_addr().ok()).map(display),
            target_version = hop2.map(|tls| &*tls.version),
            target_cipher = hop2.map(|tls| &*tls.cipher),
            target_group = hop2.map(|tls| &*tls.key_exchange),
            target_alpn = hop2.and_then(|tls| tls.alpn.as_deref()),
            target_resumed = hop2.map(|tls| tls.resumed),
            target_identity = target.and_then(|it| it.trust.verified_name()),
            target_warm = hop2.and(target).map(|target| target.was_warm),
            attempts = target.map(|target| target.attempts),
            bytes_from_client = from_client,
            bytes_from_target = from_target,
            handshake_ms = self.handshake.milliseconds(),
            connect_ms = self.connect.milliseconds(),
            opening_ms = self.opening.milliseconds(),
            duration_ms = milliseconds(client.accepted.elapsed()),
            outcome = outcome.name(),
            error = outcome.error(),
            "connection"
        );
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        self.listener.metrics.open.dec();
    }
}

impl Timing {
    pub(crate) fn add(&mut self, time: Duration) {
        let total = time.as_micros() + self.0.map_or(0, |before| before.get().into());
        self.0 = NonZeroU32::new(total.clamp(1, u32::MAX.into()) as u32);
    }

    fn milliseconds(&self) -> Option<f64> {
        self.0
            .map(|microseconds| f64::from(microseconds.get()) / 1e3)
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
