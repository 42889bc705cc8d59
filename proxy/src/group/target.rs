//! One address of a group, and how to open a verified connection to it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use certs::Verifier;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, ClientConfig};
use service::hops::{Direction, Tally};
use service::{Stream, TrustWatch};
use tokio::time::{Instant, timeout_at};

use super::sessions::Sessions;
use crate::config::TargetTls;

pub(crate) struct Target {
    /// As written, before it was resolved.
    pub(crate) host: ServerName<'static>,
    pub(crate) address: SocketAddr,
    connector: ArcSwapOption<Connector>,
    pub(super) tally: Tally,
    pub(super) open: AtomicUsize,
    /// No longer in its group: it gets no new connection.
    pub(super) is_removed: AtomicBool,
    /// Removed for longer than the drain timeout: its connections must end.
    pub(super) is_drained: AtomicBool,
}

/// A target's TLS settings and its sessions. A change of settings or of trust makes a new one,
/// and so does the expiry of anything that the target was verified with.
pub(crate) struct Connector {
    pub(crate) settings: Arc<TargetTls>,
    pub(crate) name: ServerName<'static>,
    resuming: Arc<ClientConfig>,
    sessions: Arc<Sessions>,
    verifier: Arc<Verifier>,
}

/// What to open.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dial<'a> {
    /// A PROXY header, or nothing.
    pub(crate) header: &'a [u8],
    /// The ALPN offer, or `None` for no TLS.
    pub(crate) offer: Option<&'a [Vec<u8>]>,
    /// Whether the client's first bytes are waiting to follow.
    pub(crate) has_hello: bool,
}

/// An open connection to a target.
pub(crate) struct Link {
    pub(crate) stream: Stream,
    pub(crate) trust: TrustWatch,
}

/// Counts one client connection against a target, for as long as it lives.
pub(crate) struct Lease(Arc<Target>);

/// Completes a sentence that starts with the target.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("cannot be reached: {0}")]
    Connect(io::Error),
    #[error("{}", certs::explain_io(.0, "--target-ca", Some("--target-name")))]
    Tls(io::Error),
    #[error("did not finish its TLS handshake in time")]
    SlowHandshake,
    #[error("was removed while the connection to it was opening")]
    Removed,
    #[error("did not choose the application protocol that the client was given")]
    OtherProtocol,
}

impl Target {
    pub(super) fn new(host: ServerName<'static>, address: SocketAddr) -> Self {
        Self {
            host,
            address,
            connector: ArcSwapOption::empty(),
            tally: Tally::new(Direction::Outbound),
            open: AtomicUsize::new(0),
            is_removed: AtomicBool::new(false),
            is_drained: AtomicBool::new(false),
        }
    }

    /// Keeps the sessions unless the settings have changed.
    pub(super) fn configure(&self, settings: Option<&Arc<TargetTls>>) {
        if self
            .connector
            .load()
            .as_ref()
            .map(|connector| &connector.settings)
            == settings
        {
            return;
        }
        let connector = settings.map(|settings| Connector::new(settings, &self.host));
        self.connector.store(connector);
    }

    /// `None` if the proxy opens no TLS to this target.
    pub(crate) fn connector(&self) -> Option<Arc<Connector>> {
        let connector = self.connector.load_full()?;
        let Connector {
            settings, verifier, ..
        } = &*connector;
        if settings.client.servers.is_current(verifier.trust()) && !verifier.has_expired() {
            return Some(connector);
        }
        let renewed = Connector::new(settings, &self.host);
        (self.connector).compare_and_swap(&Some(connector), Some(renewed));
        self.connector.load_full()
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained.load(SeqCst)
    }

    pub(crate) async fn dial(&self, dial: Dial<'_>, patience: Duration) -> Result<Link, Fault> {
        let deadline = Instant::now() + patience;
        let mut link = Link {
            stream: connect(self.address, dial, deadline).await?,
            trust: TrustWatch::default(),
        };
        if let Some(offer) = dial.offer {
            // A reload has taken TLS away from the group since this client was routed.
            let connector = self.connector().ok_or(Fault::Removed)?;
            let verifier = &connector.verifier;
            let config = connector.resuming.clone();
            (connector.handshake(&mut link.stream, config, verifier, offer, deadline)).await?;
            self.tally.record(&link.stream);
            link.trust = TrustWatch::new(&connector.settings.client.servers, verifier.trust());
        }
        if self.is_removed() {
            Err(Fault::Removed)
        } else {
            Ok(link)
        }
    }

    /// Opens a connection for a health check. It never resumes, so each check verifies afresh.
    pub(super) async fn dial_check(
        &self,
        port: u16,
        dial: Dial<'_>,
        deadline: Instant,
    ) -> Result<Stream, Fault> {
        let mut stream = connect(SocketAddr::new(self.address.ip(), port), dial, deadline).await?;
        if let Some(offer) = dial.offer {
            let connector = self.connector().ok_or(Fault::Removed)?;
            let (config, verifier) = connector.settings.client.config();
            (connector.handshake(&mut stream, config.into(), &verifier, offer, deadline)).await?;
            let group = stream
                .tls()
                .and_then(|tls| tls.negotiated_key_exchange_group());
            if let Some(group) = group.filter(|_| port == self.address.port()) {
                connector.sessions.prefer(group.name());
            }
        }
        Ok(stream)
    }
}

impl Connector {
    fn new(settings: &Arc<TargetTls>, host: &ServerName<'static>) -> Arc<Self> {
        let (mut config, verifier) = settings.client.config();
        let sessions = Arc::new(Sessions::default());
        config.resumption = Resumption::store(sessions.clone());
        Arc::new(Self {
            settings: settings.clone(),
            name: settings.name.as_ref().unwrap_or(host).clone(),
            resuming: config.into(),
            sessions,
            verifier,
        })
    }

    async fn handshake(
        &self,
        stream: &mut Stream,
        config: Arc<ClientConfig>,
        verifier: &Verifier,
        offer: &[Vec<u8>],
        deadline: Instant,
    ) -> Result<(), Fault> {
        let handshake = stream.connect_tls(config, self.name.clone(), offer.to_vec());
        let result = timeout_at(deadline, handshake)
            .await
            .map_err(|_| Fault::SlowHandshake)?;
        let result = result.map_err(|error| Fault::Tls(verifier.add_evidence(error)));
        result.inspect_err(|fault| {
            // Old sessions must not let in a target whose certificate no longer verifies.
            if fault.condemns_target() {
                self.sessions.clear();
            }
        })
    }
}

async fn connect(address: SocketAddr, dial: Dial<'_>, deadline: Instant) -> Result<Stream, Fault> {
    let speaks_first = dial.has_hello || dial.offer.is_some() || !dial.header.is_empty();
    let socket = timeout_at(deadline, service::net::connect(address, speaks_first)).await;
    let mut stream = Stream::new(
        socket
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(Fault::Connect)?,
    );
    stream.send(dial.header);
    Ok(stream)
}

impl Link {
    pub(crate) fn protocol(&self) -> Option<&[u8]> {
        self.stream.tls()?.alpn_protocol()
    }
}

impl Lease {
    pub(super) fn new(target: &Arc<Target>) -> Self {
        target.open.fetch_add(1, Relaxed);
        Self(target.clone())
    }
}

impl std::ops::Deref for Lease {
    type Target = Arc<Target>;

    fn deref(&self) -> &Arc<Target> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

impl Fault {
    /// Whether the target is at fault beyond doubt. Nothing that a client can cause counts, and no
    /// shortage on this host.
    pub(super) fn condemns_target(&self) -> bool {
        use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
        match self {
            Self::Connect(error) => {
                matches!(
                    error.kind(),
                    ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut
                )
            }
            _ => matches!(self.tls_error(), Some(rustls::Error::InvalidCertificate(_))),
        }
    }

    pub(super) fn is_protocol_refusal(&self) -> bool {
        self.tls_error()
            == Some(&rustls::Error::AlertReceived(
                AlertDescription::NoApplicationProtocol,
            ))
    }

    pub(super) fn tls_error(&self) -> Option<&rustls::Error> {
        let Self::Tls(error) = self else { return None };
        error.get_ref()?.downcast_ref()
    }
}
