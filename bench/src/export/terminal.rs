//! A document as plain text.

use certs::printable;
use comfy_table::{CellAlignment, presets};

use super::document::{Block, Document};
use super::table::Table;

const WIDTH: usize = 100;

impl Document {
    pub fn terminal(&self) -> String {
        let fill = |text: &str| textwrap::fill(&printable(text), WIDTH);
        let blocks = self.blocks.iter().filter_map(|block| {
            Some(match block {
                Block::Heading(text) => format!("== {}", printable(text)),
                Block::Conclusion(text) => Vec::from_iter(text.split("\n\n").map(fill)).join("\n"),
                Block::Notes(lines) => {
                    Vec::from_iter(lines.iter().map(|line| fill(line))).join("\n")
                }
                Block::Warnings(lines) => {
                    Vec::from_iter(lines.iter().map(|line| fill(&format!("Warning: {line}"))))
                        .join("\n")
                }
                Block::Table(table) => render(table),
                Block::Charts(_) => return None,
            })
        });
        blocks.collect::<Vec<_>>().join("\n\n") + "\n"
    }
}

fn render(table: &Table) -> String {
    let heading = |text: &String| Vec::from_iter(text.split('\n').map(printable)).join("\n");
    let mut grid = comfy_table::Table::new();
    grid.load_style(presets::NOTHING)
        .set_header(table.headings.iter().map(heading));
    grid.add_rows(
        table
            .rows
            .iter()
            .map(|row| row.iter().map(|cell| printable(cell))),
    );
    for (number, column) in grid.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if number >= table.text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let mut lines: Vec<String> = grid.lines().map(|line| line.trim_end().into()).collect();
    let first_row = lines.len() - table.rows.len();
    for (row, title) in table.groups.iter().rev() {
        lines.insert(first_row + row, printable(title));
    }
    lines.join("\n")
}
