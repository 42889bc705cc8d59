//! A certificate chain with its private key: what a server or a client presents.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::SignatureAlgorithm;
use rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::certificate::Certificate;
use crate::files::Files;
use crate::pem;
use crate::rejection::{Purpose, Reason, Rejection};
use crate::summary::{CLOCK_SKEW_SECONDS, Summary, now};

#[derive(Clone, Debug)]
pub struct Identity {
    certified: Arc<CertifiedKey>,
    chain: Arc<[Certificate]>,
}

/// A server's identities, each with another kind of key. A client's hello chooses among them.
#[derive(Debug)]
pub struct Identities(Vec<Identity>);

impl Identity {
    /// Refuses a pair that every peer would refuse. The two paths may name one file that holds both.
    pub fn load(files: &mut Files, cert: &Path, key: &Path, purpose: Purpose) -> Result<Self> {
        let identity = Self::read(files, cert, key)?;
        for certificate in identity.chain.iter() {
            files.reload_at(certificate.summary.not_before - CLOCK_SKEW_SECONDS);
        }
        check_leaf_and_issuer(&identity.chain, purpose)
            .with_context(|| format!("{} cannot be used", cert.display()))?;
        Ok(identity)
    }

    /// Checks only that the key and the chain belong together, to see how a peer treats them.
    pub fn read(files: &mut Files, cert: &Path, key: &Path) -> Result<Self> {
        // Both are read before either can fail, so that a change to either is noticed.
        let certificates = pem::read::<CertificateDer>(files, cert, "certificate");
        let keys = pem::read::<PrivateKeyDer>(files, key, "private key");
        let certificates = certificates?;
        let signer = any_supported_type(&keys?[0]).map_err(|_| {
            anyhow!(
                "the key in {} cannot be used; \
                 use P-256, P-384, P-521, Ed25519, or RSA of 2,048 to 8,192 bits",
                key.display()
            )
        })?;
        let chain = parse_all(&certificates, cert)?;

        let public_key = signer.public_key();
        let holds_key = |found: &Certificate| public_key.as_deref() == Some(&found.public_key[..]);
        let Some(own) = chain.iter().position(holds_key) else {
            bail!(
                "the key in {} does not match the certificate for {:?} in {}; \
                 give the pair that was issued together",
                key.display(),
                chain[0].summary.label(),
                cert.display()
            );
        };
        let early = match own {
            0 => before_its_subject(&chain),
            _ => Some(&chain[0]),
        };
        if let Some(early) = early {
            bail!(
                "the chain in {} is in the wrong order: {:?} comes too early; \
                 put {:?} first, and then each issuer after the certificate that it signed",
                cert.display(),
                early.summary.label(),
                chain[own].summary.label()
            );
        }
        Ok(Self {
            certified: Arc::new(CertifiedKey::new(certificates, signer)),
            chain: chain.into(),
        })
    }

    pub fn leaf(&self) -> &Summary {
        &self.chain[0].summary
    }

    /// The leaf comes first.
    pub fn chain(&self) -> impl Iterator<Item = &Summary> {
        self.chain.iter().map(|certificate| &certificate.summary)
    }

    pub fn certified(&self) -> Arc<CertifiedKey> {
        self.certified.clone()
    }

    pub(crate) fn check_whole_chain(&self, purpose: Purpose) -> Result<(), Rejection> {
        check_own_chain(&self.chain, purpose)
    }

    pub(crate) fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.certified.clone().into())
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certified.cert == other.certified.cert
    }
}

impl Identities {
    pub fn new(mut all: Vec<Identity>) -> Result<Self> {
        let algorithm = |identity: &Identity| identity.certified.key.algorithm();
        // RSA signs slowest, so it is for the clients that can use nothing else.
        all.sort_by_key(|it| {
            (
                algorithm(it) == SignatureAlgorithm::RSA,
                u8::from(algorithm(it)),
            )
        });
        ensure!(!all.is_empty(), "--cert is missing");
        if let Some(pair) = (all.windows(2)).find(|it| algorithm(&it[0]) == algorithm(&it[1])) {
            bail!(
                "the certificates for {:?} and {:?} have the same kind of key, so one would never \
                 be used; repeat --cert for an ECDSA and an RSA certificate, and give each other \
                 name a route of its own",
                pair[0].leaf().label(),
                pair[1].leaf().label()
            );
        }
        Ok(Self(all))
    }

    /// At least one, with the preferred one first.
    pub fn all(&self) -> &[Identity] {
        &self.0
    }
}

impl ResolvesServerCert for Identities {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let is_usable = |identity: &&Identity| {
            let key = &identity.certified.key;
            // A cipher suite of TLS 1.2 also names a kind of key.
            let mut suites = ALL_CIPHER_SUITES
                .iter()
                .filter(|suite| suite.usable_for_signature_algorithm(key.algorithm()));
            key.choose_scheme(hello.signature_schemes()).is_some()
                && suites.any(|suite| hello.cipher_suites().contains(&suite.suite()))
        };
        let (last, preferred) = self.0.split_last()?;
        Some(preferred.iter().find(is_usable).unwrap_or(last).certified())
    }
}

pub(crate) fn parse_all(ders: &[CertificateDer], file: &Path) -> Result<Vec<Certificate>> {
    let parsed: Option<_> = ders.iter().map(|der| Certificate::parse(der)).collect();
    parsed.with_context(|| {
        format!(
            "{} holds a certificate that is damaged, or not well-formed X.509; get it again",
            file.display()
        )
    })
}

/// Checks a chain that we present, for what any peer would refuse in it.
pub(crate) fn check_own_chain(chain: &[Certificate], purpose: Purpose) -> Result<(), Rejection> {
    check_leaf_and_issuer(chain, purpose)?;
    chain[1..]
        .iter()
        .try_for_each(|ca| check_own_ca(ca, purpose))
}

/// Every path has these two. The rest of a chain may be a cross-signature that peers do not need.
fn check_leaf_and_issuer(chain: &[Certificate], purpose: Purpose) -> Result<(), Rejection> {
    let leaf = &chain[0];
    check_own_dates(leaf)?;
    allow_other_algorithms(leaf.check_leaf(purpose))?;
    let issuers = (chain[1..].iter()).filter(|ca| ca.is_named_by(leaf) && ca.subject != ca.issuer);
    let checks = issuers.map(|ca| check_own_ca(ca, purpose));
    checks.reduce(Result::or).unwrap_or(Ok(()))
}

fn check_own_ca(ca: &Certificate, purpose: Purpose) -> Result<(), Rejection> {
    check_own_dates(ca)?;
    // A peer uses its own copy of a root.
    if ca.subject == ca.issuer {
        return Ok(());
    }
    ca.check_ca()?;
    ca.check_purpose(purpose)?;
    allow_other_algorithms(ca.check_signature_algorithm())
}

pub(crate) fn check_own_dates(certificate: &Certificate) -> Result<(), Rejection> {
    let now = now();
    certificate.check_dates(
        certificate
            .summary
            .not_before
            .clamp(now, now + CLOCK_SKEW_SECONDS),
    )
}

/// Other TLS libraries verify more signature algorithms than ours, but none accepts a broken one.
fn allow_other_algorithms(checked: Result<(), Rejection>) -> Result<(), Rejection> {
    let is_broken = |name: &str| {
        ["sha1", "md5"]
            .iter()
            .any(|it| name.to_lowercase().contains(it))
    };
    checked.or_else(|rejection| match &rejection.reason {
        Reason::SignatureAlgorithm { name } if !is_broken(name) => Ok(()),
        _ => Err(rejection),
    })
}

/// Finds an issuer that signed only certificates which come after it.
fn before_its_subject(chain: &[Certificate]) -> Option<&Certificate> {
    let signed =
        |ca: &Certificate, some: &[Certificate]| some.iter().any(|c| c.issuer == ca.subject);
    (1..chain.len())
        .find(|&at| !signed(&chain[at], &chain[..at]) && signed(&chain[at], &chain[at + 1..]))
        .map(|at| &chain[at])
}
