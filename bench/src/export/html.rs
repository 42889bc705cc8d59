//! The report as one page that needs no other file and runs no script. maud escapes all text.

use maud::{Markup, html};

use super::tables::{self, NOT_DISTINGUISHABLE, Table};
use super::{chart, text::conditions};
use crate::report::Report;

pub fn page(report: &Report) -> String {
    let body = html! {
        h1 { "everyhop bench" }
        p.conclusion { (report.conclusion) }
        ul.conditions {
            @for line in conditions(report) { li { (line) } }
            li { "Started " (report.started) }
        }
        @if !report.warnings.is_empty() {
            ul.warnings { @for warning in &report.warnings { li { (warning) } } }
        }
        @for workload in report.workloads() {
            @let results = report.measurements(workload);
            h2 { (tables::title(report, workload)) }
            .charts { (chart::cost(&results)) (chart::latency(&results)) }
            @for table in tables::workload(report, workload) { (render(&table)) }
        }
        @for capacity in &report.capacities {
            h2 { (tables::capacity_title(capacity)) }
            .charts { (chart::capacity(capacity)) }
            (render(&tables::capacity(capacity)))
        }
        h2 { "How to read this" }
        p {
            "Only requests with a good status and the right body count. CPU is for each such request. "
            @if report.capacities.is_empty() {
                "Each candidate has one trial in each shuffled round, and a difference is the trimmed mean of the differences within rounds. "
                "The control is a second copy of one candidate: what separates the two is noise, and widens every interval. "
                "A difference whose 95% interval includes zero is not distinguishable."
            } @else {
                "Latency runs from when a request was due. The safe load is 70% of the highest sustained rate."
            }
        }
    };
    let title = format!("everyhop bench, {}", report.started);
    service::html::page(&title, include_str!("page.css"), body)
}

fn render(table: &Table) -> Markup {
    let is_text = |column: usize| column < table.text_columns;
    html! {
        .table { table {
            thead { tr {
                @for (column, heading) in table.headings.iter().enumerate() {
                    th.text[is_text(column)] scope="col" { (heading.trim()) }
                }
            } }
            tbody { @for row in &table.rows { tr {
                @for (column, text) in row.iter().enumerate() {
                    td.text[is_text(column)].faint[text == NOT_DISTINGUISHABLE] { (text) }
                }
            } } }
        } }
    }
}
