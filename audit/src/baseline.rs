//! Compares a report with a saved one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::fact::{Fact, Outcome, Verdict};
use crate::prose::abridged;
use crate::report::{self, Change, ChangeKind, Changes, Hop, Report};

/// Far above a report with the most flows that one can hold.
const MAX_BYTES: u64 = 256 << 20;

/// As much of a saved report as a comparison needs. The earliest have no rules, names or flows.
#[derive(Deserialize)]
pub struct Baseline {
    #[serde(skip)]
    file: String,
    format: u32,
    time: Option<String>,
    verdict: Verdict,
    #[serde(default)]
    facts: Vec<SavedFact>,
    #[serde(default)]
    hops: Vec<SavedHop>,
    #[serde(default)]
    observed_hops: Vec<SavedHop>,
    #[serde(default)]
    flows: Vec<SavedFlow>,
}

#[derive(Deserialize)]
struct SavedHop {
    hop: Option<u8>,
    name: Option<String>,
    address: String,
    verdict: Verdict,
    chain: Vec<SavedCertificate>,
    accepted: Vec<SavedVersion>,
    facts: Vec<SavedFact>,
}

#[derive(Deserialize)]
struct SavedCertificate {
    sha256: String,
}

#[derive(Deserialize)]
struct SavedVersion {
    version: String,
}

#[derive(Deserialize)]
struct SavedFact {
    rule: Option<String>,
    check: String,
    outcome: Outcome,
    text: String,
}

#[derive(Deserialize)]
struct SavedFlow {
    client: String,
    server: String,
    transport: String,
}

impl Baseline {
    pub fn load(path: &Path) -> Result<Self> {
        let file = path.display().to_string();
        let opened = File::open(path).with_context(|| format!("cannot read {file}"))?;
        let saved: Self = serde_json::from_reader(BufReader::new(opened.take(MAX_BYTES)))
            .with_context(|| format!("{file} is not a report from `everyhop audit --json`"))?;
        ensure!(
            saved.format == report::FORMAT,
            "{file} has format {}, and this release reads format {}",
            saved.format,
            report::FORMAT
        );
        Ok(Self { file, ..saved })
    }

    pub fn compare(&self, report: &Report) -> Changes {
        let mut items = Vec::new();
        let mut add = |kind, text| items.push(Change { kind, text });
        if self.verdict != report.verdict {
            add(
                ChangeKind::Changed,
                format!(
                    "the verdict was {}, and is {}",
                    self.verdict, report.verdict
                ),
            );
        }
        compare_facts("the capture", &self.facts, &report.facts, &mut add);

        // Hops that share a key, such as the routes of one listener, pair up in order.
        let mut saved: BTreeMap<_, Vec<&SavedHop>> = BTreeMap::new();
        for hop in self.hops.iter().chain(&self.observed_hops).rev() {
            saved
                .entry((hop.hop, hop.name.as_ref().unwrap_or(&hop.address).as_str()))
                .or_default()
                .push(hop);
        }
        for hop in report.all_hops() {
            let label = label(hop.id.number, hop.id.label());
            match saved
                .get_mut(&(hop.id.number, hop.id.label()))
                .and_then(Vec::pop)
            {
                Some(old) => compare_hops(&label, old, hop, &mut add),
                None => {
                    add(
                        ChangeKind::New,
                        format!("{label} is a new hop, and is {}", hop.verdict),
                    );
                    compare_facts(&label, &[], &hop.facts, &mut add);
                }
            }
        }
        for ((number, name), hops) in saved {
            for hop in hops {
                add(
                    ChangeKind::Gone,
                    format!(
                        "{} is not in this audit; it was {}",
                        label(number, name),
                        hop.verdict
                    ),
                );
            }
        }
        self.compare_flows(report, &mut add);
        items.sort_by_key(|change| change.kind);
        Changes {
            baseline: self.file.clone(),
            time: self.time.clone(),
            items,
        }
    }

    /// Names the new clients of each server that the baseline saw too.
    fn compare_flows(&self, report: &Report, add: &mut impl FnMut(ChangeKind, String)) {
        let mut known: BTreeMap<_, BTreeSet<&str>> = BTreeMap::new();
        for flow in &self.flows {
            known
                .entry((flow.server.clone(), flow.transport.as_str()))
                .or_default()
                .insert(&flow.client);
        }
        for flows in report
            .flows
            .chunk_by(|a, b| (a.server, a.transport) == (b.server, b.transport))
        {
            let first = &flows[0];
            let Some(clients) = known.get(&(first.server.to_string(), first.transport.as_str()))
            else {
                continue;
            };
            let new = flows
                .iter()
                .map(|it| it.client.to_string())
                .filter(|client| !clients.contains(client.as_str()));
            if let names @ [_, ..] = &Vec::from_iter(new)[..] {
                add(
                    ChangeKind::New,
                    format!("{} has new clients: {}", first.server, abridged(names)),
                );
            }
        }
    }
}

fn label(number: Option<u8>, name: &str) -> String {
    number.map_or(name.to_owned(), |number| format!("hop {number} {name}"))
}

fn compare_hops(label: &str, old: &SavedHop, new: &Hop, add: &mut impl FnMut(ChangeKind, String)) {
    if old.verdict != new.verdict {
        add(
            ChangeKind::Changed,
            format!("{label} was {}, and is {}", old.verdict, new.verdict),
        );
    }
    if let (Some(before), Some(leaf)) = (old.chain.first(), new.chain.first())
        && before.sha256 != leaf.sha256
    {
        add(
            ChangeKind::Changed,
            format!(
                "{label} has another certificate: {}, from {}",
                leaf.label(),
                leaf.issuer
            ),
        );
    }
    let before = abridged(old.accepted.iter().map(|it| &it.version));
    let after = abridged(new.accepted.iter().map(|it| it.version));
    if before != after && !before.is_empty() && !after.is_empty() {
        add(
            ChangeKind::Changed,
            format!("{label} accepted {before}, and accepts {after}"),
        );
    }
    compare_facts(label, &old.facts, &new.facts, add);
}

fn compare_facts(
    label: &str,
    old: &[SavedFact],
    new: &[Fact],
    add: &mut impl FnMut(ChangeKind, String),
) {
    let is_same_rule = |old: &SavedFact, new: &Fact| match &old.rule {
        Some(rule) => *rule == new.rule.to_string(),
        None => old.check == new.check,
    };
    for fact in new.iter().filter(|fact| fact.outcome <= Outcome::Waived) {
        if !old
            .iter()
            .any(|saved| is_same_rule(saved, fact) && saved.outcome == fact.outcome)
        {
            add(
                ChangeKind::New,
                format!(
                    "{label}: {} {}: {}",
                    fact.outcome.as_str(),
                    fact.rule,
                    fact.text
                ),
            );
        }
    }
    for saved in old.iter().filter(|saved| saved.outcome <= Outcome::Waived) {
        // A rule that can no longer be checked has not been resolved.
        let is_open = |fact: &Fact| is_same_rule(saved, fact) && fact.outcome <= Outcome::Waived;
        let was_checked = new.iter().any(|fact| is_same_rule(saved, fact))
            || new.iter().all(|fact| fact.outcome != Outcome::Unknown);
        if was_checked && !new.iter().any(is_open) {
            add(
                ChangeKind::Resolved,
                format!(
                    "{label}: {}: {}",
                    saved.rule.as_ref().unwrap_or(&saved.check),
                    saved.text
                ),
            );
        }
    }
}
