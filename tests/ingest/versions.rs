//! `--version-column`: the same store, whatever the order of arrival.

use std::collections::BTreeMap;
use std::io::Write;
use std::thread;

use harness::{Cluster, Redis, wait_until};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use crate::store::{ingest, record, records, refuses, start, stored, summary};

const VERSIONED: &str = "--version-column v";

#[derive(Clone, Copy, Debug)]
struct Event {
    key: (u8, u8),
    version: u8,
    /// A quantity and a note, or a removal.
    value: Option<(u8, u8)>,
}

impl Event {
    fn json(self, more: &str) -> String {
        let rest = self.value.map_or("null".into(), |(quantity, note)| {
            format!("{quantity},\"note\":{note}")
        });
        record(
            &format!("S{}", self.key.0),
            &format!("L{}", self.key.1),
            rest + more,
        )
    }

    fn line(self) -> String {
        self.json(&format!(",\"v\":{}", self.version)) + "\n"
    }
}

/// The event that wins for each record.
fn winners(events: impl IntoIterator<Item = Event>) -> BTreeMap<(u8, u8), Event> {
    let mut events = Vec::from_iter(events);
    events.sort_by_key(|event| (event.version, std::cmp::Reverse(event.value)));
    events.into_iter().map(|event| (event.key, event)).collect()
}

/// Two feeds and a snapshot run at once, while connections are cut.
fn deliver(nodes: &[Redis], events: &[Event], snapshot: &[Event], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let flags = format!("{VERSIONED} --keep note {}", nodes[0].flags());
    let mut shuffled = [
        events,
        &random.choose_multiple(events.iter().copied(), events.len() / 2),
    ]
    .concat();
    random.shuffle(&mut shuffled);
    let mut feeds = [(); 2].map(|()| start(&format!("--follow {flags}")));
    // A feed takes a hang-up on its first login for a mistake in its flags, so none is cut before that.
    for (number, (_, lines)) in feeds.iter_mut().enumerate() {
        let sku = format!("READY{number}");
        writeln!(lines, "{}", record(&sku, "L", r#"null,"v":0"#)).unwrap();
        let pattern = format!("{{sku:{sku}}}:*");
        let has_key = |node: &Redis| !node.query::<Vec<String>>(&["KEYS", &pattern]).is_empty();
        wait_until("the feed's first write", || nodes.iter().any(has_key));
    }
    let snapshot_at = random.usize(..shuffled.len());
    let mut load = None;
    for (index, event) in shuffled.iter().enumerate() {
        if index == snapshot_at {
            let (process, mut file) = start(&format!("--replace --yes {flags}"));
            snapshot
                .iter()
                .for_each(|event| file.write_all(event.line().as_bytes()).unwrap());
            load = Some(process);
        }
        feeds[random.usize(..2)]
            .1
            .write_all(event.line().as_bytes())
            .unwrap();
        // Lines that arrive together would be one batch.
        thread::sleep(std::time::Duration::from_micros(random.u64(..1_500)));
        if random.u8(..40) == 0 {
            nodes[random.usize(..nodes.len())].query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
        }
    }
    // A load gives up if its first connection is cut, and is then run again.
    if !load.unwrap().finish().status.success() {
        let file: String = snapshot.iter().map(|event| event.line()).collect();
        ingest(
            &nodes[0],
            &format!("--replace --yes {VERSIONED} --keep note"),
            file,
        )
        .success();
    }
    for (mut process, lines) in feeds {
        drop(lines);
        process.finish().success();
    }
}

fn check_any_order(nodes: &[Redis], cases: u32) {
    let value = proptest::option::weighted(0.75, (0..12u8, 0..2u8));
    let event = ((0..6u8, 0..3u8), 1..14u8, value).prop_map(|(key, version, value)| Event {
        key,
        version,
        value,
    });
    let mut runner = TestRunner::new(Config {
        max_shrink_iters: 0,
        ..seed::proptest(cases)
    });
    let outcome = runner.run(
        &(vec(event, 40..80), 4..12u8, any::<u64>()),
        |(events, taken_at, seed)| {
            let then = winners(
                events
                    .iter()
                    .copied()
                    .filter(|event| event.version <= taken_at),
            );
            // It also lacks records whose deletes no feed carries.
            let is_listed = |event: &Event| event.value.is_some() && event.key.0 != 0;
            let mut snapshot: Vec<_> = then.into_values().filter(is_listed).collect();
            snapshot.push(Event {
                key: (9, 0),
                version: taken_at,
                value: Some((1, 1)),
            });

            let is_kept = |event: &Event| {
                event.version > taken_at || snapshot.iter().any(|it| it.key == event.key)
            };
            let all = winners([&events[..], &snapshot].concat()).into_values();
            let expected: Vec<_> = all
                .filter(|it| it.value.is_some() && is_kept(it))
                .map(|it| it.json(""))
                .collect();

            nodes.iter().for_each(|node| node.query(&["FLUSHALL"]));
            deliver(nodes, &events, &snapshot, seed);
            let mut found: Vec<_> = nodes.iter().flat_map(|node| stored(node, "full")).collect();
            found.sort();
            prop_assert_eq!(found, expected);
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn any_order_over_two_feeds_and_a_snapshot_gives_the_same_store() {
    check_any_order(&[Redis::plain()], 24);
}

#[test]
fn any_order_gives_the_same_store_on_a_cluster() {
    check_any_order(&Cluster::plain().nodes[..3], 8);
}

fn at(quantity: &str, version: &str) -> String {
    record("A", "L", format!("{quantity},\"v\":{version}"))
}

#[test]
fn versions_compare_by_value_and_ties_go_to_the_lower_stock() {
    let redis = Redis::plain();
    for (loser, winner, expected) in [
        (at("1", "9"), at("2", "\"10\""), Some("2")),
        (
            at("1", "9007199254740992"),
            at("2", "9007199254740993"),
            Some("2"),
        ),
        (
            at("1", r#""2026-03-01T10:00:00+02:00""#),
            at("2", r#""2026-03-01T08:00:00.5Z""#),
            Some("2"),
        ),
        (
            at("1", r#""2026-03-01 10:00:00+02""#),
            at("2", r#""2026-03-01 08:00:00.5+00""#),
            Some("2"),
        ),
        (at("10", "1"), at("9", "1.0"), Some("9")),
        (at("-1", "1"), at("null", "1"), None),
    ] {
        let expected = Vec::from_iter(expected.map(|quantity| record("A", "L", quantity)));
        for [first, second] in [[&loser, &winner], [&winner, &loser]] {
            assert_eq!(
                records(&redis, VERSIONED, format!("{first}\n{second}")),
                expected
            );
            records(&redis, VERSIONED, first);
            ingest(&redis, VERSIONED, second).success();
            assert_eq!(stored(&redis, "full"), expected);
        }
    }
    for version in ["null", "\"soon\"", "\"2026-03-01 10:00:00\""] {
        refuses(
            &redis,
            VERSIONED,
            at("1", version),
            &["column \"v\"", "not a version"],
        );
    }
    let rounded = "sku,location,quantity,v\nA,L,1,1.77236E+12\n";
    refuses(&redis, VERSIONED, rounded, &["column \"v\"", "rounded"]);
    records(&redis, VERSIONED, at("1", "1"));
    let message = ingest(&redis, VERSIONED, at("2", "\"2026-03-01T08:00:00Z\"")).failure(1);
    assert!(
        message.contains("are numbers, and these are times"),
        "{message}"
    );
}

#[test]
fn a_snapshot_keeps_what_is_newer_and_stands_for_what_it_removed() {
    let redis = Redis::plain();
    let file = |rows: &str| format!("sku,location,quantity,v\n{rows}");
    ingest(
        &redis,
        VERSIONED,
        file("A,L,1,1\nGONE,L,1,2\nNEW,L,1,11\nB,M,1,1\n"),
    )
    .success();
    let flags = format!("{VERSIONED} --replace-locations");
    ingest(&redis, &flags, file("A,L,2,10\n")).success();
    let late = file("GONE,L,5,9\nUNSEEN,L,5,3\nB,M,5,3\n");
    assert_eq!(summary(&redis, VERSIONED, late)["outdated"], 2);
    let expected = [
        record("A", "L", 2),
        record("B", "M", 5),
        record("NEW", "L", 1),
    ];
    assert_eq!(stored(&redis, "full"), expected);

    // A later snapshot mends one that was incomplete, and an earlier one changes nothing.
    ingest(&redis, &flags, file("A,L,2,10\nGONE,L,1,2\nNEW,L,1,11\n")).success();
    ingest(&redis, &flags, file("A,L,9,4\n")).success();
    assert_eq!(
        stored(&redis, "full")[..3],
        [
            record("A", "L", 2),
            record("B", "M", 5),
            record("GONE", "L", 1)
        ]
    );
}

#[test]
fn a_backup_is_restored_over_any_version_and_the_feed_goes_on() {
    let redis = Redis::plain();
    let mistake = at("0", "99999999999") + "\n" + &at("1", "99999999999").replace("\"A\"", "\"B\"");
    ingest(&redis, &format!("{VERSIONED} --replace"), mistake).success();
    ingest(&redis, "--replace", record("A", "L", 7)).success();
    assert_eq!(stored(&redis, "full"), [record("A", "L", 7)]);
    assert!(
        redis
            .query::<Vec<String>>(&["KEYS", "*versions"])
            .is_empty()
    );
    ingest(&redis, &format!("{VERSIONED} --follow"), at("6", "5")).success();
    assert_eq!(stored(&redis, "full"), [record("A", "L", 6)]);
}
