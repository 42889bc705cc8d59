//! The dialling side of TLS, for the proxy's targets and for Redis.

use std::hash::{Hash, Hasher};
use std::io;
use std::sync::Arc;

use anyhow::Result;
use certs::{CertLoader, Identity, Policy, Purpose, Trust, TrustFiles, TrustStore, Verifier};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use super::key_pair::KeyPairFiles;
use super::sessions::SessionCache;
use super::watch::TrustWatch;
use crate::error::TlsError;
use crate::record_layer::RecordLayer;
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub struct ClientTlsSettings {
    pub policy: Policy,
    pub servers: TrustFiles,
    pub key_pair: Option<KeyPairFiles>,
}

/// Whom a client trusts, and what it presents.
pub struct ClientTls {
    pub policy: Policy,
    pub identity: Option<Identity>,
    pub servers: Arc<TrustStore>,
    /// Each connector copies this, and adds a verifier.
    template: ClientConfig,
}

/// Opens TLS to one server, and has the sessions with it.
pub struct Connector {
    pub tls: Arc<ClientTls>,
    /// It is sent in the hello, and verified unless there is a `uri`.
    pub name: ServerName<'static>,
    pub uri: Option<String>,
    /// The name that the server's certificate must hold. A pinned key needs none.
    pub verified_name: Option<Arc<str>>,
    resuming: Arc<ClientConfig>,
    sessions: Arc<SessionCache>,
    verifier: Arc<Verifier>,
}

#[derive(Clone, Copy, Debug)]
pub enum Resumption {
    Allowed,
    /// A full handshake, which verifies the server's chain.
    Never,
}

impl ClientTlsSettings {
    pub fn load(&self, certs: &mut CertLoader) -> Result<Arc<ClientTls>> {
        let servers = certs.trust(self.servers.clone())?;
        let identity = (self.key_pair.as_ref())
            .map(|pair| pair.load(certs, Purpose::Client))
            .transpose()?;
        let mut template =
            (self.policy).client(Verifier::new(&Trust::empty()), identity.as_ref())?;
        // rustls's own session store reserves its memory up front, and no connector uses it.
        template.resumption = rustls::client::Resumption::disabled();
        Ok(Arc::new(ClientTls {
            policy: self.policy.clone(),
            identity,
            servers,
            template,
        }))
    }
}

impl PartialEq for ClientTls {
    fn eq(&self, other: &Self) -> bool {
        self.policy == other.policy
            && self.identity == other.identity
            && Arc::ptr_eq(&self.servers, &other.servers)
    }
}

impl Eq for ClientTls {}

impl Hash for ClientTls {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.servers).hash(state);
        (self.identity.as_ref().map(|it| &it.leaf().sha256)).hash(state);
    }
}

impl Connector {
    pub fn new(tls: &Arc<ClientTls>, name: ServerName<'static>) -> Self {
        Self::with_uri(tls, name, None)
    }

    pub fn with_uri(tls: &Arc<ClientTls>, name: ServerName<'static>, uri: Option<String>) -> Self {
        let verifier = Verifier::with_uri(&tls.servers.current(), uri.clone());
        let sessions = Arc::new(SessionCache::default());
        let mut config = tls.template.clone();
        config
            .dangerous()
            .set_certificate_verifier(verifier.clone());
        config.resumption = rustls::client::Resumption::store(sessions.clone());
        let verified_name = (uri.as_deref()).map_or_else(|| name.to_str().into(), Arc::from);
        Self {
            verified_name: Some(verified_name).filter(|_| !verifier.trust().is_pinned()),
            tls: tls.clone(),
            name,
            uri,
            resuming: config.into(),
            sessions,
            verifier,
        }
    }

    /// Whether it must be replaced, because the trust has changed or part of the server's chain
    /// has expired. A resumed session would notice neither.
    pub fn is_stale(&self) -> bool {
        !self.tls.servers.is_current(self.verifier.trust()) || self.verifier.has_expired()
    }

    pub async fn connect(
        &self,
        stream: &mut Stream,
        alpn: &[Vec<u8>],
        resumption: Resumption,
    ) -> io::Result<TrustWatch> {
        let mut config = self.resuming.clone();
        if let Resumption::Never = resumption {
            Arc::make_mut(&mut config).resumption = rustls::client::Resumption::disabled();
        }
        let start = || RecordLayer::client(config, self.name.clone(), alpn.to_vec());
        if let Err(error) = stream.handshake(start, |_| Ok(())).await {
            // Old sessions must not admit a server whose certificate no longer verifies.
            if TlsError::of(&error) == Some(TlsError::InvalidCertificate) {
                self.sessions.clear();
            }
            return Err(self.verifier.add_evidence(error));
        }
        Ok(TrustWatch::new(
            &self.tls.servers,
            self.verifier.trust(),
            self.verified_name.clone(),
        ))
    }

    /// Makes resuming handshakes offer only the key exchange that a full one chose, which saves a key share.
    pub fn prefer_key_exchange(&self, key_exchange: u16) {
        self.sessions.set_key_exchange(key_exchange.into());
    }
}
