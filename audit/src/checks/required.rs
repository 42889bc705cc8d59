//! Keeps a rule that the policy sets from passing for want of evidence.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::evidence::HopEvidence;
use crate::capture::{Class, Flow};
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source, Verdict};
use crate::policy::Rules;
use crate::prose::abridged;
use crate::rule::Rule::{
    self, Encryption, MaxLifetime, MutualTls, Plaintext, PostQuantum, Reachability,
};

/// A rule that no evidence bears on is unknown. `evidence` is absent for a server that was only observed.
pub fn add_missing(
    facts: &mut Vec<Fact>,
    flows: &[&Flow],
    rules: &Rules,
    evidence: Option<&HopEvidence>,
) {
    let has_tls = evidence.is_some_and(|evidence| evidence.tls().is_some())
        || flows.iter().any(|flow| flow.class <= Class::Encrypted);
    // Plaintext has no certificate or key exchange to judge, but it admits any client.
    if !has_tls && facts.iter().any(|fact| fact.rule == Plaintext) {
        let declared = evidence.and_then(|evidence| evidence.hop.declared.as_ref());
        let is_own_rule = declared.is_some_and(|hop| hop.sets_mutual_tls);
        let is_allowed = !facts
            .iter()
            .any(|fact| fact.is_finding() && [Plaintext, Encryption].contains(&fact.rule));
        if rules.mutual_tls == Some(true) && (is_own_rule || !is_allowed) {
            facts.push(mutual_tls_without_tls(facts, flows));
        }
        return;
    }
    let required: [(Rule, bool, &str); 3] = [
        (
            MaxLifetime,
            rules.max_lifetime.is_some(),
            "no certificate was seen",
        ),
        (
            PostQuantum,
            rules.post_quantum,
            "the key exchange of its clients was not seen",
        ),
        (
            MutualTls,
            rules.mutual_tls == Some(true),
            "whether it requires a client certificate was not tried",
        ),
    ];
    for (rule, is_required, text) in required {
        if is_required
            && !facts
                .iter()
                .any(|fact| fact.rule == rule && fact.outcome != Note)
        {
            facts.push(rule.unknown(text));
        }
    }
    if Verdict::of(facts) == Verdict::Unknown && !facts.iter().any(Fact::is_finding) {
        facts.push(
            Encryption
                .unknown("nothing shows that it is encrypted")
                .with_fix(Encryption.fix()),
        );
    }
}

/// For the ports that `seen-as` holds only by `*`.
pub fn at_unprobed_ports(servers: &BTreeSet<SocketAddr>, rules: &Rules) -> Vec<Fact> {
    if servers.is_empty() {
        return Vec::new();
    }
    let servers = abridged(servers);
    let unknowns = [
        (Reachability, true, "no probe stands for"),
        (
            MaxLifetime,
            rules.max_lifetime.is_some(),
            "no certificate was seen at",
        ),
        (
            MutualTls,
            rules.mutual_tls == Some(true),
            "the need for a client certificate was not tried at",
        ),
    ];
    let required = unknowns.into_iter().filter(|(_, applies, _)| *applies);
    Vec::from_iter(required.map(|(rule, _, text)| {
        rule.unknown(format!("{text} {servers}, which `seen-as` holds only by `*`"))
            .with_fix("Replace `*` with the ports that lead to the probed server, and declare a hop for each other port.")
    }))
}

fn mutual_tls_without_tls(facts: &[Fact], flows: &[&Flow]) -> Fact {
    // Plaintext that the policy allows is a pass, as is local traffic that was not recognised.
    let shown = facts.iter().find(|fact| {
        fact.rule == Plaintext
            && (fact.outcome == Fail || fact.outcome == Pass && fact.source == Source::Probed)
    });
    let is_observed = flows.iter().any(|flow| flow.class == Class::Plaintext);
    match shown
        .map(|fact| fact.source)
        .or(is_observed.then_some(Source::Observed))
    {
        Some(source) => MutualTls.fact(
            Fail,
            source,
            "it has no TLS, so no client shows a certificate",
        ),
        None => MutualTls.unknown("nothing shows that it requires a client certificate"),
    }
}
