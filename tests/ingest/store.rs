//! Running `ingest`, and looking at what it left in Redis.

use std::collections::BTreeMap;
use std::process::ChildStdin;

use harness::{Output, Process, Redis, Run, everyhop, wait_until};
use serde_json::Value;

/// Pipes `file` into `ingest`.
pub fn ingest(redis: &Redis, flags: &str, file: impl AsRef<[u8]>) -> Output {
    everyhop(&format!("ingest - {} {flags}", redis.flags())).run_with(file)
}

/// Starts `ingest` on standard input, which stays open.
pub fn start(flags: &str) -> (Process, ChildStdin) {
    let mut process = everyhop(&format!("ingest - --json {flags}")).start();
    let input = process.take_stdin();
    (process, input)
}

#[track_caller]
pub fn wait_for_store(redis: &Redis, records: &[String]) {
    wait_until("the update", || stored(redis, "full") == records);
}

/// How many keys the two views have.
pub fn view_keys(redis: &Redis) -> usize {
    let count = |view| redis.query::<Vec<String>>(&["KEYS", &format!("{{sku:*}}:{view}")]);
    count("full").len() + count("availability").len()
}

/// The summary of a run that succeeds.
#[track_caller]
pub fn summary(redis: &Redis, flags: &str, file: impl AsRef<[u8]>) -> Value {
    ingest(redis, &format!("--json {flags}"), file).json()
}

/// Records added, changed, removed and unchanged.
pub fn changes(summary: &Value) -> [u64; 4] {
    ["added", "changed", "removed", "unchanged"].map(|name| summary[name].as_u64().unwrap())
}

/// Every record of a view, ordered by key and location.
pub fn stored(redis: &Redis, view: &str) -> Vec<String> {
    let mut keys: Vec<String> = redis.query(&["KEYS", &format!("{{sku:*}}:{view}")]);
    keys.sort();
    let mut reads = redis::pipe();
    keys.iter().for_each(|key| _ = reads.hgetall(key));
    let hashes: Vec<BTreeMap<String, String>> = match keys.is_empty() {
        true => Vec::new(),
        false => reads.query(&mut redis.connection()).unwrap(),
    };
    hashes.into_iter().flat_map(BTreeMap::into_values).collect()
}

/// The full view of `file` alone.
#[track_caller]
pub fn records(redis: &Redis, flags: &str, file: impl AsRef<[u8]>) -> Vec<String> {
    redis.query::<()>(&["FLUSHALL"]);
    ingest(redis, flags, file).success();
    stored(redis, "full")
}

/// Checks that `file` is refused with a message that has all of `words`, and writes nothing.
#[track_caller]
pub fn refuses(redis: &Redis, flags: &str, file: impl AsRef<[u8]>, words: &[&str]) {
    redis.query::<()>(&["FLUSHALL"]);
    let message = ingest(redis, flags, file).failure(1);
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
    assert_eq!(redis.query::<u64>(&["DBSIZE"]), 0);
}

/// A record with no other fields.
pub fn record(sku: &str, location: &str, quantity: impl std::fmt::Display) -> String {
    format!(r#"{{"sku":"{sku}","location":"{location}","quantity":{quantity}}}"#)
}

/// A CSV file of `skus` SKUs at two locations.
pub fn generated(skus: usize, quantity: i32) -> String {
    let rows = (0..skus).map(|sku| format!("S{sku},east,{quantity}\nS{sku},west,{quantity}\n"));
    format!("sku,location,quantity\n{}", rows.collect::<String>())
}
