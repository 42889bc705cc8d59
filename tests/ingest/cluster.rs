//! Loading a Redis Cluster, also while its slots move.

use std::io::Write;

use harness::{Cluster, Redis, Run, everyhop, wait_until};

use crate::store::{changes, generated, ingest, record, start, stored, summary};

/// The move of SKU A's slot, a step at a time.
struct Migration<'a> {
    from: &'a Redis,
    to: &'a Redis,
    slot: String,
}

impl<'a> Migration<'a> {
    fn begin(cluster: &'a Cluster) -> Self {
        let home = cluster.first_home("{sku:A}:full");
        Self::between(&cluster.nodes[home], &cluster.nodes[(home + 1) % 3])
    }

    fn between(from: &'a Redis, to: &'a Redis) -> Self {
        let slot = slot(from).to_string();
        to.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)]);
        from.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)]);
        Self { from, to, slot }
    }

    fn migrate(&self, view: &str) {
        let port = self.to.addr().port().to_string();
        let key = format!("{{sku:A}}:{view}");
        self.from
            .query::<()>(&["MIGRATE", "127.0.0.1", &port, &key, "0", "60000"]);
    }

    fn end(&self) {
        self.migrate("marks");
        for node in [self.to, self.from] {
            node.query::<()>(&["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.to)]);
        }
    }
}

fn slot(node: &Redis) -> u16 {
    node.query(&["CLUSTER", "KEYSLOT", "{sku:A}:full"])
}

fn id(node: &Redis) -> String {
    node.query(&["CLUSTER", "MYID"])
}

#[test]
fn a_file_is_spread_over_the_nodes_and_replaced_on_all() {
    let cluster = Cluster::plain();
    let seed = &cluster.nodes[0];
    let file = generated(3_000, 1) + "a}b,L,1\n{x} é,L,1\n";
    assert_eq!(changes(&summary(seed, "", file)), [6_002, 0, 0, 0]);
    assert_eq!(
        changes(&summary(seed, "--replace", generated(2_000, 2))),
        [0, 4_000, 2_002, 0]
    );
    let counts = [0, 1, 2].map(|node| stored(&cluster.nodes[node], "full").len());
    assert!(!counts.contains(&0) && counts.iter().sum::<usize>() == 4_000);

    let export = everyhop(&format!("export {}", cluster.flags()))
        .run()
        .success();
    assert_eq!(export.lines().count(), 4_000);
    assert_eq!(
        changes(&summary(seed, "--replace --keep '*'", export)),
        [0, 0, 0, 4_000]
    );
}

#[test]
fn a_load_waits_for_the_end_of_a_slots_move() {
    let cluster = Cluster::plain();
    let seed = &cluster.nodes[0];
    ingest(seed, "", record("A", "L", 1)).success();
    let migration = Migration::begin(&cluster);
    migration.migrate("full");
    migration.migrate("availability");
    let (mut load, mut file) = start(&seed.flags());
    writeln!(file, "{}", record("A", "L", 3)).unwrap();
    drop(file);
    load.wait_for_line("not finished moving");
    migration.end();
    assert_eq!(changes(&load.finish().json()), [0, 1, 0, 0]);
    assert_eq!(stored(migration.to, "full"), [record("A", "L", 3)]);
}

#[test]
fn a_feed_waits_while_views_are_apart_and_follows_a_moved_slot() {
    let cluster = Cluster::plain();
    let mut process = everyhop(&format!("ingest - --follow {}", cluster.nodes[0].flags())).start();
    let mut feed = process.take_stdin();
    let holds = |quantity| {
        let found: Vec<String> = cluster.nodes[..3]
            .iter()
            .flat_map(|node| stored(node, "full"))
            .collect();
        found == [record("A", "L", quantity)]
    };
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    wait_until("the first update", || holds(1));

    let migration = Migration::begin(&cluster);
    migration.migrate("full");
    writeln!(feed, "{}", record("A", "L", 0)).unwrap();
    process.wait_for_line("not finished moving");
    migration.migrate("availability");
    migration.end();
    wait_until("the second update", || holds(0));
    assert!(stored(migration.to, "availability")[0].ends_with("false}"));

    // Back again while the feed is idle, so that its map is stale and it is told MOVED.
    let back = Migration::between(migration.to, migration.from);
    back.migrate("full");
    back.migrate("availability");
    back.end();
    writeln!(feed, "{}", record("A", "L", 5)).unwrap();
    drop(feed);
    process.finish().success();
    assert_eq!(stored(back.to, "full"), [record("A", "L", 5)]);
}

#[test]
fn a_feed_goes_on_after_its_primary_and_seed_dies() {
    let mut cluster = Cluster::plain();
    let home = cluster.first_home("{sku:A}:full");
    let line = format!("ingest - --follow {}", cluster.nodes[home].flags());
    let mut process = everyhop(&line).start();
    let mut feed = process.take_stdin();
    writeln!(feed, "{}", record("A", "L", 1)).unwrap();
    wait_until("the replica to have it", || {
        cluster.nodes[home + 3].query::<u8>(&["DBSIZE"]) >= 3
    });

    cluster.nodes[home].stop();
    writeln!(feed, "{}", record("A", "L", 2)).unwrap();
    drop(feed);
    process.wait_for_line("waiting for Redis");
    cluster.nodes[home + 3].query::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    process.finish().success();
    assert_eq!(
        stored(&cluster.nodes[home + 3], "full"),
        [record("A", "L", 2)]
    );
}
