//! A report as one self-contained page, with no script. maud escapes all that it is given.

use std::collections::BTreeSet;

use certs::printable;
use maud::{Markup, html};

use super::diagram;
use super::text::{FLOW_COLUMNS, Finding, FlowTable, day};
use crate::crypto_inventory::{Algorithm, Certificate, Use};
use crate::fact::{Outcome, Source, Verdict};
use crate::report::{Changes, Hop, Report};
use crate::rule::Rule;

const STYLE: &str = include_str!("report.css");
/// Of the places where one certificate or algorithm is used.
const MAX_USES_SHOWN: usize = 6;

impl Report {
    pub fn html(&self) -> String {
        let body = html! {
            h1 { "TLS audit " (badge(self.verdict)) }
            p.headline { (self.headline()) }
            dl {
                @for (name, value) in self.particulars() {
                    dt { (name) } dd.(name.to_lowercase()) { (printable(&value)) }
                }
            }
            h2 { "Findings" }
            (findings(&self.findings()))
            (list("Warnings", &self.warnings))
            @if let Some(changes) = &self.changes { (self::changes(changes)) }
            (self.rule_table())
            (diagram::of(self))
            h2 { "Evidence for each hop" }
            p.muted {
                b { "observed" } ": it is in a capture of real traffic. "
                b { "probed" } ": the audit saw it on a connection of its own. "
                b { "reported" } ": a server's admin endpoint said so. "
                b { "unknown" } ": none of those. A note is no part of the verdict."
            }
            @for (at, hop) in self.all_hops().enumerate() { (self::hop(at, hop)) }
            @for table in self.flow_tables() { (flows(&table)) }
            @if let Some(coverage) = &self.capture { p.muted { (coverage.describe_rest()) } }
            (list("Not checked", &self.unchecked))
            (certificates("Certificates", &self.inventory.certificates))
            (certificates("Certificate authorities", &self.inventory.authorities))
            (algorithms("Cipher suites", &self.inventory.suites))
            (algorithms("Groups", &self.inventory.groups))
        };
        let name = self
            .name
            .as_ref()
            .map(|name| format!(" of {}", printable(name)));
        let title = format!("TLS audit{}: {}", name.unwrap_or_default(), self.verdict);
        service::html::page(&title, &[service::html::COLORS, STYLE], body)
    }

    fn rule_table(&self) -> Markup {
        let rules = BTreeSet::from_iter(
            self.all_hops()
                .flat_map(|hop| &hop.facts)
                .map(|fact| fact.rule),
        );
        let mut rows = Vec::from_iter(self.all_hops().enumerate());
        rows.sort_by_key(|(_, hop)| {
            hop.facts
                .iter()
                .map(|fact| fact.outcome)
                .min()
                .map(|worst| worst.min(Outcome::Pass))
        });
        let all = [
            Outcome::Pass,
            Outcome::Fail,
            Outcome::Unknown,
            Outcome::Waived,
            Outcome::Note,
        ];
        html! {
            @if !rules.is_empty() {
                h2 { "Hops and rules" }
                p.muted {
                    @for outcome in all { span.key { b.mark.(outcome.as_str()) { (mark(outcome)) } " " (outcome.as_str().to_lowercase()) } " " }
                    "An empty cell is a rule that was not applied."
                }
                div.scroll { table.matrix {
                    thead { tr { th { "Hop" } @for rule in &rules { th.rule { span { (rule) } } } } }
                    @for (at, hop) in rows { (rule_row(at, hop, &rules)) }
                } }
            }
        }
    }
}

fn badge(verdict: Verdict) -> Markup {
    html! { span.badge.(verdict) { (verdict) } }
}

fn mark(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Pass => "✓",
        Outcome::Fail => "✗",
        Outcome::Unknown => "?",
        Outcome::Waived => "W",
        Outcome::Note => "·",
    }
}

fn list(title: &str, items: &[String]) -> Markup {
    html! {
        @if !items.is_empty() {
            h2 { (title) }
            ul { @for item in items { li { (printable(item)) } } }
        }
    }
}

fn findings(all: &[Finding]) -> Markup {
    html! {
        @if all.is_empty() { p { "None." } }
        @for finding in all {
            @let fact = finding.fact;
            section.(fact.outcome.as_str()) {
                h3 {
                    span.badge { (fact.outcome.as_str().to_uppercase()) } " " code { (fact.rule) } " "
                    @match finding.hop {
                        Some((at, _)) => a href={ "#hop-" (at) } { (printable(&finding.subject())) },
                        None => (finding.subject()),
                    }
                }
                p {
                    (printable(&fact.full_text()))
                    @if fact.source != Source::Unknown { span.muted { " (" (fact.source.as_str()) ")" } }
                }
                @if let Some(fix) = fact.fix { p { b { "Fix: " } (with_code(fix)) } }
            }
        }
    }
}

/// Shows what is between backticks as code.
fn with_code(text: &str) -> Markup {
    html! {
        @for (at, part) in text.split('`').enumerate() {
            @if at % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn changes(changes: &Changes) -> Markup {
    html! {
        h2 { "Changes" }
        p.muted {
            "Since " (printable(&changes.baseline))
            @if let Some(time) = &changes.time { ", of " (printable(time)) }
            @if changes.items.is_empty() { ": none" } "."
        }
        table.facts {
            @for change in &changes.items {
                tr { td.outcome.(change.kind.as_str()) { (change.kind.as_str()) } td { (printable(&change.text)) } }
            }
        }
    }
}

fn rule_row(at: usize, hop: &Hop, rules: &BTreeSet<Rule>) -> Markup {
    let outcomes = hop.outcomes();
    html! {
        tr {
            th.(hop.verdict) scope="row" { a href={ "#hop-" (at) } { (printable(&hop.id.to_string())) } }
            @for rule in rules {
                @match outcomes.get(rule) {
                    Some(outcome) => td.mark.(outcome.as_str()) title={ (rule) ": " (outcome.as_str()) } { (mark(*outcome)) },
                    None => td {},
                }
            }
        }
    }
}

fn hop(at: usize, hop: &Hop) -> Markup {
    html! {
        section.(hop.verdict) #{ "hop-" (at) } {
            h3 { (badge(hop.verdict)) " " (printable(&hop.id.to_string())) }
            @if hop.id.name.is_some() { p.muted { "From " (printable(&hop.id.from)) } }
            @if !hop.require.is_empty() { p.muted { "Policy: " (hop.require.join(", ")) } }
            @if let Some((text, source)) = hop.negotiated_text() {
                p.negotiated { (printable(&text)) span.muted { "  (" (source.as_str()) ")" } }
            }
            table.facts {
                @for fact in &hop.facts {
                    tr {
                        td.outcome.(fact.outcome.as_str()) { (fact.outcome.as_str()) }
                        td.short.muted { code { (fact.rule) } }
                        td.text { (printable(&fact.full_text())) }
                        td.muted.source { (fact.source.as_str()) }
                    }
                }
            }
        }
    }
}

fn flows(table: &FlowTable) -> Markup {
    html! {
        h2 { (table.title) }
        div.scroll { table.inventory {
            tr { @for column in FLOW_COLUMNS { th { (column) } } }
            @for [class, client, server, connections, seen, hop] in &table.rows {
                tr {
                    td.outcome.(class) { (class) }
                    @for cell in [client, server, connections] { td.short { (cell) } }
                    @for cell in [seen, hop] { td { (printable(cell)) } }
                }
            }
        } }
        @if table.left_out > 0 { p.muted { "And " (table.left_out) " more, which the JSON lists." } }
    }
}

fn certificates(title: &str, all: &[Certificate]) -> Markup {
    html! {
        @if !all.is_empty() {
            h2 { (title) }
            div.scroll { table.inventory {
                tr { th { "Subject" } th { "Key" } th { "Valid" } th { "Used" } }
                @for Certificate { summary, used } in all {
                    tr {
                        td {
                            b { (printable(summary.label())) }
                            @if !summary.names.is_empty() { div { (printable(&summary.names.join(", "))) } }
                            @if summary.issuer != summary.subject { div.muted { "from " (printable(&summary.issuer)) } }
                            div.hex { "serial " (printable(&summary.serial)) }
                            div.hex { "sha256 " (printable(&summary.sha256)) }
                        }
                        td.short { (printable(&summary.key)) div.muted { (printable(&summary.signature)) } }
                        td.short { (day(summary.not_before)) br; (day(summary.not_after)) }
                        td { (uses(used)) }
                    }
                }
            } }
        }
    }
}

fn algorithms(title: &str, all: &[Algorithm]) -> Markup {
    html! {
        @if !all.is_empty() {
            h2 { (title) }
            div.scroll { table.inventory {
                tr { th { "Name" } th { "Strength" } th { "Versions" } th { "Used" } }
                @for algorithm in all {
                    tr {
                        td { code { (printable(&algorithm.name)) } }
                        td.short.outcome.(algorithm.strength.as_str()) { (algorithm.strength.as_str()) }
                        td.short { @for version in &algorithm.versions { div { (printable(version)) } } }
                        td { (uses(&algorithm.used)) }
                    }
                }
            } }
        }
    }
}

fn uses(used: &[Use]) -> Markup {
    html! {
        @for Use { place, source } in used.iter().take(MAX_USES_SHOWN) {
            div { (printable(place)) @if *source != Source::Probed { span.muted { " (" (source.as_str()) ")" } } }
        }
        @if used.len() > MAX_USES_SHOWN { div.muted { "and " (used.len() - MAX_USES_SHOWN) " more, which the JSON lists" } }
    }
}
