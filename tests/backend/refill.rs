//! Entries that outlive their first second: their refill shows what Redis never invalidates.

use std::slice::from_ref;
use std::time::Instant;

use harness::{Cluster, Redirected, Redis, wait_until};

use crate::cache::{let_a_second_pass, start_with_documented_acl};
use crate::fixture::{Backend, calls, key, numbers, record};

const SKUS: usize = 40;

/// Each SKU gets two records. The tests change only the second.
fn stock_pairs(mut run: impl FnMut(&[&str]), quantity: u64) {
    for sku in (0..SKUS).map(|sku| sku.to_string()) {
        let first = record(&sku, "K", 0);
        let second = record(&sku, "L", quantity);
        run(&["HSET", &key(&sku), "K", &first, "L", &second]);
    }
}

fn stocked() -> Redis {
    let redis = Redis::plain();
    stock_pairs(|command| redis.query(command), 1);
    redis
}

fn url() -> String {
    format!("/v1/inventory?skus={}", numbers(SKUS))
}

fn total(backend: &Backend) -> u64 {
    let records = backend.get(&url()).records();
    records
        .iter()
        .map(|record| record["quantity"].as_u64().unwrap())
        .sum()
}

/// Reads until the SKUs have been filled and then refilled, and come from the cache again.
fn read_until_refilled(backend: &Backend, nodes: &[Redis]) {
    let fills = || nodes.iter().map(|node| calls(node, "hgetall")).sum::<u64>();
    let before = fills();
    wait_until("refills", || {
        let hits = backend.count("cache_hits_total");
        assert_eq!(total(backend), SKUS as u64);
        fills() > before + SKUS as u64 && backend.count("cache_hits_total") > hits
    });
}

#[test]
fn hot_skus_are_refilled_once_a_second_and_writes_to_them_still_show() {
    let redis = stocked();
    let backend = start_with_documented_acl(&redis);
    let started_at = Instant::now();
    read_until_refilled(&backend, from_ref(&redis));
    let seconds = started_at.elapsed().as_secs();
    assert!(calls(&redis, "hgetall") <= (seconds + 1) * SKUS as u64);
    assert_eq!(redis.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);

    stock_pairs(|command| redis.query(command), 2);
    assert_eq!(total(&backend), 2 * SKUS as u64);
}

#[test]
fn a_cluster_refills_too() {
    let cluster = Cluster::plain();
    let mut redis = Redirected::to(&cluster.nodes);
    stock_pairs(|command| redis.query(command), 1);
    let backend = Backend::start(&cluster.nodes[0].flags());
    read_until_refilled(&backend, &cluster.nodes);
    stock_pairs(|command| redis.query(command), 2);
    assert_eq!(total(&backend), 2 * SKUS as u64);
}

#[test]
fn a_swap_with_a_database_that_differs_in_one_record_shows_within_a_second() {
    let redis = Redis::plain();
    stock_pairs(|command| redis.query(command), 2);
    redis.query::<()>(&["SWAPDB", "0", "1"]);
    stock_pairs(|command| redis.query(command), 1);
    let backend = Backend::start(&redis.flags());
    read_until_refilled(&backend, from_ref(&redis));
    redis.query::<()>(&["SWAPDB", "0", "1"]);
    let_a_second_pass();
    assert_eq!(total(&backend), 2 * SKUS as u64);

    redis.query::<()>(&["SWAPDB", "0", "1"]);
    let_a_second_pass();
    read_until_refilled(&backend, from_ref(&redis));
}

#[test]
fn losing_the_right_to_some_keys_or_to_a_command_shows_within_a_second() {
    for narrowing in [["resetkeys", "~{sku:?}*"], ["-hvals", "-hgetall"]] {
        let redis = stocked();
        let backend = start_with_documented_acl(&redis);
        read_until_refilled(&backend, from_ref(&redis));
        redis.query::<()>(&[&["ACL", "SETUSER", "backend"][..], &narrowing].concat());
        let_a_second_pass();
        backend.get(&url()).problem(502);
    }
}

#[test]
fn a_field_that_goes_without_an_invalidation_shows_within_a_second() {
    let redis = Redis::builder().args("--enable-debug-command yes").start();
    stock_pairs(|command| redis.query(command), 1);
    if !has_field_expiry(&redis) {
        // Before Redis 7.4, only a swap with a copy that lacks the field can do that.
        redis.query::<()>(&["HDEL", &key("20"), "L"]);
        redis.query::<()>(&["SWAPDB", "0", "1"]);
        stock_pairs(|command| redis.query(command), 1);
    }
    let backend = Backend::start(&redis.flags());
    read_until_refilled(&backend, from_ref(&redis));
    let count = || backend.get(&url()).records().len();
    if has_field_expiry(&redis) {
        redis.query::<()>(&["DEBUG", "SET-ACTIVE-EXPIRE", "0"]);
        redis.query::<()>(&["HEXPIRE", &key("20"), "3", "FIELDS", "1", "L"]);
        for _ in 0..3 {
            count();
            let_a_second_pass();
        }
    } else {
        redis.query::<()>(&["SWAPDB", "0", "1"]);
    }
    count();
    let_a_second_pass();
    assert_eq!(count(), 2 * SKUS - 1);
}

fn has_field_expiry(redis: &Redis) -> bool {
    redis.query::<Vec<redis::Value>>(&["COMMAND", "INFO", "HEXPIRE"]) != [redis::Value::Nil]
}
