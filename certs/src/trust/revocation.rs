//! A set of CRLs: which of them count, and what they say of a certificate.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use crate::certificate::{Certificate, key_ids_agree};
use crate::crl::Crl;
use crate::rejection::{Reason, Rejection};

/// For each issuer's name, its series of CRLs, each with the highest rank first.
#[derive(Debug, Default)]
pub(super) struct Crls(HashMap<Vec<u8>, Vec<Vec<Arc<Crl>>>>);

impl Crls {
    pub(super) fn new(mut all: Vec<Arc<Crl>>) -> Self {
        all.sort_by(|a, b| (&a.series, Reverse(a.rank())).cmp(&(&b.series, Reverse(b.rank()))));
        let mut index = Self::default();
        for series in all.chunk_by(|a, b| a.series == b.series) {
            let issuer = series[0].series.issuer.clone();
            index.0.entry(issuer).or_default().push(series.to_vec());
        }
        index
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Requires a current CRL from `issuer` that covers the certificate and does not list it.
    /// Returns when that CRL lapses. Without any CRL, revocation is not checked.
    pub(super) fn check(
        &self,
        certificate: &Certificate,
        issuer: &Certificate,
        now: i64,
    ) -> Result<i64, Rejection> {
        if self.is_empty() {
            return Ok(i64::MAX);
        }
        let mut lapses_at = None;
        for crl in self.signed_by(issuer, now) {
            if crl.lists(certificate) {
                return Err(revoked(certificate));
            } else if crl.is_base(now) && crl.covers(certificate) {
                lapses_at = lapses_at.max(Some(crl.lapses_at()));
            }
        }
        let name = issuer.summary.subject.clone();
        match lapses_at {
            None => Err(certificate.reject(Reason::NoCrl { issuer: name })),
            Some(at) if at <= now => {
                Err(certificate.reject(Reason::CrlLapsed { issuer: name, at }))
            }
            Some(at) => issuer.check_crl_signer().map(|()| at),
        }
    }

    /// For a certificate whose issuer's key is not at hand. A CRL whose signature cannot be
    /// verified never clears a certificate, but it comes from a trusted file, so it can revoke one.
    pub(super) fn check_not_listed(
        &self,
        certificate: &Certificate,
        now: i64,
    ) -> Result<(), Rejection> {
        let key_id = &certificate.extensions.issuer_key_id;
        let is_from_issuer = |crl: &Crl| key_ids_agree(&crl.series.issuer_key_id, key_id);
        let mut series = self.0.get(&certificate.issuer).into_iter().flatten();
        let is_listed = series.any(|series| {
            effective_crls(series, now, is_from_issuer).any(|crl| crl.lists(certificate))
        });
        match is_listed {
            true => Err(revoked(certificate)),
            false => Ok(()),
        }
    }

    /// The CRLs that count among those that `issuer` has signed.
    pub(super) fn signed_by(&self, issuer: &Certificate, now: i64) -> impl Iterator<Item = &Crl> {
        let series = self.0.get(&issuer.subject).into_iter().flatten();
        series.flat_map(move |series| effective_crls(series, now, |crl| crl.is_signed_by(issuer)))
    }

    /// The CRLs that count, if their signatures are good.
    pub(super) fn newest(&self, now: i64) -> impl Iterator<Item = &Crl> {
        let series = self.0.values().flatten();
        series.flat_map(move |series| effective_crls(series, now, |_| true))
    }
}

/// The base CRL of the highest rank counts, with any delta CRL or postdated CRL above it.
fn effective_crls(
    series: &[Arc<Crl>],
    now: i64,
    is_from_issuer: impl Fn(&Crl) -> bool,
) -> impl Iterator<Item = &Crl> {
    let mut base_rank = None;
    let candidates = series.iter().map(Arc::as_ref);
    candidates
        .filter(move |crl| is_from_issuer(crl))
        .take_while(move |crl| {
            let counts = base_rank.is_none_or(|rank| rank == crl.rank());
            if counts && crl.is_base(now) {
                base_rank = Some(crl.rank());
            }
            counts
        })
}

fn revoked(certificate: &Certificate) -> Rejection {
    let serial = certificate.summary.serial.clone();
    certificate.reject(Reason::Revoked { serial })
}
