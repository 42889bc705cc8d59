//! What CSV and worksheets share: finding the header, and checking rows against it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::args::FileArgs;
use super::cell::{Cell, Position, quoted};
use super::layout::{Layout, Naming};
use super::quantity::DecimalMark;
use super::row::{Row, RowSink};

/// How far down a table its header may be.
pub const MAX_TITLE_ROWS: usize = 50;

/// Tries rows as the header, and keeps the error of the one most like a header.
#[derive(Default)]
pub struct HeaderSearch {
    best_candidate: Option<((usize, bool, usize), anyhow::Error)>,
}

impl HeaderSearch {
    pub fn try_row(
        &mut self,
        position: Position,
        names: Vec<String>,
        args: &FileArgs,
    ) -> Option<Table> {
        let header_score = Layout::header_score(&names, args);
        let error = match Layout::new(names, Naming::Header, args) {
            Ok(layout) => return Some(Table::new(layout)),
            Err(error) => error,
        };
        if (self.best_candidate.as_ref()).is_none_or(|(best, _)| header_score > *best) {
            self.best_candidate = Some((header_score, error.context(position)));
        }
        None
    }

    pub fn into_error(self) -> anyhow::Error {
        (self.best_candidate).map_or_else(|| anyhow!("the file has no rows"), |(_, error)| error)
    }
}

pub struct Table {
    pub layout: Arc<Layout>,
    pub default_mark: Option<DecimalMark>,
    /// The columns up to the last that has a name.
    pub width: usize,
}

impl Table {
    fn new(layout: Layout) -> Self {
        let last = layout
            .names
            .iter()
            .rposition(|name| !name.trim().is_empty());
        Self {
            width: last.map_or(0, |last| last + 1),
            layout: Arc::new(layout),
            default_mark: None,
        }
    }

    /// The table that `--columns` describes, if it is given.
    pub fn from_flag(args: &FileArgs) -> Result<Option<Self>> {
        if args.columns.is_empty() {
            return Ok(None);
        }
        let layout = Layout::new(args.columns.clone(), Naming::Flag, args).context("--columns")?;
        Ok(Some(Self {
            width: args.columns.len(),
            ..Self::new(layout)
        }))
    }

    /// Renders a row that has at least `width` cells.
    pub fn row(&self, position: Position, cells: &[Cell], sink: &mut impl RowSink) -> Result<()> {
        let layout = &self.layout;
        if let Some(stray) = (self.width..cells.len()).find(|&column| !cells[column].is_blank()) {
            bail!(
                "{position}, column {}: {} is beyond the {} named columns; name its column, \
                 or put quotes around a cell that holds the separator",
                stray + 1,
                quoted(cells[stray].raw()),
                self.width
            );
        }
        // Reports repeat their header on each page, and so do files that were joined.
        let is_name = |(cell, name): (&Cell, &String)| {
            cell.raw()
                .trim_ascii()
                .eq_ignore_ascii_case(name.trim_ascii())
        };
        if is_name((&cells[layout.sku], &layout.names[layout.sku]))
            && cells.iter().zip(&layout.names).all(is_name)
        {
            return Ok(());
        }
        sink.row(Row {
            default_mark: self.default_mark,
            position,
            layout,
            cells,
        })
    }
}
