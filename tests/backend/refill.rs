//! Entries that outlive their first second: what that spares Redis, and what must still show.

use harness::{Cluster, Redirected, Redis, wait_until};

use crate::cache::{has_field_expiry, let_a_second_pass, start_with_documented_acl};
use crate::fixture::{Backend, calls, info, key, numbers, record};

const SKUS: usize = 40;

/// Each SKU gets two records. A renewal reads the first, so the tests change only the second.
fn stock_pairs(mut run: impl FnMut(&[&str]), quantity: u64) {
    for sku in (0..SKUS).map(|sku| sku.to_string()) {
        let (first, second) = (record(&sku, "K", 0), record(&sku, "L", quantity));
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

fn read_until_renewed(backend: &Backend) {
    let before = backend.count("cache_renewals_total");
    wait_until("renewals", || {
        assert_eq!(total(backend), SKUS as u64);
        backend.count("cache_renewals_total") > before + SKUS as u64 / 2
    });
}

#[test]
fn hot_skus_are_not_read_whole_again_and_writes_to_them_still_show() {
    let redis = stocked();
    let backend = start_with_documented_acl(&redis);
    read_until_renewed(&backend);
    let whole_reads = || calls(&redis, "hgetall") + calls(&redis, "hvals");
    let before = whole_reads();
    read_until_renewed(&backend);
    assert!(whole_reads() - before < SKUS as u64 / 2);
    assert_eq!(redis.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);

    stock_pairs(|command| redis.query(command), 2);
    assert_eq!(total(&backend), 2 * SKUS as u64);
}

#[test]
fn a_cluster_renews_too() {
    let cluster = Cluster::plain();
    let mut redis = Redirected::to(&cluster.nodes);
    stock_pairs(|command| redis.query(command), 1);
    let backend = Backend::start(&cluster.nodes[0].flags());
    read_until_renewed(&backend);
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
    read_until_renewed(&backend);
    redis.query::<()>(&["SWAPDB", "0", "1"]);
    let_a_second_pass();
    assert_eq!(total(&backend), 2 * SKUS as u64);

    redis.query::<()>(&["SWAPDB", "0", "1"]);
    let_a_second_pass();
    read_until_renewed(&backend);
}

#[test]
fn losing_the_right_to_some_keys_or_to_a_command_shows_within_a_second() {
    for narrowing in [["resetkeys", "~{sku:?}*"], ["-hvals", "-hgetall"]] {
        let redis = stocked();
        let backend = start_with_documented_acl(&redis);
        read_until_renewed(&backend);
        redis.query::<()>(&[&["ACL", "SETUSER", "backend"][..], &narrowing].concat());
        let_a_second_pass();
        backend.get(&url()).problem(502);
    }
}

#[test]
fn a_field_that_expires_in_silence_shows_within_a_second() {
    // Unlike a listpack, a hash table keeps its order when a field gets a TTL.
    let redis = Redis::builder()
        .args("--enable-debug-command yes --hash-max-listpack-entries 0")
        .start();
    stock_pairs(|command| redis.query(command), 1);
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    let backend = Backend::start(&redis.flags());
    read_until_renewed(&backend);
    if !has_field_expiry(&redis) {
        // None can, and the backend does not ask again for each SKU.
        let errors = info(&redis, "errorstat_ERR").unwrap();
        return assert!(errors["count=".len()..].parse::<usize>().unwrap() < SKUS / 2);
    }
    let count = || backend.get(&url()).records().len();
    let last = redis.query::<Vec<String>>(&["HKEYS", &key("20")]).remove(1);
    redis.query::<()>(&["DEBUG", "SET-ACTIVE-EXPIRE", "0"]);
    redis.query::<()>(&["HEXPIRE", &key("20"), "3", "FIELDS", "1", &last]);
    for _ in 0..4 {
        count();
        let_a_second_pass();
    }
    assert_eq!(count(), 2 * SKUS - 1);
}

#[test]
fn where_a_command_of_renewals_is_refused_entries_are_refilled_and_it_says_so_once() {
    for refused in ["-watch", "-client|info"] {
        let redis = stocked();
        redis.query::<()>(&["ACL", "SETUSER", "default", refused]);
        let backend = Backend::start(&redis.flags());
        wait_until("a third fill", || {
            assert_eq!(total(&backend), SKUS as u64);
            calls(&redis, "hgetall") >= 3 * SKUS as u64
        });
        assert_eq!(backend.wait_for_logs("what renewals need", 1).len(), 1);
        assert_eq!(backend.complaints(), Vec::<serde_json::Value>::new());
    }
}
