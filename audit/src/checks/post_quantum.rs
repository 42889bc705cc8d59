//! Whether a hop's real clients use a post-quantum key exchange. That the audit's own handshake
//! did shows only that they could.

use service::hops::{Count, Hop};

use super::observed;
use crate::capture::{Class, Flow};
use crate::discovery::DiscoveredHop;
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source};
use crate::policy::Rules;
use crate::probe::ProbeResult;
use crate::prose::{abridged, counted};
use crate::rule::Rule::PostQuantum;
use crate::tls::Version;

/// The answer if it is known, and the fact that says so. `probe` saw TLS.
pub fn check(
    flows: &[&Flow],
    hop: Option<&DiscoveredHop>,
    probe: Option<&ProbeResult>,
    rules: &Rules,
) -> (Option<bool>, Option<Fact>) {
    let no = |source, text: String| {
        let outcome = if rules.post_quantum { Fail } else { Note };
        (Some(false), Some(PostQuantum.fact(outcome, source, text)))
    };
    let not_tls = flows.iter().filter(|flow| flow.class >= Class::Unknown);
    let not_tls = not_tls.filter(|flow| !(rules.allow_local_plaintext && flow.is_local()));
    let worst_class = not_tls.map(|flow| flow.class).max();
    // `required` has the finding for traffic that is not TLS.
    let yes = |source, text: &str| match worst_class {
        Some(Class::Plaintext) => (Some(false), None),
        Some(_) => (None, None),
        None => (Some(true), Some(PostQuantum.fact(Pass, source, text))),
    };

    let classical = Vec::from_iter(
        flows
            .iter()
            .copied()
            .filter(|flow| flow.classical_handshakes > 0),
    );
    if !classical.is_empty() {
        let count = counted(
            classical.iter().map(|flow| flow.classical_handshakes).sum(),
            "handshake",
        );
        return no(
            Source::Observed,
            format!(
                "the key exchange is not post-quantum in {count} from {}",
                observed::clients(&classical)
            ),
        );
    }
    let dialers = || counts(hop.iter().flat_map(|hop| &hop.dialers));
    // A listener counts earlier audits too, so it can only show that a client falls short.
    let listener = counts(hop.iter().flat_map(|hop| &hop.listener_before));
    if let Some(kind) = dialers()
        .chain(listener)
        .find(|kind| !kind.negotiated.is_post_quantum())
    {
        return no(
            Source::Reported,
            format!(
                "the key exchange is not post-quantum: clients use {}",
                kind.negotiated.key_exchange
            ),
        );
    }

    let groups = || {
        probe
            .iter()
            .flat_map(|probe| probe.accepted())
            .flat_map(|scan| &scan.groups)
    };
    let offered = Vec::from_iter(groups().filter(|group| group.is_post_quantum()));
    let is_scan_whole = probe.is_some_and(|probe| {
        probe.accepted().next().is_some()
            && probe
                .scans
                .iter()
                .all(|scan| scan.interrupted.is_none() && scan.groups_interrupted.is_none())
    });
    let is_tls13_only =
        probe.is_some_and(|probe| probe.accepted().all(|scan| scan.version == Version::TLS13));
    let has_handshakes = flows.iter().any(|flow| !flow.versions.is_empty());
    let has_unseen = flows
        .iter()
        .any(|flow| flow.unseen_handshakes > 0 || flow.class == Class::Encrypted);
    if has_handshakes && !has_unseen {
        yes(Source::Observed, "post-quantum key exchange")
    } else if is_scan_whole && offered.is_empty() {
        no(
            Source::Probed,
            "the key exchange is not post-quantum".to_owned(),
        )
    } else if is_scan_whole && is_tls13_only && offered.len() == groups().count() {
        yes(
            Source::Probed,
            &format!(
                "accepts only a post-quantum key exchange, {}",
                abridged(offered)
            ),
        )
    } else if dialers().next().is_some() && !has_handshakes {
        yes(Source::Reported, "post-quantum key exchange")
    } else if offered.is_empty() {
        (None, None)
    } else {
        let text = format!(
            "accepts {}; whether all its clients use that was not seen",
            abridged(offered)
        );
        (
            None,
            Some(if rules.post_quantum {
                PostQuantum.unknown(text)
            } else {
                PostQuantum.probed(Note, text)
            }),
        )
    }
}

pub fn counts<'a>(reports: impl Iterator<Item = &'a Hop>) -> impl Iterator<Item = &'a Count> {
    reports.flat_map(|report| &report.negotiated)
}
