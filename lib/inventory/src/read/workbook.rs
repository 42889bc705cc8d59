//! Excel workbooks, read a cell at a time.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};

use super::args::FileArgs;
use super::cell::{Cell, CellKind, Position, quoted};
use super::layout::Layout;
use super::number_format::{ColumnRole, Format, cell_text};
use super::render::Renderer;
use super::table::{HeaderSearch, MAX_TITLE_ROWS, Table};

/// Excel's own limit.
const MAX_COLUMNS: usize = 16_384;
/// A full sheet of a million rows and forty columns fits.
const MAX_UNPACKED_BYTES: u64 = 2 << 30;
const NO_WORKBOOK: &str = "this is a zip archive, but not a readable .xlsx workbook";

type Workbook = Xlsx<Cursor<Vec<u8>>>;

pub fn read(bytes: Vec<u8>, args: &FileArgs, renderer: &mut Renderer) -> Result<()> {
    let mut size = unpacked_size(&bytes).context(NO_WORKBOOK)?;
    check_size(size)?;
    let mut workbook = Xlsx::new(Cursor::new(bytes)).context(NO_WORKBOOK)?;
    let (sheet, table, header_rows) = find_table(&mut workbook, args)?;
    let mut to_skip = header_rows;
    let mut first_row = 0;
    each_row(&mut workbook, &sheet, Some(&table), |row, cells| {
        // A text is stored once, however many cells show it.
        size += cells
            .iter()
            .map(|cell| cell.raw().len() as u64)
            .sum::<u64>();
        check_size(size)?;
        match to_skip {
            0 => table.row(position(row), cells, renderer)?,
            _ => {
                to_skip -= 1;
                first_row = row.saturating_add(1);
            }
        }
        Ok(true)
    })
    .and_then(|()| match renderer.has_skipped_blanks() {
        true => check_blanks(&mut workbook, &sheet, &table.layout, first_row),
        false => Ok(()),
    })
    .with_context(|| format!("sheet {}", quoted(&sheet)))
}

/// Refuses cells that read as blank although a spreadsheet shows a value in them.
fn check_blanks(
    workbook: &mut Workbook,
    sheet: &str,
    layout: &Layout,
    first_row: u32,
) -> Result<()> {
    let is_needed = |(row, column): (u32, u32)| row >= first_row && layout.needs(column as usize);
    let at = |(row, column): (u32, u32)| {
        format!(
            "{}, column {}",
            position(row),
            quoted(layout.names[column as usize].trim())
        )
    };
    for merged in workbook.merge_cells_by_sheet_name(sheet)? {
        ensure!(
            merged.start.0 == merged.end.0 || !is_needed(merged.start),
            "{}: the cell is merged with those below; unmerge it, and fill in each row",
            at(merged.start)
        );
    }
    let mut reader = workbook.worksheet_cells_reader(sheet)?;
    while let Some(cell) = reader.next_cell_with_formula_metadata()? {
        ensure!(
            cell.formula.is_none() || cell.value != DataRef::Empty || !is_needed(cell.pos),
            "{}: the formula was saved without its value; open the workbook in a spreadsheet and save it",
            at(cell.pos)
        );
    }
    Ok(())
}

fn position(row: u32) -> Position {
    Position::Row(row.saturating_add(1))
}

/// What the archive declares. `zip` refuses a part that unpacks to more.
fn unpacked_size(bytes: &[u8]) -> Result<u64> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
    (0..archive.len()).try_fold(0, |size, part| {
        Ok(archive.by_index_raw(part)?.size().saturating_add(size))
    })
}

fn check_size(size: u64) -> Result<()> {
    ensure!(
        size <= MAX_UNPACKED_BYTES,
        "the workbook unpacks to more than the limit of 2 GiB; save the sheet as CSV"
    );
    Ok(())
}

/// The only sheet that has the wanted columns, and its rows up to the end of the header.
fn find_table(workbook: &mut Workbook, args: &FileArgs) -> Result<(String, Table, usize)> {
    let all = workbook.sheets_metadata().to_vec();
    let sheets: Vec<_> = (all.iter())
        .filter(|sheet| match &args.sheet {
            Some(name) => sheet.name.trim().to_lowercase() == name.trim().to_lowercase(),
            None => sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible,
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
        each_row(workbook, &sheet.name, None, |row, cells| {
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
    workbook: &mut Workbook,
    sheet: &str,
    table: Option<&Table>,
    mut each: impl FnMut(u32, &[Cell]) -> Result<bool>,
) -> Result<()> {
    let mut reader = workbook.worksheet_cells_reader(sheet)?;
    let formats: Vec<Option<Format>> = (reader.styles().iter())
        .map(|style| Some(Format::of(&style.number_format.as_ref()?.format_code)))
        .collect();
    let width = table.map_or(0, |table| table.width);
    let general = Format::default();
    let mut row = 0;
    let mut values: Vec<(usize, CellKind, String)> = Vec::new();
    loop {
        let next = reader.next_cell_with_style_id()?;
        if next
            .as_ref()
            .is_none_or(|(cell, _)| cell.get_position().0 != row)
        {
            let len = values.iter().map(|(column, ..)| column + 1).max();
            let mut cells = vec![Cell::Text(""); len.map_or(0, |len| len.max(width))];
            for (column, kind, text) in &values {
                cells[*column] = kind(text);
            }
            let is_blank = cells.iter().all(|cell| cell.is_blank());
            if !is_blank && !each(row, &cells)? {
                return Ok(());
            }
            values.clear();
        }
        let Some((cell, style)) = next else {
            return Ok(());
        };
        let column = cell.get_position().1 as usize;
        row = cell.get_position().0;
        if column >= MAX_COLUMNS {
            bail!("a sheet may have {MAX_COLUMNS} columns");
        }
        let format = formats
            .get(style)
            .and_then(Option::as_ref)
            .unwrap_or(&general);
        let role = match table {
            Some(table) if table.layout.is_name(column) => ColumnRole::Name,
            _ => ColumnRole::Value,
        };
        let value = cell_text(cell.get_value(), format, role);
        values.extend(value.map(|(kind, text)| (column, kind, text)));
    }
}
