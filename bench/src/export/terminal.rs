//! The report as plain text.

use certs::printable;
use comfy_table::{CellAlignment, Table, presets};

use super::tables::{self, Sheet};
use super::text::conditions;
use crate::report::{Measure, Report};

const WIDTH: usize = 100;

/// Every figure.
pub fn full(report: &Report) -> String {
    let mut blocks = vec![
        conditions(report)
            .iter()
            .map(|line| printable(line))
            .collect::<Vec<_>>()
            .join("\n"),
    ];
    for workload in report.workloads() {
        blocks.push(format!("== {}", tables::title(report, workload)));
        blocks.extend(tables::workload(report, workload).iter().map(table));
    }
    for knee in &report.knees {
        blocks.extend([
            format!("== {}", tables::knee_title(knee)),
            table(&tables::knee(knee)),
        ]);
    }
    finish(blocks, report)
}

/// The cost of each mode, and how double TLS differs from single.
pub fn brief(report: &Report) -> String {
    let mut blocks = Vec::new();
    for workload in report.workloads() {
        let cells: Vec<_> = report
            .results
            .iter()
            .filter(|cell| cell.workload == workload)
            .collect();
        let comparisons: Vec<_> = report
            .comparisons
            .iter()
            .filter(|c| c.workload == workload && !c.control)
            .collect();
        blocks.push(format!(
            "{}\n{}",
            tables::title(report, workload),
            table(&tables::summary(&cells))
        ));
        blocks.push(table(&tables::differences(
            &comparisons,
            &[Measure::TotalCpuUs, Measure::P50Ms],
        )));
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

fn table(sheet: &Sheet) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(&sheet.headings);
    table.add_rows(&sheet.rows);
    for (number, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if number >= sheet.text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
