//! Redis Cluster: routing, resharding and failover, on six real nodes.

use std::time::{Duration, Instant};

use harness::{Cluster, Pki, Port, Redis, Signal, poll, wait_for, wait_until};

use crate::cache::grant_documented_acl;
use crate::fault_proxy::FaultProxy;
use crate::fixture::{Backend, calls, info, key, numbers, record};

fn stock(cluster: &Cluster, sku: &str, quantity: u64) {
    cluster
        .connect()
        .query::<()>(&["HSET", &key(sku), "L", &record(sku, "L", quantity)]);
}

/// Stocks SKU `A`, waits until its replica has it, and returns its primary.
fn stock_replicated(cluster: &Cluster) -> usize {
    stock(cluster, "A", 1);
    let primary = cluster.first_home(&key("A"));
    wait_until("replication", || {
        cluster.nodes[primary + 3].query::<u64>(&["DBSIZE"]) == 1
    });
    primary
}

#[test]
fn one_request_spans_every_slot_from_any_seed() {
    let cluster = Cluster::plain();
    let odd = ["a b", "{x}", "}", "a}b{c", "{", "naïve-商品"];
    let mut writer = cluster.connect();
    for sku in numbers(1000).split(',').chain(odd) {
        writer.query::<()>(&["HSET", &key(sku), "L", &record(sku, "L", 1)]);
    }
    let form = format!("skus={},{}", numbers(1000), odd.join(","));
    let dead = Port::reserve();
    for seeds in [
        cluster.flags(),
        format!(
            "--redis redis://{} {}",
            dead.addr(),
            cluster.nodes[4].flags()
        ),
    ] {
        let backend = Backend::start(&format!("{seeds} --threads 2"));
        assert_eq!(backend.connect().post(&form).records().len(), 1006);
        backend.wait_for_metric("everyhop_backend_redis_connections", 6);
        let redirects = backend.count("redis_redirects_total");
        (0..4).for_each(|_| assert_eq!(backend.connect().post(&form).records().len(), 1006));
        assert_eq!(
            backend.count("redis_redirects_total"),
            redirects,
            "the slot map disagrees with Redis"
        );
    }
    assert!(
        cluster.nodes[3..]
            .iter()
            .all(|replica| calls(replica, "hvals") == 0)
    );
}

#[test]
fn a_cluster_that_is_not_yet_formed_is_not_ready() {
    let bus = Port::reserve();
    let node = Redis::builder()
        .args(&format!(
            "--cluster-enabled yes --cluster-port {}",
            bus.number()
        ))
        .start();
    let backend = Backend::unready(&node.flags());
    backend.wait_for_metric("everyhop_backend_redis_connections", 1);
    backend.get("/readyz").problem(503);
    backend.get("/v1/inventory/A").problem(503);
    node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    backend.wait_until_ready();
}

#[test]
fn every_node_gets_tls_a_client_certificate_and_the_acl_user() {
    let pki = Pki::new();
    let cluster = Cluster::start(|_| {
        Redis::builder()
            .tls(&pki)
            .args("--tls-cluster yes --tls-replication yes --tls-auth-clients yes")
    });
    cluster.nodes.iter().for_each(grant_documented_acl);
    for sku in numbers(30).split(',') {
        let home = &cluster.nodes[cluster.first_home(&key(sku))];
        crate::fixture::stock(home, sku, 1);
    }
    let backend = Backend::start(&format!(
        "--redis rediss://backend:PASSWORD@{} --redis-ca {} {} --read-from nearest",
        cluster.nodes[0].addr(),
        pki.ca,
        pki.issue("client").flags_for("redis")
    ));
    backend.wait_for_metric("everyhop_backend_redis_connections", 6);
    assert_eq!(
        backend
            .connect()
            .post(&format!("skus={}", numbers(30)))
            .records()
            .len(),
        30
    );
    backend.warm("1");
    // For a moment, a node's slot map may still leave out replicas that another's lists.
    wait_until("every node in /hops", || {
        let hops = backend.hops().to_string();
        let is_listed = |node: &Redis| hops.contains(&node.addr().to_string());
        cluster.nodes.iter().all(is_listed)
    });
    assert_eq!(backend.complaints(), Vec::<serde_json::Value>::new());
}

#[test]
fn a_cached_sku_is_followed_through_each_step_of_a_migration() {
    let cluster = Cluster::plain();
    let from = stock_replicated(&cluster);
    let backend = Backend::start(&cluster.flags());
    backend.warm("A");
    cluster.move_slot(cluster.slot(&key("A")), from, (from + 1) % 3, || {
        stock(&cluster, "A", 2);
        (0..3).for_each(|_| assert_eq!(backend.quantity("A"), Some(2)));
    });
    stock(&cluster, "A", 3);
    assert_eq!(backend.quantity("A"), Some(3));
    backend.warm("A");
}

#[test]
fn a_planned_failover_fails_no_read_and_serves_nothing_stale() {
    let cluster = Cluster::plain();
    let primary = stock_replicated(&cluster);
    let backend = Backend::start(&cluster.flags());
    // The primaries vote only for a node that they know as a replica, and whose primary they know.
    for voter in &cluster.nodes[..3] {
        wait_until("gossip", || {
            let nodes: String = voter.query(&["CLUSTER", "NODES"]);
            nodes.matches("slave").count() == 3 && !nodes.contains("slave - ")
        });
    }
    backend.warm("A");
    let successor = &cluster.nodes[primary + 3];
    let mut quantity = 1;
    let mut write_then_read = || {
        quantity += 1;
        stock(&cluster, "A", quantity);
        // Until the old primary hears of the election, it answers direct reads with old data too.
        let is_primary = |node| info(node, "role").unwrap() == "master";
        wait_until("one primary", || {
            !(is_primary(successor) && is_primary(&cluster.nodes[primary]))
        });
        (0..3).for_each(|_| assert_eq!(backend.quantity("A"), Some(quantity)));
        (calls(successor, "hvals") > 0).then_some(())
    };
    // Redis gives up on a failover after five seconds, and now and then it does.
    wait_for("reads from the new primary", || {
        if info(successor, "role").unwrap() != "master" {
            successor.query::<()>(&["CLUSTER", "FAILOVER"]);
        }
        poll(Duration::from_secs(6), &mut write_then_read)
    });
}

/// Run it with `--nocapture` to see how long the healing took.
#[test]
fn reads_heal_once_the_replica_of_a_dead_or_frozen_primary_is_promoted() {
    for signal in [Signal::KILL, Signal::STOP] {
        let cluster = Cluster::plain();
        let primary = stock_replicated(&cluster);
        let elsewhere = ["B", "C", "D", "E"]
            .into_iter()
            .find(|sku| cluster.first_home(&key(sku)) != primary)
            .unwrap();
        // The only seed is the node that is lost.
        let backend = Backend::start(&format!(
            "{} --redis-timeout 500ms",
            cluster.nodes[primary].flags()
        ));
        backend.wait_for_metric("everyhop_backend_redis_connections", 3);
        cluster.nodes[primary].process.signal(signal);
        wait_until("a failed read", || {
            backend.get("/v1/inventory/A").status >= 503
        });
        backend.wait_for_status(&format!("/v1/inventory/{elsewhere}"), 404);

        cluster.nodes[primary + 3].query::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
        let promoted = Instant::now();
        assert_eq!(
            backend.wait_for_status("/v1/inventory/A", 200).records()[0]["quantity"],
            1
        );
        eprintln!(
            "{signal:?}: healed {:?} after the promotion",
            promoted.elapsed()
        );
    }
}

#[test]
fn a_nearer_replica_that_joins_is_used_and_makes_up_no_empty_answer() {
    let mut cluster = Cluster::plain();
    let primary = stock_replicated(&cluster);
    // Announcing a slow proxy's port moves the shard's first two nodes far away.
    let _proxies = [primary, primary + 3].map(|index| {
        let proxy = FaultProxy::before(cluster.nodes[index].addr());
        proxy.delay(Duration::from_millis(30));
        cluster.nodes[index].query::<()>(&[
            "CONFIG",
            "SET",
            "cluster-announce-port",
            &proxy.addr().port().to_string(),
        ]);
        proxy
    });
    let backend = Backend::start(&format!(
        "{} --read-from nearest --cache-size 0",
        cluster.flags()
    ));
    assert_eq!(backend.quantity("A"), Some(1));

    let joined = cluster.add_replica(Redis::builder(), primary);
    let is_read_from_it = || {
        let before = info(&cluster.nodes[joined], "cmdstat_hvals");
        assert_eq!(backend.quantity("A"), Some(1));
        info(&cluster.nodes[joined], "cmdstat_hvals") != before
    };
    wait_until("reads from the new replica", is_read_from_it);

    // A Redis replica knows nothing of a migration: to it the key is just gone.
    cluster.move_slot(cluster.slot(&key("A")), primary, (primary + 1) % 3, || {
        wait_until("the key to leave", || {
            cluster.nodes[joined].query::<u64>(&["DBSIZE"]) == 0
        });
        wait_until("a read that starts at the replica", is_read_from_it);
    });
}

#[test]
fn a_lone_sku_is_fenced_only_where_that_costs_less_than_its_read() {
    let cluster = Cluster::plain();
    stock(&cluster, "A", 1);
    let backend = Backend::start(&cluster.nodes[0].flags());
    (0..10).for_each(|_| assert_eq!(backend.get("/v1/inventory/A").records().len(), 1));
    let is_valkey = info(&cluster.nodes[0], "valkey_version").is_some();
    assert_eq!(backend.count("cache_hits_total") > 0, is_valkey);
}

#[test]
fn a_cluster_without_hello_is_recognised() {
    let cluster = Cluster::start(|_| Redis::builder().args("--rename-command HELLO ''"));
    stock(&cluster, "A", 1);
    let backend = Backend::start(&cluster.nodes[4].flags());
    backend.wait_for_metric("everyhop_backend_redis_connections", 3);
    assert_eq!(backend.quantity("A"), Some(1));
    assert_eq!(backend.count("redis_redirects_total"), 0);
}
