//! OpenDocument's `.ods`, read a cell at a time.
//!
//! calamine would drop the text that a number is shown as, so that the SKU 00123 became 123, and
//! would expand every repeated cell in memory.

use std::io::{BufRead, BufReader, Cursor};

use anyhow::{Context, Result, bail, ensure};
use calamine::DataRef;
use quick_xml::XmlVersion;
use quick_xml::escape::resolve_predefined_entity;
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::number_format::Format;
use super::sheets::{Doubt, Place, Sheet, Sheets, Visit};
use crate::read::cell::{Cell, CellKind};
use crate::read::text::MAX_RECORD_BYTES;

/// What LibreOffice allows, with very large sheets turned on.
const MAX_ROWS: u32 = 1 << 24;

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

pub struct Ods<'a> {
    archive: Archive<'a>,
    /// Each sheet's name, and whether it is visible.
    sheets: Vec<(String, bool)>,
    /// Those of the sheet that was last visited.
    doubts: Vec<(Place, Doubt)>,
}

/// A cell that is not empty.
struct Filled {
    column: u32,
    kind: CellKind,
    text: String,
}

impl<'a> Ods<'a> {
    pub fn open(mut archive: Archive<'a>) -> Result<Self> {
        let mut sheets = Vec::new();
        let mut style = None;
        let mut hidden_styles = Vec::new();
        let mut xml = content(&mut archive)?;
        while let Some(tag) = xml.next_child("")? {
            match tag.name().0 {
                "style:style" => style = attribute(&tag, "style:name")?,
                "style:table-properties"
                    if attribute(&tag, "table:display")?.as_deref() == Some("false") =>
                {
                    hidden_styles.extend(style.take());
                }
                "table:table" => {
                    let style = attribute(&tag, "table:style-name")?;
                    let is_hidden = style.is_some_and(|style| hidden_styles.contains(&style));
                    let name = attribute(&tag, "table:name")?;
                    sheets.push((name.unwrap_or_default(), !is_hidden));
                    xml.skip(&tag)?;
                }
                _ => {}
            }
        }
        drop(xml);
        ensure!(!sheets.is_empty(), "it has no sheet, or has a password");
        Ok(Self {
            archive,
            sheets,
            doubts: Vec::new(),
        })
    }
}

impl Sheets for Ods<'_> {
    fn list(&self) -> Vec<Sheet> {
        let sheets = self.sheets.iter().cloned();
        (sheets.map(|(name, is_visible)| Sheet { name, is_visible })).collect()
    }

    fn cells(&mut self, sheet: &str, is_name: &dyn Fn(usize) -> bool, visit: Visit) -> Result<()> {
        self.doubts.clear();
        let mut xml = content(&mut self.archive)?;
        while let Some(tag) = xml.next_child("")? {
            if tag.name().0 == "table:table" {
                match attribute(&tag, "table:name")?.unwrap_or_default() == sheet {
                    true => break,
                    false => xml.skip(&tag)?,
                }
            }
        }
        let mut row: u32 = 0;
        while let Some(tag) = xml.next_child("table:table")? {
            if tag.name().0 != "table:table-row" {
                continue;
            }
            let end = row.saturating_add(count(&tag, "table:number-rows-repeated")?);
            let cells = xml.row(row, is_name, &mut self.doubts)?;
            let first = std::mem::replace(&mut row, end);
            if cells.is_empty() {
                continue;
            }
            ensure!(end <= MAX_ROWS, "a sheet may have {MAX_ROWS} rows");
            for row in first..end {
                for cell in &cells {
                    if !visit((row, cell.column), Ok((cell.kind, cell.text.clone())))? {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn doubts(
        &mut self,
        _sheet: &str,
        _has_blanks: bool,
        check: &dyn Fn(Place, Doubt) -> Result<()>,
    ) -> Result<()> {
        (self.doubts.iter()).try_for_each(|&(place, doubt)| check(place, doubt))
    }
}

struct Xml<R> {
    reader: quick_xml::Reader<R>,
    buffer: Vec<u8>,
}

fn content<'a>(archive: &'a mut Archive) -> Result<Xml<Box<dyn BufRead + 'a>>> {
    let part: Box<dyn BufRead> = Box::new(BufReader::new(archive.by_name("content.xml")?));
    let mut reader = quick_xml::Reader::from_reader(part);
    reader.config_mut().expand_empty_elements = true;
    Ok(Xml {
        reader,
        buffer: Vec::new(),
    })
}

impl<R: BufRead> Xml<R> {
    /// The next start tag at any depth, until the element `parent` ends. An empty name is the document.
    fn next_child(&mut self, parent: &str) -> Result<Option<BytesStart<'static>>> {
        loop {
            self.buffer.clear();
            match self.reader.read_event_into(&mut self.buffer)? {
                Event::Start(tag) => return Ok(Some(tag.into_owned())),
                Event::End(tag) if tag.name().0 == parent => return Ok(None),
                Event::Eof if parent.is_empty() => return Ok(None),
                Event::Eof => bail!("the sheet is cut short"),
                _ => {}
            }
        }
    }

    fn skip(&mut self, tag: &BytesStart) -> Result<()> {
        self.reader.read_to_end_into(tag.name(), &mut self.buffer)?;
        Ok(())
    }

    fn row(
        &mut self,
        row: u32,
        is_name: &dyn Fn(usize) -> bool,
        doubts: &mut Vec<(Place, Doubt)>,
    ) -> Result<Vec<Filled>> {
        let mut cells = Vec::new();
        let mut column: u32 = 0;
        let mut bytes = 0;
        while let Some(cell) = self.next_child("table:table-row")? {
            let end = column.saturating_add(count(&cell, "table:number-columns-repeated")?);
            let columns = std::mem::replace(&mut column, end)..end;
            let shown = self.text_of(&cell)?;
            if count(&cell, "table:number-rows-spanned")? > 1 {
                doubts.push(((row, columns.start), Doubt::MergedDown));
            }
            let (kind, text) = value(&cell, &shown)?;
            if text.is_empty() {
                let is_typed = attribute(&cell, "office:value-type")?.is_some();
                let is_formula = attribute(&cell, "table:formula")?.is_some();
                if is_formula && !is_typed {
                    doubts.push(((row, columns.start), Doubt::Unsaved));
                }
                continue;
            }
            // A run of equal cells may cover a name and a quantity, which read differently.
            for column in columns {
                bytes += text.len() + shown.len();
                ensure!(
                    bytes <= 2 * MAX_RECORD_BYTES,
                    "a row is longer than the limit of 1 MiB"
                );
                let is_shown = is_name(column as usize) && is_formatted_name(&shown, &text);
                cells.push(Filled {
                    column,
                    kind: if is_shown {
                        |text| Cell::Text(text)
                    } else {
                        kind
                    },
                    text: if is_shown { &shown } else { &text }.clone(),
                });
            }
        }
        Ok(cells)
    }

    /// The paragraphs of a cell, without its comments and drawings.
    fn text_of(&mut self, cell: &BytesStart) -> Result<String> {
        let mut text = String::new();
        let mut paragraphs = 0;
        let mut is_in_paragraph = false;
        loop {
            self.buffer.clear();
            match self.reader.read_event_into(&mut self.buffer)? {
                Event::Start(tag) => match tag.name().0 {
                    "text:p" => {
                        text.extend((paragraphs > 0).then_some('\n'));
                        paragraphs += 1;
                        is_in_paragraph = true;
                    }
                    "text:s" => {
                        let spaces = (count(&tag, "text:c")? as usize).min(MAX_RECORD_BYTES);
                        text.push_str(&" ".repeat(spaces));
                    }
                    "text:tab" => text.push('\t'),
                    "text:line-break" => text.push('\n'),
                    name if name.starts_with("text:") => {}
                    _ => {
                        let tag = tag.into_owned();
                        self.skip(&tag)?;
                    }
                },
                Event::Text(part) if is_in_paragraph => text.push_str(&part.xml10_content()),
                Event::GeneralRef(entity) => match entity.resolve_char_ref()? {
                    Some(character) => text.push(character),
                    None => text.push_str(resolve_predefined_entity(&entity).unwrap_or_default()),
                },
                Event::End(tag) if tag.name() == cell.name() => return Ok(text),
                Event::End(tag) if tag.name().0 == "text:p" => is_in_paragraph = false,
                Event::Eof => bail!("the sheet is cut short"),
                _ => {}
            }
            ensure!(
                text.len() <= MAX_RECORD_BYTES,
                "a cell is longer than the limit of 1 MiB"
            );
        }
    }
}

/// A cell's value, as it would be in an `.xlsx` without formats.
fn value(cell: &BytesStart, shown: &str) -> Result<(CellKind, String)> {
    let text: CellKind = |text| Cell::Text(text);
    let types = [
        attribute(cell, "office:value-type")?,
        attribute(cell, "calcext:value-type")?,
    ];
    if types.iter().flatten().any(|name| name == "error") {
        return Ok((|text| Cell::Failed(text), shown.to_owned()));
    }
    if let Some(number) = attribute(cell, "office:value")? {
        let number = number.parse().context("a cell's value is not a number")?;
        // A price that shows as 19.90 keeps its zero.
        let zeros = shown.split_once(['.', ',']).map_or(0, |(_, it)| it.len());
        let is_padded = shown.replace(',', ".").parse() == Ok(number);
        let code = format!("0.{}", "0".repeat(if is_padded { zeros } else { 0 }));
        return Ok(Format::of(&code).value(&DataRef::Float(number)));
    }
    if let Some(bool) = attribute(cell, "office:boolean-value")? {
        return Ok((text, bool.to_uppercase()));
    }
    let date = attribute(cell, "office:date-value")?;
    let stored = date.or(attribute(cell, "office:string-value")?);
    let stored = stored.filter(|stored| !stored.is_empty());
    Ok((text, stored.unwrap_or_else(|| shown.to_owned())))
}

/// Whether a format has put zeros or text around a whole number. Thousands separators, and the
/// exponent of a long number, are not part of a name.
fn is_formatted_name(shown: &str, digits: &str) -> bool {
    let shown_digits: String = shown.chars().filter(char::is_ascii_digit).collect();
    let is_grouped = !shown.starts_with('0')
        && (shown.chars()).all(|it| it.is_ascii_digit() || ".,' \u{a0}\u{202f}".contains(it));
    !is_grouped && shown != digits && shown_digits.contains(digits)
}

fn attribute(tag: &BytesStart, name: &str) -> Result<Option<String>> {
    let Some(found) = tag.try_get_attribute(name)? else {
        return Ok(None);
    };
    Ok(Some(
        found.normalized_value(XmlVersion::Implicit1_0)?.into(),
    ))
}

fn count(tag: &BytesStart, name: &str) -> Result<u32> {
    let text = attribute(tag, name)?;
    text.map_or(Ok(1), |text| text.parse())
        .with_context(|| format!("{name} is not a count"))
}
