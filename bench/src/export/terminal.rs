//! The report as plain text.

use certs::printable;
use comfy_table::{CellAlignment, presets};

use super::tables::{self, Table};
use super::text::conditions;
use crate::report::{Measure, Report};

const WIDTH: usize = 100;

/// Every figure.
pub fn full(report: &Report) -> String {
    let conditions: Vec<_> = conditions(report).iter().map(|l| printable(l)).collect();
    let mut blocks = vec![conditions.join("\n")];
    for workload in report.workloads() {
        blocks.push(format!("== {}", tables::title(report, workload)));
        blocks.extend(tables::workload(report, workload).iter().map(render));
    }
    for capacity in &report.capacities {
        blocks.push(format!("== {}", tables::capacity_title(capacity)));
        blocks.push(render(&tables::capacity(capacity)));
    }
    finish(blocks, report)
}

/// The cost of each mode, and how double TLS differs from single.
pub fn brief(report: &Report) -> String {
    let mut blocks = Vec::new();
    for workload in report.workloads() {
        let results = report.results_of(workload);
        let mut comparisons = report.comparisons_of(workload);
        comparisons.retain(|comparison| !comparison.control);
        let summary = render(&tables::summary(&results));
        blocks.push(format!("{}\n{summary}", tables::title(report, workload)));
        let measures = [Measure::TotalCpuUs, Measure::P50Ms];
        blocks.push(render(&tables::differences(&comparisons, &measures)));
    }
    finish(blocks, report)
}

fn finish(mut blocks: Vec<String>, report: &Report) -> String {
    let paragraph = |text: &str| textwrap::fill(&printable(text), WIDTH);
    if !report.warnings.is_empty() {
        let warnings = report
            .warnings
            .iter()
            .map(|warning| paragraph(&format!("Warning: {warning}")));
        blocks.push(warnings.collect::<Vec<_>>().join("\n"));
    }
    blocks.push(paragraph(&report.conclusion));
    blocks.join("\n\n")
}

fn render(table: &Table) -> String {
    let mut grid = comfy_table::Table::new();
    grid.load_style(presets::NOTHING)
        .set_header(&table.headings);
    grid.add_rows(&table.rows);
    for (number, column) in grid.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if number >= table.text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    grid.trim_fmt()
}
