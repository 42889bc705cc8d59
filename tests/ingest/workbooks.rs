//! Excel workbooks, assembled here from the least XML that makes one.

use std::io::{Cursor, Write};

use harness::Redis;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::store::{record, records, refuses};

const HEADER: &str = "'sku|'location|'quantity";
const RELATIONS: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
/// Styles 1 to 3 show five digits, two decimals and a date; 4 and 5 add text and padding; 6 is a duration;
/// 7 to 10 are further ways to write an id.
const STYLES: &str = r##"<styleSheet><numFmts><numFmt numFmtId="164" formatCode="00000"/>
    <numFmt numFmtId="165" formatCode="&quot;A &quot;00\-000"/>
    <numFmt numFmtId="166" formatCode="[Blue]0000_);\(0000\)"/>
    <numFmt numFmtId="167" formatCode="&quot;A-&quot;#"/><numFmt numFmtId="168" formatCode="#0000"/>
    <numFmt numFmtId="169" formatCode="\B\-@"/><numFmt numFmtId="170" formatCode="[&lt;99]00;0000"/></numFmts>
    <cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="2"/><xf numFmtId="14"/>
    <xf numFmtId="165"/><xf numFmtId="166"/><xf numFmtId="46"/><xf numFmtId="167"/>
    <xf numFmtId="168"/><xf numFmtId="169"/><xf numFmtId="170"/></cellXfs></styleSheet>"##;

/// Cells are split at `|`: `'text`, `#ERROR`, `=FORMULA`, `=FORMULA=VALUE`, `NUMBER`, any with
/// `@STYLE`, or `$` for a shared text of a megabyte. A first row such as `merge A2:A3` is no row, and merges cells.
fn workbook(sheets: &[(&str, &[&str])]) -> Vec<u8> {
    workbook_with("", sheets)
}

fn workbook_with(settings: &str, sheets: &[(&str, &[&str])]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: &str, xml: &str| {
        zip.start_file(name, SimpleFileOptions::default()).unwrap();
        zip.write_all(xml.as_bytes()).unwrap();
    };
    let relation = |id: &str, kind, target: &str| {
        format!(r#"<Relationship Id="{id}" Type="{RELATIONS}/{kind}" Target="{target}"/>"#)
    };
    let mut names = String::new();
    let mut relations = String::new();
    for (id, (name, rows)) in (1..).zip(sheets) {
        let part = format!("worksheets/sheet{id}.xml");
        let row = |row: &&str| {
            format!(
                "<row>{}</row>",
                row.split('|').map(cell).collect::<String>()
            )
        };
        let merged = rows[0].strip_prefix("merge ");
        let rows: String = rows[usize::from(merged.is_some())..]
            .iter()
            .map(row)
            .collect();
        let merged = merged
            .map(|range| format!(r#"<mergeCells><mergeCell ref="{range}"/></mergeCells>"#))
            .unwrap_or_default();
        add(
            &format!("xl/{part}"),
            &format!("<worksheet><sheetData>{rows}</sheetData>{merged}</worksheet>"),
        );
        names += &format!(r#"<sheet name="{name}" sheetId="{id}" r:id="rId{id}"/>"#);
        relations += &relation(&format!("rId{id}"), "worksheet", &part);
    }
    let root = relation("rId1", "officeDocument", "xl/workbook.xml");
    add(
        "_rels/.rels",
        &format!("<Relationships>{root}</Relationships>"),
    );
    add(
        "xl/_rels/workbook.xml.rels",
        &format!("<Relationships>{relations}</Relationships>"),
    );
    add("xl/styles.xml", STYLES);
    if sheets[0].1.iter().any(|row| row.contains('$')) {
        let text = "x".repeat(1_000_000);
        add(
            "xl/sharedStrings.xml",
            &format!("<sst><si><t>{text}</t></si></sst>"),
        );
    }
    add(
        "xl/workbook.xml",
        &format!(
            r#"<workbook xmlns:r="{RELATIONS}"><sheets>{names}</sheets>{settings}</workbook>"#
        ),
    );
    zip.finish().unwrap().into_inner()
}

fn cell(cell: &str) -> String {
    let (number, style) = cell.split_once('@').unwrap_or((cell, "0"));
    match cell.as_bytes() {
        [] => "<c></c>".to_owned(),
        [b'\'', ..] => format!(
            r#"<c s="{style}" t="inlineStr"><is><t>{}</t></is></c>"#,
            &number[1..]
        ),
        [b'$'] => r#"<c t="s"><v>0</v></c>"#.to_owned(),
        [b'=', ..] => {
            let (formula, value) = cell[1..].split_once('=').unwrap_or((&cell[1..], ""));
            format!("<c><f>{formula}</f><v>{value}</v></c>")
        }
        [b'#', ..] => format!(r#"<c t="e"><v>{cell}</v></c>"#),
        _ => format!(r#"<c s="{style}"><v>{number}</v></c>"#),
    }
}

#[test]
fn cells_read_as_the_sheet_shows_them() {
    let rows = [
        "'Stock in March",
        "",
        "|'SKU|'Location|'Quantity|'Price|'Counted",
        "|123@1|7|0.30000000000000004|19.9@2|46082@3",
        "|4006381333931|'Depot|1.234",
    ];
    assert_eq!(
        records(
            &Redis::plain(),
            "--keep '*'",
            workbook(&[("Notes", &["'Read me"]), ("Stock", &rows)])
        ),
        [
            record(
                "00123",
                "7",
                r#"0.3,"price":"19.90","counted":"2026-03-01""#
            ),
            record("4006381333931", "Depot", r#"1.234,"price":"","counted":"""#)
        ]
    );
}

#[test]
fn two_sheets_of_stock_need_a_choice() {
    let redis = Redis::plain();
    let file = workbook(&[
        ("May", &[HEADER, "'A|'L|1"]),
        ("June", &[HEADER, "'A|'L|2"]),
    ]);
    refuses(&redis, "", &file, &["\"May\", \"June\"", "--sheet"]);
    refuses(&redis, "--sheet July", &file, &["\"May\", \"June\""]);
    assert_eq!(records(&redis, "--sheet june", file), [record("A", "L", 2)]);
}

#[test]
fn a_bad_cell_is_named_by_sheet_row_and_column() {
    let redis = Redis::plain();
    for (row, words) in [
        (
            "'A|'L|#DIV/0!",
            &["sheet \"S\": row 2, column \"quantity\"", "#DIV/0!"][..],
        ),
        ("#N/A|'L|1", &["row 2, column \"sku\"", "#N/A"]),
        ("12345678901234500|'L|1", &["15 digits"]),
    ] {
        refuses(&redis, "", workbook(&[("S", &[HEADER, row])]), words);
    }
    let whole = workbook(&[("S", &[HEADER])]);
    refuses(
        &redis,
        "",
        &whole[..whole.len() / 2],
        &["not a readable .xlsx"],
    );
    refuses(&redis, "", [0xd0, 0xcf, 0x11, 0xe0, 0], &[".xls workbook"]);
}

#[test]
fn a_workbook_that_unpacks_past_the_limit_or_its_declared_size_is_refused() {
    let redis = Redis::plain();
    for (declared, word) in [(3u32 << 30, "2 GiB"), (64, "larger")] {
        let mut file = workbook(&[("S", &[HEADER, "'A|'L|1"])]);
        // The sheet is the first part. Its size is in its own header, and in the directory.
        file[22..26].copy_from_slice(&declared.to_le_bytes());
        let entry = file
            .windows(4)
            .position(|bytes| bytes == b"PK\x01\x02")
            .unwrap();
        file[entry + 24..entry + 28].copy_from_slice(&declared.to_le_bytes());
        refuses(&redis, "", file, &[word]);
    }
}

#[test]
fn a_cell_that_only_reads_as_blank_is_not_skipped() {
    let redis = Redis::plain();
    let file = workbook(&[("S", &[HEADER, "'A|'L|=1+2"])]);
    refuses(&redis, "", file, &["row 2, column \"quantity\"", "formula"]);
    let file = workbook(&[("S", &["merge A2:A3", HEADER, "'A|'L|1", "|'M|2"])]);
    refuses(&redis, "", file, &["row 2, column \"sku\"", "merged"]);
    let titled = workbook(&[(
        "S",
        &["merge A1:C2", "'Stock", "", HEADER, "'A|'L|1", "|'M|2"],
    )]);
    assert_eq!(records(&redis, "", titled), [record("A", "L", 1)]);
}

#[test]
fn an_id_keeps_the_zeros_and_text_of_its_format() {
    let file = workbook(&[("S", &[HEADER, "1234@4|7@5|5@4", "1234567@4|'L|1"])]);
    assert_eq!(
        records(&Redis::plain(), "", file),
        [record("A 01-234", "0007", 5), record("A 1234-567", "L", 1)]
    );
}

#[test]
fn an_id_is_what_its_format_shows_or_is_refused() {
    let redis = Redis::plain();
    let file = workbook(&[("S", &[HEADER, "12@7|7@8|1", "'X@9|123456@8|2"])]);
    assert_eq!(
        records(&redis, "", file),
        [record("A-12", "0007", 1), record("B-X", "123456", 2)]
    );
    for row in ["7@10|'L|1", "1.5@7|'L|1"] {
        refuses(
            &redis,
            "",
            workbook(&[("S", &[HEADER, row])]),
            &["row 2, column 1", "number format"],
        );
    }
}

#[test]
fn a_zero_that_only_stands_in_for_a_formulas_value_is_refused() {
    let redis = Redis::plain();
    let on_load = r#"<calcPr fullCalcOnLoad="1"/>"#;
    let file =
        |settings, row| workbook_with(settings, &[("S", &[&format!("{HEADER}|'price"), row])]);
    refuses(
        &redis,
        "",
        file(on_load, "'A|'L|=10-3=0"),
        &["row 2, column \"quantity\"", "recalculate"],
    );
    refuses(
        &redis,
        "--keep price",
        file(on_load, "'A|'L|1|=2*3=0"),
        &["\"price\"", "recalculate"],
    );
    assert_eq!(
        records(&redis, "", file(on_load, "'A|'L|=10-3=7|=2*3=0")),
        [record("A", "L", 7)]
    );
    assert_eq!(
        records(&redis, "", file("", "'A|'L|=3-3=0")),
        [record("A", "L", 0)]
    );
}

#[test]
fn a_small_workbook_cannot_take_much_memory() {
    let redis = Redis::plain();
    let wide = "$|".repeat(16_000);
    refuses(
        &redis,
        "",
        workbook(&[("S", &[HEADER, &wide])]),
        &["row 2", "1 MiB"],
    );
    let header = format!("{HEADER}|'note");
    let rows = [vec![header.as_str()], vec!["|||$"; 5_000]].concat();
    refuses(&redis, "", workbook(&[("S", &rows)]), &["256 MiB", "CSV"]);
}

#[test]
fn a_negative_duration_keeps_its_sign() {
    let file = workbook(&[("S", &[&format!("{HEADER}|'late"), "'A|'L|1|-0.125@6"])]);
    assert_eq!(
        records(&Redis::plain(), "--keep late", file),
        [record("A", "L", r#"1,"late":"-03:00:00""#)]
    );
}
