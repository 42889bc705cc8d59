//! The inventory readers give valid records or an error, and the same however their input is split.
//!
//! An input's first byte chooses one of `FLAG_SETS`, and the rest is the file.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Write};
use std::sync::LazyLock;

use clap::{Args, FromArgMatches};
use inventory::format::{MAX_NAME_BYTES, View};
use inventory::{Feed, FileArgs, Inventory};
use serde_json::value::RawValue;

/// Eight of them, so that the digits 0 to 7 choose them in order.
const FLAG_SETS: [&str; 8] = [
    "",
    "--location-columns qty_* --keep *",
    "--columns sku,location,quantity",
    "--encoding windows-1252 --decimal comma --quotes literal",
    "--encoding shift_jis",
    "--in-stock-column active --duplicates sum --keep *",
    "--keep price",
    "--sku-column id --quantity-column n",
];

static ARGS: LazyLock<[FileArgs; 8]> = LazyLock::new(|| {
    FLAG_SETS.map(|flags| {
        let command = FileArgs::augment_args(clap::Command::new("fuzz").no_binary_name(true));
        FileArgs::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap()
    })
});

/// The JSON of each view, by SKU and location. A removal has empty views.
type Records = BTreeMap<(String, String), [String; 2]>;

/// CSV, TSV or JSON, as a file and as a feed.
pub fn text(input: &[u8]) {
    let (args, file) = split_input(input);
    assert_eq!(parse(file, args), parse(ShortReads(file), args));

    assert_eq!(follow(file, args), follow(ShortReads(file), args));
}

/// The file is the XML of a sheet, its shared strings and its styles, with a NUL between each. A
/// mutated archive would only fail its checksums.
pub fn workbook(input: &[u8]) {
    const WORKBOOK: &str = r#"<workbook xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"><sheets><sheet name="Stock" sheetId="1" r:id="rId1"/></sheets></workbook>"#;
    let relationship = |kind: &str, target: &str| {
        format!(
            r#"<Relationships><Relationship Id="rId1" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}" Target="{target}"/></Relationships>"#
        )
    };
    let (args, file) = split_input(input);
    let root = relationship("officeDocument", "xl/workbook.xml");
    let links = relationship("worksheet", "worksheets/sheet1.xml");
    let fixed = [
        ("_rels/.rels", root.as_bytes()),
        ("xl/_rels/workbook.xml.rels", links.as_bytes()),
        ("xl/workbook.xml", WORKBOOK.as_bytes()),
    ];
    let names = [
        "xl/worksheets/sheet1.xml",
        "xl/sharedStrings.xml",
        "xl/styles.xml",
    ];
    let parts = names.into_iter().zip(file.split(|&byte| byte == 0));
    parse_archive(fixed.into_iter().chain(parts), args);
}

/// The file is the `content.xml` of an `.ods`.
pub fn ods(input: &[u8]) {
    let (args, file) = split_input(input);
    parse_archive([("content.xml", file)], args);
}

fn parse_archive<'a>(parts: impl IntoIterator<Item = (&'a str, &'a [u8])>, args: &FileArgs) {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, content) in parts {
        archive.start_file(name, options).unwrap();
        archive.write_all(content).unwrap();
    }
    let _ = parse(archive.finish().unwrap().get_ref().as_slice(), args);
}

fn split_input(input: &[u8]) -> (&'static FileArgs, &[u8]) {
    let (&choice, file) = input.split_first().unwrap_or((&0, &[]));
    (&ARGS[usize::from(choice) % ARGS.len()], file)
}

fn parse(source: impl Read, args: &FileArgs) -> Result<Records, String> {
    match inventory::parse(source, args) {
        Ok(inventory) => Ok(checked_records(&inventory)),
        Err(error) => Err(format!("{error:#}")),
    }
}

/// The records at the end of a feed, and its number of bad lines.
fn follow(source: impl Read, args: &FileArgs) -> (Records, u64) {
    let mut feed = Feed::new(source, args);
    let mut records = Records::new();
    let mut bad_lines = 0;
    loop {
        let batch = feed.next_batch(drop).unwrap();
        records.extend(checked_records(&batch.inventory));
        bad_lines += batch.bad_lines;
        if batch.is_last {
            return (records, bad_lines);
        }
    }
}

fn checked_records(inventory: &Inventory) -> Records {
    let mut records = Records::new();
    let skus = inventory.catalogue.skus();
    for record in skus.flat_map(|sku| sku.records_and_removals()) {
        let key = (record.sku().to_owned(), record.location().to_owned());
        assert!((1..=MAX_NAME_BYTES).contains(&key.0.len()));
        assert!((1..=MAX_NAME_BYTES).contains(&key.1.len()));
        let views = View::ALL.map(|view| String::from_utf8(record.json(view).into()).unwrap());
        if !record.is_removal() {
            check_view(&views[0], &key, "quantity", str::parse::<f64>);
            check_view(&views[1], &key, "in_stock", str::parse::<bool>);
        }
        assert!(records.insert(key, views).is_none());
    }
    records
}

/// It is a JSON object that names its SKU and location, and whose `field` can be parsed.
fn check_view<T, E>(
    json: &str,
    (sku, location): &(String, String),
    field: &str,
    parse: fn(&str) -> Result<T, E>,
) {
    let object: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
    let text = |key: &str| serde_json::from_str::<String>(object[key].get()).unwrap();
    assert_eq!(&text("sku"), sku, "{json}");
    assert_eq!(&text("location"), location, "{json}");
    assert!(parse(object[field].get()).is_ok(), "{json}");
}

/// Gives from one to seven bytes at a time.
struct ShortReads<'a>(&'a [u8]);

impl Read for ShortReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = 1 + self.0.first().map_or(0, |&byte| u64::from(byte) % 7);
        (&mut self.0).take(limit).read(buffer)
    }
}
