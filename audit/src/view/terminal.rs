//! A report as text. Every line passes through `printable`, so a peer's text stays text.

use std::fmt;

use certs::printable;

use super::text::day;
use crate::crypto_inventory::{Certificate, CryptoInventory};
use crate::fact::{Fact, Outcome, Source};
use crate::report::{Hop, Report};

const INDENT: &str = "       ";
/// The width of a fact, which leaves room for its source within 100 columns.
const WIDTH: usize = 82;

impl Report {
    /// One line for each hop, and below it each fact that failed or is unknown.
    pub fn summary(&self) -> String {
        let mut lines = Vec::new();
        for hop in &self.hops {
            lines.push(self.heading(hop));
            let is_fault = |fact: &&Fact| matches!(fact.outcome, Outcome::Fail | Outcome::Unknown);
            lines.extend(fact_lines(hop.facts.iter().filter(is_fault)));
        }
        joined(&lines)
    }

    fn heading(&self, hop: &Hop) -> String {
        let width = |hop: &Hop| hop.id.to_string().chars().count();
        let width = self.hops.iter().map(width).max().unwrap_or(0).min(WIDTH);
        format!(
            "{:width$}   {}   {}",
            hop.id.to_string(),
            hop.verdict,
            hop.negotiated_text()
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = inventory_lines(&self.inventory);
        for hop in &self.hops {
            lines.push(self.heading(hop));
            lines.extend(fact_lines(hop.facts.iter()));
            lines.push(String::new());
        }
        lines.push("Not checked".to_owned());
        for gap in &self.unchecked {
            let marks = ["  - "].into_iter().chain(std::iter::repeat("    "));
            lines.extend(
                marks
                    .zip(wrapped(gap))
                    .map(|(mark, line)| format!("{mark}{line}")),
            );
        }
        lines.push(String::new());
        lines.push(format!("{}   {}", self.verdict, self.headline()));
        f.write_str(&joined(&lines))
    }
}

/// Facts that pass share lines. Each of the others has its own, and starts with its outcome.
fn fact_lines<'a>(facts: impl Iterator<Item = &'a Fact>) -> Vec<String> {
    let mut rows: Vec<(String, Source, Outcome)> = Vec::new();
    for fact in facts {
        let text = printable(&fact.text);
        match (rows.last_mut(), fact.outcome) {
            (Some((row, source, Outcome::Pass)), Outcome::Pass)
                if *source == fact.source && row.len() + 2 + text.len() <= WIDTH =>
            {
                *row += &format!("; {text}");
            }
            (_, Outcome::Pass) => rows.push((text, fact.source, fact.outcome)),
            (_, other) => rows.push((format!("{}: {text}", other.as_str()), fact.source, other)),
        }
    }
    let mut lines = Vec::new();
    for (row, source, _) in rows {
        for (at, line) in wrapped(&row).iter().enumerate() {
            lines.push(match at {
                0 => format!("{INDENT}{line:WIDTH$}  {}", source.as_str()),
                _ => format!("{INDENT}  {line}"),
            });
        }
    }
    lines
}

fn inventory_lines(inventory: &CryptoInventory) -> Vec<String> {
    let mut lines = Vec::new();
    let mut section = |title: &str, rows: Vec<String>| {
        if !rows.is_empty() {
            lines.push(title.to_owned());
            lines.extend(rows);
            lines.push(String::new());
        }
    };
    let rows = |all: &[Certificate]| all.iter().flat_map(certificate_lines).collect();
    section("Certificates", rows(&inventory.certificates));
    section("Certificate authorities", rows(&inventory.authorities));
    let widths = inventory.suites.iter().map(|suite| suite.name.len());
    let width = widths.max().unwrap_or(0).min(WIDTH);
    let suites = inventory.suites.iter().map(|suite| {
        let mut hops: Vec<_> = suite
            .used
            .iter()
            .filter_map(|used| used.place.split(": ").next())
            .collect();
        hops.dedup();
        format!(
            "  {:width$}  {:6}  {}",
            suite.name,
            suite.strength.as_str(),
            hops.join(", ")
        )
    });
    section("Cipher suites", suites.collect());
    lines
}

fn certificate_lines(Certificate { summary, used }: &Certificate) -> Vec<String> {
    let mut lines = vec![
        format!(
            "  {}   {}   until {}",
            summary.label(),
            summary.key,
            day(summary.not_after)
        ),
        format!("{INDENT}sha256 {}", summary.sha256),
    ];
    let uses = used
        .iter()
        .map(|used| format!("{INDENT}{:WIDTH$}  {}", used.place, used.source.as_str()));
    lines.extend(uses);
    lines
}

fn wrapped(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

fn joined(lines: &[String]) -> String {
    lines
        .iter()
        .map(|line| printable(line.trim_end()) + "\n")
        .collect()
}
