//! A document as one page that needs no other file and runs no script. maud escapes all text.

use maud::{Markup, html};

use super::document::{Block, Document};
use super::table::Table;
use crate::wording::TOO_NOISY;

impl Document {
    pub fn html(&self) -> String {
        let body = html! {
            h1 { (self.title) }
            @for block in &self.blocks {
                @match block {
                    Block::Heading(text) => h2 { (text) },
                    Block::Conclusion(text) => .conclusion { @for paragraph in text.split("\n\n") { p { (paragraph) } } },
                    Block::Notes(lines) => ul.notes { @for line in lines { li { (line) } } },
                    Block::Warnings(lines) => ul.warnings { @for line in lines { li { (line) } } },
                    Block::Table(table) => (render(table)),
                    Block::Charts(charts) => .charts { @for chart in charts { (chart) } },
                }
            }
        };
        service::html::page(&self.title, &[include_str!("page.css")], body)
    }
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
            tbody { @for (index, row) in table.rows.iter().enumerate() {
                @if let Some(title) = table.group_above(index) {
                    tr { th.group colspan=(row.len()) scope="rowgroup" { span { (title) } } }
                }
                tr { @for (column, text) in row.iter().enumerate() {
                    td.text[is_text(column)].faint[text.ends_with(TOO_NOISY)] { (text) }
                } }
            } }
        } }
    }
}
