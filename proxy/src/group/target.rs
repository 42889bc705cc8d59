//! One address of a group, and how to open a verified connection to it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use arc_swap::ArcSwapOption;
use service::hops::{Direction, HandshakeCounter};
use tokio::time::{Instant, timeout_at};
use transport::net::{self, SpeaksFirst};
use transport::{Connector, Resumption, ServerName, Stream, TlsError, TrustWatch};

use crate::config::GroupConfig;

pub(crate) struct Target {
    /// As written, before it was resolved.
    pub(super) host: ServerName<'static>,
    pub(crate) address: SocketAddr,
    connector: ArcSwapOption<Connector>,
    pub(super) handshakes: HandshakeCounter,
    pub(super) open: AtomicUsize,
    /// No longer in its group: it gets no new connection.
    pub(super) is_removed: AtomicBool,
    /// Removed for longer than the drain timeout: its connections must end.
    pub(super) is_drained: AtomicBool,
}

#[derive(Clone, Copy)]
pub(crate) struct DialOptions<'a> {
    /// Sent first, unless it is empty.
    pub(crate) proxy_header: &'a [u8],
    pub(crate) mode: DialMode<'a>,
}

/// How to open a connection to a target.
#[derive(Clone, Copy)]
pub(crate) enum DialMode<'a> {
    /// No TLS of the proxy's own.
    Plain,
    /// The same, and the client's first bytes are waiting to be sent.
    PlainClientFirst,
    /// TLS, in which the target may choose any of these ALPN protocols.
    TlsOffering(&'a [Vec<u8>]),
    /// TLS, in which the target must choose what the client was given: this protocol, or none.
    TlsRequiring(&'a [Vec<u8>]),
}

/// Counts one client's connection against a target, for as long as it lives.
pub(crate) struct TargetGuard(Arc<Target>);

/// Completes a sentence that starts with the target.
#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    #[error("cannot be reached: {0}")]
    Connect(io::Error),
    #[error("{}", certs::explain_io(.0, "--target-ca", Some("--target-name")))]
    Tls(io::Error),
    #[error("did not finish its TLS handshake in time")]
    HandshakeTimeout,
    #[error("was removed while the connection to it was opening")]
    Removed,
    #[error("did not choose the application protocol that the client was given")]
    AlpnMismatch,
}

impl Target {
    pub(super) fn new(host: ServerName<'static>, address: SocketAddr) -> Self {
        Self {
            host,
            address,
            connector: ArcSwapOption::empty(),
            handshakes: HandshakeCounter::new(Direction::Outbound),
            open: AtomicUsize::new(0),
            is_removed: AtomicBool::new(false),
            is_drained: AtomicBool::new(false),
        }
    }

    /// Keeps the TLS sessions unless the settings have changed.
    pub(super) fn configure(&self, config: &GroupConfig) {
        let name = config.args.target_name.as_ref().unwrap_or(&self.host);
        let current = self.connector.load();
        if current.as_ref().map(|it| (&it.tls, &it.name)) != config.tls.as_ref().zip(Some(name)) {
            let connector = config
                .tls
                .as_ref()
                .map(|tls| Connector::new(tls, name.clone()));
            self.connector.store(connector.map(Arc::new));
        }
    }

    /// `None` if the proxy opens no TLS to this target.
    pub(crate) fn connector(&self) -> Option<Arc<Connector>> {
        self.connector.load_full()
    }

    /// The connector for a new connection. A stale one is replaced first.
    pub(super) fn refresh_connector(&self) -> Option<Arc<Connector>> {
        let connector = self.connector()?;
        if !connector.is_stale() {
            return Some(connector);
        }
        let fresh = Connector::new(&connector.tls, connector.name.clone());
        (self.connector).compare_and_swap(&Some(connector), Some(fresh.into()));
        self.connector()
    }

    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained.load(SeqCst)
    }

    /// Opens a connection for a client.
    pub(super) async fn dial(
        &self,
        options: DialOptions<'_>,
        deadline: Instant,
    ) -> Result<(Stream, TrustWatch), DialError> {
        let (stream, trust) =
            (self.open(self.address, options, Resumption::Allowed, deadline)).await?;
        self.handshakes.record(&stream);
        match options.mode {
            _ if self.is_removed() => Err(DialError::Removed),
            DialMode::TlsRequiring(alpn) if stream.alpn() != alpn.first().map(Vec::as_slice) => {
                Err(DialError::AlpnMismatch)
            }
            _ => Ok((stream, trust)),
        }
    }

    /// Opens a connection for a health check. Its full handshake verifies the target again, and
    /// notices when the target has gained a better key exchange.
    pub(super) async fn dial_for_check(
        &self,
        port: u16,
        options: DialOptions<'_>,
        deadline: Instant,
    ) -> Result<Stream, DialError> {
        let address = SocketAddr::new(self.address.ip(), port);
        let (stream, _) = self
            .open(address, options, Resumption::Never, deadline)
            .await?;
        if let Some(connector) = self.connector().filter(|_| address == self.address) {
            connector.prefer_key_exchange_of(&stream);
        }
        Ok(stream)
    }

    async fn open(
        &self,
        address: SocketAddr,
        options: DialOptions<'_>,
        resumption: Resumption,
        deadline: Instant,
    ) -> Result<(Stream, TrustWatch), DialError> {
        let speaks_first = match options.mode {
            DialMode::Plain if options.proxy_header.is_empty() => SpeaksFirst::Unknown,
            _ => SpeaksFirst::Client,
        };
        let socket = timeout_at(deadline, net::connect(address, speaks_first)).await;
        let socket = socket.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let mut stream = Stream::new(socket.map_err(DialError::Connect)?);
        stream.send(options.proxy_header);
        let (DialMode::TlsOffering(alpn) | DialMode::TlsRequiring(alpn)) = options.mode else {
            return Ok((stream, TrustWatch::default()));
        };
        // There is none if a reload has taken TLS away from the group since the client was routed.
        let connector = self.refresh_connector().ok_or(DialError::Removed)?;
        let handshake = timeout_at(deadline, connector.connect(&mut stream, alpn, resumption));
        let trust = handshake.await.map_err(|_| DialError::HandshakeTimeout)?;
        Ok((stream, trust.map_err(DialError::Tls)?))
    }
}

impl TargetGuard {
    pub(super) fn new(target: &Arc<Target>) -> Self {
        target.open.fetch_add(1, Relaxed);
        Self(target.clone())
    }
}

impl std::ops::Deref for TargetGuard {
    type Target = Arc<Target>;

    fn deref(&self) -> &Arc<Target> {
        &self.0
    }
}

impl Drop for TargetGuard {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

impl DialError {
    /// Whether the target is at fault beyond doubt. Nothing that a client can cause counts, and no
    /// shortage on this host.
    pub(super) fn should_eject(&self) -> bool {
        use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
        match self {
            Self::Connect(error) => matches!(
                error.kind(),
                ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut
            ),
            _ => self.tls_error() == Some(TlsError::InvalidCertificate),
        }
    }

    pub(super) fn tls_error(&self) -> Option<TlsError> {
        let Self::Tls(error) = self else { return None };
        TlsError::of(error)
    }
}
