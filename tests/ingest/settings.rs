//! Settings from a file and the environment, and a feed's admin endpoint.

use std::io::Write;

use harness::{Folder, Metrics, Redis, Run, everyhop, http_get, wait_for};

use crate::store::{record, start, stored};

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let redis = Redis::plain();
    let folder = Folder::new();
    let settings = format!(
        "redis = \"{}\"\nlocation = \"file\"\nkeep = [\"price\"]\n",
        redis.url()
    );
    let config = folder.write("ingest.toml", settings);
    let load = |flags| everyhop(&format!("ingest - --config {config} {flags}"));
    let file = "sku,quantity,price\nA,1,2\n";
    load("").run_with(file).success();
    for flags in ["", "--location flag"] {
        let shared = [
            ("EVERYHOP_LOCATION", "env"),
            ("EVERYHOP_ADMIN", "127.0.0.1:1"),
        ];
        load(flags).envs(shared).run_with(file).success();
    }
    let expected = ["env", "file", "flag"].map(|at| record("A", at, r#"1,"price":"2""#));
    assert_eq!(stored(&redis, "full"), expected);
    let export = everyhop("export").env("EVERYHOP_REDIS", redis.url()).run();
    assert_eq!(export.success().lines().count(), 3);

    folder.write("ingest.toml", "sku_colum = \"id\"");
    let message = load("--dry-run").run_with(file).failure(2);
    assert!(message.contains("\"sku-column\""), "{message}");
}

#[test]
fn a_feed_reports_its_lines_errors_and_last_write() {
    let redis = Redis::plain();
    let (process, mut feed) = start(&format!("--follow --admin 127.0.0.1:0 {}", redis.flags()));
    let line: serde_json::Value =
        serde_json::from_str(&process.wait_for_line("listening")).unwrap();
    let admin = line["address"].as_str().unwrap().parse().unwrap();
    writeln!(
        feed,
        "{}\noops\n{}",
        record("A", "L", 1),
        record("B", "L", 1)
    )
    .unwrap();
    let metrics = wait_for("three lines", || {
        let metrics = Metrics(http_get(admin, "/metrics").1);
        (metrics.sum("everyhop_ingest_lines_total") == 3.0).then_some(metrics)
    });
    assert_eq!(
        metrics.sum(r#"everyhop_ingest_errors_total{kind="bad_line"}"#),
        1.0
    );
    assert_eq!(
        metrics.sum(r#"everyhop_ingest_records_total{result="added"}"#),
        2.0
    );
    let written = metrics.sum("everyhop_ingest_last_write_timestamp_seconds");
    assert!(written + 1.0 >= metrics.sum("process_start_time_seconds"));
    for name in metrics.names().filter(|name| name.contains("ingest")) {
        assert!(
            include_str!("../../docs/metrics.md").contains(name),
            "{name}"
        );
    }
    let alerts = include_str!("../../deploy/monitoring/alerts.yml").split([' ', '(', '{']);
    for name in alerts.filter(|word| word.starts_with("everyhop_ingest_")) {
        assert!(metrics.names().any(|it| it == name), "{name}");
    }
    assert_eq!(http_get(admin, "/readyz").0, 200);
    assert!(
        http_get(admin, "/hops")
            .1
            .contains(&redis.addr().to_string())
    );

    let exposed = format!("ingest - --follow --admin 0.0.0.0:0 {}", redis.flags());
    assert!(everyhop(&exposed).run().failure(2).contains("--admin-cert"));
}
