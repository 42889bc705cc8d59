//! Judges versions, suites and groups, by the same rules whether they were probed or observed.

use std::collections::BTreeSet;

use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source};
use crate::prose::{abridged, listed};
use crate::rule::Rule::{KeyExchange, MinTls, Suites};
use crate::tls::{Group, Strength, Suite, Version};

/// `verb` comes before the versions, as in `accepts TLS 1.2`.
pub fn versions(
    versions: &BTreeSet<Version>,
    min: Version,
    source: Source,
    verb: &str,
) -> Vec<Fact> {
    let mut facts = Vec::new();
    let (known, unknown): (Vec<&Version>, Vec<_>) = versions
        .iter()
        .rev()
        .partition(|version| version.is_known());
    let (allowed, old): (Vec<&Version>, Vec<_>) =
        known.into_iter().partition(|version| **version >= min);
    if !old.is_empty() {
        facts.push(MinTls.fact(Fail, source, format!("{verb} {}, below {min}", listed(old))));
    }
    if !allowed.is_empty() {
        facts.push(MinTls.fact(Pass, source, format!("{verb} {}", listed(allowed))));
    }
    if !unknown.is_empty() {
        let text = format!("{verb} a version that has no name, {}", abridged(unknown));
        facts.push(MinTls.unknown(text).with_fix("Use TLS 1.3 or 1.2."));
    }
    facts
}

pub fn suites(suites: &BTreeSet<Suite>, source: Source) -> Option<Fact> {
    let worst = suites.iter().map(|suite| suite.strength()).max()?;
    let rated = suites.iter().filter(|suite| suite.strength() == worst);
    let names = BTreeSet::from_iter(rated.map(Suite::to_string));
    let total = suites.len();
    let fault = format!(
        "{} of {total} cipher suites are {}, such as {}",
        names.len(),
        worst.as_str(),
        names.first()?
    );
    Some(match worst {
        Strength::Strong => Suites.fact(
            Pass,
            source,
            format!("all cipher suites are strong ({total})"),
        ),
        Strength::Dated => Suites.fact(Note, source, fault),
        Strength::Unrated => Suites.unknown(fault).with_fix(Suites.fix()),
        Strength::Broken => Suites.fact(Fail, source, fault),
    })
}

pub fn groups(groups: &BTreeSet<Group>, source: Source) -> Option<Fact> {
    let worst = groups.iter().map(|group| group.strength()).max()?;
    let names = abridged(groups.iter().filter(|group| group.strength() == worst));
    Some(match worst {
        Strength::Strong | Strength::Dated => KeyExchange.fact(
            Pass,
            source,
            format!("all groups are strong ({})", groups.len()),
        ),
        Strength::Unrated => KeyExchange
            .unknown(format!("the group {names} has no name"))
            .with_fix(KeyExchange.fix()),
        Strength::Broken => KeyExchange.fact(
            Fail,
            source,
            format!("the key exchange can use {names}, which is too small"),
        ),
    })
}
