//! What a load does to a store that is in use.

use std::collections::HashMap;
use std::thread;

use harness::{Folder, Pki, Redis, Run, everyhop, wait_until};

use crate::store::{changes, generated, ingest, record, stored, summary};

const BEFORE: &str = "sku,location,quantity\nA,L,1\nA,M,2\nB,L,3\nC,L,4\n";
const AFTER: &str = "sku,location,quantity\nA,L,1\nB,L,0\nD,L,5\n";

fn writes(redis: &Redis) -> String {
    let info: redis::InfoDict = redis.query(&["INFO", "persistence"]);
    info.get("rdb_changes_since_last_save").unwrap()
}

#[test]
fn the_default_adds_and_updates() {
    let redis = Redis::plain();
    assert_eq!(changes(&summary(&redis, "", BEFORE)), [4, 0, 0, 0]);
    assert_eq!(changes(&summary(&redis, "", AFTER)), [1, 1, 0, 1]);
    assert_eq!(stored(&redis, "full").len(), 5);
}

#[test]
fn replace_makes_the_store_match_and_leaves_other_keys() {
    let redis = Redis::plain();
    ingest(&redis, "", BEFORE).success();
    redis.query::<()>(&["MSET", "session:1", "x", "{sku:Z}:full", "not a hash"]);
    redis.query::<()>(&["HSET", "{sku:C}:reviews", "1", "good"]);
    redis.query::<()>(&["HSET", "{sku:A}:availability", "stray", "{}"]);

    assert_eq!(changes(&summary(&redis, "--replace", AFTER)), [1, 1, 3, 1]);
    assert_eq!(
        redis.query::<u8>(&["DEL", "session:1", "{sku:Z}:full", "{sku:C}:reviews"]),
        3
    );
    assert_eq!(
        stored(&redis, "full"),
        [
            record("A", "L", 1),
            record("B", "L", 0),
            record("D", "L", 5)
        ]
    );
    assert_eq!(stored(&redis, "availability").len(), 3);
}

#[test]
fn removing_more_than_half_of_the_skus_needs_yes() {
    let redis = Redis::plain();
    ingest(&redis, "", generated(10, 1)).success();
    let before = writes(&redis);
    let refusal = ingest(&redis, "--replace", generated(4, 2)).failure(1);
    assert!(
        refusal.contains("6 of the 10 SKUs") && refusal.contains("--yes"),
        "{refusal}"
    );
    ingest(
        &redis,
        "--replace",
        generated(10, 7).replace(",7", ",not stocked"),
    )
    .failure(1);
    assert_eq!(
        summary(&redis, "--replace --dry-run", generated(4, 2))["needs_yes"],
        true
    );
    assert_eq!(writes(&redis), before);

    assert_eq!(
        changes(&summary(&redis, "--replace", generated(5, 1))),
        [0, 0, 10, 10]
    );
    assert_eq!(
        changes(&summary(&redis, "--replace --yes", generated(0, 1))),
        [0, 0, 10, 0]
    );
}

#[test]
fn a_dry_run_says_what_the_real_one_does() {
    let redis = Redis::plain();
    ingest(&redis, "", BEFORE).success();
    let before = writes(&redis);
    let foreseen = changes(&summary(&redis, "--replace --dry-run", AFTER));
    assert_eq!(writes(&redis), before);
    assert_eq!(foreseen, changes(&summary(&redis, "--replace", AFTER)));

    let alone = everyhop("ingest - --dry-run").run_with(AFTER).success();
    assert!(alone.contains("Read 3 records of 3 SKUs"), "{alone}");
}

#[test]
fn what_has_not_changed_is_not_rewritten() {
    let redis = Redis::plain();
    let file = generated(3_000, 1);
    ingest(&redis, "", &file).success();
    let before = writes(&redis);
    for flags in ["", "--replace"] {
        assert_eq!(changes(&summary(&redis, flags, &file)), [0, 0, 0, 6_000]);
    }
    assert_eq!(writes(&redis), before);

    redis.query::<()>(&["HDEL", "{sku:S7}:availability", "east"]);
    assert_eq!(changes(&summary(&redis, "", &file)), [0, 1, 0, 5_999]);
}

#[test]
fn readers_never_see_a_sku_half_written() {
    let redis = Redis::plain();
    let file = |locations: std::ops::Range<u32>, quantity: u32| {
        let rows = locations.map(|location| format!("A,L{location},{quantity}\n"));
        format!("sku,location,quantity\n{}", rows.collect::<String>())
    };
    let files = [file(0..2_000, 0), file(1_000..3_000, 9)];
    ingest(&redis, "", &files[0]).success();

    let mut reader = redis.connection();
    let flags = redis.flags();
    let loader = thread::spawn(move || {
        for file in files.iter().cycle().skip(1).take(10) {
            everyhop(&format!("ingest - --replace {flags}"))
                .run_with(file)
                .success();
        }
    });
    while !loader.is_finished() {
        let mut both = redis::pipe();
        both.atomic()
            .hgetall("{sku:A}:full")
            .hgetall("{sku:A}:availability");
        let (full, availability): (HashMap<String, String>, HashMap<String, String>) =
            both.query(&mut reader).unwrap();
        assert_eq!((full.len(), availability.len()), (2_000, 2_000));
        let is_first = full.contains_key("L0");
        for (location, json) in full {
            assert_eq!(json.ends_with(":0}"), is_first);
            assert_eq!(availability[&location].ends_with("false}"), is_first);
        }
    }
    loader.join().unwrap();
}

#[test]
fn an_interrupted_load_leaves_whole_skus_and_running_it_again_finishes() {
    let redis = Redis::plain();
    let folder = Folder::new();
    let file = folder.write("stock.csv", generated(30_000, 1));
    let line = format!("ingest {file} --replace --json {}", redis.flags());
    let mut first = everyhop(&line).start();
    wait_until("the first write", || redis.query::<u64>(&["DBSIZE"]) > 0);
    first.kill();

    let [added, changed, _, unchanged] = changes(&everyhop(&line).run().json());
    assert_eq!((added + unchanged, changed), (60_000, 0));
    assert!(unchanged > 0 && unchanged % 2 == 0);
    assert_eq!(redis.query::<u64>(&["DBSIZE"]), 60_000);
}

#[test]
fn a_load_outlasts_a_lost_connection() {
    let redis = Redis::plain();
    let folder = Folder::new();
    let file = folder.write("stock.csv", generated(30_000, 1));
    let mut load = everyhop(&format!("ingest {file} {}", redis.flags())).start();
    wait_until("the first write", || redis.query::<u64>(&["DBSIZE"]) > 0);
    redis.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    load.finish().success();
    assert_eq!(redis.query::<u64>(&["DBSIZE"]), 60_000);
}

#[test]
fn a_key_of_the_wrong_type_fails_its_sku_alone() {
    let redis = Redis::plain();
    redis.query::<()>(&["SET", "{sku:B}:availability", "x"]);
    let message = ingest(&redis, "", BEFORE).failure(1);
    assert!(message.contains("not a hash"), "{message}");
    assert_eq!(stored(&redis, "full").len(), 3);
    assert_eq!(redis.query::<u8>(&["EXISTS", "{sku:B}:full"]), 0);
}

#[test]
fn a_full_redis_is_reported() {
    let redis = Redis::builder().args("--maxmemory 1").start();
    let message = ingest(&redis, "", BEFORE).failure(1);
    assert!(
        message.contains("OOM") && message.contains("running it again"),
        "{message}"
    );
}

#[test]
fn the_documented_permissions_suffice_over_tls() {
    let pki = Pki::new();
    let redis = Redis::tls(&pki);
    let rules =
        "ACL SETUSER loader on >secret ~{sku:* +multi +exec +hset +hdel +hmget +hgetall +scan";
    redis.query::<()>(&rules.split(' ').collect::<Vec<_>>());
    let login = format!(
        "--redis rediss://loader:secret@{} --redis-ca {}",
        redis.addr(),
        pki.ca
    );
    let load = |flags, file: &str| everyhop(&format!("ingest - {login} {flags}")).run_with(file);
    load("", &generated(2_000, 1)).success();
    load("--replace --yes", BEFORE).success();
    assert_eq!(stored(&redis, "full").len(), 4);

    redis.query::<()>(&["ACL", "SETUSER", "loader", "-multi"]);
    let message = load("", AFTER).failure(1);
    assert!(
        message.contains("+multi") && !message.contains("secret"),
        "{message}"
    );
    assert_eq!(stored(&redis, "full").len(), 4);
}

#[test]
fn bad_usage_exits_2() {
    for (flags, word) in [
        ("", "--redis"),
        ("--redis nonsense", "not a Redis URL"),
        ("--follow --replace", "--replace"),
        ("--dry-run --encoding klingon", "windows-1252"),
        ("--dry-run --location-columns '* *'", "one *"),
    ] {
        let message = everyhop(&format!("ingest - {flags}"))
            .run_with("")
            .failure(2);
        assert!(message.contains(word), "{message}");
    }
}

/// `127.1` leads to the test's own Redis, but only the resolver knows that it is loopback.
#[test]
fn plaintext_beyond_loopback_needs_the_flag() {
    let redis = Redis::plain();
    let line = format!("ingest - --redis redis://127.1:{}", redis.addr().port());
    let message = everyhop(&line).run_with("").failure(2);
    assert!(message.contains("--allow-plaintext"), "{message}");

    everyhop(&format!("{line} --allow-plaintext"))
        .run_with(record("A", "L", 1))
        .success();
    assert_eq!(stored(&redis, "full"), [record("A", "L", 1)]);
}
