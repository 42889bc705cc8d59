//! The flags that say how to read a file. `ingest` and `backend --inventory` share them.

use encoding_rs::Encoding;

use super::quantity::DecimalMark;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Reading the file")]
pub struct FileArgs {
    /// The column that holds the SKU [default: sku]
    #[arg(long, value_name = "COLUMN")]
    pub(super) sku_column: Option<String>,

    /// The column that holds the location [default: location]
    #[arg(long, value_name = "COLUMN")]
    pub(super) location_column: Option<String>,

    /// The column that holds the quantity [default: quantity]
    #[arg(long, value_name = "COLUMN")]
    pub(super) quantity_column: Option<String>,

    /// A yes-or-no column, in which "no" makes a record out of stock whatever its quantity
    #[arg(long, value_name = "COLUMN")]
    pub(super) in_stock_column: Option<String>,

    /// Name the columns of a file that has no header
    #[arg(long, value_name = "A,B,…", value_delimiter = ',')]
    pub(super) columns: Vec<String>,

    /// Read one quantity column per location: a column's name, or a pattern whose * is the
    /// location (repeatable)
    #[arg(
        long,
        value_name = "PATTERN",
        value_parser = pattern,
        conflicts_with_all = ["location_column", "quantity_column"]
    )]
    pub(super) location_columns: Vec<String>,

    /// Publish only these columns beside sku, location and quantity [default: all]
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',')]
    pub(super) keep: Vec<String>,

    /// The text encoding, such as windows-1252 or shift_jis [default: UTF-8, or UTF-16 with a BOM]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub(super) encoding: Option<&'static Encoding>,

    /// The decimal mark, where a quantity such as 1,234 is ambiguous
    #[arg(long, value_name = "MARK")]
    pub(super) decimal: Option<DecimalMark>,

    /// The worksheet to read [default: the only one that has the columns]
    #[arg(long, value_name = "NAME")]
    pub(super) sheet: Option<String>,
}

fn pattern(text: &str) -> Result<String, &'static str> {
    match text.matches('*').count() {
        0 | 1 => Ok(text.trim().to_owned()),
        _ => Err("a pattern has one *, which stands for the location"),
    }
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("not a known encoding; try windows-1252, latin1, shift_jis, gbk or utf-16le")
}
