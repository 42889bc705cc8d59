//! Checks what the probes saw of the protocol: encryption, versions, suites and clients.

use std::collections::BTreeSet;

use crate::fact::Check::{self, ClientCertificate, Encryption, KeyExchange, Suites, Versions};
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::probe::{Admission, Clients, Plaintext, ProbeResult, Scan, Version};
use crate::{crypto_inventory::Strength, fact::Fact};

/// For a server that never showed any TLS.
pub fn without_tls(probe: &ProbeResult) -> Fact {
    match (&probe.plaintext, &probe.handshake.failure) {
        (Plaintext::Answered | Plaintext::UseTls(_) | Plaintext::HttpError(_), _) => {
            Check::Plaintext.probed(Fail, "answers in plaintext, and not in TLS")
        }
        (_, Some(failure)) => Encryption.unknown(format!("no TLS was seen: the server {failure}")),
        (_, None) => Encryption.unknown("no TLS was seen"),
    }
}

pub fn encryption(probe: &ProbeResult) -> Vec<Fact> {
    let Some(negotiated) = &probe.handshake.negotiated else {
        let failure = probe.handshake.failure.as_deref().unwrap_or("gave up");
        return vec![Encryption.unknown(format!("no handshake completed: the server {failure}"))];
    };
    let key_exchange = match negotiated.is_post_quantum() {
        true => KeyExchange.probed(Pass, "post-quantum key exchange"),
        false => KeyExchange.probed(Note, "the key exchange is not post-quantum"),
    };
    vec![Encryption.probed(Pass, "encrypted"), key_exchange]
}

/// For a server that speaks TLS.
pub fn plaintext(plaintext: &Plaintext) -> Fact {
    match plaintext {
        Plaintext::Refused | Plaintext::Dropped => {
            Check::Plaintext.probed(Pass, "refuses plaintext")
        }
        Plaintext::UseTls(status) => {
            Check::Plaintext.probed(Pass, format!("refuses plaintext, with HTTP {status}"))
        }
        Plaintext::HttpError(status) => Check::Plaintext.unknown(format!(
            "answers plaintext with HTTP {status}, and does not say that it needs TLS"
        )),
        Plaintext::Answered => Check::Plaintext.probed(Fail, "also answers in plaintext"),
        Plaintext::Silent => Check::Plaintext.unknown("neither answered nor refused plaintext"),
    }
}

pub fn versions(scans: &[Scan]) -> Vec<Fact> {
    let mut modern = vec![];
    let mut obsolete = vec![];
    let mut refused = vec![];
    let mut facts = vec![];
    for scan in scans {
        let name = scan.version.name();
        match (scan.suites.is_empty(), scan.version >= Version::Tls12) {
            (false, true) => modern.push(name),
            (false, false) => obsolete.push(name),
            (true, _) if scan.interrupted.is_none() => refused.push(name),
            (true, _) => {}
        }
        if let Some(why) = &scan.interrupted {
            facts.push(Versions.unknown(format!("the scan of {name} is incomplete: {why}")));
        }
    }
    if modern.is_empty() && obsolete.is_empty() {
        // A server that drops every hello has not shown that it would drop the old ones.
        return vec![Versions.unknown("dropped every hello of the scan, of any version")];
    }
    for (outcome, verb, names) in [
        (Fail, "accepts", obsolete),
        (Pass, "accepts", modern),
        (Pass, "refuses", refused),
    ] {
        if !names.is_empty() {
            facts.push(Versions.probed(outcome, format!("{verb} {}", listed(&names))));
        }
    }
    facts
}

pub fn suites(scans: &[Scan]) -> Option<Fact> {
    let mut all = BTreeSet::from_iter(scans.iter().flat_map(|scan| &scan.suites));
    let worst = all.iter().map(|suite| Strength::of(suite)).max()?;
    let total = all.len();
    all.retain(|suite| Strength::of(suite) == worst);
    let count = all.len();
    let rating = worst.as_str();
    let example = all.first()?;
    let fault = format!("{count} of {total} cipher suites are {rating}, such as {example}");
    Some(match worst {
        Strength::Strong => Suites.probed(Pass, format!("all cipher suites are strong ({total})")),
        Strength::Dated => Suites.probed(Note, fault),
        Strength::Broken => Suites.probed(Fail, fault),
    })
}

/// What a server reports about client certificates.
#[derive(Clone, Copy, PartialEq)]
pub enum ClientAuth {
    Required,
    NotRequired,
}

/// `labels` name the identities of `--cert`.
pub fn clients(clients: Option<&Clients>, reported: ClientAuth, labels: &[&str]) -> Vec<Fact> {
    let not_enforced = |text: String| match reported {
        ClientAuth::Required => {
            ClientCertificate.probed(Fail, format!("{text}, yet reports that it requires one"))
        }
        ClientAuth::NotRequired => ClientCertificate.probed(Note, text),
    };
    let Some(clients) = clients else {
        return vec![not_enforced("asks for no client certificate".to_owned())];
    };
    let anonymous = &clients.anonymous;
    let admitted = Admission::is_admitted;
    // A close without an alert counts as a refusal only if another client got an answer.
    let refused = |admission: &Admission| match admission {
        Admission::Closed => clients.given.iter().any(admitted),
        other => *other == Admission::Refused,
    };
    let mut facts =
        vec![match (anonymous, &clients.untrusted) {
        (Admission::Admitted { http_status }, _) => {
            let answer = http_status.map(|status| format!(" (it answered HTTP {status})"));
            let text = "asks for a client certificate, but completes TLS without one";
            not_enforced(text.to_owned() + &answer.unwrap_or_default())
        }
        (_, untrusted) if refused(anonymous) && refused(untrusted) => ClientCertificate
            .probed(Pass, "refuses clients without a certificate, or with an untrusted one"),
        (_, untrusted) if admitted(untrusted) => ClientCertificate
            .probed(Fail, "requires a client certificate, but admits a self-signed one"),
        _ if reported == ClientAuth::Required => {
            ClientCertificate.reported(Pass, "requires a client certificate")
        }
        _ => ClientCertificate.unchecked(
            "asks for a client certificate; give --cert and --key to learn whether it needs one",
        ),
    }];
    if !admitted(anonymous) {
        for (label, admission) in labels.iter().zip(&clients.given) {
            if admitted(admission) {
                facts.push(ClientCertificate.probed(Pass, format!("admits {label}")));
            } else if refused(admission) {
                facts.push(ClientCertificate.probed(Pass, format!("refuses {label}")));
            }
        }
    }
    facts
}

fn listed(names: &[&str]) -> String {
    match names {
        [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => names.concat(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fact::Verdict;

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn only_a_whole_scan_without_old_versions_passes(accepts: [bool; 5], cut in 0..15usize) {
            let scan = |at: usize| Scan {
                version: Version::ALL[at],
                suites: accepts[at].then(|| "suite".to_owned()).into_iter().collect(),
                interrupted: (at == cut).then(|| "late".to_owned()),
                was_dropped: false,
            };
            let expected = match accepts {
                [_, _, old @ ..] if old.contains(&true) => Verdict::Fail,
                [false, false, ..] => Verdict::Unknown,
                _ if cut < 5 => Verdict::Unknown,
                _ => Verdict::Pass,
            };
            prop_assert_eq!(Verdict::of(&versions(&[0, 1, 2, 3, 4].map(scan))), expected);
        }
    }

    #[test]
    fn a_bare_close_alone_does_not_prove_that_a_certificate_is_required() {
        let outcome = |given| {
            let probed = Clients {
                anonymous: Admission::Closed,
                untrusted: Admission::Closed,
                given,
            };
            clients(Some(&probed), ClientAuth::NotRequired, &["CN=a"])[0].outcome
        };
        assert_eq!(outcome(vec![]), Note);
        assert_eq!(
            outcome(vec![Admission::Admitted { http_status: None }]),
            Pass
        );
    }

    #[test]
    fn a_reported_need_for_client_certificates_must_be_seen() {
        assert_eq!(clients(None, ClientAuth::Required, &[])[0].outcome, Fail);
        assert_eq!(clients(None, ClientAuth::NotRequired, &[])[0].outcome, Note);
    }
}
