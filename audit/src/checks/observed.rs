//! Checks the traffic of one hop.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::{algorithms, chain};
use crate::capture::{Class, Flow};
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source};
use crate::policy::{Policy, Rules};
use crate::probe::ProbeResult;
use crate::prose::{abridged, counted, strings};
use crate::report::InUse;
use crate::rule::Rule::{
    self, Encryption, Expiry, KeyExchange, MinTls, Plaintext, Suites, Traffic,
};
use crate::tls::{Group, Strength, Version};

pub const SEE_HANDSHAKES: &str = "Start the capture before the clients connect, or have them reconnect, and capture whole packets.";

/// `probe` is what the probes saw of the same server, if they saw TLS.
pub fn facts(
    flows: &[&Flow],
    rules: &Rules,
    policy: &Policy,
    probe: Option<&ProbeResult>,
) -> Vec<Fact> {
    let mut facts = Vec::new();
    let is_local = |flow: &Flow| rules.allow_local_plaintext && flow.is_local();
    let is_background = |flow: &Flow| flow.background && !policy.forbids_background_plaintext;
    let select = |wanted: &dyn Fn(&Flow) -> bool| {
        Some(Vec::from_iter(
            flows.iter().copied().filter(|flow| wanted(flow)),
        ))
        .filter(|found| !found.is_empty())
    };
    if let Some(found) =
        select(&|flow| flow.class == Class::Plaintext && !is_local(flow) && !is_background(flow))
    {
        let text = format!(
            "{} in plaintext, from {}; {}",
            protocols(&found),
            clients(&found),
            example(&found)
        );
        facts.push(Plaintext.observed(Fail, text));
    }
    if let Some(found) = select(&|flow| flow.class == Class::Unknown && !is_local(flow)) {
        let has_gaps = found.iter().any(|flow| flow.incomplete_connections > 0);
        let cause = if has_gaps {
            ", and the capture lacks a part of it"
        } else {
            ""
        };
        let text = format!(
            "traffic from {} is not recognised as encrypted{cause}; {}",
            clients(&found),
            example(&found)
        );
        facts.push(Encryption.unknown(text).with_fix(
            "Capture whole packets, both ways, from before the connection opens. If it stays unknown, find out what it is, and put it in TLS or waive the rule.",
        ));
    }
    if let Some(found) = select(&|flow| flow.class >= Class::Unknown && is_local(flow)) {
        facts.push(Plaintext.observed(
            Pass,
            format!(
                "{} stays on loopback, where the policy allows plaintext",
                protocols(&found)
            ),
        ));
    }
    if let Some(found) = select(&|flow| is_background(flow) && flow.has_unrecognised_multicast) {
        let text = format!(
            "{} from {} is no known discovery or routing protocol, and may be application data; {}",
            protocols(&found),
            clients(&found),
            example(&found)
        );
        facts.push(Plaintext.unknown(text).with_fix(
            "Find out what sends it. Send any application data over TLS, or waive the rule with this address as `server`.",
        ));
    }
    if let Some(found) = select(&|flow| is_background(flow) && !flow.has_unrecognised_multicast) {
        facts.push(Plaintext.observed(
            Note,
            format!(
                "{} in plaintext, which the policy does not forbid",
                protocols(&found)
            ),
        ));
    }
    if let Some(found) = select(&|flow| flow.class == Class::Encrypted) {
        facts.push(Encryption.observed(Pass, format!("encrypted by {}", protocols(&found))));
        if found.iter().any(|flow| flow.protocol == Some("dtls")) {
            facts.push(
                MinTls
                    .unknown("the version and cipher of DTLS are not read")
                    .with_fix("Check them by other means, and waive the rule."),
            );
        }
    }
    if let Some(found) = select(&|flow| flow.class == Class::Tls) {
        facts.push(Encryption.observed(
            Pass,
            format!("TLS on {} from {}", connections(&found), clients(&found)),
        ));
    }
    // A flow of a worse class may hold TLS connections too, and that class may be waived.
    if let Some(found) = select(&|flow| flow.class == Class::Tls || flow.unseen_handshakes > 0) {
        facts.extend(unseen_handshakes(&found, rules, probe));
    }
    facts.extend(negotiated(flows, rules));
    if let Some(found) =
        select(&|flow| flow.class <= Class::Encrypted && flow.incomplete_connections > 0)
    {
        let count = found.iter().map(|flow| flow.incomplete_connections).sum();
        facts.push(Traffic.observed(
            Note,
            format!(
                "the capture lacks a part of {}",
                counted(count, "connection")
            ),
        ));
    }
    facts
}

/// The faults of the certificates that were sent in the clear. None is said to pass, since the
/// other handshakes hide theirs.
pub fn certificates(flows: &[&Flow], now: i64) -> Vec<Fact> {
    let mut facts = Vec::new();
    for leaves in flows.iter().map(|flow| &flow.faulty_leaves) {
        if let Some(leaf) = &leaves.expired {
            let serial = &leaf.serial;
            let end = certs::date(leaf.not_after);
            let text = format!("the certificate {serial} was presented after it expired at {end}");
            facts.push(Expiry.observed(Fail, text));
        }
        if let Some(leaf) = &leaves.early {
            let serial = &leaf.serial;
            let start = certs::date(leaf.not_before);
            let text =
                format!("the certificate {serial} was presented before it is valid, from {start}");
            // If it is valid by now, nothing is left to fix, and the capture's clock may be at fault.
            facts.push(Expiry.observed(if leaf.not_before > now { Fail } else { Note }, text));
        }
        if let Some(leaf) = &leaves.weakest {
            let mut fact = chain::key(&leaf.key, &leaf.signature, Source::Observed);
            fact.text += &format!(" (serial {})", leaf.serial);
            facts.push(fact);
        }
    }
    facts
}

pub fn in_use(flows: &[&Flow]) -> Option<InUse> {
    let versions = union(flows, |flow| &flow.versions);
    (!versions.is_empty()).then(|| InUse {
        source: Source::Observed,
        versions: strings(versions.iter().rev()),
        ciphers: strings(union(flows, |flow| &flow.ciphers)),
        groups: strings(union(flows, |flow| &flow.groups)),
    })
}

fn negotiated(flows: &[&Flow], rules: &Rules) -> Vec<Fact> {
    let versions = union(flows, |flow| &flow.versions);
    let mut facts = algorithms::versions(&versions, rules.min_tls, Source::Observed, "clients use");
    let suites = union(flows, |flow| &flow.ciphers);
    facts.extend(algorithms::suites(&suites, Source::Observed));
    let groups = union(flows, |flow| &flow.groups);
    facts.extend(algorithms::groups(&groups, Source::Observed));
    for fact in facts.iter_mut().filter(|fact| fact.outcome == Fail) {
        let is_at_fault = |flow: &&Flow| match fact.rule {
            MinTls => flow.versions.iter().any(|version| *version < rules.min_tls),
            Suites => flow
                .ciphers
                .iter()
                .any(|suite| suite.strength() == Strength::Broken),
            _ => flow
                .groups
                .iter()
                .any(|group| group.strength() == Strength::Broken),
        };
        let at_fault = Vec::from_iter(flows.iter().copied().filter(is_at_fault));
        fact.text += &format!(" (from {})", clients(&at_fault));
    }
    if suites.iter().any(|suite| suite.uses_prime())
        && !groups.iter().any(|group| matches!(group, Group::Prime(_)))
    {
        facts.push(
            KeyExchange
                .unknown("the size of its Diffie-Hellman parameters is not in the capture")
                .with_fix(SEE_HANDSHAKES),
        );
    }
    facts
}

/// For flows that hold TLS.
fn unseen_handshakes(flows: &[&Flow], rules: &Rules, probe: Option<&ProbeResult>) -> Vec<Fact> {
    let mut facts = Vec::new();
    if let Some(old) = flows
        .iter()
        .filter_map(|flow| flow.record_version)
        .min()
        .filter(|it| *it < Version::TLS12)
    {
        facts.push(MinTls.observed(
            Fail,
            format!("a connection that began before the capture has records of {old}"),
        ));
    }
    // A whole flow with no hello and no data is a refused handshake. Only a probe can show what
    // that client would get otherwise: another client's handshake does not.
    let has_any_hello = flows.iter().any(|flow| !flow.versions.is_empty());
    let is_excused = |flow: &Flow| {
        let is_refused = flow.unseen_handshakes == 0 && flow.incomplete_connections == 0;
        is_refused && has_any_hello && probe.is_some()
    };
    let is_blind = |flow: &&Flow| flow.versions.is_empty() && !is_excused(flow);
    let blind = Vec::from_iter(flows.iter().copied().filter(is_blind));
    let unseen: u64 = flows.iter().map(|flow| flow.unseen_handshakes).sum();
    if !blind.is_empty() {
        let clients = clients(&blind);
        let unknown = |rule: Rule, what: &str| {
            let text =
                format!("the capture has no ServerHello for {clients}, so its {what} is not known");
            rule.unknown(text).with_fix(SEE_HANDSHAKES)
        };
        facts.push(unknown(MinTls, "version"));
        facts.extend(probe.is_none().then(|| unknown(Suites, "cipher")));
    } else if unseen > 0 {
        let text = format!(
            "the capture lacks the handshake of {unseen} of {}",
            connections(flows)
        );
        // Their records show TLS 1.2 or later, and cannot tell those two apart.
        let refuses_tls12 =
            probe.is_some_and(|probe| probe.accepted().all(|scan| scan.version == Version::TLS13));
        facts.push(match rules.min_tls == Version::TLS12 || refuses_tls12 {
            true => MinTls.observed(Note, &text),
            false => MinTls
                .unknown(format!("{text}, which may use TLS 1.2"))
                .with_fix(SEE_HANDSHAKES),
        });
        // Another program at the same address may have agreed on another cipher.
        if probe.is_none() {
            let text = format!("{text}, so their ciphers are not known");
            facts.push(Suites.unknown(text).with_fix(SEE_HANDSHAKES));
        }
    }
    facts
}

pub fn union<T: Copy + Ord>(flows: &[&Flow], list: impl Fn(&Flow) -> &Vec<T>) -> BTreeSet<T> {
    flows.iter().flat_map(|flow| list(flow)).copied().collect()
}

pub fn clients(flows: &[&Flow]) -> String {
    abridged(BTreeSet::from_iter(flows.iter().map(|flow| flow.client)))
}

pub fn connections(flows: &[&Flow]) -> String {
    counted(
        flows.iter().map(|flow| flow.connections).sum(),
        "connection",
    )
}

fn protocols(flows: &[&Flow]) -> String {
    abridged(BTreeSet::from_iter(
        flows.iter().map(|flow| flow.protocol.unwrap_or("data")),
    ))
}

/// Enough to find one such connection in the capture.
fn example(flows: &[&Flow]) -> String {
    let flow = flows[0];
    let client = SocketAddr::new(flow.client, flow.example_port);
    let time = flow
        .example_time
        .map(|time| format!(" at {}", certs::date(time)));
    format!(
        "see {} {client} → {}{}",
        flow.transport.as_str(),
        flow.server,
        time.unwrap_or_default()
    )
}
