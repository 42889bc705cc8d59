//! Too many requests, and clients that are too slow.

use std::thread::sleep;
use std::time::Duration;

use harness::{Client, ClientStream, H2load, Peer, Redis, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, calls, info, stock, stock_many, stocked};
use crate::http2::{self, cancel, get, preface};

#[test]
fn a_client_that_reads_nothing_is_closed() {
    let redis = Redis::plain();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 1000, 40_000));
    let backend = Backend::start(&format!("{} --write-timeout 200ms", redis.flags()));
    let mut http1 = backend.connect();
    http1.send("GET", &path, "", "");
    let mut http2 = Client::new(&backend.pki)
        .alpn(&["h2"])
        .connect(backend.addr())
        .unwrap();
    http2.send(&[preface(), get(1, &path)].concat()).unwrap();
    backend.wait_for_metric(
        "everyhop_backend_deadline_closes_total{deadline=\"write\"}",
        2,
    );
    backend.wait_for_metric("everyhop_backend_buffered_bytes", 0);
    assert!(http1.response().is_err());
}

#[test]
fn unfinished_headers_unfinished_bodies_and_idle_connections_are_closed() {
    let redis = stocked();
    let backend = Backend::start(&format!(
        "{} --request-timeout 300ms --idle-timeout 5m",
        redis.flags()
    ));
    let mut headers = backend.connect();
    let mut body = backend.connect();
    headers.send_raw("GET /healthz HTTP/1.1\r\nhost:");
    body.send_raw("POST /v1/inventory HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\nskus=");
    headers.wait_for_close();
    body.response().unwrap().problem(408);

    let backend = Backend::start(&format!(
        "{} --request-timeout 300ms --idle-timeout 300ms",
        redis.flags()
    ));
    backend.connect().wait_for_close();
    let mut http2 = Client::new(&backend.pki)
        .alpn(&["h2"])
        .connect(backend.addr())
        .unwrap();
    http2.send(&preface()).unwrap();
    http2.receive_all();
    backend.wait_for_metric(
        "everyhop_backend_deadline_closes_total{deadline=\"idle\"}",
        2,
    );
}

#[test]
fn past_the_request_limit_comes_a_503_but_health_checks_pass() {
    let redis = stocked();
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!(
        "{} --max-requests 2 --cache-size 0",
        proxy.flags()
    ));
    proxy.inject("quantity", Fault::Hold);
    let mut waiting = [backend.connect(), backend.connect()];
    waiting
        .iter_mut()
        .for_each(|client| client.send("GET", "/v1/inventory/A", "", ""));
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 2);

    let refused = backend.get("/v1/inventory/A");
    assert_eq!(refused.header("retry-after"), Some("1"));
    refused.problem(503);
    backend.get("/readyz").ok();
    proxy.release();
    waiting
        .iter_mut()
        .for_each(|client| assert_eq!(client.response().unwrap().status, 200));
    assert_eq!(backend.quantity("A"), Some(1));
}

#[test]
fn many_streams_on_many_workers_all_succeed() {
    let redis = Redis::plain();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 50, 1000));
    let backend = Backend::start(&format!("{} --threads 2", redis.flags()));
    for options in ["-c 4 -m 100", "--h1 -c 32"] {
        let tally = H2load::start(&format!("-n 2000 {options} {}", backend.url(&path))).finish();
        assert_eq!((tally.succeeded, tally.failed), (2000, 0));
    }
}

/// A backend whose window is full of reads that Redis's proxy holds back, and their client.
fn with_full_window(proxy: &FaultProxy, flags: &str) -> (Backend, ClientStream) {
    let backend = Backend::start(&format!("{} --cache-size 0 {flags}", proxy.flags()));
    proxy.inject("quantity", Fault::Hold);
    let path = format!("/v1/inventory?skus=A,1,2,3,4,5,6,7&_={}", "x".repeat(127));
    let mut stream = http2::open(&backend);
    let requests: Vec<u8> = (0..40).flat_map(|n| get(2 * n + 1, &path)).collect();
    stream.send(&requests).unwrap();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 40);
    (backend, stream)
}

#[test]
fn work_for_a_client_that_has_gone_is_never_sent() {
    let redis = stocked();
    let proxy = FaultProxy::before(redis.addr());
    let (backend, _held) = with_full_window(&proxy, "");
    stock(&redis, "B", 1);
    let path = format!("/v1/inventory?sku=B&location=L&_={}", "x".repeat(127));
    let mut cancelling = http2::open(&backend);
    cancelling.send(&get(1, &path)).unwrap();
    let mut closing = backend.connect();
    closing.send("GET", &path, "", "");
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 42);
    cancelling.send(&cancel(1)).unwrap();
    drop(closing);
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 41);

    proxy.release();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 0);
    assert_eq!(backend.count("requests_total{status=\"200\"}"), 40);
    assert_eq!(calls(&redis, "hvals"), 320);
    assert_eq!(info(&redis, "keyspace_hits").unwrap(), "40");
}

#[test]
fn a_request_that_can_no_longer_finish_in_time_is_refused_and_not_sent() {
    let redis = stocked();
    let proxy = FaultProxy::before(redis.addr());
    let (backend, _held) = with_full_window(&proxy, "--redis-timeout 4s");
    let mut late = backend.connect();
    late.send("GET", "/v1/inventory/A", "", "");
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 41);
    sleep(Duration::from_millis(2450));
    proxy.release();
    let refused = late.response().unwrap();
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert!(refused.problem(503).contains("can finish in time"));
    assert!(calls(&redis, "hvals") < 320);
    assert_eq!(late.get("/v1/inventory/A").records().len(), 1);
}

#[test]
fn clients_that_retry_at_once_get_answers_and_redis_works_for_little_else() {
    let redis = Redis::plain();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 4, 16_000));
    let proxy = FaultProxy::before(redis.addr());
    proxy.delay(Duration::from_millis(50));
    let backend = Backend::start(&format!(
        "{} --cache-size 0 --redis-timeout 1s",
        proxy.flags()
    ));
    let _load = H2load::start(&format!("-D 60 -c 8 -m 128 {}", backend.url(&path)));
    let served = || backend.count("requests_total{status=\"200\"}");
    wait_until("refusals", || {
        backend.count("shed_requests_total{limit=\"time\"}") > 2000
    });
    let served_before = served();
    let reads_before = calls(&redis, "hvals");
    wait_until("answers", || served() > served_before + 300);
    let reads = calls(&redis, "hvals") - reads_before;
    let answers = served() - served_before;
    assert!(
        reads < 4 * answers * 3 / 2,
        "{reads} reads for {answers} answers"
    );
}
