//! A report as text. Every line passes through `printable`, so a peer's text stays text.

use std::fmt;

use certs::printable;

use super::text::{FLOW_COLUMNS, FlowTable, day};
use crate::crypto_inventory::{Algorithm, Certificate, CryptoInventory};
use crate::fact::{Fact, Outcome, Source};
use crate::prose::abridged;
use crate::report::{Hop, Report};

const INDENT: &str = "       ";
/// The width of a fact, which leaves room for its source within 100 columns.
const WIDTH: usize = 82;

impl Report {
    /// One line for each hop, and below it each fact that failed or is unknown.
    pub fn summary(&self) -> String {
        let width = self.heading_width();
        let mut lines = Vec::new();
        for hop in self.all_hops() {
            lines.push(heading(hop, width));
            lines.extend(fact_lines(
                hop.facts.iter().filter(|fact| fact.is_finding()),
            ));
        }
        joined(&lines)
    }

    /// The verdict and what decided it, and then the result of each certificate of a series.
    pub fn impostor_summary(&self) -> String {
        let reason = self
            .impostor
            .as_ref()
            .map_or("", |decision| &decision.reason);
        let mut lines = vec![format!("{}  {reason}", self.verdict)];
        let facts = Vec::from_iter(self.hops.iter().flat_map(|hop| &hop.facts));
        if facts.len() > 1 {
            lines.extend(
                facts.iter().flat_map(|fact| {
                    hanging(&format!("  {:9}", fact.outcome.as_str()), &fact.text)
                }),
            );
        }
        lines.extend(
            facts
                .first()
                .and_then(|fact| fact.fix)
                .map(|fix| hanging("  fix: ", fix))
                .unwrap_or_default(),
        );
        joined(&lines)
    }

    fn heading_width(&self) -> usize {
        let width = |hop: &Hop| hop.id.to_string().chars().count();
        self.all_hops().map(width).max().unwrap_or(0).min(WIDTH)
    }

    fn finding_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for finding in self.findings() {
            let fact = finding.fact;
            lines.push(format!(
                "  {}  {}  {}",
                fact.outcome.as_str(),
                fact.rule,
                finding.subject()
            ));
            lines.extend(hanging(INDENT, &fact.full_text()));
            lines.extend(
                fact.fix
                    .iter()
                    .flat_map(|fix| hanging(&format!("{INDENT}fix: "), fix)),
            );
        }
        lines
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let particulars = self
            .particulars()
            .into_iter()
            .map(|(name, value)| format!("{name:9}{value}"));
        writeln!(f, "{}", joined(&Vec::from_iter(particulars)))?;
        section(f, "Findings", &self.finding_lines())?;
        section(f, "Warnings", &bullets(&self.warnings))?;
        if let Some(changes) = &self.changes {
            let items = changes
                .items
                .iter()
                .flat_map(|it| hanging(&format!("  {:10}", it.kind.as_str()), &it.text));
            let none = changes.items.is_empty().then(|| "  none".to_owned());
            section(
                f,
                &format!("Changes since {}", changes.baseline),
                &Vec::from_iter(items.chain(none)),
            )?;
        }
        let width = self.heading_width();
        for hop in self.all_hops() {
            section(f, &heading(hop, width), &fact_lines(hop.facts.iter()))?;
        }
        for table in self.flow_tables() {
            section(f, table.title, &flow_lines(&table))?;
        }
        if let Some(coverage) = &self.capture {
            writeln!(f, "{}\n", coverage.describe_rest())?;
        }
        write_inventory(f, &self.inventory)?;
        section(f, "Not checked", &bullets(&self.unchecked))?;
        writeln!(f, "{}   {}", self.verdict, self.headline())
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: &[String]) -> fmt::Result {
    match lines {
        [] => Ok(()),
        _ => writeln!(f, "{}\n{}", printable(title.trim_end()), joined(lines)),
    }
}

fn heading(hop: &Hop, width: usize) -> String {
    let negotiated = hop
        .negotiated_text()
        .map(|(text, source)| format!("{text}  ({})", source.as_str()));
    format!(
        "{:width$}   {}   {}",
        hop.id.to_string(),
        hop.verdict,
        negotiated.unwrap_or_default()
    )
}

fn flow_lines(table: &FlowTable) -> Vec<String> {
    let header = FLOW_COLUMNS.map(str::to_lowercase);
    let rows = || [&header].into_iter().chain(&table.rows);
    let widths: [usize; 6] = std::array::from_fn(|at| {
        rows()
            .map(|row| row[at].chars().count())
            .max()
            .unwrap_or(0)
            .min(WIDTH / 2)
    });
    let line = |row: &[String; 6]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("  {cell:width$}"))
            .collect()
    };
    let more =
        (table.left_out > 0).then(|| format!("  and {} more, which --json lists", table.left_out));
    rows().map(line).chain(more).collect()
}

fn bullets(items: &[String]) -> Vec<String> {
    items
        .iter()
        .flat_map(|item| hanging("  - ", item))
        .collect()
}

/// Wraps `text`, with `prefix` before its first line and as many spaces before the others.
fn hanging(prefix: &str, text: &str) -> Vec<String> {
    let lines = wrapped(text).into_iter().enumerate();
    lines
        .map(|(at, line)| {
            format!(
                "{:1$}{line}",
                if at == 0 { prefix } else { "" },
                prefix.len()
            )
        })
        .collect()
}

/// Facts that pass share lines. Each of the others has its own, and starts with its outcome.
fn fact_lines<'a>(facts: impl Iterator<Item = &'a Fact>) -> Vec<String> {
    let mut rows: Vec<(String, Source, Outcome)> = Vec::new();
    for fact in facts {
        let text = printable(&fact.full_text());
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

fn write_inventory(f: &mut fmt::Formatter<'_>, inventory: &CryptoInventory) -> fmt::Result {
    let rows = |all: &[Certificate]| Vec::from_iter(all.iter().flat_map(certificate_lines));
    section(f, "Certificates", &rows(&inventory.certificates))?;
    section(f, "Certificate authorities", &rows(&inventory.authorities))?;
    section(f, "Cipher suites", &algorithm_lines(&inventory.suites))?;
    section(f, "Groups", &algorithm_lines(&inventory.groups))
}

fn algorithm_lines(all: &[Algorithm]) -> Vec<String> {
    let width = all
        .iter()
        .map(|it| it.name.len())
        .max()
        .unwrap_or(0)
        .min(WIDTH);
    let line = |algorithm: &Algorithm| {
        let mut hops = Vec::from_iter(
            algorithm
                .used
                .iter()
                .filter_map(|used| Some(used.place.rsplit_once(": ")?.0)),
        );
        hops.dedup();
        format!(
            "  {:width$}  {:7}  {}",
            algorithm.name,
            algorithm.strength.as_str(),
            abridged(hops)
        )
    };
    all.iter().map(line).collect()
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
