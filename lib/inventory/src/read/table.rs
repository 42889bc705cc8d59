//! What CSV and worksheets share: finding the header, and holding rows to it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::FileArgs;
use super::cell::{Cell, Place, quoted};
use super::layout::{Layout, Naming};
use super::quantity::Mark;
use super::render::{Row, Sink};

/// How far down a table its header may be.
pub const MAX_TITLE_ROWS: usize = 50;

/// Tries rows as the header, and remembers why the likeliest of them would not do.
#[derive(Default)]
pub struct HeaderSearch {
    likeliest: Option<((usize, usize), anyhow::Error)>,
}

impl HeaderSearch {
    pub fn try_row(&mut self, place: Place, names: Vec<String>, args: &FileArgs) -> Option<Table> {
        let likeness = Layout::likeness(&names, args);
        let error = match Layout::new(names, Naming::Header, args) {
            Ok(layout) => return Some(Table::new(layout)),
            Err(error) => error,
        };
        if (self.likeliest.as_ref()).is_none_or(|(best, _)| likeness > *best) {
            self.likeliest = Some((likeness, error.context(place)));
        }
        None
    }

    pub fn failure(self) -> anyhow::Error {
        (self.likeliest).map_or_else(|| anyhow!("the file has no rows"), |(_, error)| error)
    }
}

pub struct Table {
    pub layout: Arc<Layout>,
    pub customary: Mark,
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
            customary: Mark::Point,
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
    pub fn row(&self, place: Place, cells: &[Cell], sink: &mut impl Sink) -> Result<()> {
        let layout = &self.layout;
        if let Some(stray) = (self.width..cells.len()).find(|&column| !cells[column].is_blank()) {
            bail!(
                "{place}, column {}: {} is beyond the {} named columns; name its column, \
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
            customary: self.customary,
            place,
            layout,
            cells,
        })
    }
}
