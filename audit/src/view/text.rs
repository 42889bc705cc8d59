//! The text that the views share.

use std::collections::BTreeMap;

use crate::capture::{Coverage, Flow};
use crate::fact::{Fact, Outcome, Source, Verdict};
use crate::prose::{counted, joined};
use crate::report::{Hop, Report};
use crate::rule::Rule;

/// A longer table of flows is left to the JSON.
const MAX_FLOWS_SHOWN: usize = 500;

/// A fact that fails, is unknown or is waived, with the position of its hop in [`Report::all_hops`].
pub struct Finding<'a> {
    pub hop: Option<(usize, &'a Hop)>,
    pub fact: &'a Fact,
}

/// The rows of a table of flows.
pub struct FlowTable {
    pub title: &'static str,
    pub rows: Vec<[String; 6]>,
    pub left_out: usize,
}

pub const FLOW_COLUMNS: [&str; 6] = ["Class", "Client", "Server", "Connections", "Seen", "Hop"];

impl Report {
    /// Reads `2 of 3 passed, 1 failed, 0 unknown`. An unknown check of a hop that failed is counted too.
    pub(super) fn headline(&self) -> String {
        let count = |verdict| self.all_hops().filter(|hop| hop.verdict == verdict).count();
        let findings = self.findings();
        let facts = |outcome| {
            findings
                .iter()
                .filter(|it| it.fact.outcome == outcome)
                .count() as u64
        };
        let mut text = format!(
            "{} of {} passed, {} failed, ",
            count(Verdict::Pass),
            self.all_hops().count(),
            count(Verdict::Fail)
        );
        text += &match (count(Verdict::Unknown), facts(Outcome::Unknown)) {
            (0, checks @ 1..) => format!("{} unknown", counted(checks, "check")),
            (hops, _) => format!("{hops} unknown"),
        };
        if let waived @ 1.. = facts(Outcome::Waived) {
            text += &format!("; {} waived", counted(waived, "finding"));
        }
        text
    }

    /// The worst first.
    pub(super) fn findings(&self) -> Vec<Finding<'_>> {
        let of_hops = self.all_hops().enumerate().flat_map(|hop| {
            hop.1.facts.iter().map(move |fact| Finding {
                hop: Some(hop),
                fact,
            })
        });
        let mut all = Vec::from_iter(
            self.facts
                .iter()
                .map(|fact| Finding { hop: None, fact })
                .chain(of_hops),
        );
        all.retain(|finding| finding.fact.outcome <= Outcome::Waived);
        all.sort_by_key(|finding| finding.fact.outcome);
        all
    }

    /// Whose system it is, when it was audited, by what command and under which policy.
    pub(super) fn particulars(&self) -> Vec<(&'static str, String)> {
        let mut rows = Vec::from_iter(self.name.clone().map(|name| ("System", name)));
        rows.push(("Audited", format!("{}, by {}", self.time, self.tool)));
        rows.extend(self.command.clone().map(|command| ("Command", command)));
        rows.push((
            "Policy",
            match &self.policy {
                Some(policy) => format!("{}, sha256 {}", policy.file, policy.sha256),
                None => "none, so the default rules apply".to_owned(),
            },
        ));
        for file in self.capture.iter().flat_map(|coverage| &coverage.files) {
            let span = file.first_packet.as_ref().zip(file.last_packet.as_ref());
            let span = span
                .map(|(first, last)| format!(", from {first} to {last}"))
                .unwrap_or_default();
            rows.push((
                "Capture",
                format!("{}: {}{span}", file.name, counted(file.packets, "packet")),
            ));
        }
        rows
    }

    /// The flows, the worst first, and apart from them those that every network has.
    pub(super) fn flow_tables(&self) -> Vec<FlowTable> {
        let tables = [
            ("Flows", false),
            ("DNS, NTP, DHCP, multicast and broadcast", true),
        ]
        .map(|(title, is_background)| {
            let mut flows = Vec::from_iter(
                self.flows
                    .iter()
                    .filter(|it| it.background == is_background),
            );
            flows.sort_by_key(|it| std::cmp::Reverse(it.class));
            let rows = flows
                .iter()
                .take(MAX_FLOWS_SHOWN)
                .map(|it| flow_row(it))
                .collect();
            FlowTable {
                title,
                rows,
                left_out: flows.len().saturating_sub(MAX_FLOWS_SHOWN),
            }
        });
        tables
            .into_iter()
            .filter(|table| !table.rows.is_empty())
            .collect()
    }
}

fn flow_row(flow: &Flow) -> [String; 6] {
    let Flow { client, server, .. } = flow;
    let mut seen = Vec::from_iter(flow.protocol.map(str::to_owned));
    seen.extend([
        joined(&flow.versions),
        joined(&flow.groups),
        joined(&flow.server_names),
    ]);
    seen.retain(|part| !part.is_empty());
    [
        flow.class.as_str().to_owned(),
        client.to_string(),
        format!("{server}/{}", flow.transport.as_str()),
        flow.connections.to_string(),
        seen.join("; "),
        flow.hop.as_deref().unwrap_or_default().to_owned(),
    ]
}

impl Hop {
    /// What its clients negotiate, or failing that the audit, and how that is known.
    pub(super) fn negotiated_text(&self) -> Option<(String, Source)> {
        let Some(in_use) = &self.in_use else {
            return Some((self.negotiated.as_ref()?.to_string(), Source::Probed));
        };
        let ciphers = in_use.ciphers.iter().map(|suite| cipher(suite));
        let mut ciphers = Vec::from_iter(ciphers);
        ciphers.sort_unstable();
        ciphers.dedup();
        let parts = [
            joined(&in_use.versions),
            joined(ciphers),
            joined(&in_use.groups),
        ];
        Some((parts.join("  ").trim_end().to_owned(), in_use.source))
    }

    /// The worst outcome of each rule that bears on it. A note counts only where nothing else does.
    pub(super) fn outcomes(&self) -> BTreeMap<Rule, Outcome> {
        let mut outcomes = BTreeMap::new();
        for fact in &self.facts {
            let worst = outcomes.entry(fact.rule).or_insert(fact.outcome);
            *worst = fact.outcome.min(*worst);
        }
        outcomes
    }
}

impl Fact {
    /// Its evidence, and any waiver.
    pub(super) fn full_text(&self) -> String {
        match &self.waiver {
            Some(waiver) => format!(
                "{}; waived until {}: {}",
                self.text, waiver.until, waiver.reason
            ),
            None => self.text.clone(),
        }
    }
}

impl Finding<'_> {
    pub fn subject(&self) -> String {
        self.hop
            .map_or("the capture".to_owned(), |(_, hop)| hop.id.to_string())
    }
}

impl Coverage {
    pub(super) fn describe_rest(&self) -> String {
        format!(
            "Not flows: {} such as ARP and ICMP, and {} with no payload.",
            counted(self.control_packets, "packet"),
            counted(self.connections_without_payload, "connection")
        )
    }
}

/// Reads `AES-128-GCM`, from a suite's IANA name.
fn cipher(suite: &str) -> String {
    let name = suite
        .split_once("_WITH_")
        .map_or(suite.trim_start_matches("TLS_"), |(_, rest)| rest);
    let is_hash = |last: &str| last.starts_with("SHA") || last == "MD5";
    name.rsplit_once('_')
        .filter(|(_, last)| is_hash(last))
        .map_or(name, |(cipher, _)| cipher)
        .replace('_', "-")
}

pub(super) fn day(seconds: i64) -> String {
    certs::date(seconds)[.."2000-01-01".len()].to_owned()
}
