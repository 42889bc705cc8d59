//! Whom to trust: CAs and their CRLs. Every command verifies chains here, so none can disagree.

mod anchors;
mod path;
mod revocation;

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::digest;
use rustls::DistinguishedName;
use rustls::pki_types::{CertificateDer, ServerName};

use crate::certificate::{Certificate, key_ids_agree};
use crate::crl::Crl;
use crate::rejection::{Purpose, Reason, Rejection};
use crate::summary::{Summary, date, now};
use anchors::Anchors;
use path::PathSearch;
use revocation::Crls;

const MAX_CHAIN_LENGTH: usize = 16;

/// The contents of some CA files and CRL files. Clones share them.
#[derive(Clone, Debug)]
pub struct Trust(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    anchors: Anchors,
    /// If there are any, their public keys are trusted, and nothing else is.
    pins: Vec<Arc<Certificate>>,
    crls: Crls,
    source: CaSource,
    subjects: Vec<DistinguishedName>,
    digest: [u8; 32],
    /// When a CA next expires or becomes valid.
    next_change: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CaSource {
    Files,
    System,
    /// The certificates are no CAs, but the peers' own.
    Pins,
}

/// What is wrong with the CAs and CRLs themselves.
#[derive(Clone, Debug, Default)]
pub(crate) struct Findings {
    /// These refuse peers that the files were meant to admit.
    pub(crate) faults: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) admits_nobody: bool,
}

impl Trust {
    pub(crate) fn new(
        mut cas: Vec<Arc<Certificate>>,
        crls: Vec<Arc<Crl>>,
        source: CaSource,
    ) -> Self {
        let mut seen = std::collections::HashSet::new();
        cas.retain(|ca| seen.insert(ca.summary.sha256.clone()));
        let mut hashes: Vec<&[u8]> = cas.iter().map(|ca| ca.summary.sha256.as_bytes()).collect();
        hashes.extend(crls.iter().map(|crl| crl.sha256.as_slice()));
        hashes.sort_unstable();
        let mut digest = [0; 32];
        digest.copy_from_slice(digest::digest(&digest::SHA256, &hashes.concat()).as_ref());

        let pins = match source {
            CaSource::Pins => std::mem::take(&mut cas),
            _ => Vec::new(),
        };
        let now = now();
        let dates = cas.iter().map(|ca| &ca.summary);
        let changes = dates.flat_map(|ca| [ca.not_before, ca.not_after + 1]);
        Self(Arc::new(Contents {
            next_change: changes.filter(|at| *at > now).min().unwrap_or(i64::MAX),
            subjects: cas.iter().map(|ca| ca.subject.clone().into()).collect(),
            anchors: Anchors::new(&cas),
            pins,
            crls: Crls::new(crls),
            source,
            digest,
        }))
    }

    /// Trusts nobody.
    pub fn empty() -> Self {
        Self::new(Vec::new(), Vec::new(), CaSource::Files)
    }

    /// Verifies a peer's chain, leaf first, and returns when it will stop verifying.
    /// With CRLs, each certificate of the path needs a current one from its issuer.
    pub fn verify(&self, chain: &[CertificateDer], peer: Peer) -> Result<i64, Rejection> {
        let chain = parse_chain(chain)?;
        let leaf = &chain[0];
        // Whoever holds a pinned key can give it any name and dates, so they prove nothing.
        if self.is_pinned() {
            return self.search(&chain, peer.purpose());
        }
        leaf.check_dates(now())?;
        let valid_until = self.search(&chain, peer.purpose())?;
        match peer {
            Peer::Client => {}
            Peer::Server(name) => leaf.check_name(name)?,
            Peer::ServerUri(uri) => leaf.check_uri(uri)?,
        }
        Ok(valid_until.min(leaf.summary.not_after))
    }

    /// As [`Trust::verify`], except that it skips the leaf's own dates and name.
    pub fn verify_path(&self, chain: &[CertificateDer], purpose: Purpose) -> Result<(), Rejection> {
        self.search(&parse_chain(chain)?, purpose).map(drop)
    }

    /// Whether a CRL lists any certificate of the chain, even if its CA is no longer trusted.
    pub fn lists_as_revoked(&self, chain: &[CertificateDer]) -> bool {
        let is_listed = |sent: &Certificate| self.0.crls.check_not_listed(sent, now()).is_err();
        parse_chain(chain).is_ok_and(|chain| chain.iter().any(is_listed))
    }

    fn search(&self, chain: &[Certificate], purpose: Purpose) -> Result<i64, Rejection> {
        if self.is_pinned() {
            let leaf = &chain[0];
            let has_key = |pin: &Arc<Certificate>| pin.public_key == leaf.public_key;
            leaf.require(self.0.pins.iter().any(has_key), Reason::NotPinned)?;
            return leaf.check_key().map(|()| i64::MAX);
        }
        let search = PathSearch {
            anchors: &self.0.anchors,
            crls: &self.0.crls,
            leaf: &chain[0],
            intermediates: chain[1..].iter().collect(),
            purpose,
            now: now(),
        };
        search.run()
    }

    /// Empty for the system's roots.
    pub fn authorities(&self) -> Vec<Summary> {
        let named = self.cas().filter(|_| self.0.source == CaSource::Files);
        let pins = self.0.pins.iter().map(Arc::as_ref);
        named.chain(pins).map(|ca| ca.summary.clone()).collect()
    }

    pub fn is_pinned(&self) -> bool {
        self.0.source == CaSource::Pins
    }

    pub fn checks_revocation(&self) -> bool {
        !self.0.crls.is_empty()
    }

    /// Whether `other` admits every peer that this does, as far as the files show.
    pub fn is_as_strict_as(&self, other: &Self) -> bool {
        let now = now();
        let has_crl = |wanted: &Crl| self.crls(now).any(|crl| crl.sha256 == wanted.sha256);
        let is_from_our_ca = |crl: &&Crl| self.cas().any(|ca| ca.subject == crl.series.issuer);
        self.cas()
            .all(|ca| other.cas().any(|theirs| theirs.der == ca.der))
            && (self.checks_revocation() || !other.checks_revocation())
            && other.crls(now).filter(is_from_our_ca).all(has_crl)
    }

    /// Differs whenever the CAs or the CRLs do.
    pub fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    pub(crate) fn next_change(&self) -> i64 {
        self.0.next_change
    }

    pub(crate) fn subjects(&self) -> &[DistinguishedName] {
        &self.0.subjects
    }

    /// The CRLs that count.
    pub(crate) fn crls(&self, now: i64) -> impl Iterator<Item = &Crl> {
        self.0.crls.newest(now)
    }

    fn cas(&self) -> impl Iterator<Item = &Certificate> {
        self.0.anchors.all.iter().map(|anchor| &*anchor.certificate)
    }

    /// Checks each CA and CRL. This also verifies the CRLs' signatures ahead of any handshake.
    pub(crate) fn examine(&self, ca_flag: &str) -> Findings {
        let Contents { anchors, crls, .. } = &*self.0;
        let now = now();
        let mut findings = Findings::default();
        for crl in self.crls(now) {
            let name = format!(
                "the CRL from {:?} in {}",
                crl.issuer_name,
                crl.file.display()
            );
            let is_issuer = |ca: &&Certificate| {
                ca.subject == crl.series.issuer
                    && key_ids_agree(&ca.extensions.key_id, &crl.series.issuer_key_id)
            };
            let issuers: Vec<_> = self.cas().filter(is_issuer).collect();
            if !issuers.is_empty() && !issuers.iter().any(|ca| crl.is_signed_by(ca)) {
                findings.faults.push(format!(
                    "{name} has a signature that this CA's key does not verify; fetch it again, \
                     or add the CA's other certificate to {ca_flag}"
                ));
            } else if crl.is_base(now) && crl.lapses_at() <= now {
                findings.faults.push(format!(
                    "{name} lapsed at {}, so that CA's certificates are refused; \
                     get a current one from the CA",
                    date(crl.lapses_at())
                ));
            }
        }
        if self.0.source != CaSource::Files {
            return findings;
        }

        let mut usable = 0;
        for (index, anchor) in anchors.all.iter().enumerate() {
            let ca = &anchor.certificate;
            let has_crl = crls.signed_by(ca, now).count() > 0;
            let checked = match anchors.check(index, &[], crls, now, &|_, _| Ok(())) {
                // It signs nothing, and is trusted as itself.
                Err(_) if anchor.is_self_signed && ca.check_ca().is_err() => ca.check_dates(now),
                Ok(_) if has_crl => ca.check_crl_signer(),
                other => other.map(drop),
            };
            let checked =
                checked.and_then(|()| ca.require(has_crl || crls.is_empty(), Reason::HasNoCrl));
            let Err(rejection) = checked else {
                usable += 1;
                continue;
            };
            let text = format!("in {ca_flag}, {}", rejection.describe(ca_flag, None));
            match rejection.reason {
                Reason::NoCrl { .. } | Reason::NoCrlSign if has_crl => findings.faults.push(text),
                _ => findings.warnings.push(text),
            }
        }
        let has_only_lapsed_crls =
            self.checks_revocation() && self.crls(now).all(|crl| crl.lapses_at() <= now);
        findings.admits_nobody = usable == 0 || has_only_lapsed_crls;
        if usable == 0 {
            findings.faults.append(&mut findings.warnings);
        }
        findings
    }

    /// A warning for each series of CRLs whose newest is older here than in `previous`.
    pub(crate) fn rollbacks_since(&self, previous: &Self) -> Vec<String> {
        fn highest(trust: &Trust) -> BTreeMap<&crate::crl::Series, &Crl> {
            let mut highest = BTreeMap::new();
            for crl in trust.crls(now()) {
                highest.entry(&crl.series).or_insert(crl);
            }
            highest
        }
        let describe = |crl: &Crl| match &crl.number {
            Some(number) => format!("number {number}"),
            None => format!("the one of {}", date(crl.this_update)),
        };
        let before = highest(previous);
        let rollback = |(series, new): (_, &Crl)| {
            let old = before.get(series).filter(|old| old.rank() > new.rank())?;
            Some(format!(
                "the CRL from {:?} in {} is {}, which is older than {} that it replaces; \
                 certificates that were revoked since then are admitted again",
                new.issuer_name,
                new.file.display(),
                describe(new),
                describe(old)
            ))
        };
        highest(self).into_iter().filter_map(rollback).collect()
    }
}

/// Equal trusts give equal verdicts.
impl PartialEq for Trust {
    fn eq(&self, other: &Self) -> bool {
        self.0.digest == other.0.digest && self.0.next_change == other.0.next_change
    }
}

/// Who presents a chain.
#[derive(Clone, Copy, Debug)]
pub enum Peer<'a> {
    Client,
    /// With the name that was dialled.
    Server(&'a ServerName<'a>),
    /// With the URI name that it must hold, such as a SPIFFE ID.
    ServerUri(&'a str),
}

impl Peer<'_> {
    pub fn purpose(self) -> Purpose {
        match self {
            Self::Client => Purpose::Client,
            Self::Server(_) | Self::ServerUri(_) => Purpose::Server,
        }
    }
}

/// Checks that a server's certificate holds `name`.
pub fn verify_name(leaf: &CertificateDer, name: &ServerName) -> Result<(), Rejection> {
    parse_chain(std::slice::from_ref(leaf))?[0].check_name(name)
}

/// An issuer that cannot be parsed is left out, since the path may not need it.
fn parse_chain(chain: &[CertificateDer]) -> Result<Vec<Certificate>, Rejection> {
    let Some(leaf) = chain.first().and_then(|der| Certificate::parse(der)) else {
        return Err(Rejection {
            certificate: "the certificate".into(),
            reason: Reason::Malformed,
        });
    };
    leaf.require(chain.len() <= MAX_CHAIN_LENGTH, Reason::ChainTooLong)?;
    let issuers = chain[1..].iter().filter_map(|der| Certificate::parse(der));
    Ok(std::iter::once(leaf).chain(issuers).collect())
}
