//! A report as one self-contained page, with no script. maud escapes all that it is given.

use certs::printable;
use maud::{Markup, html};

use super::{diagram, text::day};
use crate::crypto_inventory::{Certificate, Suite, Use};
use crate::fact::{Source, Verdict};
use crate::report::{Hop, Report};

const STYLE: &str = include_str!("report.css");

impl Report {
    pub fn html(&self) -> String {
        let body = html! {
            h1 { "TLS audit " (badge(self.verdict)) }
            p.muted { (self.headline()) " · " (self.time) " · " (self.tool) }
            (diagram::of(&self.hops))
            h2 { "Hops" }
            p.muted {
                b { "probed" } ": the audit saw it on a connection of its own. "
                b { "reported" } ": a server's admin endpoint said so. "
                b { "unknown" } ": neither. A note is no part of the verdict."
            }
            @for (at, hop) in self.hops.iter().enumerate() { (self::hop(at, hop)) }
            h2 { "Not checked" }
            ul { @for gap in &self.unchecked { li { (printable(gap)) } } }
            (certificates("Certificates", &self.inventory.certificates))
            (certificates("Certificate authorities", &self.inventory.authorities))
            (suites(&self.inventory.suites))
        };
        service::html::page(&format!("TLS audit: {}", self.verdict), STYLE, body)
    }
}

fn badge(verdict: Verdict) -> Markup {
    html! { span.badge.(verdict) { (verdict) } }
}

fn hop(at: usize, hop: &Hop) -> Markup {
    html! {
        section.(hop.verdict) #{ "hop-" (at) } {
            h3 { (badge(hop.verdict)) " " (printable(&hop.id.to_string())) }
            @if hop.negotiated.is_some() { p.negotiated { (hop.negotiated_text()) } }
            table.facts {
                @for fact in &hop.facts {
                    tr {
                        td.outcome.(fact.outcome.as_str()) { (fact.outcome.as_str()) }
                        td { (printable(&fact.text)) }
                        td.muted.source { (fact.source.as_str()) }
                    }
                }
            }
        }
    }
}

fn certificates(title: &str, all: &[Certificate]) -> Markup {
    html! {
        @if !all.is_empty() {
            h2 { (title) }
            table.inventory {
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
            }
        }
    }
}

fn suites(all: &[Suite]) -> Markup {
    html! {
        @if !all.is_empty() {
            h2 { "Cipher suites" }
            table.inventory {
                tr { th { "Suite" } th { "Strength" } th { "Versions" } th { "Used" } }
                @for suite in all {
                    tr {
                        td { code { (printable(&suite.name)) } }
                        td.short.outcome.(suite.strength.as_str()) { (suite.strength.as_str()) }
                        td.short { @for version in &suite.versions { div { (printable(version)) } } }
                        td { (uses(&suite.used)) }
                    }
                }
            }
        }
    }
}

fn uses(used: &[Use]) -> Markup {
    html! {
        @for Use { place, source } in used {
            div { (printable(place)) @if *source != Source::Probed { span.muted { " (" (source.as_str()) ")" } } }
        }
    }
}
