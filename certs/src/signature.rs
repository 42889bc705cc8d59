//! Verifies the signature on a certificate or a CRL.

use std::sync::LazyLock;

use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use webpki::RawPublicKeyEntity;
use x509_parser::asn1_rs::{Any, BitString, FromDer};

pub(crate) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms
});

/// The envelope that certificates and CRLs share.
pub(crate) struct Signed<'a> {
    message: &'a [u8],
    algorithm: &'a [u8],
    signature: BitString<'a>,
}

impl<'a> Signed<'a> {
    pub(crate) fn parse(der: &'a [u8]) -> Option<Self> {
        let fields = Any::from_der(der).ok()?.1.data;
        let (after_message, _) = Any::from_der(fields).ok()?;
        let (after_algorithm, algorithm) = Any::from_der(after_message).ok()?;
        Some(Self {
            message: &fields[..fields.len() - after_message.len()],
            algorithm: algorithm.data,
            signature: BitString::from_der(after_algorithm).ok()?.1,
        })
    }

    pub(crate) fn has_supported_algorithm(&self) -> bool {
        self.algorithms().next().is_some()
    }

    /// `public_key` is a SubjectPublicKeyInfo.
    pub(crate) fn is_signed_by(&self, public_key: &[u8]) -> bool {
        let public_key = SubjectPublicKeyInfoDer::from(public_key);
        RawPublicKeyEntity::try_from(&public_key).is_ok_and(|key| {
            self.algorithms().any(|algorithm| {
                key.verify_signature(algorithm, self.message, &self.signature.data)
                    .is_ok()
            })
        })
    }

    fn algorithms(&self) -> impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm> {
        let all = ALGORITHMS.all.iter().copied();
        all.filter(|known| known.signature_alg_id().as_ref() == self.algorithm)
    }
}
