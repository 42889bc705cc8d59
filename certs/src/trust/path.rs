//! Verifies one chain. rustls-webpki finds the path, and the checks that it leaves out follow.

use std::cell::Cell;
use std::time::Duration;

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::anchors::Anchors;
use super::revocation::Crls;
use crate::certificate::Certificate;
use crate::rejection::{Purpose, Reason, Rejection};
use crate::signature::ALGORITHMS;

pub(super) struct PathSearch<'a> {
    pub(super) anchors: &'a Anchors,
    pub(super) crls: &'a Crls,
    pub(super) leaf: &'a Certificate,
    /// The other certificates that the peer sent.
    pub(super) intermediates: Vec<&'a Certificate>,
    pub(super) purpose: Purpose,
    pub(super) now: i64,
}

impl PathSearch<'_> {
    /// Checks all but the leaf's dates. Returns when a CA or a CRL of the path stops being valid.
    pub(super) fn run(mut self) -> Result<i64, Rejection> {
        self.leaf.check_leaf(self.purpose)?;
        let anchors = &self.anchors.all;
        if anchors
            .iter()
            .any(|anchor| anchor.is_self_signed && anchor.certificate.der == self.leaf.der)
        {
            return self.crls.check(self.leaf, self.leaf, self.now);
        }
        // As in OpenSSL, the file's copy of a CA decides, and not one that the peer sends.
        self.intermediates.retain(|sent| {
            let mut trusted = anchors.iter().map(|anchor| &anchor.certificate);
            !trusted.any(|ca| ca.subject == sent.subject && ca.public_key == sent.public_key)
        });

        let valid_until = Cell::new(i64::MAX);
        let rejection = Cell::new(None);
        let found = self.build_path(&self.anchors.for_webpki, &|path| {
            match self.check_path(path) {
                Ok(until) => valid_until.set(until),
                Err(fault) => {
                    rejection.set(Some(fault.or_earlier(rejection.take())));
                    return Err(webpki::Error::UnknownIssuer);
                }
            }
            Ok(())
        });
        match found {
            Ok(()) => Ok(valid_until.get()),
            Err(error) => Err(rejection.take().unwrap_or_else(|| self.diagnose(&error))),
        }
    }

    /// `accept` is asked about each path whose signatures and names are good.
    fn build_path(
        &self,
        anchors: &[TrustAnchor],
        accept: &dyn Fn(&VerifiedPath) -> Result<(), webpki::Error>,
    ) -> Result<(), webpki::Error> {
        let dates = &self.leaf.summary;
        let within_leaf_dates = self.now.min(dates.not_after).max(dates.not_before);
        let time = UnixTime::since_unix_epoch(Duration::from_secs(within_leaf_dates.max(0) as u64));
        let usage = match self.purpose {
            Purpose::Server => KeyUsage::server_auth(),
            Purpose::Client => KeyUsage::client_auth(),
        };
        let sent = self.intermediates.iter();
        let sent: Vec<CertificateDer> = sent.map(|ca| ca.der.as_ref().into()).collect();
        EndEntityCert::try_from(&self.leaf.der)?
            .verify_for_usage(
                ALGORITHMS.all,
                anchors,
                &sent,
                time,
                usage,
                None,
                Some(accept),
            )
            .map(drop)
    }

    fn check_path(&self, verified: &VerifiedPath) -> Result<i64, Rejection> {
        let mut path = vec![self.leaf];
        let mut valid_until = i64::MAX;
        for sent in verified.intermediate_certificates() {
            let ca = (self.intermediates.iter().find(|ca| ca.der == sent.der()))
                .expect("the path is made of the certificates that were given");
            ca.check_intermediate(self.purpose)?;
            ca.check_dates(self.now)?;
            ca.check_constraints(&path)?;
            valid_until = valid_until.min(ca.summary.not_after);
            path.push(ca);
        }

        let index = (self.anchors.for_webpki.element_offset(verified.anchor()))
            .expect("the anchor is one of those that were given");
        let check_anchor = |at: usize, below: &[&Certificate]| {
            let ca = &self.anchors.all[at].certificate;
            ca.check_purpose(self.purpose)?;
            ca.check_constraints(below)?;
            self.check_inherited_names(index, at)
        };
        let anchors_until =
            (self.anchors).check(index, &path, self.crls, self.now, &check_anchor)?;

        path.push(&self.anchors.all[index].certificate);
        for pair in path.windows(2).rev() {
            let issuer = pair[0].summary.issuer.clone();
            pair[0].require(
                pair[1].is_named_by(pair[0]),
                Reason::IssuerMismatch { issuer },
            )?;
            valid_until = valid_until.min(self.crls.check(pair[0], pair[1], self.now)?);
        }
        Ok(valid_until.min(anchors_until))
    }

    /// Applies the name constraints of a CA above the anchor, by lending them to the anchor.
    fn check_inherited_names(&self, anchor: usize, above: usize) -> Result<(), Rejection> {
        let name_constraints = &self.anchors.for_webpki[above].name_constraints;
        if anchor == above || name_constraints.is_none() {
            return Ok(());
        }
        let constrained = TrustAnchor {
            name_constraints: name_constraints.clone(),
            ..self.anchors.for_webpki[anchor].clone()
        };
        let is_permitted = self.build_path(&[constrained], &|_| Ok(())).is_ok();
        self.leaf.require(is_permitted, Reason::NameConstraints)
    }

    /// rustls-webpki's errors do not say which certificate is at fault, so this follows the chain.
    fn diagnose(&self, error: &webpki::Error) -> Rejection {
        use webpki::Error::*;
        if let Err(rejection) = self.follow_issuers() {
            return rejection;
        }
        self.leaf.reject(match error {
            NameConstraintViolation | MalformedNameConstraint | UnsupportedNameType => {
                Reason::NameConstraints
            }
            PathLenConstraintViolated => Reason::PathLength,
            InvalidSignatureForPublicKey | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                Reason::BadSignature
            }
            MaximumPathDepthExceeded
            | MaximumPathBuildCallsExceeded
            | MaximumSignatureChecksExceeded
            | MaximumNameConstraintComparisonsExceeded => Reason::ChainTooLong,
            CertExpired { .. } | CertNotValidYet { .. } => {
                return (self.leaf.check_dates(self.now).err())
                    .unwrap_or_else(|| self.leaf.reject(Reason::Malformed));
            }
            _ => Reason::Malformed,
        })
    }

    fn follow_issuers(&self) -> Result<(), Rejection> {
        let mut path = vec![self.leaf];
        loop {
            let top = path[path.len() - 1];
            let trusted = || self.anchors.all.iter().map(|anchor| &anchor.certificate);
            if let Some(ca) = trusted().find(|ca| ca.is_named_by(top)) {
                ca.check_key()?;
                return self
                    .leaf
                    .require(!self.leaf.summary.is_ca, Reason::CaAsLeaf);
            }
            let is_next = |ca: &&&Certificate| {
                ca.is_named_by(top) && path.iter().all(|used| used.der != ca.der)
            };
            let Some(ca) = self.intermediates.iter().find(is_next) else {
                let issuer = top.summary.issuer.clone();
                return Err(top.reject(if trusted().any(|ca| ca.subject == top.issuer) {
                    Reason::IssuerMismatch { issuer }
                } else if top.subject == top.issuer {
                    Reason::SelfSigned
                } else {
                    Reason::UnknownIssuer { issuer }
                }));
            };
            if ca.subject != ca.issuer {
                ca.check_intermediate(self.purpose)?;
                ca.check_dates(self.now)?;
                ca.check_constraints(&path)?;
            }
            path.push(ca);
        }
    }
}
