//! The facts in a certificate, as plain data.

use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use x509_parser::asn1_rs::Oid;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};
use x509_parser::public_key::PublicKey;

/// Some CAs date what they sign from that moment, by a clock that may be ahead of ours.
pub(crate) const CLOCK_SKEW_SECONDS: i64 = 5 * 60;

/// The text in these fields is the peer's own: escape it wherever it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub subject: String,
    pub issuer: String,
    pub common_name: Option<String>,
    /// The DNS names, addresses and URIs that it is valid for.
    pub names: Vec<String>,
    /// Hexadecimal.
    pub serial: String,
    /// Seconds since the Unix epoch.
    pub not_before: i64,
    pub not_after: i64,
    /// Such as `P-256` or `RSA-2048`.
    pub key: String,
    pub signature: String,
    pub is_ca: bool,
    /// The roles that its extended key usage allows.
    pub for_servers: bool,
    pub for_clients: bool,
    /// The fingerprint, in hexadecimal.
    pub sha256: String,
}

impl Summary {
    pub fn of(der: &[u8]) -> Result<Self> {
        let (_, certificate) = X509Certificate::from_der(der)
            .map_err(|error| anyhow!("not an X.509 certificate: {error}"))?;
        Ok(Self::of_parsed(&certificate, der))
    }

    pub(crate) fn of_parsed(certificate: &X509Certificate, der: &[u8]) -> Self {
        let alternatives = certificate.subject_alternative_name().ok().flatten();
        let names = alternatives
            .iter()
            .flat_map(|found| &found.value.general_names);
        let common_name = certificate.subject().iter_common_name().next();
        let usage = certificate.extended_key_usage().ok().flatten();
        let usage = usage.map(|found| found.value);
        let signature = &certificate.signature_algorithm.algorithm;
        Self {
            subject: certificate.subject().to_string(),
            issuer: certificate.issuer().to_string(),
            common_name: common_name
                .and_then(|name| name.as_str().ok())
                .map(str::to_owned),
            names: names.filter_map(name).collect(),
            serial: hex::encode(certificate.serial.to_bytes_be()),
            not_before: certificate.validity().not_before.timestamp(),
            not_after: certificate.validity().not_after.timestamp(),
            key: key(certificate),
            signature: algorithm_name(signature),
            is_ca: certificate.is_ca(),
            for_servers: usage.is_none_or(|usage| usage.server_auth),
            for_clients: usage.is_none_or(|usage| usage.client_auth),
            sha256: hex::encode(digest(&SHA256, der)),
        }
    }

    /// Summarises the certificates of a chain that can be parsed.
    pub fn of_chain(chain: &[impl AsRef<[u8]>]) -> Vec<Self> {
        chain
            .iter()
            .filter_map(|der| Self::of(der.as_ref()).ok())
            .collect()
    }

    pub fn spiffe_id(&self) -> Option<&str> {
        let mut names = self.names.iter().map(String::as_str);
        names.find(|name| name.starts_with("spiffe://"))
    }

    /// Who its holder is. A subject without a common name, such as SPIRE's, is shared by many.
    pub fn identity(&self) -> &str {
        let first_name = self.names.first().filter(|_| self.common_name.is_none());
        (self.spiffe_id()).unwrap_or(first_name.unwrap_or(&self.subject))
    }

    /// The subject, or the first name where the subject is empty, as in SPIFFE certificates.
    pub fn label(&self) -> &str {
        match self.names.first() {
            Some(name) if self.subject.is_empty() => name,
            _ => &self.subject,
        }
    }
}

/// Seconds since the Unix epoch.
pub fn now() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_secs() as i64)
}

/// Writes seconds since the Unix epoch as RFC 3339.
pub fn date(seconds: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(seconds.clamp(0, END_OF_9999) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Escapes what could move a terminal's cursor, hide text or reorder it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

pub(crate) fn algorithm_name(oid: &Oid) -> String {
    match oid2sn(oid, oid_registry()) {
        Ok(name) => name.to_owned(),
        // The registry lacks these.
        Err(_) => match oid.to_id_string().as_str() {
            "1.2.840.10045.4.1" => "ecdsa-with-SHA1",
            "2.16.840.1.101.3.4.3.17" => "ML-DSA-44",
            "2.16.840.1.101.3.4.3.18" => "ML-DSA-65",
            "2.16.840.1.101.3.4.3.19" => "ML-DSA-87",
            other => other,
        }
        .to_owned(),
    }
}

fn name(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(text) | GeneralName::URI(text) => Some(text.to_owned()),
        GeneralName::IPAddress(octets) => <[u8; 4]>::try_from(octets)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
            .ok()
            .map(|address| address.to_string()),
        _ => None,
    }
}

fn key(certificate: &X509Certificate) -> String {
    let info = certificate.public_key();
    match info.parsed() {
        Ok(PublicKey::RSA(key)) => format!("RSA-{}", key.key_size()),
        // A P-521 point is padded to whole bytes.
        Ok(PublicKey::EC(point)) => format!("P-{}", point.key_size().min(521)),
        _ => algorithm_name(&info.algorithm.algorithm),
    }
}
