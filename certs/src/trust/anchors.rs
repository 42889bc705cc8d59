//! The certificates of the CA files, and how they are related.
//!
//! Each is a trust anchor for rustls-webpki, which checks nothing about an anchor. So an anchor
//! is checked here, and with it each CA above it that the files also hold.

use std::sync::Arc;

use rustls::pki_types::TrustAnchor;

use super::revocation::Crls;
use crate::certificate::Certificate;
use crate::rejection::Rejection;

#[derive(Debug, Default)]
pub(super) struct Anchors {
    pub(super) all: Vec<Anchor>,
    /// The same anchors, in the same order.
    pub(super) for_webpki: Vec<TrustAnchor<'static>>,
}

#[derive(Debug)]
pub(super) struct Anchor {
    pub(super) certificate: Arc<Certificate>,
    pub(super) is_self_signed: bool,
    /// The indexes of the anchors that signed it: several, if that CA was renewed.
    issuers: Vec<usize>,
}

/// A check of one anchor, by its index, against the certificates below it, leaf first.
pub(super) type ExtraCheck<'a> = dyn Fn(usize, &[&Certificate]) -> Result<(), Rejection> + 'a;

impl Anchors {
    pub(super) fn new(certificates: &[Arc<Certificate>]) -> Self {
        let mut anchors = Self::default();
        for certificate in certificates {
            if let Ok(anchor) = webpki::anchor_from_trusted_cert(&certificate.der) {
                anchors.for_webpki.push(anchor.to_owned());
                anchors.all.push(Anchor {
                    certificate: certificate.clone(),
                    is_self_signed: certificate.has_signed(certificate),
                    issuers: Vec::new(),
                });
            }
        }
        for index in 0..anchors.all.len() {
            let anchor = &anchors.all[index];
            if !anchor.is_self_signed {
                let is_issuer =
                    |at: &usize| anchors.all[*at].certificate.has_signed(&anchor.certificate);
                anchors.all[index].issuers = (0..anchors.all.len()).filter(is_issuer).collect();
            }
        }
        anchors
    }

    /// Checks an anchor and one line of its issuers. Returns when the first of them, or of the
    /// CRLs that cover them, stops being valid.
    pub(super) fn check(
        &self,
        index: usize,
        below: &[&Certificate],
        crls: &Crls,
        now: i64,
        extra: &ExtraCheck,
    ) -> Result<i64, Rejection> {
        let anchor = &self.all[index];
        let certificate = &*anchor.certificate;
        certificate.check_ca()?;
        certificate.check_dates(now)?;
        extra(index, below)?;

        let path = [below, &[certificate]].concat();
        let mut rejection = None;
        for &at in &anchor.issuers {
            let issuer = &*self.all[at].certificate;
            // CAs may have cross-signed each other.
            if path.iter().any(|used| used.der == issuer.der) {
                continue;
            }
            let checked = self.check(at, &path, crls, now, extra).and_then(|until| {
                let crl_lapses_at = crls.check(certificate, issuer, now)?;
                Ok(until.min(crl_lapses_at).min(certificate.summary.not_after))
            });
            match checked {
                Ok(until) => return Ok(until),
                Err(fault) => rejection = Some(fault.or_earlier(rejection)),
            }
        }
        crls.check_not_listed(certificate, now)?;
        rejection.map_or(Ok(certificate.summary.not_after), Err)
    }
}
