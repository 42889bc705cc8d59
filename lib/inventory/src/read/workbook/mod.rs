//! Workbooks: finds the sheet that has the columns, and gathers its cells into rows.

mod biff;
mod number_format;
mod ods;
mod sheets;
mod xls;
mod xlsx;

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;

use super::args::FileArgs;
use super::cell::{Cell, CellKind, Position, quoted};
use super::layout::Layout;
use super::render::Renderer;
use super::table::{HeaderSearch, MAX_TITLE_ROWS, Table};
use super::text::MAX_RECORD_BYTES;
use sheets::{Budget, Doubt, MAX_UNPACKED_BYTES, Place, Sheets};

pub const SAVE_AS: &str = "save it as .xlsx or CSV";
/// Excel's own limit.
const MAX_COLUMNS: usize = 16_384;

struct Workbook<'a> {
    sheets: Box<dyn Sheets + 'a>,
    budget: Budget,
}

pub fn read(source: impl Read, args: &FileArgs, renderer: &mut Renderer) -> Result<()> {
    let mut bytes = Vec::new();
    source
        .take(MAX_UNPACKED_BYTES + 1)
        .read_to_end(&mut bytes)?;
    let mut workbook = Workbook::open(&bytes)?;
    renderer.max_rendered_bytes = workbook.budget.limit;
    let (sheet, table, header_rows) = workbook.find_table(args)?;
    let mut to_skip = header_rows;
    let mut first_row = 0;
    let rows = workbook.each_row(&sheet, Some(&table), |row, cells| {
        match to_skip {
            0 => table.row(position(row), cells, renderer)?,
            _ => {
                to_skip -= 1;
                first_row = row.saturating_add(1);
            }
        }
        Ok(true)
    });
    let check = |place: Place, doubt| match place.0 >= first_row {
        true => check_doubt(&table.layout, place, doubt),
        false => Ok(()),
    };
    rows.and_then(|()| (workbook.sheets).doubts(&sheet, renderer.has_skipped_blanks(), &check))
        .with_context(|| format!("sheet {}", quoted(&sheet)))
}

fn check_doubt(layout: &Layout, (row, column): Place, doubt: Doubt) -> Result<()> {
    let column = column as usize;
    let fault = match doubt {
        Doubt::MergedDown if layout.needs(column) => {
            "the cell is merged with those below; unmerge it, and fill in each row"
        }
        Doubt::Unsaved if layout.needs(column) => {
            "the formula was saved without its value; open the workbook in a spreadsheet, \
             and save it as .xlsx or CSV"
        }
        Doubt::Placeholder if layout.uses(column) => {
            "the formula was saved with 0 in place of its value; open the workbook in a \
             spreadsheet, recalculate it, and save it"
        }
        _ => return Ok(()),
    };
    let name = quoted(layout.names[column].trim());
    bail!("{}, column {name}: {fault}", position(row))
}

fn position(row: u32) -> Position {
    Position::Row(row.saturating_add(1))
}

impl<'a> Workbook<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self> {
        let mut budget = Budget::for_file_of(bytes.len());
        if !bytes.starts_with(b"PK") {
            let sheets = Box::new(xls::Xls::open(bytes, budget)?);
            return Ok(Self { sheets, budget });
        }
        let unreadable = || {
            format!(
                "this is a zip archive, but not a readable .xlsx or .ods workbook; \
                 unpack it, or {SAVE_AS}"
            )
        };
        let mut archive = ZipArchive::new(Cursor::new(bytes)).with_context(unreadable)?;
        // `zip` refuses a part that unpacks to more than it declares.
        for part in 0..archive.len() {
            budget.spend(archive.by_index_raw(part).with_context(unreadable)?.size())?;
        }
        let has_part = |name| archive.index_for_name(name).is_some();
        ensure!(
            !has_part("xl/workbook.bin"),
            "this is a binary .xlsb workbook; {SAVE_AS}"
        );
        let sheets: Box<dyn Sheets> = match has_part("content.xml") {
            true => Box::new(ods::Ods::open(archive).with_context(unreadable)?),
            false => Box::new(xlsx::Xlsx::open(archive).with_context(unreadable)?),
        };
        Ok(Self { sheets, budget })
    }

    /// The only sheet that has the wanted columns, and its rows up to the end of the header.
    fn find_table(&mut self, args: &FileArgs) -> Result<(String, Table, usize)> {
        let all = self.sheets.list();
        let sheets: Vec<_> = (all.iter())
            .filter(|sheet| match &args.sheet {
                Some(name) => sheet.name.trim().to_lowercase() == name.trim().to_lowercase(),
                None => sheet.is_visible,
            })
            .collect();
        if sheets.is_empty() {
            let names: Vec<_> = all.iter().map(|sheet| quoted(&sheet.name)).collect();
            bail!("the sheets are {}; pick one with --sheet", names.join(", "));
        }

        let mut search = HeaderSearch::default();
        let mut found = Vec::new();
        for sheet in sheets {
            let mut count = 0;
            self.each_row(&sheet.name, None, |row, cells| {
                count += 1;
                let names = cells.iter().map(|cell| cell.raw().to_owned()).collect();
                let (table, header_rows) = match Table::from_flag(args)? {
                    Some(table) => (Some(table), 0),
                    None => (search.try_row(position(row), names, args), count),
                };
                let go_on = table.is_none() && count < MAX_TITLE_ROWS;
                found.extend(table.map(|table| (sheet.name.clone(), table, header_rows)));
                Ok(go_on)
            })?;
        }
        if found.len() > 1 {
            let names: Vec<_> = found.iter().map(|(name, ..)| quoted(name)).collect();
            bail!(
                "sheets {} all have the columns; pick one with --sheet",
                names.join(", ")
            );
        }
        found.pop().ok_or_else(|| search.into_error())
    }

    /// Calls `each` with the rows that are not blank, filled out to the `table`, while it returns true.
    fn each_row(
        &mut self,
        sheet: &str,
        table: Option<&Table>,
        mut each: impl FnMut(u32, &[Cell]) -> Result<bool>,
    ) -> Result<()> {
        let width = table.map_or(0, |table| table.width);
        let mut flush = |row: PartialRow| {
            let len = row.values.iter().map(|(column, ..)| column + 1).max();
            let mut cells = vec![Cell::Text(""); len.map_or(0, |len| len.max(width))];
            // A text is stored once, however many cells show it.
            self.budget.spend((row.bytes + cells.len()) as u64)?;
            for (column, kind, text) in &row.values {
                cells[*column] = kind(text);
            }
            anyhow::Ok(cells.iter().all(|cell| cell.is_blank()) || each(row.number, &cells)?)
        };
        let mut row = PartialRow::default();
        let is_name = |column| table.is_some_and(|table| table.layout.is_name(column));
        (self.sheets).cells(sheet, &is_name, &mut |(number, column), value| {
            if number != row.number && !flush(std::mem::take(&mut row))? {
                return Ok(false);
            }
            row.number = number;
            row.push(column as usize, value).map(|()| true)
        })?;
        flush(row).map(drop)
    }
}

#[derive(Default)]
struct PartialRow {
    number: u32,
    values: Vec<(usize, CellKind, String)>,
    bytes: usize,
}

impl PartialRow {
    fn push(&mut self, column: usize, value: Result<(CellKind, String)>) -> Result<()> {
        let position = position(self.number);
        ensure!(
            column < MAX_COLUMNS,
            "a sheet may have {MAX_COLUMNS} columns"
        );
        let (kind, text) = value.with_context(|| format!("{position}, column {}", column + 1))?;
        self.bytes += text.len() + 1;
        ensure!(
            self.bytes <= MAX_RECORD_BYTES,
            "{position} is longer than the limit of 1 MiB"
        );
        self.values.push((column, kind, text));
        Ok(())
    }
}
