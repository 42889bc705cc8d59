//! The status for a terminal.

use comfy_table::presets;

use super::data::Status;
use super::tables::{notices, summary, tables};

pub fn text(status: &Status) -> String {
    let title = format!(
        "everyhop {} is {}: {}",
        status.role,
        status.state,
        summary(status)
    );
    let mut blocks = vec![title];
    blocks.extend(notices(status));
    for table in tables(status) {
        let rows =
            (table.rows.iter()).map(|row| row.cells.iter().map(|it| it.lines.join("\n")).collect());
        let mut lines = vec![table.title.to_owned(), grid(&table.headings, rows)];
        lines.extend(
            table
                .rows
                .iter()
                .flat_map(|row| &row.note)
                .map(|it| format!("  ! {it}")),
        );
        blocks.push(lines.join("\n"));
    }
    blocks.join("\n\n")
}

/// Aligned columns. The text must be printable already.
pub fn grid(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut grid = comfy_table::Table::new();
    grid.load_style(presets::NOTHING)
        .set_header(headings)
        .add_rows(rows);
    grid.column_iter_mut()
        .for_each(|column| _ = column.set_padding((2, 0)));
    grid.trim_fmt()
}
