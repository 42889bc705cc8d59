//! Renders rows into records: the one place that says what a record's JSON is.

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::Serialize;

use super::args::FileArgs;
use super::cell::{Cell, Position, is_total, quoted};
use super::layout::Stock;
use super::quantity::{self, Quantities};
use super::row::{Row, RowSink};
use super::text::MAX_RECORD_BYTES;
use crate::catalogue::{Builder, Catalogue, Keep, Record};
use crate::format::View;

/// Keeps every count of the catalogue well within 32 bits.
const MAX_RECORDS: usize = 1_000_000_000;
/// How deep arrays and objects may nest within a value.
const MAX_DEPTH: usize = 32;
const QUANTITY: &str = ",\"quantity\":";

/// A file that was read and found valid.
pub struct Inventory {
    pub catalogue: Catalogue,
    pub skipped: Skipped,
}

/// What was in the file and gave no record.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Skipped {
    pub blank_sku: u64,
    pub blank_quantity: u64,
    /// Records that repeat an earlier one.
    pub repeated: u64,
}

pub struct Renderer {
    /// What `--encoding` names, unless that has U+FFFD of its own.
    legacy_encoding: Option<&'static Encoding>,
    quantities: Quantities,
    builder: Builder,
    /// Where each record of the builder came from.
    positions: Vec<Position>,
    skipped: Skipped,
    fields: Vec<u8>,
    full: Vec<u8>,
    availability: Vec<u8>,
}

impl RowSink for Renderer {
    fn row(&mut self, row: Row) -> Result<()> {
        let layout = row.layout;
        // The decoder replaces what it cannot read, which could make two SKUs one.
        if let Some(encoding) = self.legacy_encoding {
            for (column, cell) in row.cells.iter().enumerate().take(layout.names.len()) {
                ensure!(
                    !cell.raw().contains(char::REPLACEMENT_CHARACTER),
                    "{}: {} is not {}; check --encoding",
                    row.at(column),
                    quoted(cell.raw()),
                    encoding.name()
                );
            }
        }
        let Some(sku) = row.read(layout.sku, Cell::name)? else {
            self.skipped.blank_sku += 1;
            return Ok(());
        };
        self.fields.clear();
        for (column, prefix) in &layout.fields {
            self.fields.extend_from_slice(prefix.as_bytes());
            row.read(*column, |cell| match cell {
                Cell::Json(value) => compact_json(value, &mut self.fields),
                _ => Ok(serde_json::to_writer(&mut self.fields, cell.raw())?),
            })?;
        }
        match &layout.stock {
            &Stock::Long { location, quantity } => match row.read(location, Cell::name)? {
                Some(location) => self.record(row, &sku, &location, quantity),
                None if row.read(quantity, Cell::text)?.trim().is_empty()
                    && row.cells[quantity].raw() != "null" =>
                {
                    self.skipped.blank_quantity += 1;
                    Ok(())
                }
                None => bail!("{}: SKU {} has no location", row.at(location), quoted(&sku)),
            },
            Stock::Wide(_) if is_total(&sku) => bail!(
                "{}: {} is a sum of the rows, not a SKU; remove the row",
                row.at(layout.sku),
                quoted(&sku)
            ),
            Stock::Wide(locations) => (locations.iter())
                .try_for_each(|(quantity, location)| self.record(row, &sku, location, *quantity)),
        }
    }
}

impl Renderer {
    pub fn new(args: &FileArgs) -> Self {
        Self {
            legacy_encoding: args
                .encoding
                .filter(|named| named.output_encoding() != UTF_8),
            quantities: Quantities::new(args.decimal),
            builder: Builder::default(),
            positions: Vec::new(),
            skipped: Skipped::default(),
            fields: Vec::new(),
            full: Vec::new(),
            availability: Vec::new(),
        }
    }

    fn record(&mut self, row: Row, sku: &str, location: &str, quantity: usize) -> Result<()> {
        self.full.clear();
        self.availability.clear();
        let cell = row.cells[quantity];
        match row.read(quantity, Cell::text)?.trim() {
            "" if matches!(cell, Cell::Json("null")) => {}
            "" => {
                self.skipped.blank_quantity += 1;
                return Ok(());
            }
            text if text.eq_ignore_ascii_case("not stocked") => {}
            text => self.render(row, sku, location, (quantity, text))?,
        }
        ensure!(
            self.positions.len() < MAX_RECORDS,
            "a file may hold {MAX_RECORDS} records"
        );
        self.builder
            .add(sku, location, &self.full, &self.availability);
        self.positions.push(row.position);
        Ok(())
    }

    fn render(
        &mut self,
        row: Row,
        sku: &str,
        location: &str,
        (quantity, text): (usize, &str),
    ) -> Result<()> {
        let full = &mut self.full;
        let availability = &mut self.availability;
        full.extend_from_slice(b"{\"sku\":");
        serde_json::to_writer(&mut *full, sku)?;
        full.extend_from_slice(b",\"location\":");
        serde_json::to_writer(&mut *full, location)?;
        availability.extend_from_slice(full);

        full.extend_from_slice(QUANTITY.as_bytes());
        let number = full.len();
        row.read(quantity, |cell| match cell {
            Cell::Number(digits) => quantity::exact(digits, full),
            Cell::Json(raw) if !raw.starts_with('"') => quantity::exact(raw, full),
            _ => (self.quantities).read(text, row.default_mark, || row.at(quantity), full),
        })?;
        let is_marked_out_of_stock = match &row.layout.in_stock {
            Ok(Some(column)) => row.read(*column, Cell::is_false)?,
            Ok(None) => false,
            Err(missing) => bail!("{}: {missing}", row.position),
        };
        availability.extend_from_slice(
            if quantity::is_positive(&full[number..]) && !is_marked_out_of_stock {
                b",\"in_stock\":true}"
            } else {
                b",\"in_stock\":false}"
            },
        );

        full.extend_from_slice(&self.fields);
        full.push(b'}');
        ensure!(
            full.len() <= MAX_RECORD_BYTES,
            "{}: the record takes {} bytes, and the limit is 1 MiB; leave out columns with --keep",
            row.position,
            full.len()
        );
        Ok(())
    }

    pub fn has_skipped_blanks(&self) -> bool {
        self.skipped.blank_sku + self.skipped.blank_quantity > 0
    }

    /// Ends a file, in which two rows for one record must agree.
    pub fn finish(mut self) -> Result<Inventory> {
        self.quantities.confirm()?;
        let catalogue = self.builder.finish(|earlier, later| {
            let mut values = [quantity_of(earlier), quantity_of(later)];
            let availability = [earlier, later].map(|record| record.json(View::Availability));
            if values[0] == values[1] && availability[0] != availability[1] {
                values = availability.map(|json| match json.ends_with(b"true}") {
                    true => "in stock",
                    false => "out of stock",
                });
            }
            ensure!(
                values[0] == values[1],
                "SKU {} at {} is {} on {} but {} on {}; correct or remove one of them",
                quoted(earlier.sku()),
                quoted(earlier.location()),
                values[0],
                self.positions[earlier.serial()],
                values[1],
                self.positions[later.serial()],
            );
            self.skipped.repeated += 1;
            Ok(Keep::Earlier)
        })?;
        Ok(Inventory {
            catalogue,
            skipped: self.skipped,
        })
    }

    /// Renders one line of a feed with `render`, and keeps none of it if that fails.
    pub fn all_or_nothing(&mut self, render: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let len = self.positions.len();
        let skipped = self.skipped;
        let result = render(self).and(self.quantities.confirm());
        if result.is_err() {
            self.builder.truncate(len);
            self.positions.truncate(len);
            self.skipped = skipped;
        }
        result
    }

    /// Returns the records of a feed since the last call. Later lines win.
    pub fn take_latest(&mut self) -> Result<Inventory> {
        self.positions.clear();
        let mut skipped = std::mem::take(&mut self.skipped);
        let catalogue = std::mem::take(&mut self.builder).finish(|_, _| {
            skipped.repeated += 1;
            Ok(Keep::Later)
        })?;
        Ok(Inventory { catalogue, skipped })
    }
}

/// The SKU and location come first, and a quote inside them is escaped, so the first match is it.
fn quantity_of(record: Record<'_>) -> &str {
    let full = std::str::from_utf8(record.json(View::Full)).unwrap_or_default();
    full.split_once(QUANTITY)
        .and_then(|(_, rest)| rest.split([',', '}']).next())
        .unwrap_or("not stocked")
}

/// Appends a valid JSON value without the white space between its tokens.
fn compact_json(value: &str, out: &mut Vec<u8>) -> Result<()> {
    if value.starts_with(['[', '{']) {
        let mut depth = 0;
        let mut in_string = false;
        let mut escaped = false;
        for byte in value.bytes() {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = true,
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ if byte.is_ascii_whitespace() => continue,
                _ => {}
            }
            ensure!(
                depth <= MAX_DEPTH,
                "the value is nested deeper than the limit of {MAX_DEPTH} levels"
            );
            out.push(byte);
        }
    } else {
        out.extend_from_slice(value.as_bytes());
    }
    // Half of a surrogate pair passes as a raw value, and would fail clients' whole answers.
    if value.contains('\\') && (value.contains("\\ud") || value.contains("\\uD")) {
        serde_json::from_str::<serde_json::Value>(value)
            .map_err(|error| anyhow!("{} is not valid text: {error}", quoted(value)))?;
    }
    Ok(())
}
