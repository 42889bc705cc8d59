//! Draining, reloading, and what the backend says about its requests.

use std::io::BufReader;

use harness::{Client, Folder, Peer, Run, Signal, command, connect, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, stock_many, stocked};
use crate::http1::Http1Client;
use crate::http2::{self, wait_for_frame};

#[test]
fn a_drain_sends_goaway_finishes_requests_and_exits() {
    let redis = stocked();
    let proxy = FaultProxy::before(redis.addr());
    let mut backend = Backend::start(&format!("{} --cache-size 0", proxy.flags()));
    let mut idle_http1 = backend.connect();
    let mut idle_http2 = http2::open(&backend);
    let mut busy_http1 = backend.connect();
    idle_http1.get("/healthz").ok();
    let _silent = backend.connect();
    proxy.inject("quantity", Fault::Hold);
    busy_http1.send("GET", "/v1/inventory/A", "", "");
    let url = backend.url("/v1/inventory/A");
    let mut busy_http2 = command(&format!(
        "curl -q --noproxy * -sf --http2 --cacert {} {url}",
        backend.pki.ca
    ))
    .start();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 2);

    backend.signal(Signal::TERM);
    assert_eq!(
        wait_for_frame(&mut idle_http2, 7)[4..8],
        [0; 4],
        "GOAWAY with NO_ERROR"
    );
    idle_http1.wait_for_close();
    proxy.release();
    let response = busy_http1.response().unwrap();
    assert_eq!(response.header("connection"), Some("close"));
    assert_eq!(response.records().len(), 1);
    assert!(busy_http2.finish().success().contains("quantity"));
    assert!(backend.wait().success());
}

#[test]
fn readiness_ends_before_the_listener_does() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --drain-delay 5m", redis.flags()));
    backend.signal(Signal::TERM);
    assert!(
        backend
            .wait_for_status("/readyz", 503)
            .problem(503)
            .contains("drain")
    );
    backend.get("/readyz/store").problem(503);
    assert_eq!(backend.quantity("A"), Some(1));
}

#[test]
fn an_old_connection_is_asked_to_leave() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --max-connection-age 300ms", redis.flags()));
    wait_for_frame(&mut http2::open(&backend), 7);
    let mut client = backend.connect();
    wait_until("a last response", || {
        client.get("/v1/inventory/A").header("connection") == Some("close")
    });
}

#[test]
fn a_changed_inventory_file_is_served_and_a_broken_one_is_not() {
    let folder = Folder::new();
    let file = folder.write("inventory.csv", "sku,location,quantity\nA,L,1\n");
    let backend = Backend::start(&format!("--inventory {file}"));
    let mut client = backend.connect();
    folder.write("inventory.csv", "sku,location,quantity\nA,L,2\n");
    wait_until("the new quantity", || {
        client.get("/v1/inventory/A").records()[0]["quantity"] == 2
    });
    folder.write("inventory.csv", "sku,location,quantity\nA,L,many\n");
    wait_until("a complaint", || !backend.complaints().is_empty());
    assert_eq!(backend.quantity("A"), Some(2));
}

#[test]
fn the_access_log_has_both_clocks_and_the_address_from_a_proxy_header() {
    let redis = stocked();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 1000, 1000));
    let backend = Backend::start(&format!(
        "{} --access-log --accept-proxy-protocol 127.0.0.0/8",
        redis.flags()
    ));
    let mut socket = connect(backend.addr()).unwrap();
    socket
        .send(b"PROXY TCP4 192.0.2.7 192.0.2.1 5000 443\r\n")
        .unwrap();
    let mut client = Http1Client(BufReader::new(
        Client::new(&backend.pki).handshake(socket).unwrap(),
    ));
    client.get("/healthz").ok();
    let body = client.get(&path).ok();

    let line = backend.wait_for_log_where("a request", |line| line["message"] == "request");
    assert_eq!(
        (&line["client"], &line["path"]),
        (&"192.0.2.7:5000".into(), &"/v1/inventory".into())
    );
    assert_eq!(
        (&line["status"], &line["skus"], &line["bytes"]),
        (&200.into(), &1000.into(), &body.len().into())
    );
    let computed = line["computed_ms"].as_f64().unwrap();
    let delivered = line["delivered_ms"].as_f64().unwrap();
    assert!(0.0 < computed && computed <= delivered, "{line}");
    for metric in [
        "computed_seconds_count",
        "delivered_seconds_count",
        "requests_total{status=\"200\"}",
    ] {
        assert_eq!(backend.count(metric), 1, "{metric}");
    }
}

#[test]
fn requests_are_not_logged_by_default() {
    let redis = stocked();
    let mut backend = Backend::start(&redis.flags());
    backend.quantity("A");
    assert!(
        !backend
            .terminate()
            .exits_with(0)
            .stderr
            .contains("/v1/inventory")
    );
}
