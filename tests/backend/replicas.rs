//! A standalone primary with replicas: which node is read.

use std::net::SocketAddr;
use std::time::Duration;

use harness::{Port, Redis, wait_until};

use crate::fault_proxy::FaultProxy;
use crate::fixture::{Backend, calls, info, stock, stock_many};

const QUICK_SYNC: &str = "--repl-diskless-sync-delay 0";

pub fn primary() -> Redis {
    let redis = Redis::builder().args(QUICK_SYNC).start();
    stock(&redis, "A", 1);
    redis
}

pub fn replica_of(primary: SocketAddr, args: &str) -> Redis {
    Redis::builder()
        .args(&format!(
            "{QUICK_SYNC} --replicaof 127.0.0.1 {} {args}",
            primary.port()
        ))
        .start()
}

/// A backend that sees the primary as far away.
fn far_from(primary: &Redis) -> (FaultProxy, Backend) {
    let proxy = FaultProxy::before(primary.addr());
    proxy.delay(Duration::from_millis(30));
    let backend = Backend::start(&format!("{} --read-from nearest", proxy.flags()));
    (proxy, backend)
}

pub fn wait_until_read(backend: &Backend, node: &Redis) {
    wait_until("reads from the node", || {
        assert_eq!(backend.quantity("A"), Some(1));
        calls(node, "hvals") > 0
    });
}

#[test]
fn a_replica_that_joins_is_used_until_it_loses_its_primary() {
    let primary = primary();
    let (_proxy, backend) = far_from(&primary);
    assert_eq!(backend.quantity("A"), Some(1));
    let replica = replica_of(primary.addr(), "");
    wait_until_read(&backend, &replica);
    backend.warm("A");

    let nowhere = Port::reserve();
    replica.query::<()>(&["REPLICAOF", "127.0.0.1", &nowhere.number().to_string()]);
    stock(&primary, "A", 2);
    assert_eq!(backend.quantity("A"), Some(2));
}

#[test]
fn a_replica_that_has_never_synced_gives_errors_not_empty_answers() {
    let nowhere = Port::reserve();
    let replica = replica_of(nowhere.addr(), "");
    for read_from in ["primary", "nearest"] {
        let backend = Backend::unready(&format!(
            "{} --read-from {read_from} --redis-timeout 500ms",
            replica.flags()
        ));
        backend.wait_for_status("/v1/inventory?skus=A", 503);
        backend.get("/readyz").problem(503);
    }
    assert_eq!(calls(&replica, "hvals"), 0);
}

#[test]
fn a_replica_that_is_loading_is_not_read() {
    let primary = primary();
    stock_many(&primary, 5000, 10);
    let (_proxy, backend) = far_from(&primary);
    let replica = replica_of(
        primary.addr(),
        "--key-load-delay 100000 --loading-process-events-interval-bytes 1024",
    );
    wait_until("the load to start", || {
        info(&replica, "loading").unwrap() == "1"
    });
    let refused = format!(
        "redis_connection_failures_total{{node=\"{}\"}}",
        replica.addr()
    );
    wait_until("the replica to be turned down", || {
        assert_eq!(backend.quantity("A"), Some(1));
        backend.count(&refused) > 0
    });
    assert_eq!(calls(&replica, "hvals"), 0);
}

#[test]
fn by_default_only_the_primary_is_read_even_when_a_replica_is_named() {
    let primary = primary();
    let replica = replica_of(primary.addr(), "");
    replica.wait_until_in_sync();
    wait_until_read(&Backend::start(&replica.flags()), &primary);
    assert_eq!(calls(&replica, "hvals"), 0);
}

#[test]
fn an_endpoint_is_followed_through_its_failover() {
    let old = primary();
    let new = replica_of(old.addr(), "");
    new.wait_until_in_sync();
    let endpoint = FaultProxy::before(old.addr());
    let backend = Backend::start(&endpoint.flags());
    backend.warm("A");

    // The old primary stays up, keeps its connections, and follows a node that we cannot reach.
    let nowhere = Port::reserve();
    new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &nowhere.number().to_string()]);
    backend.wait_for_metric("everyhop_backend_redis_connections", 0);
    stock(&new, "A", 2);
    endpoint.point_at(new.addr());
    assert_eq!(backend.quantity("A"), Some(2));
}

#[test]
fn a_node_that_leaves_takes_its_series_out_of_the_metrics() {
    let primary = primary();
    let replica = replica_of(primary.addr(), "");
    let backend = Backend::start(&format!(
        "{} --read-from nearest --threads 2",
        primary.flags()
    ));
    let connections = |node| format!("everyhop_backend_redis_connections{{node=\"{node}\"}}");
    let address = replica.addr();
    backend.wait_for_metric(&connections(address), 2);
    drop(replica);
    wait_until("the replica's series to go", || {
        backend.hops();
        !backend.metrics().0.contains(&format!("\"{address}\""))
    });
    backend.wait_for_metric(&connections(primary.addr()), 2);
}
