//! Excel's `.xls`, which calamine reads whole.

use std::io::Cursor;

use anyhow::{Context, Result};
use calamine::{Data, DataRef, Reader, XlsOptions};

use super::biff::Survey;
use super::sheets::{Budget, Doubt, Place, Sheet, Sheets, Visit};

const UNREADABLE: &str = "this is not a readable .xls workbook, or it has a password; save it as .xlsx or CSV, without one";

pub struct Xls<'a> {
    workbook: calamine::Xls<Cursor<&'a [u8]>>,
    survey: Survey,
}

impl<'a> Xls<'a> {
    pub fn open(bytes: &'a [u8], mut budget: Budget) -> Result<Self> {
        let survey = Survey::of(bytes).context(UNREADABLE)?;
        // calamine copies a shared string into each cell, and fills in the empty cells.
        budget.spend(survey.shared_text_bytes)?;
        let mut options = XlsOptions::default();
        options.max_cells = budget.limit as usize / (2 * size_of::<Data>());
        let workbook = calamine::Xls::new_with_options(Cursor::new(bytes), options);
        Ok(Self {
            workbook: workbook.context(UNREADABLE)?,
            survey,
        })
    }

    fn index_of(&self, sheet: &str) -> usize {
        let mut sheets = self.workbook.sheets_metadata().iter();
        sheets.position(|it| it.name == sheet).unwrap_or(0)
    }
}

impl Sheets for Xls<'_> {
    fn list(&self) -> Vec<Sheet> {
        (self.workbook.sheets_metadata().iter().map(Sheet::from)).collect()
    }

    fn cells(&mut self, sheet: &str, is_name: &dyn Fn(usize) -> bool, visit: Visit) -> Result<()> {
        let index = self.index_of(sheet);
        let range = self.workbook.worksheet_range(sheet)?;
        let start = range.start().unwrap_or_default();
        for (row, column, data) in range.used_cells() {
            let place = (start.0 + row as u32, start.1 + column as u32);
            let value = match data {
                Data::Int(int) => DataRef::Int(*int),
                Data::Float(float) => DataRef::Float(*float),
                Data::String(text) | Data::DateTimeIso(text) | Data::DurationIso(text) => {
                    DataRef::SharedString(text)
                }
                Data::Bool(bool) => DataRef::Bool(*bool),
                Data::DateTime(time) => DataRef::DateTime(*time),
                Data::Error(error) => DataRef::Error(error.clone()),
                Data::Empty => continue,
            };
            let format = self.survey.format_at(index, place);
            let value = match is_name(place.1 as usize) {
                true => format.name(&value),
                false => Ok(format.value(&value)),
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
        _has_blanks: bool,
        check: &dyn Fn(Place, Doubt) -> Result<()>,
    ) -> Result<()> {
        for merged in self.workbook.merge_cells_by_sheet_name(sheet)? {
            if merged.start.0 != merged.end.0 {
                check(merged.start, Doubt::MergedDown)?;
            }
        }
        let mut doubts = self.survey.doubts_in(self.index_of(sheet));
        doubts.try_for_each(|(place, doubt)| check(place, doubt))
    }
}
