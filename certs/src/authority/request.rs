//! What is asked of a CA: a name, hosts, a lifetime and a key, checked before anything is signed.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::{CertificateSigningRequestDer, DnsName};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};
use x509_parser::public_key::PublicKey;

use super::role::{Ca, Role};
use crate::{Files, pem};

const DAY: u64 = 24 * 60 * 60;
const DEFAULT_LIFETIME: Duration = Duration::from_secs(365 * DAY);
/// Some TLS clients refuse a server certificate that lasts longer.
const MAX_LIFETIME: Duration = Duration::from_secs(397 * DAY);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The common name, and the name of the files.
    pub name: String,
    pub role: Role,
    pub hosts: Vec<Host>,
    pub lifetime: Duration,
    pub key: KeySource,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeySource {
    Generate(KeyType),
    /// The holder keeps the private key. This is its SubjectPublicKeyInfo, in hex.
    Public(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum KeyType {
    #[default]
    #[value(alias = "p-256", alias = "ecdsa", alias = "ec")]
    P256,
    #[value(alias = "rsa", alias = "rsa-2048")]
    Rsa2048,
    #[value(alias = "rsa-3072")]
    Rsa3072,
    #[value(alias = "rsa-4096")]
    Rsa4096,
}

/// A DNS name, perhaps with a leading `*.`, or an IP address. Each has one spelling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Host(String);

impl Request {
    /// A request for a new P-256 key, valid for a year.
    pub fn new(name: &str, role: Role, hosts: Vec<Host>) -> Self {
        Self {
            name: name.to_owned(),
            role,
            hosts,
            lifetime: DEFAULT_LIFETIME,
            key: KeySource::Generate(KeyType::default()),
        }
    }

    /// Takes the key from a CSR, and its hosts too unless some were given. Whatever else it asks
    /// for, such as being a CA, is ignored: the role decides that.
    pub fn use_csr(&mut self, path: &Path) -> Result<()> {
        let files = &mut Files::default();
        let ders = pem::read::<CertificateSigningRequestDer>(files, path, "certificate request")?;
        let (_, csr) = X509CertificationRequest::from_der(&ders[0])
            .with_context(|| format!("the request in {} is damaged", path.display()))?;
        let key = &csr.certification_request_info.subject_pki;
        // Under a SHA-1 signature, the check below accepts a short key.
        ensure!(
            !matches!(key.parsed(), Ok(PublicKey::RSA(rsa)) if rsa.key_size() < 2048),
            "the RSA key in {} is too short; make one of 2048 bits or more",
            path.display()
        );
        csr.verify_signature().map_err(|error| {
            anyhow!(
                "the signature of the request in {} does not verify ({error}); make it again with \
                 SHA-256 and a P-256, P-384, Ed25519 or RSA key of 2048 bits or more",
                path.display()
            )
        })?;
        self.key = KeySource::Public(hex::encode(key.raw));
        if self.hosts.is_empty() {
            self.hosts = requested_hosts(&csr).with_context(|| {
                format!("{} asks for a bad host; use --host instead", path.display())
            })?;
        }
        Ok(())
    }

    pub(super) fn generates_key(&self) -> bool {
        matches!(self.key, KeySource::Generate(_))
    }

    pub fn validate(&self) -> Result<()> {
        let name = &self.name;
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(is_allowed)
                && name.len() <= 64,
            "{name:?} cannot name a certificate's files; use at most 64 letters, digits and . _ - @, \
             starting with a letter or digit"
        );
        ensure!(
            !Ca::ALL
                .iter()
                .any(|ca| ca.stem().eq_ignore_ascii_case(name)),
            "{name:?} is the name of a CA; choose another"
        );
        ensure!(
            self.role.ca() != Ca::Server || !self.hosts.is_empty(),
            "a server's certificate needs the names that clients dial; add --host NAME"
        );
        ensure!(
            (Duration::from_secs(1)..=MAX_LIFETIME).contains(&self.lifetime),
            "a lifetime of {} is out of range; choose one from 1s to 397d",
            humantime::format_duration(self.lifetime)
        );
        Ok(())
    }
}

fn requested_hosts(csr: &X509CertificationRequest<'_>) -> Result<Vec<Host>> {
    let extensions = csr.requested_extensions().into_iter().flatten();
    let names = extensions.flat_map(|extension| match extension {
        ParsedExtension::SubjectAlternativeName(names) => &names.general_names[..],
        _ => &[],
    });
    names
        .map(|name| match name {
            GeneralName::DNSName(name) => name.parse(),
            GeneralName::IPAddress(octets) => <[u8; 4]>::try_from(*octets)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(*octets).map(IpAddr::from))
                .map(|address| Host(address.to_string()))
                .context("an IP address has the wrong length"),
            other => bail!("{:?} is no DNS name or IP address", other.to_string()),
        })
        .collect()
}

impl Host {
    pub(super) fn loopback() -> impl Iterator<Item = Self> {
        ["localhost", "127.0.0.1", "::1"]
            .into_iter()
            .map(|host| Self(host.to_owned()))
    }
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self(address.to_string()));
        }
        ensure!(
            !text.contains([':', '/']),
            "{text:?} is not a bare host; leave out the scheme, port, path or prefix length"
        );
        ensure!(
            text.is_ascii(),
            "{text:?} is not ASCII; give its xn-- (Punycode) form"
        );
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        ensure!(
            !name.ends_with('.')
                && DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_ok(),
            "{text:?} is neither a DNS name nor an IP address"
        );
        Ok(Self(name))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<String> for Host {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn hosts_are_read_as_people_type_them() {
        for (typed, meant) in [
            ("API.Example.com.", "api.example.com"),
            (" api.internal", "api.internal"),
            ("*.svc.local", "*.svc.local"),
            ("[::1]", "::1"),
            ("10.0.1.7", "10.0.1.7"),
        ] {
            assert_eq!(typed.parse::<Host>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn what_is_not_a_host_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("https://api.example.com", "scheme"),
            ("api:8443", "port"),
            ("bücher.example", "Punycode"),
            ("10.0.1.700", "neither"),
            ("a.*.com", "neither"),
            ("", "neither"),
        ] {
            let error = typed.parse::<Host>().unwrap_err().to_string();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn an_accepted_host_survives_the_ledger(text in "[aB0-2.*:\\[\\] -]{0,9}") {
            if let Ok(host) = text.parse::<Host>() {
                prop_assert_eq!(host.to_string().parse::<Host>().unwrap(), host);
            }
        }
    }
}
