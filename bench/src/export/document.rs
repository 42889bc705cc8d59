//! What the terminal, Markdown and HTML all show. Its text is raw, and each of them escapes it.

use maud::Markup;

use super::table::Table;

pub struct Document {
    pub(super) title: String,
    pub(super) blocks: Vec<Block>,
}

pub(super) enum Block {
    Heading(String),
    /// Paragraphs, separated by an empty line.
    Conclusion(String),
    Notes(Vec<String>),
    Warnings(Vec<String>),
    Table(Table),
    /// Only HTML draws them.
    Charts(Vec<Markup>),
}

impl Document {
    pub(super) fn new(title: String, mut blocks: Vec<Block>) -> Self {
        blocks.retain(|block| match block {
            Block::Heading(text) | Block::Conclusion(text) => !text.is_empty(),
            Block::Notes(lines) | Block::Warnings(lines) => !lines.is_empty(),
            Block::Table(table) => !table.rows.is_empty() && table.headings.len() > 1,
            Block::Charts(charts) => !charts.is_empty(),
        });
        Self { title, blocks }
    }
}
