//! Which columns are published, and stores that version 0.1.0 wrote.

use harness::{Folder, Redis, Run, Server, curl, everyhop, wait_until};

use crate::store::{changes, ingest, record, stored, summary};

const FILE: &str = "sku,location,quantity,Price,Cost\nA,L,7,19.90,4.10\n";

fn backend(store: &str) -> Server {
    let line = format!("backend --listen 127.0.0.1:0 --allow-plaintext {store}");
    let server = Server::start(&line);
    server.wait_until_ready();
    server
}

fn answer(backend: &Server) -> String {
    curl(&format!("http://{}/v1/inventory?skus=A", backend.addr())).success()
}

/// The commands of 0.1.0, for `sku,location,quantity,price,status` with `--in-stock-column status`.
fn write_as_0_1_0(redis: &Redis) {
    for (sku, status, in_stock) in [("A", 1, true), ("B", 0, false)] {
        let full = record(
            sku,
            "L",
            format!(r#"7,"price":"19.90","status":"{status}""#),
        );
        let availability = format!(r#"{{"sku":"{sku}","location":"L","in_stock":{in_stock}}}"#);
        redis.query::<()>(&["HSET", &format!("{{sku:{sku}}}:full"), "L", &full]);
        redis.query::<()>(&[
            "HSET",
            &format!("{{sku:{sku}}}:availability"),
            "L",
            &availability,
        ]);
    }
}

#[test]
fn only_named_columns_are_published_and_the_rest_are_listed() {
    let redis = Redis::plain();
    let printed = ingest(&redis, "", FILE).success();
    assert!(
        printed.contains(r#"--keep does not name them: "Price", "Cost""#),
        "{printed}"
    );
    assert_eq!(stored(&redis, "full"), [record("A", "L", 7)]);
    assert_eq!(
        summary(&redis, "--keep price", FILE)["left_out"],
        serde_json::json!(["Cost"])
    );
    assert_eq!(
        stored(&redis, "full"),
        [record("A", "L", r#"7,"price":"19.90""#)]
    );

    let folder = Folder::new();
    let embedded = backend(&format!("--inventory {}", folder.write("stock.csv", FILE)));
    assert!(embedded.wait_for_line("--keep").contains("Cost"));
    assert_eq!(
        answer(&embedded).trim(),
        format!("[{}]", record("A", "L", 7))
    );
}

#[test]
fn an_old_command_line_cannot_drop_a_stored_member() {
    let redis = Redis::plain();
    write_as_0_1_0(&redis);
    let before = stored(&redis, "full");
    let file = [
        record("NEW", "L", 1),
        record("A", "L", r#"8,"price":"19.90""#),
    ]
    .join("\n")
        + "\n";
    for flags in ["", "--yes", "--replace --yes", "--dry-run", "--follow"] {
        let message = ingest(&redis, flags, &file).failure(1);
        assert!(message.contains(r#"--keep "price,status""#), "{message}");
        assert_eq!(stored(&redis, "full"), before);
    }
    ingest(&redis, "--keep ''", &file).success();
    assert_eq!(stored(&redis, "full")[0], record("A", "L", 8));
}

#[test]
fn a_feed_warns_of_a_kept_key_that_its_lines_lack() {
    let redis = Redis::plain();
    for (keep, warns) in [("prize", true), ("price", false)] {
        let line = record("A", "L", r#"1,"price":2"#);
        let output = ingest(&redis, &format!("--follow --keep {keep}"), line).exits_with(0);
        assert_eq!(output.stderr.contains("check --keep"), warns, "{output:?}");
    }
}

#[test]
fn a_misspelled_key_stops_a_feed_before_it_drops_a_member() {
    let redis = Redis::plain();
    let line = record("A", "L", r#"1,"price":2,"title":"T""#);
    let priced = [record("A", "L", r#"1,"price":2"#)];
    for (deliberate, members) in [("title", r#"1,"title":"T""#), ("note --keep ''", "1")] {
        ingest(&redis, "--keep price", &line).success();
        let message = ingest(&redis, "--follow --keep prize", &line).failure(1);
        assert!(message.contains(r#"the member "price""#), "{message}");
        ingest(&redis, "--follow --keep price,note", &line).exits_with(0);
        assert_eq!(stored(&redis, "full"), priced);
        ingest(&redis, &format!("--follow --keep {deliberate}"), &line).exits_with(0);
        assert_eq!(stored(&redis, "full"), [record("A", "L", members)]);
    }
}

#[test]
fn a_store_of_0_1_0_is_served_exported_and_updated_in_place() {
    let redis = Redis::plain();
    write_as_0_1_0(&redis);
    let backend = backend(&redis.flags());
    let before = stored(&redis, "full");
    assert_eq!(answer(&backend).trim(), format!("[{}]", before[0]));

    // Only `availability` knew that B was marked out of stock.
    let export = everyhop(&format!("export {}", redis.flags()))
        .run()
        .success();
    assert!(
        export.contains(r#""quantity":7,"in_stock":false,"price""#),
        "{export}"
    );

    let file = "sku,location,quantity,price,status,v\nA,L,7,19.90,1,1\nB,L,9,19.90,1,1\n";
    let flags = "--replace --keep price,status --in-stock-column status --version-column v";
    assert_eq!(changes(&summary(&redis, flags, file)), [0, 1, 0, 1]);
    ingest(&redis, "--follow --keep price", record("A", "L", 3)).success();
    wait_until("the update", || answer(&backend).contains(":3}"));

    ingest(&redis, "--keep '*' --replace", export).success();
    assert_eq!(stored(&redis, "full")[0], before[0]);
    assert!(stored(&redis, "availability")[1].ends_with("false}"));
}

#[test]
fn the_backend_reports_the_age_of_the_data_and_the_number_of_keys() {
    let redis = Redis::plain();
    ingest(&redis, "", FILE).success();
    let written: u64 = redis.query(&["HGET", "{sku:}:state", "written"]);
    redis.query::<()>(&[
        "HSET",
        "{sku:}:state",
        "written",
        &(written - 1_000).to_string(),
    ]);
    let folder = Folder::new();
    let file = folder.write("stock.csv", FILE);
    for (store, ages) in [
        (redis.flags(), 1_000.0..1_100.0),
        (format!("--inventory {file}"), 0.0..100.0),
    ] {
        let backend = backend(&store);
        backend.wait_for_metric("everyhop_backend_store_keys", 2);
        let age = backend
            .metrics()
            .values("everyhop_backend_data_age_seconds");
        assert!(ages.contains(&age[0]), "{age:?}");
    }
}
