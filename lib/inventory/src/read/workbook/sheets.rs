//! What each kind of workbook provides, and how large one may be.

use anyhow::{Result, ensure};

use crate::read::cell::CellKind;

/// A full sheet of a million rows and forty columns fits.
pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
/// Real workbooks unpack to 10 to 50 times their size.
const MAX_RATIO: u64 = 500;
const MIN_LIMIT_BYTES: u64 = 256 << 20;

/// A row and a column, from zero.
pub type Place = (u32, u32);

/// Takes a cell that is not empty, and returns whether to go on.
pub type Visit<'a> = &'a mut dyn FnMut(Place, Result<(CellKind, String)>) -> Result<bool>;

pub struct Sheet {
    pub name: String,
    /// Whether it is a worksheet that a spreadsheet shows.
    pub is_visible: bool,
}

/// Why a cell does not hold the value that a spreadsheet shows in it.
#[derive(Clone, Copy)]
pub enum Doubt {
    /// It is merged with the cells below, which read as blank.
    MergedDown,
    /// It is a formula with no value.
    Unsaved,
    /// It is a formula with the value 0, in a file that asks to be calculated when it is opened.
    Placeholder,
}

pub trait Sheets {
    fn list(&self) -> Vec<Sheet>;

    /// Visits a sheet's cells, row by row. A cell in a column that `is_name` gets the text that its
    /// format shows.
    fn cells(&mut self, sheet: &str, is_name: &dyn Fn(usize) -> bool, visit: Visit) -> Result<()>;

    /// Calls `check` with the doubtful cells of a sheet whose cells have been visited. Without
    /// `has_blanks`, it may leave out those that read as blank.
    fn doubts(
        &mut self,
        sheet: &str,
        has_blanks: bool,
        check: &dyn Fn(Place, Doubt) -> Result<()>,
    ) -> Result<()>;
}

/// Counts the bytes that a workbook unpacks to.
#[derive(Clone, Copy)]
pub struct Budget {
    pub limit: u64,
    used: u64,
}

impl Budget {
    pub fn for_file_of(len: usize) -> Self {
        Self {
            limit: (len as u64 * MAX_RATIO).clamp(MIN_LIMIT_BYTES, MAX_UNPACKED_BYTES),
            used: 0,
        }
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.used = self.used.saturating_add(bytes);
        ensure!(
            self.used <= self.limit,
            "the workbook unpacks to more than {} MiB; the limit is {MAX_RATIO} times its size, \
             and at most 2 GiB; save the sheet as CSV",
            self.limit >> 20
        );
        Ok(())
    }
}
