//! A table as rows of text.

use crate::wording::number;

pub const UNKNOWN: &str = "-";

pub struct Table {
    /// A heading may have two lines.
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many of the first columns hold words. The others hold numbers.
    pub text_columns: usize,
    /// Titles that span the table, each with the index of the row that it stands above.
    pub groups: Vec<(usize, String)>,
}

pub type Column<'a, T> = (String, Box<dyn Fn(&T) -> Option<String> + 'a>);

impl Table {
    /// Leaves out each column that has nothing to show.
    pub fn of<T>(items: &[&T], mut columns: Vec<Column<T>>, text_columns: usize) -> Self {
        columns.retain(|(_, show)| items.iter().any(|item| show(item).is_some()));
        let row = |item: &&T| {
            let cells = columns
                .iter()
                .map(|(_, show)| show(item).unwrap_or_else(|| UNKNOWN.into()));
            cells.collect()
        };
        Self {
            rows: items.iter().map(row).collect(),
            headings: columns.into_iter().map(|(heading, _)| heading).collect(),
            text_columns,
            groups: Vec::new(),
        }
    }

    /// Starts a group wherever a row's title differs from the last.
    pub fn grouped(mut self, titles: impl IntoIterator<Item = String>) -> Self {
        self.groups = titles.into_iter().enumerate().collect();
        self.groups.dedup_by(|later, earlier| later.1 == earlier.1);
        self
    }

    pub fn group_above(&self, row: usize) -> Option<&str> {
        let found = self.groups.iter().find(|(index, _)| *index == row);
        found.map(|(_, title)| title.as_str())
    }
}

pub fn column<'a, T>(heading: &str, show: impl Fn(&T) -> Option<String> + 'a) -> Column<'a, T> {
    (heading.into(), Box::new(show))
}

pub fn text<'a, T>(heading: &str, show: impl Fn(&T) -> String + 'a) -> Column<'a, T> {
    column(heading, move |item| Some(show(item)))
}

pub fn figure<'a, T>(heading: &str, value: impl Fn(&T) -> Option<f64> + 'a) -> Column<'a, T> {
    column(heading, move |item| value(item).map(number))
}
