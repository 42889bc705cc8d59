//! JSON Lines and JSON arrays.

use std::io::Write;

use harness::Redis;

use crate::store::{ingest, record, records, refuses, start, stored};

#[test]
fn lines_arrays_and_wrappers_give_the_same_records() {
    let redis = Redis::plain();
    let a = r#"{"sku":"007","location":"L","quantity":7.0,"tags":[ {"a b": 1} ]}"#;
    let b = r#"{"Quantity": "2.50", "SKU": 42, "location": 9.0}"#;
    for file in [
        format!("{a}\n{b}\n"),
        format!("\u{feff}\r\n{a}\r\n\r\n{b}"),
        format!("{a}\r{b}\r"),
        format!("\u{feff}{a}\n\u{feff}{b}\n"),
        format!("[{a},{b}]"),
        format!("[{a}]\n[{b}]\n"),
        format!("{{\"total\":2,\"items\":[{a},{b}]}}"),
        format!(r#"{{"errors":[],"items":[{a},{b}]}} {{"errors":[],"items":[]}}"#),
        format!("{{\n\"items\": [\n{a},\n{b}\n]\n}}\n"),
        format!("{a}\n{b}").replace(',', ",\n  "),
    ] {
        assert_eq!(
            records(&redis, "--keep tags", &file),
            [
                r#"{"sku":"007","location":"L","quantity":7,"tags":[{"a b":1}]}"#.to_owned(),
                record("42", "9", 2.5)
            ],
            "{file}"
        );
    }
}

#[test]
fn other_values_stay_as_they_were_typed() {
    let redis = Redis::plain();
    let line = r#"{"sku":"A","location":"L","quantity":1,"Price":19.90,"id":123456789012345678901,"on":true,"note":null,"text":"a \" b"}"#;
    assert_eq!(records(&redis, "--keep '*'", line), [line]);
}

#[test]
fn null_removes_a_record_from_both_views() {
    let redis = Redis::plain();
    ingest(
        &redis,
        "",
        [record("A", "L", 1), record("A", "M", 2)].join("\n"),
    )
    .success();
    ingest(&redis, "", record("A", "L", "null")).success();
    assert_eq!(stored(&redis, "full"), [record("A", "M", 2)]);
    assert_eq!(stored(&redis, "availability").len(), 1);
}

#[test]
fn keep_takes_a_key_that_only_some_records_have() {
    let redis = Redis::plain();
    let file = [
        record("A", "L", r#"1,"cost":2"#),
        record("B", "L", r#"1,"size":"XL""#),
    ]
    .join("\n");
    assert_eq!(
        records(&redis, "--keep size", &file),
        [record("A", "L", 1), record("B", "L", r#"1,"size":"XL""#)]
    );
    refuses(&redis, "--keep colour", file, &["\"colour\"", "--keep"]);
}

#[test]
fn bad_json_is_named_and_nothing_is_written() {
    let redis = Redis::plain();
    let good = record("A", "L", 1);
    let with = |field: String| format!("{good}\n{}", record("B", "L", format!("1,{field}")));
    let nested = |depth| with(format!("\"x\":{}{}", "[".repeat(depth), "]".repeat(depth)));
    assert_eq!(records(&redis, "--keep '*'", nested(32)).len(), 2);
    for (file, words) in [
        (nested(33), &["line 2, column \"x\"", "32 levels"][..]),
        (nested(200_000), &["32 levels"]),
        (
            with(format!("\"x\":\"{}\"", "y".repeat(3 << 20))),
            &["line 2", "1 MiB"],
        ),
        (
            with(r#""x":"\ud800""#.into()),
            &["line 2, column \"x\"", "not valid text"],
        ),
        (with(r#""x":1,"x":2"#.into()), &["line 2", "two columns"]),
        (
            format!("{good}\n{{\"sku\":"),
            &["line 2", "not a JSON object"],
        ),
        (
            format!("{good}\n{{\"sku\":1,\"location\":2}}"),
            &["line 2", "--quantity-column"],
        ),
        (
            format!("{good}\n{}", record("B", "L", true)),
            &["line 2", "not a quantity"],
        ),
        (
            format!("[{good},\n7]"),
            &["line 2 (item 2)", "not a JSON object"],
        ),
        (
            format!("[{good},{}]", record("A", "L", 2)),
            &["(item 1)", "(item 2)"],
        ),
        (format!("[{good},"), &["not valid JSON", "line 1"]),
        (
            format!("{{\"a\":[{good}],\"b\":[{good}]}}"),
            &["\"a\" and \"b\"", "--records"],
        ),
        (format!("// stock\n{good}"), &["before the JSON"]),
    ] {
        refuses(&redis, "--keep '*'", file, words);
    }
}

#[test]
fn a_line_that_never_ends_is_refused_at_once() {
    for opening in [
        "{\"sku\":\"",
        "[{\"a\":[1",
        &format!("{}\n{{\"sku\":\"", record("A", "L", 1)),
    ] {
        let (mut process, mut input) = start("--dry-run");
        input.write_all(opening.as_bytes()).unwrap();
        let blocks = std::iter::repeat_n(",1".repeat(1 << 16), 128);
        assert!(
            blocks
                .map(|block| input.write_all(block.as_bytes()))
                .any(|sent| sent.is_err())
        );
        let message = process.finish().failure(1);
        assert!(message.contains("1 MiB"), "{message}");
    }
}

#[test]
fn paths_name_nested_members_and_the_array_of_records() {
    let redis = Redis::plain();
    let node =
        r#"{"node":{"variant":{"sku":"A","cost":4},"at":[{"code":"L"}],"n.free":3,"price":2.50}}"#;
    let columns = "--sku-column node.variant.sku --location-column node.at.0.code \
                   --quantity-column node.n.free --keep node.price";
    let expected = [record("A", "L", r#"3,"node.price":2.50"#)];
    for file in [
        node.to_owned(),
        format!("[{node}]"),
        format!(r#"{{"edges":[{node}]}}"#),
    ] {
        assert_eq!(records(&redis, columns, file), expected);
    }
    let page = format!(r#"{{"errors":[{{}}],"data":{{"stocks":{{"edges":[{node}]}}}}}}"#);
    for mode in ["", "--follow"] {
        let flags = format!("{columns} --records data.stocks.edges {mode}");
        assert_eq!(records(&redis, &flags, &page), expected);
    }
    refuses(
        &redis,
        &format!("{columns} --records data.edges"),
        &page,
        &["\"data.edges\"", "--records"],
    );
    refuses(&redis, "", node, &["a.b", "--records"]);

    let both = r#"{"sku":"A","location":"L","a.b":1,"a":{"b":2}}"#;
    assert_eq!(
        records(&redis, "--quantity-column a.b", both),
        [record("A", "L", 1)]
    );
}

#[test]
fn only_a_removal_may_lack_the_in_stock_key() {
    let redis = Redis::plain();
    let flags = "--in-stock-column active";
    refuses(
        &redis,
        flags,
        record("A", "L", 1),
        &["line 1", "--in-stock-column"],
    );
    assert_eq!(
        records(&redis, flags, record("A", "L", r#"1,"active":true"#)).len(),
        1
    );
    ingest(&redis, flags, record("A", "L", "null")).success();
    assert!(stored(&redis, "full").is_empty());
}
