//! Matches the flags to a file's column names: which column is what, and which are published.

use anyhow::{Context, Result, anyhow, bail, ensure};
use foldhash::HashSet;

use super::args::FileArgs;
use super::cell::{check_length, is_total, quoted};

/// The fields that every record starts with.
const CORE_FIELDS: [&str; 3] = ["sku", "location", "quantity"];

/// Where the column names came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    /// A table's header. It is published in lower case, so that its case changes no record.
    Header,
    /// The value of `--columns`.
    Flag,
    /// The keys of one JSON object. Other objects of the file may have more or fewer.
    Keys,
}

pub struct Layout {
    pub names: Vec<String>,
    pub sku: usize,
    pub stock: Stock,
    /// A JSON record may lack its `--in-stock-column` if it is a removal; this then holds the error.
    pub in_stock: Result<Option<usize>>,
    /// The other columns to publish, each with the `,"name":` that precedes its value.
    pub fields: Vec<(usize, String)>,
    /// The entries of `--keep` that name no column.
    pub not_found: Vec<String>,
}

pub enum Stock {
    /// A row is one record.
    Long { location: usize, quantity: usize },
    /// A row has a quantity column for each of these locations.
    Wide(Vec<(usize, String)>),
}

impl Layout {
    pub fn new(names: Vec<String>, naming: Naming, args: &FileArgs) -> Result<Self> {
        let columns = Columns(&names);
        let sku = columns.require("sku", &args.sku_column)?;
        let in_stock = (args.in_stock_column.is_some())
            .then(|| columns.require("in-stock", &args.in_stock_column))
            .transpose();
        let in_stock = match naming {
            Naming::Keys => in_stock,
            _ => Ok(in_stock?),
        };

        let mut kept = Vec::new();
        let mut not_found = Vec::new();
        for name in args.keep.iter().filter(|name| !name.trim().is_empty()) {
            match columns.find(name, Origin::Flag)? {
                Some(column) => kept.push((column, name.trim().to_owned())),
                None if CORE_FIELDS.contains(&name.trim()) => {}
                None if naming == Naming::Keys => not_found.push(name.clone()),
                None => return Err(columns.missing(name, "check --keep")),
            }
        }

        let mut is_core = vec![false; names.len()];
        is_core[sku] = true;
        let stock = if args.location_columns.is_empty() {
            let location = columns.require("location", &args.location_column)?;
            let quantity = columns.require("quantity", &args.quantity_column)?;
            is_core[location] = true;
            is_core[quantity] = true;
            Stock::Long { location, quantity }
        } else {
            let is_taken = |column| {
                column == sku
                    || matches!(in_stock, Ok(Some(taken)) if taken == column)
                    || kept.iter().any(|k| k.0 == column)
            };
            let locations = columns.locations(&args.location_columns, naming, is_taken)?;
            for &(column, _) in &locations {
                is_core[column] = true;
            }
            Stock::Wide(locations)
        };

        if args.keep.is_empty() {
            kept.extend(
                names
                    .iter()
                    .enumerate()
                    .filter_map(|(column, name)| match naming {
                        Naming::Keys => Some((column, name.clone())),
                        _ if name.trim().is_empty() => None,
                        Naming::Flag => Some((column, name.trim().to_owned())),
                        Naming::Header => Some((column, normalize(name))),
                    }),
            );
        }
        kept.retain(|&(column, _)| !is_core[column]);
        Ok(Self {
            fields: fields(kept)?,
            names,
            sku,
            stock,
            in_stock,
            not_found,
        })
    }

    /// Whether a column holds the SKU or the location.
    pub fn is_name(&self, column: usize) -> bool {
        column == self.sku
            || matches!(self.stock, Stock::Long { location, .. } if location == column)
    }

    /// Whether a row gives no record when this column is blank.
    pub fn needs(&self, column: usize) -> bool {
        column == self.sku
            || match &self.stock {
                Stock::Long { quantity, .. } => column == *quantity,
                Stock::Wide(locations) => locations.iter().any(|(at, _)| *at == column),
            }
    }

    /// How much a row looks like the header, to choose which row an error describes.
    pub fn header_score(names: &[String], args: &FileArgs) -> (usize, usize) {
        let flags = [
            &args.sku_column,
            &args.location_column,
            &args.quantity_column,
        ];
        let wanted = (flags.into_iter().zip(CORE_FIELDS))
            .map(|(flag, default)| flag.as_deref().unwrap_or(default));
        let found =
            wanted.filter(|name| !matches!(Columns(names).find(name, Origin::Default), Ok(None)));
        let filled = names.iter().filter(|name| !name.trim().is_empty());
        (found.count(), filled.count())
    }

    /// Whether the keys of an object are those of a record, not of a wrapper around records.
    pub fn has_sku(names: &[String], args: &FileArgs) -> bool {
        let wanted = args.sku_column.as_deref().unwrap_or("sku");
        !matches!(Columns(names).find(wanted, Origin::Default), Ok(None))
    }
}

fn fields(columns: Vec<(usize, String)>) -> Result<Vec<(usize, String)>> {
    let mut seen = HashSet::default();
    let prefix = |(column, mut name): (usize, String)| {
        // The flags chose another column for this field, and a record cannot have it twice.
        if CORE_FIELDS.contains(&name.as_str()) {
            name.insert_str(0, "source_");
        }
        let prefix = format!(",{}:", serde_json::to_string(&name)?);
        ensure!(
            seen.insert(prefix.clone()),
            "two columns are named {}; rename one, or leave both out of --keep",
            quoted(&name)
        );
        Ok((column, prefix))
    };
    columns.into_iter().map(prefix).collect()
}

/// Where the name of a wanted column came from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Flag,
    Default,
}

#[derive(Clone, Copy)]
struct Columns<'a>(&'a [String]);

impl Columns<'_> {
    fn require(self, role: &str, flag: &Option<String>) -> Result<usize> {
        let wanted = flag.as_deref().unwrap_or(role);
        let origin = flag.as_ref().map_or(Origin::Default, |_| Origin::Flag);
        self.find(wanted, origin)?.ok_or_else(|| {
            let otherwise = match role {
                "sku" => ", or name the columns of a file without a header with --columns",
                "location" => ", or read a column per location with --location-columns",
                _ => "",
            };
            self.missing(wanted, &format!("pick one with --{role}-column{otherwise}"))
        })
    }

    /// Ignores case and padding, and failing that, punctuation. Among several matches, only a
    /// name from a flag that matches exactly decides.
    fn find(self, wanted: &str, origin: Origin) -> Result<Option<usize>> {
        for simplify in [normalize, alphanumerics] {
            let simple = simplify(wanted);
            let mut found: Vec<usize> = (0..self.0.len())
                .filter(|&column| !simple.is_empty() && simplify(&self.0[column]) == simple)
                .collect();
            let is_exact = |column: &usize| self.0[*column].trim() == wanted.trim();
            if origin == Origin::Flag && found.iter().any(is_exact) {
                found.retain(is_exact);
            }
            match found[..] {
                [] => {}
                [column] => return Ok(Some(column)),
                [first, second, ..] => bail!(
                    "columns {} ({}) and {} ({}) could both be {}; rename one",
                    first + 1,
                    quoted(&self.0[first]),
                    second + 1,
                    quoted(&self.0[second]),
                    quoted(wanted)
                ),
            }
        }
        Ok(None)
    }

    fn locations(
        self,
        patterns: &[String],
        naming: Naming,
        is_taken: impl Fn(usize) -> bool,
    ) -> Result<Vec<(usize, String)>> {
        let missing = |pattern| self.missing(pattern, "check --location-columns");
        let mut locations = Vec::new();
        for pattern in patterns {
            let before = locations.len();
            if let Some((prefix, suffix)) = pattern.split_once('*') {
                let free = self
                    .0
                    .iter()
                    .enumerate()
                    .filter(|(column, _)| !is_taken(*column));
                locations.extend(free.filter_map(|(column, name)| {
                    let location = between(name.trim(), prefix, suffix)?;
                    (!is_total(location)).then(|| (column, location.to_owned()))
                }));
            } else if let Some(column) = self.find(pattern, Origin::Flag)? {
                locations.push((column, pattern.clone()));
            }
            if locations.len() == before && naming != Naming::Keys {
                return Err(missing(pattern));
            }
        }
        if locations.is_empty() {
            return Err(missing(&patterns[0]));
        }
        locations.sort_by_key(|&(column, _)| column);
        locations.dedup_by_key(|&mut (column, _)| column);
        for (column, location) in &locations {
            check_length(location).with_context(|| format!("column {}", column + 1))?;
        }
        Ok(locations)
    }

    fn missing(self, wanted: &str, fix: &str) -> anyhow::Error {
        let mut found: Vec<String> = self.0.iter().take(100).map(|n| quoted(n.trim())).collect();
        if found.len() < self.0.len() {
            found.push(format!("and {} more", self.0.len() - found.len()));
        }
        let is_garbled = found
            .iter()
            .any(|name| name.contains(char::REPLACEMENT_CHARACTER));
        let fix = match is_garbled {
            true => "the header is not UTF-8: name its encoding, such as --encoding windows-1252",
            false => fix,
        };
        anyhow!(
            "no column {} among [{}]; {fix}",
            quoted(wanted),
            found.join(", ")
        )
    }
}

/// Lower case, with single spaces between words.
fn normalize(name: &str) -> String {
    let words: Vec<&str> = name.split_whitespace().collect();
    words.join(" ").to_lowercase()
}

fn alphanumerics(name: &str) -> String {
    let alphanumerics = name.chars().filter(|letter| letter.is_alphanumeric());
    alphanumerics.flat_map(char::to_lowercase).collect()
}

/// What a pattern's `*` stands for in `name`.
fn between<'a>(name: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    let alike = |a: char, b: char| {
        a.to_lowercase().eq(b.to_lowercase()) || a.is_whitespace() && b.is_whitespace()
    };
    let mut rest = name.chars();
    let fits = prefix
        .chars()
        .all(|a| rest.next().is_some_and(|b| alike(a, b)))
        && (suffix.chars().rev()).all(|a| rest.next_back().is_some_and(|b| alike(a, b)));
    Some(rest.as_str().trim()).filter(|location| fits && !location.is_empty())
}
