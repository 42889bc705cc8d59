//! Records come out of the API as they went into the file, from Redis and from the embedded store.

use std::collections::BTreeMap;

use harness::{Folder, Redis, Run, Server, curl, everyhop};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use serde_json::{Value, json};

/// Quantity in hundredths and one more field, by SKU and location.
type Records = BTreeMap<(String, String), (i32, Value)>;

const TEXT: &str = r#"(?s)([,;\t"\\\r\n\x00{}\[\]:&=+% a-c0-2]|.){0,12}"#;

#[test]
fn arbitrary_json_records_round_trip() {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        TEXT.prop_map(Value::from),
    ];
    let value = leaf.prop_recursive(4, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(TEXT, inner, 0..3).prop_map(|members| json!(members)),
        ]
    });
    let name = TEXT.prop_filter("not blank", |name| !name.trim().is_empty());
    round_trip(name.boxed(), value.boxed(), |records, style| {
        let items: Vec<Value> = records.iter().map(full).collect();
        match style {
            0 => items.iter().map(|item| format!("{item}\n")).collect(),
            1 => json!(items).to_string(),
            _ => format!("{:#}", json!({ "results": items })),
        }
    });
}

#[test]
fn arbitrary_table_rows_round_trip() {
    let name = TEXT.prop_map(|name| name.replace(['\0', '\'', '='], "").trim().to_owned());
    let name = name.prop_filter("not blank", |name| !name.is_empty());
    round_trip(
        name.boxed(),
        TEXT.prop_map(Value::from).boxed(),
        |records, style| {
            let (separator, end, mark) =
                [(",", "\n", "."), (";", "\r\n", ","), ("\t", "\r", ".")][style];
            let row = |cells: [&str; 4]| {
                let cells = cells.map(|cell| {
                    match cell.contains([',', ';', '\t', '"', '\r', '\n'])
                        || cell.starts_with('\u{feff}')
                    {
                        true => format!("\"{}\"", cell.replace('"', "\"\"")),
                        false => cell.to_owned(),
                    }
                });
                cells.join(separator) + end
            };
            let rows = records.iter().map(|((sku, location), (hundredths, note))| {
                let quantity = format!("{:.4}", f64::from(*hundredths) / 100.0).replace('.', mark);
                row([sku, location, &quantity, note.as_str().unwrap()])
            });
            row(["sku", "location", "quantity", "note"]) + &rows.collect::<String>()
        },
    );
}

fn round_trip(
    name: BoxedStrategy<String>,
    note: BoxedStrategy<Value>,
    write: fn(&Records, usize) -> String,
) {
    let redis = Redis::plain();
    let folder = Folder::new();
    let from_redis = backend(&redis.flags());
    let records = btree_map((name.clone(), name), (-300..100_000, note), 1..60);
    let mut runner = TestRunner::new(Config {
        max_shrink_iters: 200,
        ..seed::proptest(24)
    });
    let outcome = runner.run(&(records, 0..3usize), |(records, style)| {
        let file = folder.write("stock", write(&records, style));
        everyhop(&format!(
            "ingest {file} --replace --yes --keep note --quotes csv {}",
            redis.flags()
        ))
        .run()
        .success();
        let embedded = backend(&format!("--inventory {file} --keep note --quotes csv"));
        for server in [&from_redis, &embedded] {
            let expected: Vec<Value> = records.iter().map(full).collect();
            prop_assert_eq!(fetch(server, &folder, &records, "full"), expected);
            let expected: Vec<Value> = records.iter().map(availability).collect();
            prop_assert_eq!(fetch(server, &folder, &records, "availability"), expected);
        }
        Ok(())
    });
    outcome.unwrap();
}

fn full(((sku, location), (hundredths, note)): (&(String, String), &(i32, Value))) -> Value {
    let quantity = match hundredths % 100 {
        0 => json!(hundredths / 100),
        _ => json!(f64::from(*hundredths) / 100.0),
    };
    json!({"sku": sku, "location": location, "quantity": quantity, "note": note})
}

fn availability(((sku, location), (hundredths, _)): (&(String, String), &(i32, Value))) -> Value {
    json!({"sku": sku, "location": location, "in_stock": *hundredths > 0})
}

fn backend(store: &str) -> Server {
    let server = Server::start(&format!(
        "backend --listen 127.0.0.1:0 --allow-plaintext {store}"
    ));
    server.wait_until_ready();
    server
}

/// What the API has for the SKUs of `records`, ordered as they are.
fn fetch(server: &Server, folder: &Folder, records: &Records, view: &str) -> Vec<Value> {
    let escape = |sku: &str| -> String { sku.bytes().map(|byte| format!("%{byte:02X}")).collect() };
    let skus: String = records
        .keys()
        .map(|(sku, _)| format!("&sku={}", escape(sku)))
        .collect();
    let form = folder.write("form", format!("view={view}{skus}"));
    let answer = curl(&format!(
        "--data-binary @{form} http://{}/v1/inventory",
        server.addr()
    ))
    .json();
    let mut found = answer.as_array().unwrap().clone();
    found.sort_by_key(|record| {
        ["sku", "location"].map(|key| record[key].as_str().map(String::from))
    });
    found
}
