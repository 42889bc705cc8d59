//! A standalone primary that pauses, is busy, steps down, or has a rival.

use std::time::Duration;

use harness::{Port, Redis, Signal, wait_until};

use crate::fault_proxy::FaultProxy;
use crate::fixture::{Backend, calls, key, record, stock, stocked};
use crate::replicas::{primary, replica_of, wait_until_read};

/// Starts a planned failover, as soon as the replica is online.
pub fn fail_over(primary: &Redis) {
    wait_until("FAILOVER to be accepted", || {
        let failover = redis::cmd("FAILOVER").exec(&mut primary.connection());
        failover.is_ok()
    });
}

#[test]
fn a_restarted_old_primary_is_named_and_is_read_only_once_the_primary_has_failed() {
    let mut old = Redis::plain();
    old.stop();
    let mut current = stocked();
    let backend = Backend::start(&format!("{} {}", old.flags(), current.flags()));
    old.restart();
    stock(&old, "A", 9);
    backend.wait_for_log("each claim to be the primary");

    // Each round of discovery sends the old primary one ROLE.
    let wait_for_rounds = || {
        let before = calls(&old, "role");
        wait_until("two rounds", || calls(&old, "role") >= before + 2);
    };
    current.process.signal(Signal::STOP);
    wait_for_rounds();
    current.process.signal(Signal::CONT);
    assert_eq!(backend.quantity("A"), Some(1));
    current.while_busy(wait_for_rounds);
    backend.wait_for_status("/v1/inventory/A", 200);
    assert_eq!(backend.quantity("A"), Some(1));

    current.stop();
    assert_eq!(backend.quantity("A"), Some(9));
}

#[test]
fn a_primary_that_stays_silent_is_left_for_its_successor() {
    let old = primary();
    let new = replica_of(old.addr(), "");
    new.wait_until_in_sync();
    let seeds = format!("{} {}", old.flags(), new.flags());
    let backend = Backend::start(&format!("{seeds} --redis-timeout 500ms"));
    old.process.signal(Signal::STOP);
    new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    stock(&new, "A", 2);
    let records = backend.wait_for_status("/v1/inventory/A", 200).records();
    assert_eq!(records[0]["quantity"], 2);
}

#[test]
fn the_first_write_after_a_planned_failover_is_in_the_next_answer() {
    for (flags, acl) in [("", "+role"), ("--cache-size 0", "+role"), ("", "-role")] {
        let mut old = primary();
        let mut new = replica_of(old.addr(), "");
        for node in [&old, &new] {
            node.query::<()>(&["ACL", "SETUSER", "default", acl]);
        }
        let backend = Backend::start(&format!("{} {} {flags}", old.flags(), new.flags()));
        let mut client = backend.connect();
        for quantity in 2..6 {
            (0..5).for_each(|_| _ = client.get("/v1/inventory/A").ok());
            new.wait_until_in_sync();
            fail_over(&old);
            let mut write = redis::cmd("HSET");
            write.arg(key("A")).arg("L").arg(record("A", "L", quantity));
            wait_until("the promotion", || {
                write.exec(&mut new.connection()).is_ok()
            });
            let records = client.get("/v1/inventory/A").records();
            assert_eq!(records[0]["quantity"], quantity, "{flags} {acl}");
            std::mem::swap(&mut old, &mut new);
        }
    }
}

#[test]
fn a_lone_primary_is_not_read_once_it_has_stepped_down() {
    let old = stocked();
    let backend = Backend::start(&format!("{} --redis-timeout 500ms", old.flags()));
    backend.warm("A");
    let mut client = backend.connect();
    let nowhere = Port::reserve();
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &nowhere.number().to_string()]);
    assert_ne!(client.get("/v1/inventory/A").status, 200);
}

#[test]
fn a_redis_that_cannot_save_is_read_and_cached() {
    let redis = Redis::builder().args("--save '3600 1'").start();
    stock(&redis, "A", 1);
    let [_, folder]: [String; 2] = redis.query(&["CONFIG", "GET", "dir"]);
    std::fs::create_dir(format!("{folder}/dump.rdb")).unwrap();
    redis.query::<()>(&["BGSAVE"]);
    wait_until("MISCONF", || {
        redis::cmd("PING").exec(&mut redis.connection()).is_err()
    });
    Backend::start(&redis.flags()).warm("A");
}

#[test]
fn busy_costs_neither_the_replicas_nor_the_cache() {
    let primary = primary();
    let replica = replica_of(primary.addr(), "");
    let nearest = Backend::start(&format!("{} --read-from nearest", primary.flags()));
    nearest.wait_for_metric("everyhop_backend_redis_connections", 2);
    let backend = Backend::start(&format!("{} --redis-timeout 500ms", primary.flags()));
    backend.warm("A");
    primary.while_busy(|| {
        backend.get("/v1/inventory/A").problem(503);
        nearest.wait_for_log("cannot discover");
        nearest.wait_for_metric("everyhop_backend_redis_connections", 1);
        assert_eq!(nearest.quantity("A"), Some(1));
    });
    assert!(calls(&replica, "hvals") > 0);
    backend.wait_for_status("/v1/inventory/A", 200);
    backend.warm("A");
    assert!(backend.logs_with("every read is direct").is_empty());
}

#[test]
fn a_named_replica_is_read_though_its_primary_lists_another_address() {
    let primary = primary();
    let nowhere = Port::reserve();
    let announce = format!("--replica-announce-port {}", nowhere.number());
    let replica = replica_of(primary.addr(), &announce);
    let far = FaultProxy::before(primary.addr());
    far.delay(Duration::from_millis(30));
    let seeds = format!("{} {}", far.flags(), replica.flags());
    let backend = Backend::start(&format!("{seeds} --read-from nearest"));
    wait_until_read(&backend, &replica);
}
