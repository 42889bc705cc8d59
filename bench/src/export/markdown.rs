//! A document as GitHub's Markdown, for a pull request or a job's summary.

use super::document::{Block, Document};
use super::table::Table;

impl Document {
    pub fn markdown(&self) -> String {
        let list = |prefix: &str, lines: &[String]| {
            Vec::from_iter(
                lines
                    .iter()
                    .map(|line| format!("- {prefix}{}", paragraph(line))),
            )
            .join("\n")
        };
        let blocks = self.blocks.iter().filter_map(|block| {
            Some(match block {
                Block::Heading(text) => format!("## {}", escape(text)),
                Block::Conclusion(text) => {
                    Vec::from_iter(text.split("\n\n").map(paragraph)).join("\n\n")
                }
                Block::Notes(lines) => list("", lines),
                Block::Warnings(lines) => list("**Warning:** ", lines),
                Block::Table(table) => render(table),
                Block::Charts(_) => return None,
            })
        });
        format!(
            "# {}\n\n{}\n",
            escape(&self.title),
            blocks.collect::<Vec<_>>().join("\n\n")
        )
    }
}

fn render(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let headings = table
        .headings
        .iter()
        .map(|text| escape(text.replace('\n', " ").trim()));
    let rules = (0..table.headings.len()).map(|column| {
        if column < table.text_columns {
            "---"
        } else {
            "--:"
        }
    });
    let mut lines = vec![
        line(headings.collect()),
        line(rules.map(String::from).collect()),
    ];
    for (index, row) in table.rows.iter().enumerate() {
        if let Some(title) = table.group_above(index) {
            let mut cells = vec![String::new(); row.len()];
            cells[0] = format!("**{}**", escape(title));
            lines.push(line(cells));
        }
        lines.push(line(row.iter().map(|cell| escape(cell)).collect()));
    }
    lines.join("\n")
}

/// At the start of a line, `-`, `+`, `=` and `1.` have a meaning too.
fn paragraph(text: &str) -> String {
    let mut text = escape(text.trim_start());
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    if text[digits..].starts_with(['-', '+', '=', '.', ')']) {
        text.insert(digits, '\\');
    }
    text
}

/// No text can become markup, HTML, a link or a new cell.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in certs::printable(text).chars() {
        match character {
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '!' | '$' | '@' => {
                escaped.extend(['\\', character])
            }
            _ => escaped.push(character),
        }
    }
    escaped.replace("://", "\\://").replace("www.", "www\\.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(
            escape("a|b <i> [x](https://y) *z*\n"),
            r"a\|b &lt;i&gt; \[x\](https\://y) \*z\*\\n"
        );
        assert_eq!(
            ["1. a", "- a", "3 of 4"].map(paragraph),
            [r"1\. a", r"\- a", "3 of 4"]
        );
    }
}
