//! Excel's `.xlsx`, read a cell at a time.

use std::io::{BufReader, Cursor};

use anyhow::Result;
use calamine::{DataRef, Reader, SheetType, SheetVisible};
use quick_xml::events::Event;
use zip::ZipArchive;

use super::number_format::Format;
use super::sheets::{Doubt, Place, Sheet, Sheets, Visit};

pub struct Xlsx<'a> {
    workbook: calamine::Xlsx<Cursor<&'a [u8]>>,
    /// Libraries that cannot calculate formulas leave that to the spreadsheet that opens the file.
    is_calculated_on_load: bool,
}

impl<'a> Xlsx<'a> {
    pub fn open(mut archive: ZipArchive<Cursor<&'a [u8]>>) -> Result<Self> {
        Ok(Self {
            is_calculated_on_load: is_calculated_on_load(&mut archive).unwrap_or(false),
            workbook: calamine::Xlsx::new(archive.into_inner())?,
        })
    }
}

fn is_calculated_on_load(archive: &mut ZipArchive<Cursor<&[u8]>>) -> Result<bool> {
    let part = BufReader::new(archive.by_name("xl/workbook.xml")?);
    let mut xml = quick_xml::Reader::from_reader(part);
    let mut buffer = Vec::new();
    loop {
        match xml.read_event_into(&mut buffer)? {
            Event::Start(tag) | Event::Empty(tag) if tag.local_name().as_ref() == "calcPr" => {
                let flag = tag.try_get_attribute("fullCalcOnLoad")?;
                return Ok(flag.is_some_and(|flag| ["1", "true"].contains(&&*flag.value)));
            }
            Event::Eof => return Ok(false),
            _ => buffer.clear(),
        }
    }
}

impl From<&calamine::Sheet> for Sheet {
    fn from(sheet: &calamine::Sheet) -> Self {
        Self {
            name: sheet.name.clone(),
            is_visible: sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible,
        }
    }
}

impl Sheets for Xlsx<'_> {
    fn list(&self) -> Vec<Sheet> {
        (self.workbook.sheets_metadata().iter().map(Sheet::from)).collect()
    }

    fn cells(&mut self, sheet: &str, is_name: &dyn Fn(usize) -> bool, visit: Visit) -> Result<()> {
        let mut reader = self.workbook.worksheet_cells_reader(sheet)?;
        let formats: Vec<Format> = (reader.styles().iter())
            .map(|style| style.number_format.as_ref())
            .map(|format| Format::of(format.map_or("", |format| &format.format_code)))
            .collect();
        let general = Format::default();
        while let Some((cell, style)) = reader.next_cell_with_style_id()? {
            let place = cell.get_position();
            let format = formats.get(style).unwrap_or(&general);
            let value = match cell.get_value() {
                DataRef::Empty => continue,
                value if is_name(place.1 as usize) => format.name(value),
                value => Ok(format.value(value)),
            };
            if !visit(place, value)? {
                break;
            }
        }
        Ok(())
    }

    fn doubts(
        &mut self,
        sheet: &str,
        has_blanks: bool,
        check: &dyn Fn(Place, Doubt) -> Result<()>,
    ) -> Result<()> {
        // Each of these reads the sheet again.
        if has_blanks {
            for merged in self.workbook.merge_cells_by_sheet_name(sheet)? {
                if merged.start.0 != merged.end.0 {
                    check(merged.start, Doubt::MergedDown)?;
                }
            }
        }
        if has_blanks || self.is_calculated_on_load {
            let mut reader = self.workbook.worksheet_cells_reader(sheet)?;
            while let Some(cell) = reader.next_cell_with_formula_metadata()? {
                let is_zero = cell.value == DataRef::Float(0.0) || cell.value == DataRef::Int(0);
                match cell.formula {
                    Some(_) if cell.value == DataRef::Empty => check(cell.pos, Doubt::Unsaved)?,
                    Some(_) if is_zero && self.is_calculated_on_load => {
                        check(cell.pos, Doubt::Placeholder)?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
