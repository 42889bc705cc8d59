//! What the fenced cache keeps, and every way in which Redis can change behind it.

use std::thread::sleep;
use std::time::Duration;

use harness::{Redis, wait_until};

use crate::fixture::{Backend, calls, info, key, record, stock, stock_many, stocked};

/// Grants the least that the backend needs, as docs/redis.md gives it.
pub fn grant_documented_acl(redis: &Redis) {
    let lines = include_str!("../../docs/redis.md").lines();
    for line in lines.filter(|line| line.starts_with("ACL SETUSER backend")) {
        redis.query::<()>(&line.split(' ').collect::<Vec<_>>());
    }
}

pub fn start_with_documented_acl(redis: &Redis) -> Backend {
    grant_documented_acl(redis);
    Backend::start(&format!(
        "--redis redis://backend:PASSWORD@{}",
        redis.addr()
    ))
}

fn warm() -> (Redis, Backend) {
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    backend.warm("A");
    (redis, backend)
}

/// What Redis never invalidates shows only after a second, so these tests have to let it pass.
pub fn let_a_second_pass() {
    sleep(Duration::from_secs(1));
}

#[test]
fn hot_skus_spare_redis_most_reads() {
    let redis = Redis::plain();
    let url = format!("/v1/inventory?skus={}", stock_many(&redis, 50, 100));
    let backend = Backend::start(&redis.flags());
    let mut client = backend.connect();
    (0..400).for_each(|_| assert_eq!(client.get(&url).records().len(), 50));
    let reads = calls(&redis, "hvals") + calls(&redis, "hgetall");
    assert!(reads < 400 * 50 / 4, "{reads} reads");
    assert!(backend.count("cache_bytes") > 50 * 100);
}

#[test]
fn every_invalidated_change_shows_in_the_next_answer() {
    let redis = Redis::plain();
    let key = key("A");
    let two = record("A", "L", 2);
    for (change, expected) in [
        (&["HSET", &key, "L", &two][..], Some(2)),
        (
            &[
                "EVAL",
                "redis.call('HSET', KEYS[1], 'L', ARGV[1])",
                "1",
                &key,
                &two,
            ],
            Some(2),
        ),
        (&["HDEL", &key, "L"], None),
        (&["UNLINK", &key], None),
        (&["RENAME", &key, "other"], None),
        (&["MOVE", &key, "1"], None),
        (&["FLUSHDB"], None),
        (&["FLUSHALL", "ASYNC"], None),
    ] {
        // A backend that has found the SKU gone would not cache it again for a while.
        let backend = Backend::start(&redis.flags());
        stock(&redis, "A", 1);
        backend.warm("A");
        redis.query::<()>(change);
        assert_eq!(backend.quantity("A"), expected, "{change:?}");
    }
}

#[test]
fn a_write_while_disconnected_is_not_missed() {
    let (redis, backend) = warm();
    redis.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    stock(&redis, "A", 2);
    assert_eq!(backend.quantity("A"), Some(2));
}

#[test]
fn a_key_with_a_ttl_is_not_kept() {
    let redis = stocked();
    redis.query::<()>(&["EXPIRE", &key("A"), "1000"]);
    let backend = Backend::start(&redis.flags());
    let mut client = backend.connect();
    (0..50).for_each(|_| assert_eq!(client.get("/v1/inventory/A").records().len(), 1));
    assert_eq!(
        (
            backend.count("cache_hits_total"),
            backend.count("cache_bytes")
        ),
        (0, 0)
    );
    assert!(calls(&redis, "hgetall") < 10);
}

#[test]
fn a_swapped_database_shows_within_a_second() {
    let (redis, backend) = warm();
    redis.query::<()>(&["SWAPDB", "0", "1"]);
    let_a_second_pass();
    assert_eq!(backend.quantity("A"), None);
}

#[test]
fn a_narrowed_acl_shows_within_a_second() {
    let redis = stocked();
    let backend = start_with_documented_acl(&redis);
    backend.warm("A");
    assert_eq!(backend.complaints(), Vec::<serde_json::Value>::new());
    redis.query::<()>(&["ACL", "SETUSER", "backend", "resetkeys"]);
    let_a_second_pass();
    backend.get("/v1/inventory/A").problem(502);
}

#[test]
fn cold_and_missing_skus_are_not_tracked() {
    let redis = Redis::plain();
    let skus = stock_many(&redis, 1000, 10);
    let backend = Backend::start(&redis.flags());
    assert_eq!(
        backend
            .connect()
            .post(&format!("skus={skus}"))
            .records()
            .len(),
        1000
    );
    (0..20).for_each(|_| assert_eq!(backend.quantity("missing"), None));
    // The set of recently read SKUs is lossy, and may mistake one for another.
    assert!(
        info(&redis, "tracking_total_keys")
            .unwrap()
            .parse::<u32>()
            .unwrap()
            <= 2
    );
}

#[test]
fn the_cache_stays_within_its_size_and_zero_turns_it_off() {
    let redis = Redis::plain();
    let form = format!("skus={}", stock_many(&redis, 500, 1000));
    let off = Backend::start(&format!("{} --cache-size 0", redis.flags()));
    (0..3).for_each(|_| assert_eq!(off.connect().post(&form).records().len(), 500));
    assert_eq!(info(&redis, "tracking_clients").unwrap(), "0");

    let small = Backend::start(&format!("{} --cache-size 64KiB --threads 2", redis.flags()));
    let mut client = small.connect();
    wait_until("cache hits", || {
        assert_eq!(client.post(&form).records().len(), 500);
        assert!(small.count("cache_bytes") <= 64 << 10);
        small.count("cache_hits_total") > 100
    });
}

#[test]
fn where_a_command_of_the_cache_is_refused_reads_are_direct_and_it_says_so_once() {
    for refused in ["-client|tracking", "-client|caching", "-hgetall", "-pttl"] {
        let redis = stocked();
        redis.query::<()>(&["ACL", "SETUSER", "default", refused]);
        let backend = Backend::start(&format!("{} --threads 2", redis.flags()));
        let mut client = backend.connect();
        for quantity in 0..20 {
            stock(&redis, "A", quantity / 5);
            assert_eq!(
                client.get("/v1/inventory/A").records()[0]["quantity"],
                quantity / 5,
                "{refused}"
            );
        }
        assert_eq!(
            backend.wait_for_logs("every read is direct", 1).len(),
            1,
            "{refused}"
        );
        assert_eq!(backend.count("cache_hits_total"), 0, "{refused}");
    }
}

#[test]
fn a_server_without_resp3_is_read_directly() {
    let redis = Redis::builder().args("--rename-command HELLO ''").start();
    stock(&redis, "A", 1);
    let backend = Backend::start(&redis.flags());
    (0..3).for_each(|_| {
        assert_eq!(
            backend
                .get("/v1/inventory?skus=A,B&locations=x,L")
                .records()
                .len(),
            1
        )
    });
    backend.wait_for_log("every read is direct");
}

#[test]
fn the_fence_names_a_key_so_that_no_proxy_can_answer_it() {
    let (redis, backend) = warm();
    let fences = backend.count("cache_fences_total");
    let before = calls(&redis, "pttl");
    (0..20).for_each(|_| assert_eq!(backend.quantity("A"), Some(1)));
    let fences = backend.count("cache_fences_total") - fences;
    assert!(fences > 0 && calls(&redis, "pttl") - before >= fences);
}

#[test]
fn a_server_that_lacks_role_may_hide_several_shards_and_is_read_directly() {
    let redis = Redis::builder().args("--rename-command ROLE ''").start();
    stock(&redis, "A", 1);
    let backend = Backend::start(&redis.flags());
    (0..5).for_each(|_| assert_eq!(backend.quantity("A"), Some(1)));
    backend.wait_for_log("every read is direct");
    assert_eq!(info(&redis, "tracking_clients").unwrap(), "0");
}

/// The ids of the connections that have tracking on.
fn trackers(redis: &Redis) -> Vec<String> {
    let clients: String = redis.query(&["CLIENT", "LIST"]);
    let tracking = clients.lines().filter(|line| line.contains(" flags=t "));
    let id = |line: &str| line.split([' ', '=']).nth(1).unwrap().to_owned();
    tracking.map(id).collect()
}

#[test]
fn all_workers_share_one_entry_and_one_tracking_connection() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --threads 8", redis.flags()));
    backend.warm("A");
    let bytes = backend.count("cache_bytes");
    // Open connections are spread evenly, so these reach every worker.
    let mut clients = [(); 16].map(|()| backend.connect());
    wait_until("every worker to connect", || {
        backend.count(&format!("redis_connections{{node=\"{}\"}}", redis.addr())) == 8
    });
    let started = std::time::Instant::now();
    let fills = calls(&redis, "hgetall");
    let direct = calls(&redis, "hvals");
    for quantity in 2..5 {
        stock(&redis, "A", quantity);
        for client in &mut clients {
            assert_eq!(
                client.get("/v1/inventory/A").records()[0]["quantity"],
                quantity
            );
        }
    }
    assert!(calls(&redis, "hgetall") - fills <= 4 + started.elapsed().as_secs());
    assert!(calls(&redis, "hvals") - direct <= 6);
    assert_eq!(backend.count("cache_bytes"), bytes);
    assert_eq!(trackers(&redis).len(), 1);
}

#[test]
fn without_its_tracking_connection_the_cache_is_bypassed_and_then_comes_back() {
    for threads in [1, 2] {
        let redis = stocked();
        let backend = Backend::start(&format!("{} --threads {threads}", redis.flags()));
        for quantity in 2..6 {
            backend.warm("A");
            redis.query::<()>(&["CLIENT", "KILL", "ID", &trackers(&redis)[0]]);
            stock(&redis, "A", quantity);
            assert_eq!(backend.quantity("A"), Some(quantity));
        }
    }
}
