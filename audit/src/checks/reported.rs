//! Judges what the two ends of a hop report about it.

use certs::Summary;
use service::hops::{Hop, Policy, Transport};

use super::evidence::Case;
use crate::fact::Check::{
    Chain, ClientCertificate, Encryption, Reachability, Revocation, Verification,
};
use crate::fact::Fact;
use crate::fact::Outcome::{Fail, Note, Pass, Unknown};
use crate::probe::Admission;

pub fn facts(case: &Case) -> Vec<Fact> {
    let (from, to) = (case.leg.place.from, case.leg.place.to);
    let mut facts = Vec::new();
    for dialer in &case.leg.dialers {
        facts.extend(plaintext(dialer, from));
        if let Some(error) = &dialer.error {
            let text = format!("the {from}'s last attempt failed: {error}");
            facts.push(Reachability.reported(Unknown, text));
        }
        if let Some(policy) = &dialer.policy {
            facts.extend(verification(case, dialer, policy));
        }
    }
    if let Some(listener) = &case.leg.listener {
        facts.extend(plaintext(listener, to));
        let is_stalled = case
            .evidence
            .as_ref()
            .is_ok_and(|seen| seen.handshake.negotiated.is_none());
        if is_stalled && listener.mode.is_some() {
            facts.push(
                Encryption
                    .unchecked("a proxy finishes TLS only if it has a working target; see hop 2"),
            );
        }
        let own = listener
            .policy
            .as_ref()
            .and_then(|policy| policy.certificates.first());
        if own
            .zip(case.chain.first())
            .is_some_and(|(own, seen)| own != seen)
        {
            let text = format!(
                "the certificate seen is not the one that the {to} reports: it has just been \
                 replaced, or another server answered"
            );
            facts.push(Chain.unknown(text));
        }
        if let Some(policy) = listener
            .policy
            .as_ref()
            .filter(|policy| policy.verifies_peer)
        {
            facts.push(match policy.checks_revocation {
                true => ClientCertificate
                    .reported(Pass, format!("the {to} checks its clients against a CRL")),
                false => ClientCertificate
                    .reported(Note, format!("the {to} checks its clients against no CRL")),
            });
        }
    }
    facts
}

/// What the dialers can say for a chain that the reviewer has no CA for.
pub fn vouch(case: &Case, leaf: &Summary) -> Option<Fact> {
    let has_own_cas = |dialer: &&Hop| {
        dialer
            .policy
            .as_ref()
            .is_some_and(|p| !p.authorities.is_empty())
    };
    let mut dialers = case.leg.dialers.iter().filter(has_own_cas).peekable();
    dialers.peek()?;
    let from = case.leg.place.from;
    Some(
        match dialers.any(|dialer| dialer.peer_certificates.first() == Some(leaf)) {
            true => Chain.reported(Pass, format!("chain verified by the {from}")),
            false => Chain.unknown(format!(
                "the {from} has not verified this chain; name its CA with --ca"
            )),
        },
    )
}

fn plaintext(hop: &Hop, who: &str) -> Option<Fact> {
    let text = match (hop.transport, hop.mode.as_deref()) {
        (Transport::Tls | Transport::Passthrough, _) => return None,
        (Transport::Unix, _) => format!("the {who} uses plaintext, over a Unix socket"),
        (_, Some("offload")) => format!("the {who} is in offload mode, and sends plaintext"),
        (_, Some("passthrough")) => format!("the {who} lets plaintext through (--allow-plaintext)"),
        _ => format!("the {who} uses plaintext"),
    };
    Some(Encryption.reported(Fail, text))
}

fn verification(case: &Case, dialer: &Hop, policy: &Policy) -> Vec<Fact> {
    let from = case.leg.place.from;
    let mut facts = vec![
        match policy.verifies_peer {
            true => Verification.reported(Pass, format!("the {from} verifies chain and name")),
            false => Verification.reported(Fail, format!("the {from} does not verify its peer")),
        },
        match policy.checks_revocation {
            true => Revocation.reported(Pass, format!("the {from} checks revocation")),
            false => Revocation.reported(Note, format!("revocation not checked by the {from}")),
        },
    ];
    let is_anchor = |ca: &Summary| case.chain.iter().any(|link| link.issuer == ca.subject);
    if let (Some(top), Some(first)) = (case.chain.last(), policy.authorities.first())
        && !policy.authorities.iter().any(is_anchor)
    {
        let text = format!(
            "the {from} does not trust the certificate's CA, {}; it trusts {}",
            top.issuer, first.subject
        );
        facts.push(Verification.reported(Fail, text));
    }
    facts.push(
        match dialer.negotiated.iter().max_by_key(|kind| kind.count) {
            Some(usual) => {
                let agreed = usual.negotiated.to_string().replace("  ", " ");
                Verification.reported(Pass, format!("the {from} negotiates {agreed}"))
            }
            None => Verification.reported(
                Note,
                format!("the {from} has completed no handshake here yet"),
            ),
        },
    );
    let clients = case
        .evidence
        .as_ref()
        .ok()
        .and_then(|seen| seen.clients.as_ref());
    if policy.certificates.is_empty()
        && clients.is_some_and(|seen| seen.anonymous == Admission::Refused)
    {
        let text = format!("requires a client certificate, and the {from} presents none");
        facts.push(ClientCertificate.reported(Fail, text));
    }
    facts
}
