//! One row of any format, on its way from a reader to the renderer.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::cell::{Cell, Position, quoted};
use super::layout::Layout;
use super::quantity::DecimalMark;

/// One row of a file, with what its columns mean.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub position: Position,
    /// The decimal mark that files of this kind usually have, if there is one.
    pub default_mark: Option<DecimalMark>,
    pub layout: &'a Arc<Layout>,
    pub cells: &'a [Cell<'a>],
}

/// Takes the rows of a file, in order.
pub trait RowSink {
    fn row(&mut self, row: Row) -> Result<()>;
}

impl<'a> Row<'a> {
    /// Converts a cell, and adds its position to any error.
    pub fn read<T>(self, column: usize, read: impl FnOnce(Cell<'a>) -> Result<T>) -> Result<T> {
        read(self.cells[column]).with_context(|| self.at(column))
    }

    /// Whether the in-stock column says no, or the row is JSON with `"in_stock":false`, as
    /// `export` writes it.
    pub fn is_marked_out_of_stock(self) -> Result<bool> {
        let says_no = match &self.layout.in_stock {
            Ok(Some(column)) => self.read(*column, Cell::is_false)?,
            Ok(None) => false,
            Err(missing) => bail!("{}: {missing}", self.position),
        };
        let is_false = |column: usize| matches!(self.cells[column], Cell::Json("false"));
        let layout = self.layout;
        Ok(says_no
            || layout
                .in_stock_key
                .or(layout.in_stock_field)
                .is_some_and(is_false))
    }

    /// Whether it is a flattened Debezium delete that was saved in a table.
    pub fn is_deleted(self) -> bool {
        let is_true = |column: usize| self.cells[column].raw().trim().eq_ignore_ascii_case("true");
        self.layout.deleted.is_some_and(is_true)
    }

    pub fn at(self, column: usize) -> String {
        let name = self.layout.names[column].trim();
        format!("{}, column {}", self.position, quoted(name))
    }
}
