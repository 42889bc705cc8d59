//! Checks a server's certificates. Each check stands alone, so one fault hides no other.

use certs::{Purpose, Reason, Summary, Trust, date};
use rustls::pki_types::{CertificateDer, ServerName};

use crate::fact::Check::{Chain, Expiry, Key, Name, Revocation};
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source};
use crate::report::abridged;

const DAY: i64 = 24 * 60 * 60;
const SOON: i64 = 14 * DAY;

/// What a server presented.
pub struct Presented<'a> {
    pub chain: &'a [CertificateDer<'static>],
    pub leaf: &'a Summary,
    pub name: &'a ServerName<'static>,
}

impl Presented<'_> {
    /// An error means that no CA in `cas` issued it.
    pub fn chain(&self, cas: &Trust) -> Result<Fact, Fact> {
        let Err(rejection) = cas.verify_path(self.chain, Purpose::Server) else {
            return Ok(Chain.probed(Pass, format!("chain verified, from {}", self.leaf.issuer)));
        };
        let text = rejection.to_string();
        match rejection.reason {
            Reason::UnknownIssuer { .. } | Reason::SelfSigned => Err(Chain.probed(Fail, text)),
            Reason::Expired(_) | Reason::NotYetValid(_) => Ok(Expiry.probed(Fail, text)),
            _ => Ok(Chain.probed(Fail, text)),
        }
    }

    /// `is_guess` means that clients may dial another name than the audit did.
    pub fn name(&self, is_guess: bool) -> Fact {
        let name = self.name.to_str();
        if certs::verify_name(&self.chain[0], self.name).is_ok() {
            return Name.probed(Pass, format!("name {name} verified"));
        }
        let names = match &self.leaf.names[..] {
            [] => "no name".to_owned(),
            names => abridged(names),
        };
        let text = format!("the certificate is for {names}, not for the name {name}");
        match is_guess {
            true => Name.unknown(text + "; give the name that clients dial with --server-name"),
            false => Name.probed(Fail, text),
        }
    }

    pub fn revocation(&self, with_crls: &Trust) -> Fact {
        let Err(rejection) = with_crls.verify_path(self.chain, Purpose::Server) else {
            return Revocation.probed(Pass, "not revoked");
        };
        match rejection.reason {
            Reason::Revoked { .. } => Revocation.probed(Fail, rejection.to_string()),
            _ if with_crls.lists_as_revoked(self.chain) => {
                let serial = &self.leaf.serial;
                Revocation.probed(
                    Fail,
                    format!("the certificate {serial}, or its CA, is revoked"),
                )
            }
            _ => Revocation.unknown(rejection.to_string()),
        }
    }
}

/// The leaf's dates and key, which a summary is enough to check.
pub fn leaf(leaf: &Summary, source: Source, now: i64) -> [Fact; 2] {
    let end = date(leaf.not_after);
    let key = &leaf.key;
    let start = date(leaf.not_before);
    let expiry = match leaf.not_after.saturating_sub(now) {
        ..0 => (Fail, format!("the certificate expired at {end}")),
        _ if leaf.not_before > now => (Fail, format!("the certificate is not valid until {start}")),
        0..SOON => (Note, format!("the certificate expires soon, at {end}")),
        left => (Pass, format!("expires in {} days", left / DAY)),
    };
    let bits = |family| {
        key.strip_prefix(family)
            .and_then(|bits| bits.parse::<u32>().ok())
    };
    let is_short = bits("RSA-").is_some_and(|n| n < 2048) || bits("P-").is_some_and(|n| n < 256);
    let signature = leaf.signature.to_ascii_lowercase();
    let strength = if is_short {
        (Fail, format!("the {key} key is too short"))
    } else if signature.contains("sha1") || signature.contains("md5") {
        (
            Fail,
            format!("the certificate is signed with {}", leaf.signature),
        )
    } else {
        (Pass, format!("{key} key"))
    };
    [(Expiry, expiry), (Key, strength)].map(|(check, (outcome, text))| Fact {
        check,
        outcome,
        source,
        text,
    })
}
