//! Checks which clients a server admits, and that the hop's own client is among them.

use certs::Summary;
use service::hops::Hop;

use super::evidence::HopEvidence;
use crate::endpoint::Protocol;
use crate::fact::Fact;
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::probe::{Answer, Clients};
use crate::rule::Rule::{ClientCertificate, MutualTls};

/// Whether the server must require a client certificate.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// It says that it does.
    Reported,
    ByPolicy,
    /// It need not, but it must verify one that it asks for.
    Unstated,
    No,
}

pub fn facts(evidence: &HopEvidence, all: &[HopEvidence], now: i64) -> Vec<Fact> {
    let (Ok(probe), Some(clients)) = (&evidence.probe, evidence.clients()) else {
        return Vec::new();
    };
    let need = match evidence.rules.mutual_tls {
        _ if evidence
            .listener_policy()
            .is_some_and(|policy| policy.verifies_peer) =>
        {
            Need::Reported
        }
        Some(true) => Need::ByPolicy,
        // Mail servers ask only in order to log who called.
        None if probe.server.protocol != Protocol::Smtp => Need::Unstated,
        _ => Need::No,
    };
    let mut facts = vec![mutual_tls(clients, need)];
    if clients.anonymous.is_admitted() {
        return facts;
    }
    let identities = evidence.credentials.identities.iter();
    for (identity, answer) in identities.zip(&clients.given) {
        let label = identity.leaf().label();
        if answer.is_admitted() {
            facts.push(ClientCertificate.probed(Pass, format!("admits {label}")));
            facts.extend(shared_with_earlier_hop(evidence, all, identity.leaf()));
        } else if is_refused(clients, answer) {
            facts.push(ClientCertificate.probed(Pass, format!("refuses {label}")));
        }
    }
    if evidence.hop.dialers.is_empty()
        && !clients.given.is_empty()
        && !clients.given.iter().any(Answer::is_admitted)
    {
        facts.push(ClientCertificate.probed(Note, "admits none of the given certificates"));
    }
    if clients.untrusted.is_some() {
        let dialers = evidence.hop.dialers.iter();
        facts.extend(dialers.filter_map(|dialer| own_client(evidence, all, clients, dialer, now)));
    }
    facts
}

/// A close or an error counts as a refusal only if a client with another certificate got further.
fn is_refused(clients: &Clients, answer: &Answer) -> bool {
    match answer {
        Answer::Alert | Answer::NeedsCertificate(_) => true,
        Answer::Closed | Answer::Denied(_) | Answer::NeedsTls(_) => {
            clients.given.iter().any(Answer::is_admitted)
        }
        _ => false,
    }
}

fn mutual_tls(clients: &Clients, need: Need) -> Fact {
    let not_enforced = |text: &str| match need {
        Need::Reported => {
            MutualTls.probed(Fail, format!("{text}, yet reports that it requires one"))
        }
        Need::ByPolicy => MutualTls.probed(Fail, format!("{text}, and the policy requires one")),
        Need::Unstated | Need::No => MutualTls.probed(Note, text),
    };
    let anonymous = &clients.anonymous;
    let Some(untrusted) = &clients.untrusted else {
        return match anonymous {
            Answer::NeedsCertificate(how) if need == Need::ByPolicy => MutualTls
                .unknown(format!("asks for no client certificate in the handshake, and then refuses with {how}"))
                .with_fix("Have the server ask for the certificate in the first handshake, not by renegotiation."),
            _ => not_enforced("asks for no client certificate"),
        };
    };
    match (anonymous.is_admitted(), untrusted.is_admitted()) {
        (false, true) => MutualTls.probed(Fail, "requires a client certificate, but admits a self-signed one"),
        (true, true) => {
            let outcome = if need == Need::No { Note } else { Fail };
            MutualTls.probed(outcome, "asks for a client certificate, but admits anyone: with none, or with a self-signed one")
        }
        (true, false) => not_enforced("asks for a client certificate, but completes TLS without one"),
        _ if is_refused(clients, anonymous) && is_refused(clients, untrusted) => {
            let how = match anonymous {
                Answer::NeedsCertificate(how) | Answer::Denied(how) => format!(" ({how})"),
                _ => String::new(),
            };
            MutualTls.probed(Pass, format!("refuses clients without a certificate, or with an untrusted one{how}"))
        }
        _ if need == Need::Reported => MutualTls.reported(Pass, "requires a client certificate"),
        // It let a self-signed certificate through TLS, and nothing shows what it made of it.
        _ if need == Need::ByPolicy || need == Need::Unstated && untrusted.is_reply() && !is_refused(clients, untrusted) => {
            MutualTls.unknown("asks for a client certificate, but no answer shows whether it requires a trusted one")
        }
        _ => MutualTls.probed(Note, "asks for a client certificate; give --cert and --key to learn whether it needs one"),
    }
}

/// In TLS 1.3 a client finishes its handshake before the server has judged its certificate. So
/// that a dialer reports handshakes and no error does not show that it is admitted.
fn own_client(
    evidence: &HopEvidence,
    all: &[HopEvidence],
    clients: &Clients,
    dialer: &Hop,
    now: i64,
) -> Option<Fact> {
    let from = &evidence.hop.id.from;
    let chain = &dialer.policy.as_ref()?.certificates;
    let Some(leaf) = chain.first() else {
        let text = format!("requires a client certificate, and the {from} presents none");
        return is_refused(clients, &clients.anonymous)
            .then(|| ClientCertificate.reported(Fail, text));
    };
    let label = leaf.label();
    let tried = answer_to(evidence, leaf);
    let authorities = evidence
        .listener_policy()
        .map_or(&[][..], |policy| &policy.authorities);
    let is_trusted = |ca: &Summary| {
        chain
            .iter()
            .any(|link| link.issuer == ca.subject || link.sha256 == ca.sha256)
    };
    Some(match tried {
        Some(answer) if answer.is_admitted() => {
            ClientCertificate.probed(Pass, format!("admits the {from}"))
        }
        Some(answer) if is_refused(clients, answer) => ClientCertificate.probed(
            Fail,
            format!("refuses the {from}'s own certificate, {label}"),
        ),
        _ if !authorities.is_empty() && !authorities.iter().any(is_trusted) => ClientCertificate
            .reported(
                Fail,
                format!(
                    "does not trust {}, which issued the {from}'s certificate",
                    leaf.issuer
                ),
            ),
        _ if leaf.not_after < now => ClientCertificate.reported(
            Fail,
            format!("the {from}'s certificate, {label}, has expired"),
        ),
        // The dialer's error is a finding already.
        _ if dialer.error.is_some() => return None,
        // The backend knows a Redis node's role only from its answers.
        _ if evidence.hop.id.number == Some(3) && !dialer.negotiated.is_empty() => {
            ClientCertificate.reported(Pass, format!("admits the {from}"))
        }
        _ if listener_admits(evidence, dialer, leaf) => {
            ClientCertificate.reported(Pass, format!("admits the {from}"))
        }
        _ if clients.anonymous == Answer::Alert && is_answered_through(evidence, all) => {
            ClientCertificate.probed(Pass, format!("admits the {from}"))
        }
        _ => ClientCertificate.unknown(format!(
            "nothing shows that it admits the {from}'s certificate, {label}"
        )),
    })
}

/// Whether the listener's own report shows that it admits this certificate now.
fn listener_admits(evidence: &HopEvidence, dialer: &Hop, leaf: &Summary) -> bool {
    let hop = evidence.hop;
    let (Some(before), Some(after), Some(policy)) = (
        &hop.listener_before,
        &hop.listener,
        evidence.listener_policy(),
    ) else {
        return false;
    };
    let is_ours = |peer: &Summary| answer_to(evidence, peer).is_some();
    let last_peer = after
        .peer_certificates
        .first()
        .filter(|peer| !is_ours(peer))
        .or(before.peer_certificates.first());
    let handshakes = |report: &Hop| report.negotiated.iter().map(|kind| kind.count).sum::<u64>();
    // Each of the audit's certificates is tried twice at most.
    let ours = evidence.clients().map_or(0, |clients| {
        2 * clients.given.iter().filter(|it| it.is_reply()).count() as u64
    });
    let has_admitted_lately = handshakes(after) > handshakes(before) + ours;
    // Only a CRL can turn against a certificate from a trusted CA that has passed a health check.
    let has_passed_check = !policy.checks_revocation && dialer.state.as_deref() == Some("healthy");
    // A listener counts a handshake before it applies `--allow-identity`.
    let allowed = after
        .access
        .as_ref()
        .map_or(&[][..], |access| &access.allow_identity);
    let names = if leaf.names.is_empty() {
        leaf.common_name.as_slice()
    } else {
        &leaf.names
    };
    let is_allowed = allowed.is_empty() || names.iter().any(|name| allowed.contains(name));
    is_allowed && has_admitted_lately && (last_peer == Some(leaf) || has_passed_check)
}

/// Whether a request of the audit's was answered through a route that has no other target.
fn is_answered_through(target: &HopEvidence, all: &[HopEvidence]) -> bool {
    let mut routes = all.iter().filter(|route| route.hop.leads_to(target.hop));
    target.hop.dialers.len() == 1
        && routes.any(|route| {
            let is_answered = route
                .probe
                .as_ref()
                .is_ok_and(|probe| match &probe.clients {
                    Some(clients) => clients.all().any(Answer::is_reply),
                    None => probe.plaintext.is_reply(),
                });
            is_answered
                && all
                    .iter()
                    .filter(|other| route.hop.leads_to(other.hop))
                    .count()
                    == 1
        })
}

/// How the hop answered this certificate, if it is one of the audit's.
fn answer_to<'a>(evidence: &'a HopEvidence, leaf: &Summary) -> Option<&'a Answer> {
    let mut identities = evidence.credentials.identities.iter();
    evidence
        .clients()?
        .given
        .get(identities.position(|own| own.leaf() == leaf)?)
}

fn shared_with_earlier_hop(
    evidence: &HopEvidence,
    all: &[HopEvidence],
    leaf: &Summary,
) -> Option<Fact> {
    // In passthrough the first two hops are one session, so they share a client certificate.
    let ours = evidence
        .hop
        .id
        .number
        .filter(|_| !evidence.hop.is_passthrough())?;
    let admits = |other: &&HopEvidence| {
        let is_required = other
            .clients()
            .is_some_and(|clients| !clients.anonymous.is_admitted());
        is_required
            && answer_to(other, leaf).is_some_and(Answer::is_admitted)
            && other.hop.sockets != evidence.hop.sockets
    };
    let number = all
        .iter()
        .filter(admits)
        .filter_map(|other| other.hop.id.number)
        .find(|theirs| *theirs < ours)?;
    Some(ClientCertificate.probed(
        Note,
        format!(
            "{} is admitted on both hop {number} and this hop",
            leaf.label()
        ),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fact::Outcome::{self, Unknown};
    use crate::probe::Speaker;

    const SERVED: Answer = Answer::Served(Speaker::Http);

    fn outcome(anonymous: Answer, untrusted: Answer, given: &[Answer], need: Need) -> Outcome {
        let clients = Clients {
            anonymous,
            untrusted: Some(untrusted),
            given: given.to_vec(),
        };
        mutual_tls(&clients, need).outcome
    }

    #[test]
    fn a_close_or_an_error_alone_does_not_prove_that_a_certificate_is_required() {
        for answer in [Answer::Closed, Answer::Denied("HTTP 403".into())] {
            let outcome =
                |given: &[Answer]| outcome(answer.clone(), answer.clone(), given, Need::ByPolicy);
            assert_eq!(outcome(&[]), Unknown);
            assert_eq!(outcome(std::slice::from_ref(&answer)), Unknown);
            assert_eq!(outcome(&[SERVED]), Pass);
        }
    }

    #[test]
    fn admitting_anyone_fails_unless_the_policy_says_that_no_certificate_is_needed() {
        assert_eq!(outcome(SERVED, SERVED, &[], Need::Unstated), Fail);
        assert_eq!(outcome(SERVED, SERVED, &[], Need::No), Note);
        assert_eq!(outcome(SERVED, Answer::Alert, &[], Need::Unstated), Note);
        assert_eq!(outcome(SERVED, Answer::Alert, &[], Need::Reported), Fail);
    }
}
