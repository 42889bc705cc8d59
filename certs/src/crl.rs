//! One certificate revocation list, parsed and indexed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use x509_parser::num_bigint::BigUint;
use x509_parser::oid_registry::OID_X509_EXT_DELTA_CRL_INDICATOR;
use x509_parser::prelude::{CertificateRevocationList, FromDer, ParsedExtension, ReasonCode};

use crate::certificate::{Certificate, distribution_names};
use crate::signature::Signed;
use crate::summary::{CLOCK_SKEW_SECONDS, algorithm_name};

#[derive(Debug)]
pub(crate) struct Crl {
    pub(crate) file: PathBuf,
    pub(crate) issuer_name: String,
    pub(crate) series: Series,
    pub(crate) number: Option<BigUint>,
    pub(crate) this_update: i64,
    pub(crate) next_update: Option<i64>,
    /// A delta CRL, or one for some reasons only, can revoke a certificate but not clear it.
    pub(crate) is_complete: bool,
    pub(crate) serials: HashSet<Box<[u8]>>,
    pub(crate) sha256: Vec<u8>,
    der: Vec<u8>,
    /// Whether each public key that was tried has signed it.
    signers: Mutex<HashMap<Vec<u8>, bool>>,
}

/// The CRLs of one series replace each other: they share an issuer, a key and a scope.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    pub(crate) issuer: Vec<u8>,
    pub(crate) issuer_key_id: Option<Vec<u8>>,
    /// Numbered CRLs cannot be ordered against those without a number.
    is_numbered: bool,
    distribution_point: Vec<String>,
    only_leaves: bool,
    only_cas: bool,
    only_reasons: Option<u16>,
}

impl Crl {
    pub(crate) fn parse(der: &[u8], file: &Path) -> Result<Self> {
        let damaged = || format!("a CRL in {} is damaged; fetch it again", file.display());
        let (_, parsed) = (CertificateRevocationList::from_der(der).ok()).with_context(damaged)?;
        let name = format!(
            "the CRL from {:?} in {}",
            parsed.issuer().to_string(),
            file.display()
        );
        let algorithm = &parsed.signature_algorithm.algorithm;
        ensure!(
            Signed::parse(der).is_some_and(|signed| signed.has_supported_algorithm()),
            "{name} is signed with {}, which is too weak or not supported; \
             have it signed with SHA-256 (`openssl ca -gencrl -md sha256`)",
            algorithm_name(algorithm)
        );
        let mut series = Series {
            issuer: parsed.issuer().as_raw().to_vec(),
            is_numbered: parsed.crl_number().is_some(),
            ..Series::default()
        };
        let mut is_delta = false;
        for extension in parsed.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::AuthorityKeyIdentifier(id) => {
                    series.issuer_key_id = id.key_identifier.as_ref().map(|id| id.0.to_vec());
                }
                ParsedExtension::IssuingDistributionPoint(scope) => {
                    ensure!(
                        !scope.indirect_crl && !scope.only_contains_attribute_certs,
                        "{name} is an indirect CRL, or one for attribute certificates; \
                         give the CRL that the CA signs for its own certificates"
                    );
                    let names = scope.distribution_point.iter().flat_map(distribution_names);
                    series.distribution_point = names.collect();
                    series.only_leaves = scope.only_contains_user_certs;
                    series.only_cas = scope.only_contains_ca_certs;
                    series.only_reasons = scope.only_some_reasons.as_ref().map(|some| some.flags);
                }
                ParsedExtension::CRLNumber(_) => {}
                ParsedExtension::ParseError { .. } if extension.critical => bail!(damaged()),
                _ if extension.oid == OID_X509_EXT_DELTA_CRL_INDICATOR => is_delta = true,
                _ => ensure!(
                    !extension.critical,
                    "{name} has a critical extension, {}, that is not supported; \
                     have it issued without that extension",
                    extension.oid
                ),
            }
        }
        let serials = parsed
            .iter_revoked_certificates()
            .filter(|entry| !matches!(entry.reason_code(), Some((_, ReasonCode::RemoveFromCRL))))
            .map(|entry| entry.raw_serial().into());
        Ok(Self {
            file: file.to_owned(),
            issuer_name: parsed.issuer().to_string(),
            number: parsed.crl_number().cloned(),
            this_update: parsed.last_update().timestamp(),
            next_update: parsed.next_update().map(|time| time.timestamp()),
            is_complete: !is_delta && series.only_reasons.is_none(),
            series,
            serials: serials.collect(),
            sha256: digest(&SHA256, der).as_ref().to_vec(),
            der: der.to_vec(),
            signers: Mutex::default(),
        })
    }

    /// Within a series, the highest rank counts.
    pub(crate) fn rank(&self) -> (&Option<BigUint>, i64) {
        (&self.number, self.this_update)
    }

    /// The signature is verified once for each key. Only keys from a verified path get here.
    pub(crate) fn is_signed_by(&self, issuer: &Certificate) -> bool {
        let mut signers = self.signers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = signers.get(&issuer.public_key) {
            return *known;
        }
        let signed = Signed::parse(&self.der);
        let is_signed = signed.is_some_and(|signed| signed.is_signed_by(&issuer.public_key));
        signers.insert(issuer.public_key.clone(), is_signed);
        is_signed
    }

    pub(crate) fn lists(&self, certificate: &Certificate) -> bool {
        self.serials.contains(certificate.serial.as_slice())
    }

    /// Whether it would list the certificate if that were revoked.
    pub(crate) fn covers(&self, certificate: &Certificate) -> bool {
        let scope = &self.series;
        let is_other_kind = match certificate.summary.is_ca {
            true => scope.only_leaves,
            false => scope.only_cas,
        };
        let points = &certificate.extensions.distribution_points;
        !is_other_kind
            && (scope.distribution_point.is_empty()
                || scope
                    .distribution_point
                    .iter()
                    .any(|it| points.contains(it)))
    }

    /// Whether it is a complete CRL whose period has begun.
    pub(crate) fn is_base(&self, now: i64) -> bool {
        self.is_complete && self.this_update <= now + CLOCK_SKEW_SECONDS
    }

    pub(crate) fn lapses_at(&self) -> i64 {
        self.next_update.unwrap_or(i64::MAX)
    }
}
