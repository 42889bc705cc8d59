//! One certificate, and the checks that need no other: dates, usages and format.

use rustls::pki_types::{CertificateDer, ServerName};
use webpki::EndEntityCert;
use x509_parser::extensions::{
    BasicConstraints, DistributionPointName, GeneralName, GeneralSubtree, KeyUsage, NSCertType,
    ParsedExtension,
};
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use crate::names::PeerName;
use crate::rejection::{Purpose, Reason, Rejection};
use crate::signature::Signed;
use crate::summary::Summary;

#[derive(Clone, Debug)]
pub(crate) struct Certificate {
    pub(crate) der: CertificateDer<'static>,
    pub(crate) summary: Summary,
    /// These four are as encoded.
    pub(crate) subject: Vec<u8>,
    pub(crate) issuer: Vec<u8>,
    pub(crate) serial: Vec<u8>,
    pub(crate) public_key: Vec<u8>,
    pub(crate) extensions: Extensions,
    is_version_1: bool,
    /// The subject's common names that look like host names. Name constraints apply to them
    /// when there is no DNS name among the alternative names.
    common_host_names: Vec<String>,
    has_email_in_subject: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Extensions {
    pub(crate) key_id: Option<Vec<u8>>,
    pub(crate) issuer_key_id: Option<Vec<u8>>,
    pub(crate) distribution_points: Vec<String>,
    issuer_serial: Option<Vec<u8>>,
    basic_constraints: Option<BasicConstraints>,
    key_usage: Option<KeyUsage>,
    netscape_type: Option<NSCertType>,
    has_dns_name: bool,
    permitted_domains: Vec<String>,
    excluded_domains: Vec<String>,
    constrains_email: bool,
    /// A critical extension that rustls-webpki does not know.
    unsupported: Option<String>,
    /// One that OpenSSL does not know either.
    unknown: Option<String>,
}

impl Certificate {
    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(der).ok()?;
        let subject = parsed.subject();
        let common_names = subject.iter_common_name().flat_map(|name| name.as_str());
        let is_host_name = |name: &&str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            name.contains('.') && name.chars().all(is_allowed)
        };
        Some(Self {
            der: der.to_vec().into(),
            summary: Summary::of_parsed(&parsed, der),
            subject: subject.as_raw().to_vec(),
            issuer: parsed.issuer().as_raw().to_vec(),
            serial: parsed.raw_serial().to_vec(),
            public_key: parsed.public_key().raw.to_vec(),
            extensions: Extensions::parse(&parsed)?,
            is_version_1: parsed.version() == X509Version::V1,
            common_host_names: common_names
                .filter(is_host_name)
                .map(str::to_ascii_lowercase)
                .collect(),
            has_email_in_subject: subject.iter_email().next().is_some(),
        })
    }

    pub(crate) fn reject(&self, reason: Reason) -> Rejection {
        let is_ca = self.summary.is_ca && self.summary.names.is_empty();
        let kind = if is_ca { "CA" } else { "certificate" };
        Rejection {
            certificate: format!("the {kind} {:?}", self.summary.label()),
            reason,
        }
    }

    pub(crate) fn require(&self, holds: bool, otherwise: Reason) -> Result<(), Rejection> {
        holds.then_some(()).ok_or_else(|| self.reject(otherwise))
    }

    /// Whether `other` names this certificate as its issuer. It checks no signature.
    pub(crate) fn is_named_by(&self, other: &Self) -> bool {
        let wanted = &other.extensions;
        other.issuer == self.subject
            && key_ids_agree(&wanted.issuer_key_id, &self.extensions.key_id)
            && (wanted.issuer_serial.as_ref()).is_none_or(|serial| *serial == self.serial)
    }

    /// For certificates from a trusted file: a signature that is too weak to verify is assumed good.
    pub(crate) fn has_signed(&self, other: &Self) -> bool {
        other.issuer == self.subject
            && key_ids_agree(&other.extensions.issuer_key_id, &self.extensions.key_id)
            && Signed::parse(&other.der).is_some_and(|signed| {
                !signed.has_supported_algorithm()
                    || self.check_key().is_err()
                    || signed.is_signed_by(&self.public_key)
            })
    }

    pub(crate) fn check_dates(&self, time: i64) -> Result<(), Rejection> {
        let Summary {
            not_before,
            not_after,
            ..
        } = self.summary;
        self.require(time <= not_after, Reason::Expired(not_after))?;
        self.require(time >= not_before, Reason::NotYetValid(not_before))
    }

    /// The first certificate of a chain.
    pub(crate) fn check_leaf(&self, purpose: Purpose) -> Result<(), Rejection> {
        self.check_format()?;
        self.check_purpose(purpose)?;
        let type_allows = |kind: NSCertType| match purpose {
            Purpose::Server => kind.ssl_server(),
            Purpose::Client => kind.ssl_client(),
        };
        self.require(
            self.extensions.netscape_type.is_none_or(type_allows),
            Reason::WrongPurpose(purpose),
        )?;
        // Windows makes server certificates for key encipherment alone, and OpenSSL accepts them.
        let may_sign = |usage: KeyUsage| {
            usage.digital_signature()
                || purpose == Purpose::Server && (usage.key_encipherment() || usage.key_agreement())
        };
        self.require(
            self.extensions.key_usage.is_none_or(may_sign),
            Reason::NoDigitalSignature,
        )?;
        self.check_signature_algorithm()
    }

    /// A CA that a peer presents.
    pub(crate) fn check_intermediate(&self, purpose: Purpose) -> Result<(), Rejection> {
        self.check_format()?;
        self.require(self.summary.is_ca, Reason::NotCa)?;
        self.check_ca()?;
        self.check_purpose(purpose)?;
        self.check_signature_algorithm()
    }

    /// Any CA. One from a trusted file may be older than basic constraints, as OpenSSL allows.
    pub(crate) fn check_ca(&self) -> Result<(), Rejection> {
        let extensions = &self.extensions;
        let is_ca = match &extensions.basic_constraints {
            Some(constraints) => constraints.ca,
            None if self.is_version_1 => self.subject == self.issuer,
            None => extensions
                .key_usage
                .is_some_and(|usage| usage.key_cert_sign()),
        };
        self.require(is_ca, Reason::NotCa)?;
        self.require(
            extensions
                .key_usage
                .is_none_or(|usage| usage.key_cert_sign()),
            Reason::NoKeyCertSign,
        )?;
        match extensions.unknown.clone() {
            Some(oid) => Err(self.reject(Reason::CriticalExtension { oid })),
            None => Ok(()),
        }
    }

    pub(crate) fn check_crl_signer(&self) -> Result<(), Rejection> {
        let usage = self.extensions.key_usage;
        self.require(
            usage.is_none_or(|usage| usage.crl_sign()),
            Reason::NoCrlSign,
        )
    }

    pub(crate) fn check_purpose(&self, purpose: Purpose) -> Result<(), Rejection> {
        let is_allowed = match purpose {
            Purpose::Server => self.summary.for_servers,
            Purpose::Client => self.summary.for_clients,
        };
        self.require(is_allowed, Reason::WrongPurpose(purpose))
    }

    /// `below` are the certificates under this CA, leaf first. rustls-webpki applies name
    /// constraints to alternative names only, so the leaf's subject is checked here.
    pub(crate) fn check_constraints(&self, below: &[&Self]) -> Result<(), Rejection> {
        let Some((leaf, cas)) = below.split_first() else {
            return Ok(());
        };
        let own = &self.extensions;
        let depth = cas.iter().filter(|ca| ca.subject != ca.issuer).count();
        let limit = (own.basic_constraints.as_ref()).and_then(|found| found.path_len_constraint);
        self.require(
            limit.is_none_or(|limit| depth <= limit as usize),
            Reason::PathLength,
        )?;
        let is_allowed = |name: &String| {
            let is_within = |domain: &String| is_in_domain(name, domain);
            (own.permitted_domains.is_empty() || own.permitted_domains.iter().any(is_within))
                && !own.excluded_domains.iter().any(is_within)
        };
        leaf.require(
            (leaf.extensions.has_dns_name || leaf.common_host_names.iter().all(is_allowed))
                && !(own.constrains_email && leaf.has_email_in_subject),
            Reason::NameConstraints,
        )
    }

    pub(crate) fn check_name(&self, name: &ServerName) -> Result<(), Rejection> {
        let parsed = EndEntityCert::try_from(&self.der);
        match parsed.and_then(|leaf| leaf.verify_is_valid_for_subject_name(name)) {
            Ok(()) => Ok(()),
            Err(_) => Err(self.reject(Reason::WrongName {
                expected: name.to_str().into_owned(),
                names: self.summary.names.clone(),
            })),
        }
    }

    pub(crate) fn check_uri(&self, uri: &str) -> Result<(), Rejection> {
        let has_uri = PeerName::all_of(&self.der).contains(&PeerName::Uri(uri.to_owned()));
        self.require(
            has_uri,
            Reason::WrongName {
                expected: uri.to_owned(),
                names: self.summary.names.clone(),
            },
        )
    }

    pub(crate) fn check_key(&self) -> Result<(), Rejection> {
        let name = self.summary.key.clone();
        let is_supported = match name.split_once('-') {
            Some(("RSA", bits)) => bits.parse().is_ok_and(|n| (2048..=8192).contains(&n)),
            Some(("P", bits)) => ["256", "384", "521"].contains(&bits),
            _ => true,
        };
        self.require(is_supported, Reason::Key { name })
    }

    /// What rustls-webpki needs of each certificate that it reads from a peer.
    fn check_format(&self) -> Result<(), Rejection> {
        self.require(!self.is_version_1, Reason::Version1)?;
        if let Some(oid) = self.extensions.unsupported.clone() {
            return Err(self.reject(Reason::CriticalExtension { oid }));
        }
        self.check_key()
    }

    pub(crate) fn check_signature_algorithm(&self) -> Result<(), Rejection> {
        // Nobody verifies the signature of a self-signed certificate.
        let is_verifiable = self.subject == self.issuer
            || Signed::parse(&self.der).is_some_and(|signed| signed.has_supported_algorithm());
        let name = self.summary.signature.clone();
        self.require(is_verifiable, Reason::SignatureAlgorithm { name })
    }
}

impl Extensions {
    fn parse(certificate: &X509Certificate) -> Option<Self> {
        use ParsedExtension::*;
        // These fail on a damaged or repeated extension, which must not pass for an absent one.
        certificate.extended_key_usage().ok()?;
        let mut found = Self {
            key_usage: certificate.key_usage().ok()?.map(|usage| *usage.value),
            basic_constraints: (certificate.basic_constraints().ok()?).map(|it| it.value.clone()),
            ..Self::default()
        };
        for extension in certificate.extensions() {
            let parsed = extension.parsed_extension();
            match parsed {
                SubjectKeyIdentifier(id) => found.key_id = Some(id.0.to_vec()),
                AuthorityKeyIdentifier(id) => {
                    found.issuer_key_id = id.key_identifier.as_ref().map(|id| id.0.to_vec());
                    found.issuer_serial = id.authority_cert_serial.map(<[u8]>::to_vec);
                }
                NSCertType(kind) => found.netscape_type = Some(*kind),
                SubjectAlternativeName(names) => {
                    let is_dns = |name| matches!(name, &GeneralName::DNSName(_));
                    found.has_dns_name = names.general_names.iter().any(is_dns);
                }
                CRLDistributionPoints(points) => {
                    let names = points.iter().flat_map(|point| &point.distribution_point);
                    found.distribution_points = names.flat_map(distribution_names).collect();
                }
                NameConstraints(names) => {
                    found.permitted_domains = found.add_subtrees(&names.permitted_subtrees);
                    found.excluded_domains = found.add_subtrees(&names.excluded_subtrees);
                }
                _ => {}
            }
            if !extension.critical {
                continue;
            }
            let oid = extension.oid.to_id_string();
            let name = oid2sn(&extension.oid, oid_registry())
                .map_or(oid.clone(), |name| format!("{name} ({oid})"));
            match parsed {
                KeyUsage(_)
                | SubjectAlternativeName(_)
                | BasicConstraints(_)
                | NameConstraints(_)
                | CRLDistributionPoints(_)
                | ExtendedKeyUsage(_) => {}
                CertificatePolicies(_)
                | PolicyConstraints(_)
                | PolicyMappings(_)
                | InhibitAnyPolicy(_)
                | NSCertType(_) => found.unsupported = Some(name),
                _ => {
                    found.unsupported = Some(name.clone());
                    found.unknown = Some(name);
                }
            }
        }
        Some(found)
    }

    /// Returns the DNS domains among them.
    fn add_subtrees(&mut self, subtrees: &Option<Vec<GeneralSubtree>>) -> Vec<String> {
        let mut domains = Vec::new();
        for subtree in subtrees.iter().flatten() {
            match subtree.base {
                GeneralName::DNSName(domain) => domains.push(domain.to_ascii_lowercase()),
                GeneralName::RFC822Name(_) => self.constrains_email = true,
                _ => {}
            }
        }
        domains
    }
}

/// A distribution point's names, in a form that only serves to compare them.
pub(crate) fn distribution_names(point: &DistributionPointName) -> Vec<String> {
    match point {
        DistributionPointName::FullName(names) => names.iter().map(ToString::to_string).collect(),
        relative => vec![format!("{relative:?}")],
    }
}

/// Key identifiers are optional, so an absent one agrees with any.
pub(crate) fn key_ids_agree(one: &Option<Vec<u8>>, other: &Option<Vec<u8>>) -> bool {
    one.is_none() || other.is_none() || one == other
}

/// `example.com` holds itself and its subdomains, and `.example.com` only its subdomains.
fn is_in_domain(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| {
        domain.is_empty() || domain.starts_with('.') || rest.is_empty() || rest.ends_with('.')
    })
}
