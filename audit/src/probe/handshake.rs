//! Full handshakes: what a server presents and negotiates, and which clients it admits.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use certs::{Identity, Negotiated, Policy};
use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::server::{Protocol, Server, http_status};
use crate::untrusted_cert;

#[derive(Debug, Default)]
pub struct Handshake {
    /// As presented, and not yet verified.
    pub chain: Vec<CertificateDer<'static>>,
    /// Present once the server has proved that it holds the certificate's key.
    pub negotiated: Option<Negotiated>,
    pub asked_for_certificate: bool,
    /// Completes a sentence that starts with the server.
    pub failure: Option<String>,
}

/// How the server treated each kind of client.
#[derive(Debug)]
pub struct Clients {
    pub anonymous: Admission,
    /// One with a self-signed certificate.
    pub untrusted: Admission,
    /// One for each identity given with `--cert`.
    pub given: Vec<Admission>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The server answered a request.
    Admitted {
        http_status: Option<u16>,
    },
    /// It sent a TLS alert.
    Refused,
    /// It closed without an alert.
    Closed,
    Silent,
}

/// One connection. TLS is driven by hand, because its state is evidence after a failure too.
struct Attempt {
    tls: ClientConnection,
    recorder: Arc<Recorder>,
}

/// Records what the server sends. It accepts any chain, so that a bad one can be described; the
/// chain is verified afterwards, and no probe sends anything secret.
#[derive(Debug)]
struct Recorder {
    algorithms: WebPkiSupportedAlgorithms,
    identity: Option<Arc<CertifiedKey>>,
    chain: OnceLock<Vec<CertificateDer<'static>>>,
    signature_verified: AtomicBool,
    certificate_requested: AtomicBool,
}

impl Server {
    pub(super) async fn handshake(&self) -> Handshake {
        let (mut handshake, mut error) = match self.protocol {
            Protocol::Redis => self.handshake_offering(&[]).await,
            Protocol::Other => self.handshake_offering(&["h2", "http/1.1"]).await,
        };
        if error.as_ref().and_then(alert) == Some(AlertDescription::NoApplicationProtocol) {
            (handshake, error) = self.handshake_offering(&[]).await;
        }
        handshake.failure = error.map(|error| match error.kind() {
            io::ErrorKind::TimedOut => format!("did not finish TLS within {:?}", self.timeout),
            _ => certs::explain_io(&error, "--ca", None),
        });
        handshake
    }

    async fn handshake_offering(&self, alpn: &[&str]) -> (Handshake, Option<io::Error>) {
        let mut attempt = match Attempt::new(self, None, alpn) {
            Ok(attempt) => attempt,
            Err(error) => return (Handshake::default(), Some(io::Error::other(error))),
        };
        let result = timeout(self.timeout, async {
            let mut stream = attempt.connect(self).await?;
            attempt.close(&mut stream).await;
            Ok(())
        });
        let result = result.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let recorder = &attempt.recorder;
        let signature_verified = recorder.signature_verified.load(Ordering::Relaxed);
        let handshake = Handshake {
            chain: recorder.chain.get().cloned().unwrap_or_default(),
            negotiated: signature_verified.then(|| Negotiated::of(&attempt.tls)),
            asked_for_certificate: recorder.certificate_requested.load(Ordering::Relaxed),
            failure: None,
        };
        (handshake, result.err())
    }

    pub(super) async fn clients(&self, identities: &[Identity]) -> Clients {
        let untrusted = async {
            match untrusted_cert::self_signed(Vec::new()) {
                Ok(identity) => self.admission(Some(identity)).await,
                Err(_) => Admission::Silent,
            }
        };
        let given = identities
            .iter()
            .map(|identity| self.admission(Some(identity.certified())));
        let given = futures_util::future::join_all(given);
        let (anonymous, untrusted, given) = tokio::join!(self.admission(None), untrusted, given);
        Clients {
            anonymous,
            untrusted,
            given,
        }
    }

    /// A TLS 1.3 handshake ends for the client before the server has verified it, so only the
    /// answer to a request shows that a client was admitted.
    async fn admission(&self, identity: Option<Arc<CertifiedKey>>) -> Admission {
        let Ok(mut attempt) = Attempt::new(self, identity, &[]) else {
            return Admission::Silent;
        };
        let exchange = timeout(self.timeout, async {
            let mut stream = attempt.connect(self).await?;
            let reply = attempt.request(&mut stream, self.request()).await?;
            attempt.close(&mut stream).await;
            Ok(reply)
        });
        match exchange.await {
            Err(_) => Admission::Silent,
            Ok(Ok(reply)) if !reply.is_empty() => Admission::Admitted {
                http_status: http_status(&reply),
            },
            _ if !attempt.recorder.signature_verified.load(Ordering::Relaxed) => Admission::Silent,
            Ok(Err(error)) if alert(&error).is_some() => Admission::Refused,
            Ok(_) => Admission::Closed,
        }
    }
}

impl Admission {
    pub fn is_admitted(&self) -> bool {
        matches!(self, Self::Admitted { .. })
    }
}

impl Attempt {
    fn new(
        server: &Server,
        identity: Option<Arc<CertifiedKey>>,
        alpn: &[&str],
    ) -> Result<Self, Error> {
        let provider = Policy::default().provider();
        let recorder = Arc::new(Recorder {
            algorithms: provider.signature_verification_algorithms,
            identity,
            chain: OnceLock::new(),
            signature_verified: AtomicBool::new(false),
            certificate_requested: AtomicBool::new(false),
        });
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(recorder.clone())
            .with_client_cert_resolver(recorder.clone());
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        let tls = ClientConnection::new(Arc::new(config), server.name.clone())?;
        Ok(Self { tls, recorder })
    }

    async fn connect(&mut self, server: &Server) -> io::Result<TcpStream> {
        let mut stream = server.dial().await?;
        while self.tls.is_handshaking() {
            self.exchange(&mut stream).await?;
        }
        Ok(stream)
    }

    /// Returns the start of the reply, which is empty after a clean close.
    async fn request(&mut self, stream: &mut TcpStream, request: &[u8]) -> io::Result<Vec<u8>> {
        self.tls.writer().write_all(request)?;
        let mut reply = [0; 64];
        loop {
            match self.tls.reader().read(&mut reply) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Ok(reply[..result?].to_vec()),
            }
            self.exchange(stream).await?;
        }
    }

    async fn close(&mut self, stream: &mut TcpStream) {
        self.tls.send_close_notify();
        self.send(stream).await;
    }

    /// Sends what is pending, then processes one read.
    async fn exchange(&mut self, stream: &mut TcpStream) -> io::Result<()> {
        self.send(stream).await;
        let mut buffer = [0; 4096];
        let mut received = match stream.read(&mut buffer).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => &buffer[..length],
        };
        while !received.is_empty() && self.tls.read_tls(&mut received)? > 0 {
            self.tls.process_new_packets().map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// A failed write is left for the next read to explain: an alert may be waiting there.
    async fn send(&mut self, stream: &mut TcpStream) {
        let mut pending = Vec::new();
        while self.tls.wants_write() && self.tls.write_tls(&mut pending).is_ok() {}
        let _ = stream.write_all(&pending).await;
    }
}

pub fn alert(error: &io::Error) -> Option<AlertDescription> {
    match error.get_ref()?.downcast_ref()? {
        Error::AlertReceived(alert) => Some(*alert),
        _ => None,
    }
}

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
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &self.algorithms)
            .inspect(|_| self.signature_verified.store(true, Ordering::Relaxed))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signed, &self.algorithms)
            .inspect(|_| self.signature_verified.store(true, Ordering::Relaxed))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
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
