//! Renders rows into records: the one place that says what a record's JSON is.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::Serialize;

use super::cell::{Cell, Place, is_total, quoted};
use super::layout::{Layout, Stock};
use super::quantity::{self, Mark, Quantities};
use super::{FileArgs, Inventory, MAX_RECORD_BYTES, json};
use crate::catalogue::{Builder, Keep, Record};
use crate::format::View;

/// Keeps every count of the catalogue well within 32 bits.
const MAX_RECORDS: usize = 1_000_000_000;
const QUANTITY: &str = ",\"quantity\":";

/// What was in the file and gave no record.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Skipped {
    pub blank_sku: u64,
    pub blank_quantity: u64,
    /// Records that say again what an earlier one said.
    pub repeated: u64,
}

pub struct Renderer {
    /// What `--encoding` names, unless that has U+FFFD of its own.
    legacy_encoding: Option<&'static Encoding>,
    quantities: Quantities,
    builder: Builder,
    /// Where each record of the builder came from.
    places: Vec<Place>,
    skipped: Skipped,
    fields: Vec<u8>,
    full: Vec<u8>,
    availability: Vec<u8>,
}

/// One row of a file, with what its columns mean.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub place: Place,
    /// The decimal mark that files of this kind usually have.
    pub customary: Mark,
    pub layout: &'a Arc<Layout>,
    pub cells: &'a [Cell<'a>],
}

/// Takes the rows of a file, in order.
pub trait Sink {
    fn row(&mut self, row: Row) -> Result<()>;
}

impl Sink for Renderer {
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
        for (column, lead) in &layout.fields {
            self.fields.extend_from_slice(lead.as_bytes());
            row.read(*column, |cell| match cell {
                Cell::Json(value) => json::compact(value, &mut self.fields),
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
            places: Vec::new(),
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
            self.places.len() < MAX_RECORDS,
            "a file may hold {MAX_RECORDS} records"
        );
        self.builder
            .add(sku, location, &self.full, &self.availability);
        self.places.push(row.place);
        Ok(())
    }

    fn render(
        &mut self,
        row: Row,
        sku: &str,
        location: &str,
        (quantity, text): (usize, &str),
    ) -> Result<()> {
        let (full, availability) = (&mut self.full, &mut self.availability);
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
            _ => (self.quantities).read(text, row.customary, || row.at(quantity), full),
        })?;
        let withheld = match &row.layout.in_stock {
            Ok(Some(column)) => row.read(*column, Cell::says_no)?,
            Ok(None) => false,
            Err(missing) => bail!("{}: {missing}", row.place),
        };
        availability.extend_from_slice(if quantity::is_positive(&full[number..]) && !withheld {
            b",\"in_stock\":true}"
        } else {
            b",\"in_stock\":false}"
        });

        full.extend_from_slice(&self.fields);
        full.push(b'}');
        ensure!(
            full.len() <= MAX_RECORD_BYTES,
            "{}: the record takes {} bytes, and the limit is 1 MiB; leave out columns with --keep",
            row.place,
            full.len()
        );
        Ok(())
    }

    pub fn has_skipped_blanks(&self) -> bool {
        self.skipped.blank_sku + self.skipped.blank_quantity > 0
    }

    /// Ends a file, in which a record that comes twice must agree with itself.
    pub fn finish(mut self) -> Result<Inventory> {
        self.quantities.confirm()?;
        let catalogue = self.builder.finish(|earlier, later| {
            let mut said = [quantity_of(earlier), quantity_of(later)];
            let availability = [earlier, later].map(|record| record.json(View::Availability));
            if said[0] == said[1] && availability[0] != availability[1] {
                said = availability.map(|json| match json.ends_with(b"true}") {
                    true => "in stock",
                    false => "out of stock",
                });
            }
            ensure!(
                said[0] == said[1],
                "SKU {} at {} is {} on {} but {} on {}; correct or remove one of them",
                quoted(earlier.sku()),
                quoted(earlier.location()),
                said[0],
                self.places[earlier.serial()],
                said[1],
                self.places[later.serial()],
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
        let (len, skipped) = (self.places.len(), self.skipped);
        let result = render(self).and(self.quantities.confirm());
        if result.is_err() {
            self.builder.truncate(len);
            self.places.truncate(len);
            self.skipped = skipped;
        }
        result
    }

    /// Hands over what a feed has said since the last call. Later lines win.
    pub fn take_latest(&mut self) -> Result<Inventory> {
        self.places.clear();
        let mut skipped = std::mem::take(&mut self.skipped);
        let catalogue = std::mem::take(&mut self.builder).finish(|_, _| {
            skipped.repeated += 1;
            Ok(Keep::Later)
        })?;
        Ok(Inventory { catalogue, skipped })
    }
}

impl<'a> Row<'a> {
    fn read<T>(self, column: usize, read: impl FnOnce(Cell<'a>) -> Result<T>) -> Result<T> {
        read(self.cells[column]).with_context(|| self.at(column))
    }

    fn at(self, column: usize) -> String {
        let name = self.layout.names[column].trim();
        format!("{}, column {}", self.place, quoted(name))
    }
}

/// The SKU and location come first, and a quote inside them is escaped, so the first match is it.
fn quantity_of(record: Record<'_>) -> &str {
    let full = std::str::from_utf8(record.json(View::Full)).unwrap_or_default();
    full.split_once(QUANTITY)
        .and_then(|(_, rest)| rest.split([',', '}']).next())
        .unwrap_or("not stocked")
}
