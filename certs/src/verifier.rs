//! Lets rustls verify its peers with a [`Trust`].

use std::io;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    verify_tls12_signature, verify_tls13_signature, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::RawPublicKeyEntity;

use crate::certificate::Certificate;
use crate::rejection::{Reason, Rejection};
use crate::signature::ALGORITHMS;
use crate::summary::now;
use crate::trust::{Peer, Trust};

/// The verifier for one peer: a client's handshake, or the sessions with one server.
///
/// Resumption skips verification, so a session must not outlast [`Verifier::valid_until`].
#[derive(Debug)]
pub struct Verifier {
    trust: Trust,
    /// A server must hold this URI name, in place of the name that was dialled.
    uri: Option<String>,
    valid_until: AtomicI64,
    /// rustls's errors choose the alert, and have no room for the evidence.
    last_rejection: Mutex<Option<Rejection>>,
}

impl Verifier {
    pub fn new(trust: &Trust) -> Arc<Self> {
        Self::with_uri(trust, None)
    }

    pub fn with_uri(trust: &Trust, uri: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            uri,
            trust: trust.clone(),
            valid_until: AtomicI64::new(i64::MAX),
            last_rejection: Mutex::new(None),
        })
    }

    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// Whether a chain that it has verified would no longer verify.
    pub fn has_expired(&self) -> bool {
        self.valid_until() <= now()
    }

    pub(crate) fn valid_until(&self) -> i64 {
        self.valid_until.load(SeqCst)
    }

    pub(crate) fn expire_by(&self, time: i64) {
        self.valid_until.fetch_min(time, SeqCst);
    }

    /// Gives a failed handshake's error its evidence, if this verifier caused it.
    pub fn add_evidence(&self, error: io::Error) -> io::Error {
        let rejection = (self.last_rejection.lock()).unwrap_or_else(PoisonError::into_inner);
        let cause = error.get_ref().and_then(|inner| inner.downcast_ref());
        match (cause, rejection.clone()) {
            (Some(Error::InvalidCertificate(code)), Some(rejection))
                if *code == certificate_error(&rejection) =>
            {
                io::Error::new(error.kind(), Error::from(with_evidence(rejection)))
            }
            _ => error,
        }
    }

    fn verify(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        peer: Peer,
    ) -> Result<(), Error> {
        let chain = [std::slice::from_ref(leaf), rest].concat();
        match self.trust.verify(&chain, peer) {
            Ok(valid_until) => self.expire_by(valid_until),
            Err(rejection) => {
                let error = certificate_error(&rejection);
                *(self.last_rejection.lock()).unwrap_or_else(PoisonError::into_inner) =
                    Some(rejection);
                return Err(error.into());
            }
        }
        Ok(())
    }
}

/// The error for which rustls sends the fitting alert.
fn certificate_error(rejection: &Rejection) -> CertificateError {
    use Reason::*;
    match rejection.reason {
        Expired(_) => CertificateError::Expired,
        NotYetValid(_) => CertificateError::NotValidYet,
        Revoked { .. } => CertificateError::Revoked,
        UnknownIssuer { .. } | SelfSigned | IssuerMismatch { .. } | BadSignature => {
            CertificateError::UnknownIssuer
        }
        WrongName { .. } => CertificateError::NotValidForName,
        _ => with_evidence(rejection.clone()),
    }
}

fn with_evidence(rejection: Rejection) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(rejection)))
}

/// A pinned certificate may be one that rustls-webpki cannot read, such as X.509 version 1.
fn public_key(leaf: &CertificateDer) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let parsed = Certificate::parse(leaf).ok_or(CertificateError::BadEncoding)?;
    Ok(parsed.public_key.into())
}

/// In TLS 1.2, one scheme may stand for several algorithms.
fn verify_tls12_signature_with_raw_key(
    message: &[u8],
    key: &SubjectPublicKeyInfoDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = RawPublicKeyEntity::try_from(key).map_err(|_| CertificateError::BadEncoding)?;
    let schemes = ALGORITHMS.mapping.iter();
    let is_valid = (schemes.filter(|(scheme, _)| *scheme == signed.scheme))
        .flat_map(|(_, algorithms)| *algorithms)
        .any(|algorithm| (key.verify_signature(*algorithm, message, signed.signature())).is_ok());
    match is_valid {
        true => Ok(HandshakeSignatureValid::assertion()),
        false => Err(CertificateError::BadSignature.into()),
    }
}

/// The methods that rustls's two verifier traits share.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            match self.trust.is_pinned() {
                true => verify_tls12_signature_with_raw_key(message, &public_key(leaf)?, signature),
                false => verify_tls12_signature(message, leaf, signature, &ALGORITHMS),
            }
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            if self.trust.is_pinned() {
                let key = public_key(leaf)?;
                return verify_tls13_signature_with_raw_key(message, &key, signature, &ALGORITHMS);
            }
            verify_tls13_signature(message, leaf, signature, &ALGORITHMS)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let uri = self.uri.as_deref();
        self.verify(
            leaf,
            intermediates,
            uri.map_or(Peer::Server(name), Peer::ServerUri),
        )?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.trust.subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, intermediates, Peer::Client)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
