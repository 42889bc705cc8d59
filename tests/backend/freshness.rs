//! A hundred thousand reads that each follow a write, through the cache, among other writers.

use std::thread;
use std::time::Duration;

use harness::{Cluster, Redirected, Redis};

use crate::fixture::{Backend, key};

const PAIRS: usize = 100_000;
const WRITERS: usize = 4;
const SKUS: usize = 200;
const WRITES_PER_ROUND: usize = 10;
const READS_PER_ROUND: usize = 25;

/// All writers share the SKUs, and each owns one location, so it knows what it must read there.
fn write_then_read(backend: &Backend, nodes: &[Redis], writer: usize) {
    let mut redis = Redirected::to(nodes);
    let mut client = backend.connect();
    let mut rng = fastrand::Rng::with_seed(seed::get() ^ writer as u64);
    let location = format!("L{writer}");
    let mut skus: Vec<(usize, Option<String>)> = (0..SKUS).map(|sku| (sku, None)).collect();
    for round in 0..PAIRS / WRITERS / WRITES_PER_ROUND {
        for index in 0..READS_PER_ROUND {
            skus.swap(index, rng.usize(index..SKUS));
        }
        for (sku, latest) in &mut skus[..WRITES_PER_ROUND] {
            let record = latest.insert(format!(r#"{{"sku":"{sku}","quantity":{round}}}"#));
            redis.query::<()>(&["HSET", &key(&sku.to_string()), &location, record]);
        }
        let asked = &skus[..READS_PER_ROUND];
        let list: Vec<_> = asked.iter().map(|(sku, _)| sku.to_string()).collect();
        let body = client
            .get(&format!(
                "/v1/inventory?skus={}&location={location}",
                list.join(",")
            ))
            .ok();
        let latest: Vec<_> = asked
            .iter()
            .filter_map(|(_, latest)| latest.as_ref())
            .collect();
        assert_eq!(
            body.matches('{').count(),
            latest.len(),
            "round {round}: {body}"
        );
        assert!(
            latest.iter().all(|record| body.contains(*record)),
            "round {round}: {body} lacks one of {latest:?}"
        );
    }
}

fn assert_never_stale(nodes: &[Redis]) {
    let backend = Backend::start(&format!("{} --threads 2", nodes[0].flags()));
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let backend = &backend;
            scope.spawn(move || write_then_read(backend, nodes, writer));
        }
    });
    let hits = backend.count("cache_hits_total");
    let invalidations = backend.count("cache_invalidations_total");
    assert!(
        hits > 5_000 && invalidations > 5_000,
        "the cache was hardly used: {hits} hits, {invalidations} invalidations"
    );
}

#[test]
fn no_stale_answer_from_a_standalone_server() {
    assert_never_stale(&[Redis::plain()]);
}

#[test]
fn no_stale_answer_from_a_cluster() {
    assert_never_stale(&Cluster::plain().nodes);
}

#[test]
fn no_stale_answer_during_a_reshard() {
    let cluster = Cluster::plain();
    let moves = thread::scope(|scope| {
        let reads = scope.spawn(|| assert_never_stale(&cluster.nodes));
        let keys = (0..SKUS).cycle().map(|sku| key(&sku.to_string()));
        // Each slot comes back, since a slot map in many fragments would turn the cache off.
        let there_and_back = |key: String| {
            let slot = cluster.slot(&key);
            let home = cluster.first_home(&key);
            let pause = || thread::sleep(Duration::from_millis(50));
            for (from, to) in [(home, (home + 1) % 3), ((home + 1) % 3, home)] {
                cluster.move_slot(slot, from, to, pause);
                pause();
            }
        };
        keys.take_while(|_| !reads.is_finished())
            .map(there_and_back)
            .count()
    });
    assert!(moves > 0);
}
