//! `.ods` and `.xls`, assembled here from the least that makes one, and what cannot be read.

use std::io::{Cursor, Write};

use harness::Redis;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::store::{record, records, refuses};

fn zip(name: &str, content: &str) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(name, SimpleFileOptions::default()).unwrap();
    zip.write_all(content.as_bytes()).unwrap();
    zip.finish().unwrap().into_inner()
}

fn ods_cell(attributes: &str, shown: &str) -> String {
    format!("<table:table-cell {attributes}><text:p>{shown}</text:p></table:table-cell>")
}

/// A row is its attributes and its cells.
fn ods(rows: &[(&str, &[&str])]) -> Vec<u8> {
    let header = ["sku", "location", "quantity", "price"].map(|name| ods_cell("", name));
    let row = |attributes: &str, cells: String| {
        format!("<table:table-row {attributes}>{cells}</table:table-row>")
    };
    let rows: String = rows
        .iter()
        .map(|(attributes, cells)| row(attributes, cells.concat()))
        .collect();
    let header = row("", header.concat());
    zip(
        "content.xml",
        &format!(r#"<a><table:table table:name="S">{header}{rows}</table:table></a>"#),
    )
}

#[test]
fn an_ods_reads_as_it_is_shown() {
    let redis = Redis::plain();
    let number = |value, shown| {
        ods_cell(
            &format!(r#"office:value-type="float" office:value="{value}""#),
            shown,
        )
    };
    let commented = "<table:table-cell><office:annotation><text:p>Ask</text:p></office:annotation>\
                     <text:p>R&amp;D<text:s/><text:span>2</text:span></text:p></table:table-cell>";
    let first = [
        &number("123", "00123"),
        commented,
        &number("1250.5", "1.251"),
        &number("19.9", "19,90"),
    ];
    let repeated = ods_cell(r#"office:value="7" table:number-columns-repeated="3""#, "7");
    let padding = r#"<table:table-cell table:number-columns-repeated="16384"/>"#;
    let file = ods(&[
        ("", &first),
        ("", &[&repeated]),
        (r#"table:number-rows-repeated="1048570""#, &[padding]),
    ]);
    assert_eq!(
        records(&redis, "--keep price", file),
        [
            record("00123", "R&D 2", r#"1250.5,"price":"19.90""#),
            record("7", "7", r#"7,"price":"""#)
        ]
    );

    let merged = ods_cell(r#"table:number-rows-spanned="2""#, "A");
    let file = ods(&[("", &[&merged, &ods_cell("", "L"), &number("1", "1")])]);
    refuses(&redis, "", file, &["row 2, column \"sku\"", "merged"]);
    let long = ods_cell(
        r#"table:number-columns-repeated="16000""#,
        &"x".repeat(100_000),
    );
    refuses(
        &redis,
        "",
        ods(&[(r#"table:number-rows-repeated="999999""#, &[&long])]),
        &["1 MiB"],
    );
}

fn biff(kind: u16, words: &[u16], rest: &[u8]) -> Vec<u8> {
    let head = [kind, (2 * words.len() + rest.len()) as u16];
    let words = head.iter().chain(words).flat_map(|word| word.to_le_bytes());
    words.chain(rest.iter().copied()).collect()
}

fn biff_text(text: &str) -> Vec<u8> {
    [
        &(text.len() as u16).to_le_bytes()[..],
        &[0],
        text.as_bytes(),
    ]
    .concat()
}

/// One sheet with a header, one shared string, and style 1 for five digits.
fn xls(shared: &str, cells: &[Vec<u8>]) -> Vec<u8> {
    let bof = |kind| biff(0x0809, &[0x0600, kind, 0, 0, 0, 0, 0, 0], &[]);
    let globals = |sheet_at: u16| {
        let records = [
            bof(0x0005),
            biff(0x041E, &[164], &biff_text("00000")),
            biff(0x00E0, &[0, 0], &[0; 16]),
            biff(0x00E0, &[0, 164], &[0; 16]),
            biff(0x0085, &[sheet_at, 0, 0], b"\x01\x00S"),
            biff(0x00FC, &[1, 0, 1, 0], &biff_text(shared)),
            biff(0x000A, &[], &[]),
        ];
        records.concat()
    };
    let mut stream = [globals(globals(0).len() as u16), bof(0x0010)].concat();
    for (column, name) in (0..).zip(["sku", "location", "quantity"]) {
        stream.extend(biff(0x0204, &[0, column, 0], &biff_text(name)));
    }
    stream.extend([cells.concat(), biff(0x000A, &[], &[])].concat());
    let mut file = cfb::CompoundFile::create(Cursor::new(Vec::new())).unwrap();
    file.create_stream("Workbook")
        .unwrap()
        .write_all(&stream)
        .unwrap();
    file.into_inner().into_inner()
}

#[test]
fn an_xls_reads_as_it_is_shown() {
    let redis = Redis::plain();
    let number =
        |column, style, value: f64| biff(0x0203, &[1, column, style], &value.to_le_bytes());
    let shared = |row, column| biff(0x00FD, &[row, column, 0, 0, 0], &[]);
    let file = xls("L", &[number(0, 1, 123.0), shared(1, 1), number(2, 0, 2.5)]);
    assert_eq!(records(&redis, "", file), [record("00123", "L", 2.5)]);

    let pending = biff(0x0006, &[1, 2, 0, 0, 0, 0, 0, 2, 0, 0, 3], &[0x1E, 7, 0]);
    let file = xls("L", &[number(0, 0, 1.0), shared(1, 1), pending]);
    refuses(
        &redis,
        "",
        file,
        &["row 2, column \"quantity\"", "recalculate"],
    );
    let many: Vec<_> = (1..20_000).map(|row| shared(row, 3)).collect();
    refuses(&redis, "", xls(&"x".repeat(8_000), &many), &["256 MiB"]);
}

#[test]
fn what_cannot_be_read_says_what_to_save_it_as() {
    let redis = Redis::plain();
    for file in [
        biff(0x0409, &[0, 0x10, 0], &[]),
        b"<html><table><tr><td>sku</td></tr></table></html>".to_vec(),
        b"<?xml version=\"1.0\"?>\n<Workbook/>".to_vec(),
        zip("xl/workbook.bin", ""),
        zip("Index/Document.iwa", ""),
        zip("content.xml", "<office:text/>"),
    ] {
        refuses(&redis, "", file, &["save it as .xlsx or CSV"]);
    }
}
