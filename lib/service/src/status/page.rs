//! The status page.

use maud::{Markup, html};

use super::data::Status;
use super::tables::{Severity, Table, notices, summary, tables};

/// `refresh` is the number of seconds after which the browser is told to load it again.
pub(crate) fn page(status: &Status, refresh: Option<u32>) -> String {
    let title = format!("everyhop {}", status.role);
    let state = match status.state.as_str() {
        "serving" => Severity::Good,
        _ => Severity::Warning,
    };
    let body = html! {
        h1 { (title) " " span.badge.(class(state)) { (status.state) } }
        p.muted { (summary(status)) }
        @for notice in notices(status) { p.notice { (notice) } }
        @for table in tables(status) { (section(&table)) }
        p.muted {
            "As of " (certs::date(certs::now())) ". "
            @match refresh {
                Some(seconds) => { "Refreshes every " (seconds) " seconds: " a href="?paused" { "pause" } }
                None => a href="?" { "Resume refreshing" },
            }
            " · " a href="hops" { "hops" } " · " a href="metrics" { "metrics" }
        }
    };
    crate::html::page(
        &title,
        &[crate::html::COLORS, include_str!("page.css")],
        body,
    )
}

/// On a narrow screen, each row is a card whose cells show their `data-heading`.
fn section(table: &Table) -> Markup {
    html! {
        h2 { (table.title) }
        table {
            thead { tr { @for heading in &table.headings { th { (heading) } } } }
            @for row in &table.rows {
                tbody {
                    tr {
                        @for (cell, heading) in row.cells.iter().zip(&table.headings) {
                            td data-heading=(heading) class=[cell.severity.map(class)] {
                                @for line in &cell.lines { div { (line) } }
                            }
                        }
                    }
                    @if let Some(note) = &row.note {
                        tr { td.note colspan=(table.headings.len()) { (note) } }
                    }
                }
            }
        }
    }
}

fn class(severity: Severity) -> &'static str {
    match severity {
        Severity::Good => "good",
        Severity::Warning => "warning",
        Severity::Bad => "bad",
    }
}
