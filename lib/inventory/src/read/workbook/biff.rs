//! What calamine does not tell of an `.xls`: each cell's number format, the formulas that were
//! never calculated, and how much text the cells share. Records are named as in [MS-XLS].

use std::io::{Cursor, Read};

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::number_format::Format;
use super::sheets::{Doubt, Place};

const FORMULA: u16 = 0x0006;
const CONTINUE: u16 = 0x003C;
const BOUND_SHEET: u16 = 0x0085;
const MUL_RK: u16 = 0x00BD;
const XF: u16 = 0x00E0;
const SST: u16 = 0x00FC;
const LABEL_SST: u16 = 0x00FD;
const NUMBER: u16 = 0x0203;
const LABEL: u16 = 0x0204;
const RK: u16 = 0x027E;
const FORMAT: u16 = 0x041E;
const BOF: u16 = 0x0809;
const BIFF8: u16 = 0x0600;

#[derive(Default)]
pub struct Survey {
    /// The most that the cells' shared strings can take in UTF-8.
    pub shared_text_bytes: u64,
    formats: HashMap<u16, Format>,
    general: Format,
    /// The format of each style.
    styles: Vec<u16>,
    /// By sheet and place, the format of each cell that has one of `formats`.
    cells: HashMap<(usize, Place), u16>,
    doubts: Vec<(usize, Place, Doubt)>,
}

impl Survey {
    pub fn of(file: &[u8]) -> Result<Self> {
        let mut container = cfb::CompoundFile::open(Cursor::new(file))?;
        let mut names = ["Workbook", "Book"].into_iter();
        let name = names.find(|name| container.is_stream(name));
        let mut stream = Vec::new();
        (container.open_stream(name.context("it has no workbook")?)?)
            .take(file.len() as u64)
            .read_to_end(&mut stream)?;

        let mut survey = Self::default();
        // The one built-in format that adds zeros.
        survey.formats.insert(2, Format::of("0.00"));
        let mut is_biff8 = true;
        let mut sheet_offsets = Vec::new();
        let mut sheet = 0;
        let mut string_lens = Vec::new();
        let mut records = records(&stream).peekable();
        while let Some((offset, kind, data)) = records.next() {
            match kind {
                BOF if offset == 0 => is_biff8 = word(data, 0) == BIFF8,
                BOF => sheet = (sheet_offsets.iter().position(|&it| it == offset)).unwrap_or(sheet),
                BOUND_SHEET => sheet_offsets.push(double_word(data, 0)),
                FORMAT => _ = (survey.formats).insert(word(data, 0), format(data, is_biff8)),
                XF => survey.styles.push(word(data, 2)),
                SST => {
                    let mut parts = vec![data.get(8..).unwrap_or_default()];
                    let rest = std::iter::from_fn(|| records.next_if(|next| next.1 == CONTINUE));
                    parts.extend(rest.map(|(_, _, data)| data));
                    string_lens = shared_string_lens(&parts);
                }
                LABEL_SST | LABEL | NUMBER | RK | MUL_RK | FORMULA => {
                    survey.add_cell(sheet, kind, data, &string_lens);
                }
                _ => {}
            }
        }
        Ok(survey)
    }

    fn add_cell(&mut self, sheet: usize, kind: u16, data: &[u8], string_lens: &[u16]) {
        let place = |next: usize| (word(data, 0).into(), u32::from(word(data, 2)) + next as u32);
        let count = match kind {
            MUL_RK => data.len().saturating_sub(6) / 6,
            _ => 1,
        };
        for next in 0..count {
            let format = self.styles.get(usize::from(word(data, 4 + 6 * next)));
            if let Some(&format) = format.filter(|format| self.formats.contains_key(format)) {
                self.cells.insert((sheet, place(next)), format);
            }
        }
        let is_calculated_on_load = word(data, 14) & 2 != 0;
        match (kind, data.get(6..14)) {
            (LABEL_SST, _) => {
                let len = string_lens.get(double_word(data, 6));
                self.shared_text_bytes += len.map_or(0, |&len| 3 * u64::from(len));
            }
            (FORMULA, Some([3, .., 0xFF, 0xFF])) => {
                self.doubts.push((sheet, place(0), Doubt::Unsaved));
            }
            (FORMULA, Some([0, 0, 0, 0, 0, 0, 0, 0])) if is_calculated_on_load => {
                self.doubts.push((sheet, place(0), Doubt::Placeholder));
            }
            _ => {}
        }
    }

    pub fn format_at(&self, sheet: usize, place: Place) -> &Format {
        let format = self.cells.get(&(sheet, place));
        format.map_or(&self.general, |format| &self.formats[format])
    }

    pub fn doubts_in(&self, sheet: usize) -> impl Iterator<Item = (Place, Doubt)> {
        let doubts = self.doubts.iter().filter(move |doubt| doubt.0 == sheet);
        doubts.map(|&(_, place, doubt)| (place, doubt))
    }
}

/// Each record's offset, type and data.
fn records(stream: &[u8]) -> impl Iterator<Item = (usize, u16, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let offset = next;
        next += 4 + usize::from(word(stream, offset + 2));
        Some((offset, word(stream, offset), stream.get(offset + 4..next)?))
    })
}

fn format(data: &[u8], is_biff8: bool) -> Format {
    let text = data.get(if is_biff8 { 5 } else { 3 }..).unwrap_or_default();
    let units: Vec<u16> = match is_biff8 && word(data, 4) & 1 == 1 {
        true => text.chunks(2).map(|unit| word(unit, 0)).collect(),
        false => text.iter().map(|&byte| byte.into()).collect(),
    };
    Format::of(&String::from_utf16_lossy(&units))
}

/// The characters of each shared string. One that goes on in the next part starts there with a byte
/// that gives the width of its characters anew.
fn shared_string_lens(parts: &[&[u8]]) -> Vec<u16> {
    let mut lens = Vec::new();
    let mut characters = 0;
    let mut extra = 0;
    for part in parts {
        let mut width = 1 + usize::from(word(part, 0) & 1);
        let mut at = usize::from(characters > 0);
        while at < part.len() {
            if characters > 0 {
                let taken = characters.min((part.len() - at).div_ceil(width));
                characters -= taken;
                at += taken * width;
            } else if extra > 0 {
                let taken = extra.min(part.len() - at);
                extra -= taken;
                at += taken;
            } else {
                lens.push(word(part, at));
                characters = usize::from(word(part, at));
                let flags = word(part, at + 2);
                width = 1 + usize::from(flags & 1);
                at += 3;
                if flags & 8 != 0 {
                    extra += 4 * usize::from(word(part, at));
                    at += 2;
                }
                if flags & 4 != 0 {
                    extra += double_word(part, at);
                    at += 4;
                }
            }
        }
    }
    lens
}

/// Bytes past the end read as zeros. calamine reports such damage.
fn word(data: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([at, at + 1].map(|at| data.get(at).copied().unwrap_or(0)))
}

fn double_word(data: &[u8], at: usize) -> usize {
    usize::from(word(data, at)) | usize::from(word(data, at + 2)) << 16
}
