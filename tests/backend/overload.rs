//! Too many requests, and clients that are too slow.

use harness::{Client, H2load, Peer, Redis, resident_bytes, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, stock_many, stocked};
use crate::http2::{get, preface};

/// Waits until the backend has stopped writing, and returns the most memory that it has used.
fn peak_once_stalled(backend: &Backend, requests: u64) -> usize {
    let mut peak = 0;
    let mut commands = 0;
    let mut calm = 0;
    wait_until("the responses to stall", || {
        peak = peak.max(resident_bytes(backend.pid()));
        let before = std::mem::replace(
            &mut commands,
            backend.count("cache_misses_total") + backend.count("cache_hits_total"),
        );
        calm = if before == commands && backend.count("requests_in_flight") == requests {
            calm + 1
        } else {
            0
        };
        calm == 10
    });
    eprintln!("{requests} stalled requests: {} MiB", peak >> 20);
    peak
}

#[test]
fn fifty_clients_that_never_read_20_mb_hold_little_memory_and_delay_nobody() {
    for (count, bytes) in [(10_000, 2_000), (100, 200_000)] {
        let redis = stocked();
        let form = format!("skus={}", stock_many(&redis, count, bytes));
        let backend = Backend::start(&format!("{} --threads 2 --write-timeout 5m", redis.flags()));
        let mut stalled: Vec<_> = (0..50).map(|_| backend.connect()).collect();
        stalled
            .iter_mut()
            .for_each(|client| client.send_form(&form));
        assert!(peak_once_stalled(&backend, 50) < 150 << 20);
        assert_eq!(backend.quantity("A"), Some(1));
        assert_eq!(
            stalled[0]
                .response()
                .unwrap()
                .ok()
                .matches("\"sku\"")
                .count(),
            count
        );
        drop(stalled);
        backend.wait_for_metric("everyhop_backend_buffered_bytes", 0);
    }
}

#[test]
fn unread_answers_for_one_huge_sku_leave_room_for_the_others() {
    let redis = stocked();
    stock_many(&redis, 1, 20_000_000);
    let backend = Backend::start(&format!("{} --write-timeout 5m", redis.flags()));
    let mut stalled: Vec<_> = (0..50).map(|_| backend.connect()).collect();
    stalled
        .iter_mut()
        .for_each(|client| client.send("GET", "/v1/inventory/0", "", ""));
    let statuses: Vec<_> = stalled
        .iter_mut()
        .map(|client| client.head().unwrap().status)
        .collect();
    assert!(statuses.contains(&200) && statuses.iter().all(|status| [200, 503].contains(status)));
    let resident = resident_bytes(backend.pid()) >> 20;
    assert!(resident < 150, "{resident} MiB");
    assert_eq!(backend.quantity("A"), Some(1));
}

#[test]
fn a_thousand_stalled_http2_streams_hold_little_memory_and_delay_nobody() {
    let redis = stocked();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 1000, 20_000));
    let backend = Backend::start(&format!("{} --write-timeout 5m", redis.flags()));
    let requests: Vec<u8> = preface()
        .into_iter()
        .chain((0..100).flat_map(|index| get(2 * index + 1, &path)))
        .collect();
    let _stalled = [(); 10].map(|()| {
        let mut stream = Client::new(&backend.pki)
            .alpn(&["h2"])
            .connect(backend.addr())
            .unwrap();
        stream.send(&requests).unwrap();
        stream
    });
    assert!(peak_once_stalled(&backend, 1000) < 150 << 20);
    assert_eq!(backend.quantity("A"), Some(1));
}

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
