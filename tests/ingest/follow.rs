//! `--follow`: a feed that goes on while Redis comes and goes.

use std::io::Write;
use std::process::ChildStdin;
use std::thread;

use harness::{Process, Redis, Run, Signal, everyhop, wait_until};

use crate::store::{ingest, record, start, stored, view_keys, wait_for_store};

fn follow(redis: &Redis) -> (Process, ChildStdin) {
    follow_with(&redis.flags())
}

fn follow_with(flags: &str) -> (Process, ChildStdin) {
    start(&format!("--follow {flags}"))
}

#[test]
fn each_line_is_applied_as_it_arrives() {
    let redis = Redis::plain();
    let (mut process, mut feed) = follow(&redis);
    for quantity in [1, 2] {
        writeln!(feed, "{}", record("A", "L", quantity)).unwrap();
        wait_for_store(&redis, &[record("A", "L", quantity)]);
    }
    process.signal(Signal::HUP);
    writeln!(feed, "{}", record("A", "L", "null")).unwrap();
    wait_for_store(&redis, &[]);
    assert_eq!(
        crate::store::changes(&process.terminate().json()),
        [1, 1, 1, 0]
    );
}

#[test]
fn later_lines_win() {
    let redis = Redis::plain();
    let lines = (0..30_000).map(|n| record(&format!("S{}", n % 3), "L", n) + "\n");
    let feed = lines.collect::<String>() + &record("S1", "L", "null");
    ingest(&redis, "--follow", feed).success();
    assert_eq!(
        stored(&redis, "full"),
        [record("S0", "L", 29_997), record("S2", "L", 29_999)]
    );
}

#[test]
fn a_bad_line_is_reported_skipped_and_fails_the_run() {
    let redis = Redis::plain();
    let feed = [
        r#"{"sku":"A","east":1,"west":2}"#,
        "oops",
        r#"{"sku":"A","east":5,"west":"lots"}"#,
        &"x".repeat(3 << 20),
        r#"{"sku":"B","east":3}"#,
    ];
    let output = ingest(&redis, "--follow --location-columns *", feed.join("\n")).exits_with(1);
    for word in ["line 2", "line 3", "lots", "line 4", "1 MiB"] {
        assert!(output.stderr.contains(word), "{output:?}");
    }
    assert!(
        output.stdout.contains("Bad lines, not applied: 3"),
        "{output:?}"
    );
    assert_eq!(
        stored(&redis, "full"),
        [
            record("A", "east", 1),
            record("A", "west", 2),
            record("B", "east", 3)
        ]
    );
}

#[test]
fn an_outage_is_waited_out_with_nothing_lost() {
    let mut redis = Redis::builder()
        .args("--appendonly yes --appendfsync always")
        .start();
    redis.stop();
    let (mut process, mut feed) = follow(&redis);
    writeln!(feed, "{}", record("first", "L", 1)).unwrap();
    process.wait_for_line("waiting for Redis");
    redis.restart();
    wait_for_store(&redis, &[record("first", "L", 1)]);

    redis.stop();
    let sender = thread::spawn(move || {
        (0..20_000).for_each(|n| writeln!(feed, "{}", record(&format!("S{n}"), "L", n)).unwrap());
    });
    wait_until("the second warning", || {
        process.stderr().matches("waiting for Redis").count() == 2
    });
    redis.restart();
    sender.join().unwrap();
    process.finish().success();
    assert_eq!(view_keys(&redis), 2 * 20_001);
}

#[test]
fn a_redis_that_refuses_writes_for_a_while_is_waited_for() {
    let redis = Redis::builder().args("--min-replicas-to-write 1").start();
    let (mut process, mut feed) = follow(&redis);
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    process.wait_for_line("NOREPLICAS");
    redis.query::<()>(&["CONFIG", "SET", "min-replicas-to-write", "0"]);
    drop(feed);
    process.finish().success();
    assert_eq!(stored(&redis, "full"), [record("A", "L", 1)]);
}

#[test]
fn a_stop_during_an_outage_says_where_to_resume() {
    let mut redis = Redis::plain();
    let (mut process, mut feed) = follow(&redis);
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    wait_for_store(&redis, &[record("A", "L", 1)]);
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    writeln!(feed, "{}", record("B", "L", 1)).unwrap();
    process.wait_for_line("waiting for Redis");
    redis.stop();
    let message = process.terminate().failure(1);
    assert!(message.contains("again from line 2"), "{message}");
}

#[test]
fn a_missing_password_is_an_error_and_not_an_outage() {
    let redis = Redis::builder().password("secret").start();
    let line = format!("ingest - --follow --redis {}", redis.url());
    let message = everyhop(&line).run_with("").failure(1);
    assert!(message.contains("--redis-password-file"), "{message}");
}

#[test]
fn a_discovered_primary_beyond_loopback_is_not_written_in_the_clear() {
    let primary = Redis::plain();
    let replica = Redis::builder()
        .args(&format!("--replicaof 127.1 {}", primary.addr().port()))
        .start();
    let (process, mut feed) = follow(&replica);
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    process.wait_for_line("--allow-plaintext");
    assert_eq!(primary.query::<u64>(&["DBSIZE"]), 0);
}

#[test]
fn a_pause_does_not_move_a_feed_to_a_restarted_old_primary() {
    let mut old = Redis::plain();
    old.stop();
    let current = Redis::plain();
    let (process, mut feed) = follow_with(&format!("{} {}", old.flags(), current.flags()));
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    wait_for_store(&current, &[record("A", "L", 1)]);

    old.restart();
    current.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    current.query::<()>(&["CLIENT", "PAUSE", "4000"]);
    writeln!(feed, "{}", record("A", "L", 2)).unwrap();
    wait_for_store(&current, &[record("A", "L", 2)]);
    process.wait_for_line("each claim to be the primary");
    assert_eq!(old.query::<u64>(&["DBSIZE"]), 0);
}

#[test]
fn a_feed_follows_a_failover_without_the_right_to_role() {
    let nodes = [Redis::plain(), Redis::plain()];
    for node in &nodes {
        node.query::<()>(&["ACL", "SETUSER", "default", "-role"]);
    }
    let [old, new] = &nodes;
    let (_process, mut feed) = follow_with(&format!("{} {}", old.flags(), new.flags()));
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    wait_for_store(old, &[record("A", "L", 1)]);
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &new.addr().port().to_string()]);
    writeln!(feed, "{}", record("A", "L", 2)).unwrap();
    wait_for_store(new, &[record("A", "L", 2)]);
}

#[test]
fn a_redis_that_is_busy_at_the_start_is_waited_for() {
    let redis = Redis::plain();
    let mut feeds = Vec::new();
    redis.while_busy(|| {
        let (process, mut feed) = follow(&redis);
        writeln!(feed, "{}", record("A", "L", 1)).unwrap();
        process.wait_for_line("BUSY");
        feeds.push(process);
    });
    feeds[0].finish().success();
    assert_eq!(stored(&redis, "full"), [record("A", "L", 1)]);
}
