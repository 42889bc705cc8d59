//! Handshakes by rustls: what a server negotiates, and each certificate that it has.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use certs::{Negotiated, Policy};
use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::ALL_KX_GROUPS;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::server::{NO_TLS, Server, send};
use crate::endpoint::Protocol;
use crate::tls::Group;

/// The signature schemes that each kind of key can make: the NIST and Brainpool curves, EdDSA,
/// ML-DSA, RSA-PSS keys and RSA.
const KEY_KINDS: [&[u16]; 13] = [
    &[0x0403],
    &[0x0503],
    &[0x0603],
    &[0x081a],
    &[0x081b],
    &[0x081c],
    &[0x0807],
    &[0x0808],
    &[0x0904],
    &[0x0905],
    &[0x0906],
    &[0x0809, 0x080a, 0x080b],
    &[0x0804, 0x0805, 0x0806],
];
/// TLS 1.3 allows these in certificates only. In TLS 1.2 an RSA key makes them too.
const RSA_PKCS1: [u16; 3] = [0x0401, 0x0501, 0x0601];

pub type Chain = Vec<CertificateDer<'static>>;

#[derive(Debug, Default)]
pub struct Handshake {
    /// As presented, and not yet verified.
    pub chain: Chain,
    /// Present once the server has proved that it holds the certificate's key.
    pub negotiated: Option<Negotiated>,
    pub asked_for_certificate: bool,
    /// In its STARTTLS exchange.
    pub declined_tls: bool,
    /// Completes a sentence that starts with the server.
    pub failure: Option<String>,
}

/// Records what the server sends. It accepts any chain, so that a bad one can be described; the
/// chain is verified afterwards, and no probe sends anything secret.
#[derive(Debug)]
pub struct Recorder {
    provider: Arc<CryptoProvider>,
    schemes: Vec<SignatureScheme>,
    identity: Option<Arc<CertifiedKey>>,
    chain: OnceLock<Chain>,
    scheme: OnceLock<SignatureScheme>,
    signature_verified: AtomicBool,
    certificate_requested: AtomicBool,
}

impl Server {
    pub(super) async fn handshake(&self) -> Handshake {
        let (mut handshake, mut error) = match self.protocol {
            Protocol::Unknown | Protocol::Http => {
                self.handshake_offering(&["h2", "http/1.1"]).await
            }
            _ => self.handshake_offering(self.alpn_for_requests()).await,
        };
        if error.as_ref().and_then(alert) == Some(AlertDescription::NoApplicationProtocol) {
            (handshake, error) = self.handshake_offering(&[]).await;
        }
        handshake.declined_tls = error.as_ref().is_some_and(|error| error.kind() == NO_TLS);
        handshake.failure = error.map(|error| match error.kind() {
            io::ErrorKind::TimedOut => format!("did not finish TLS within {:?}", self.timeout),
            _ => certs::explain_io(&error, "--ca", None),
        });
        handshake
    }

    pub(super) fn alpn_for_requests(&self) -> &'static [&'static str] {
        match self.protocol {
            Protocol::Postgres => &["postgresql"],
            _ => &[],
        }
    }

    /// TLS is driven by hand, because its state is evidence after a failure too.
    async fn handshake_offering(&self, alpn: &[&str]) -> (Handshake, Option<io::Error>) {
        let recorder = Recorder::new(None);
        let mut tls = match self.start(&recorder, alpn) {
            Ok(tls) => tls,
            Err(error) => return (Handshake::default(), Some(error)),
        };
        let result = timeout(self.timeout, async {
            let mut stream = self.dial().await?;
            while tls.is_handshaking() {
                exchange(&mut tls, &mut stream).await?;
            }
            tls.send_close_notify();
            flush(&mut tls, &mut stream).await;
            Ok(())
        });
        let result = result.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let negotiated = || {
            let group = tls
                .negotiated_key_exchange_group()
                .map(|group| Group::Named(group.name().into()));
            let usual = Negotiated::of(&tls);
            Negotiated {
                key_exchange: group.map_or(usual.key_exchange.clone(), |it| it.to_string().into()),
                ..usual
            }
        };
        let handshake = Handshake {
            chain: recorder.chain.get().cloned().unwrap_or_default(),
            negotiated: recorder.has_verified_signature().then(negotiated),
            asked_for_certificate: recorder.certificate_requested.load(Ordering::Relaxed),
            ..Handshake::default()
        };
        (handshake, result.err())
    }

    /// A server chooses its certificate by the signatures that a client accepts. So offer every
    /// kind of key, withdraw the one that it uses, and repeat. No handshake is finished.
    /// An error says why the list may be incomplete.
    pub(super) async fn certificates(&self, found: &mut Vec<Chain>) -> Result<(), String> {
        let mut schemes = [&KEY_KINDS.concat()[..], &RSA_PKCS1].concat();
        loop {
            let recorder = Recorder::offering(schemes.iter().map(|code| (*code).into()).collect());
            let mut tls = self
                .start(&recorder, self.alpn_for_requests())
                .map_err(|error| error.to_string())?;
            let attempt = timeout(self.timeout, async {
                let mut stream = self.dial().await?;
                while recorder.scheme.get().is_none()
                    && exchange(&mut tls, &mut stream).await.is_ok()
                {}
                io::Result::Ok(())
            });
            let result = attempt.await.map_err(|_| "no answer in time".to_owned());
            found.extend(
                recorder
                    .chain
                    .get()
                    .filter(|chain| !found.contains(chain))
                    .cloned(),
            );
            result?.map_err(|error| error.to_string())?;
            let Some(used) = recorder.scheme.get().map(|scheme| u16::from(*scheme)) else {
                return Ok(());
            };
            let count = schemes.len();
            let kind = KEY_KINDS
                .into_iter()
                .find(|kind| kind.contains(&used))
                .unwrap_or(&RSA_PKCS1);
            schemes.retain(|code| !kind.contains(code));
            if schemes.len() == count || schemes.is_empty() {
                return Ok(());
            }
        }
    }

    fn start(&self, recorder: &Arc<Recorder>, alpn: &[&str]) -> io::Result<ClientConnection> {
        ClientConnection::new(recorder.config(alpn)?, self.name.clone()).map_err(io::Error::other)
    }
}

/// Sends what is pending, then processes one read.
async fn exchange(tls: &mut ClientConnection, stream: &mut TcpStream) -> io::Result<()> {
    flush(tls, stream).await;
    let mut buffer = [0; 4096];
    let mut received = match stream.read(&mut buffer).await? {
        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        length => &buffer[..length],
    };
    while !received.is_empty() && tls.read_tls(&mut received)? > 0 {
        tls.process_new_packets().map_err(io::Error::other)?;
    }
    Ok(())
}

async fn flush(tls: &mut ClientConnection, stream: &mut TcpStream) {
    let mut pending = Vec::new();
    while tls.wants_write() && tls.write_tls(&mut pending).is_ok() {}
    send(stream, &pending).await;
}

pub fn alert(error: &io::Error) -> Option<AlertDescription> {
    match error.get_ref()?.downcast_ref()? {
        Error::AlertReceived(alert) => Some(*alert),
        _ => None,
    }
}

impl Recorder {
    pub(super) fn new(identity: Option<Arc<CertifiedKey>>) -> Arc<Self> {
        let algorithms = Policy::default()
            .provider()
            .signature_verification_algorithms;
        Arc::new(Self {
            identity,
            ..Self::with_schemes(algorithms.supported_schemes())
        })
    }

    fn offering(schemes: Vec<SignatureScheme>) -> Arc<Self> {
        Arc::new(Self::with_schemes(schemes))
    }

    fn with_schemes(schemes: Vec<SignatureScheme>) -> Self {
        let mut provider = Arc::unwrap_or_clone(Policy::default().provider());
        // The usual groups stay first, so the handshake is the one that everyhop's clients make.
        for group in ALL_KX_GROUPS {
            if provider
                .kx_groups
                .iter()
                .all(|usual| usual.name() != group.name())
            {
                provider.kx_groups.push(*group);
            }
        }
        Self {
            provider: provider.into(),
            schemes,
            identity: None,
            chain: OnceLock::new(),
            scheme: OnceLock::new(),
            signature_verified: AtomicBool::new(false),
            certificate_requested: AtomicBool::new(false),
        }
    }

    pub(super) fn config(self: &Arc<Self>, alpn: &[&str]) -> io::Result<Arc<ClientConfig>> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_client_cert_resolver(self.clone());
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        Ok(config.into())
    }

    pub(super) fn has_verified_signature(&self) -> bool {
        self.signature_verified.load(Ordering::Relaxed)
    }

    fn record(&self, signed: &DigitallySignedStruct, result: Verified) -> Verified {
        self.scheme.get_or_init(|| signed.scheme);
        self.signature_verified
            .store(result.is_ok(), Ordering::Relaxed);
        result
    }
}

type Verified = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for Recorder {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let chain = [leaf].into_iter().chain(issuers);
        self.chain
            .get_or_init(|| chain.map(|der| der.clone().into_owned()).collect());
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified {
        let algorithms = &self.provider.signature_verification_algorithms;
        self.record(
            signed,
            verify_tls12_signature(message, leaf, signed, algorithms),
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified {
        let algorithms = &self.provider.signature_verification_algorithms;
        self.record(
            signed,
            verify_tls13_signature(message, leaf, signed, algorithms),
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}

impl ResolvesClientCert for Recorder {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.certificate_requested.store(true, Ordering::Relaxed);
        self.identity.clone()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
