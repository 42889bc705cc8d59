//! What clients can make the backend hold, and who gives way when that is too much.

use std::io::Write;

use harness::{Client, Folder, Peer, resident_bytes, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, numbers, stock_many, stocked};
use crate::http2::{self, frame, get, preface};

const SMALL_BUDGET: &str = "--buffer-size 16MiB --request-timeout 5m --write-timeout 5m";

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

/// Waits for an eviction, and until the rest fits. Ordinary requests must pass then.
fn assert_largest_gave_way(backend: &Backend) {
    wait_until("an eviction", || {
        backend.count("evicted_connections_total") > 0
    });
    wait_until("the budget to hold", || {
        backend.count("buffered_bytes") <= 16 << 20
    });
    let form = format!("skus=A,{}", "x".repeat(200));
    assert_eq!(backend.connect().post(&form).records().len(), 1);
}

#[test]
fn the_largest_stalled_upload_gets_a_503_and_smaller_ones_go_on() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} {SMALL_BUDGET}", redis.flags()));
    let mut sent = 0;
    let mut uploads = [8 << 20, 3 << 20, 3 << 20, 3 << 20].map(|size: usize| {
        wait_until("the last upload", || {
            backend.count("buffered_bytes") >= sent
        });
        sent += size as u64;
        let mut client = backend.connect();
        let body = format!("skus=A&_={}", "x".repeat(size - 9));
        let length = size + 1;
        client.send_raw(&format!(
            "POST /v1/inventory HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n{body}"
        ));
        client
    });
    let detail = uploads[0].response().unwrap().problem(503);
    assert_eq!(detail, "the server's buffers are full");
    for upload in &mut uploads[1..] {
        upload.send_raw("x");
        assert_eq!(upload.response().unwrap().records().len(), 1);
    }
    assert_eq!(backend.count("shed_requests_total{limit=\"memory\"}"), 1);
}

#[test]
fn the_headers_of_stalled_requests_are_counted() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} {SMALL_BUDGET}", redis.flags()));
    let path = format!("/v1/inventory?skus={}", numbers(3400));
    let post = |index: u32| {
        let mut block = get(0, &path).split_off(9);
        block[0] = 0x83;
        frame(1, 4, 2 * index + 1, &block)
    };
    let requests: Vec<u8> = (0..128).flat_map(post).collect();
    let _stalled = [(); 12].map(|()| {
        let mut stream = http2::open(&backend);
        // The connection may be evicted meanwhile.
        let _ = stream.send(&requests);
        stream
    });
    assert_largest_gave_way(&backend);
}

#[test]
fn unfinished_headers_are_counted() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} {SMALL_BUDGET}", redis.flags()));
    let head = format!("GET /healthz HTTP/1.1\r\nx: {}", "x".repeat(60_000));
    let _stalled = [(); 340].map(|()| {
        let mut client = backend.connect();
        client.send_raw(&head);
        client
    });
    assert_largest_gave_way(&backend);
}

#[test]
fn answers_that_wait_in_the_kernel_are_counted_until_they_are_read() {
    let redis = stocked();
    stock_many(&redis, 1, 250_000);
    let backend = Backend::start(&format!("{} {SMALL_BUDGET}", redis.flags()));
    let ask = || {
        let mut client = backend.connect();
        client.send("GET", "/v1/inventory/0", "connection: close\r\n", "");
        client.0.get_mut().flush().unwrap();
        client
    };
    let mut first = ask();
    wait_until("the whole answer to be written", || {
        backend.count("response_bytes_total") > 250_000 && backend.count("buffered_bytes") > 50_000
    });
    assert_eq!(first.response().unwrap().records().len(), 1);
    backend.wait_for_metric("everyhop_backend_buffered_bytes", 0);

    let _stalled = [(); 200].map(|()| ask());
    assert_largest_gave_way(&backend);
}

#[test]
fn a_stalled_reader_keeps_no_old_catalogue_alive() {
    let folder = Folder::new();
    let write = |quantity: u32| {
        let location = "L".repeat(250);
        let rows = (0..10_000).map(|sku| format!("{sku},{location},{quantity}\n"));
        let text = format!("sku,location,quantity\n{}", rows.collect::<String>());
        std::fs::rename(folder.write("next.csv", text), folder.path("stock.csv")).unwrap();
    };
    write(1);
    let backend = Backend::start(&format!("--inventory {}", folder.path("stock.csv")));
    let mut stalled = backend.connect();
    stalled.send_form(&format!("skus={}", numbers(10_000)));
    wait_until("the answer to stall", || {
        backend.count("buffered_bytes") > 300_000
    });
    write(2);
    wait_until("the reload", || backend.quantity("0") == Some(2));
    let records = stalled.response().unwrap().records();
    assert_eq!(records.len(), 10_000);
    assert_eq!(records[0]["quantity"], 1);
    assert_eq!(records[9_999]["quantity"], 2);
}

#[test]
fn idle_connections_that_once_had_many_streams_are_counted_and_closed_cleanly() {
    let redis = stocked();
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!(
        "{} --buffer-size 16MiB --request-timeout 1s --cache-size 0",
        proxy.flags()
    ));
    let path = format!("/v1/inventory/A?_={}", "x".repeat(127));
    let requests: Vec<u8> = (0..128).flat_map(|n| get(2 * n + 1, &path)).collect();
    proxy.inject("quantity", Fault::Hold);
    let mut first = http2::open(&backend);
    first.send(&requests).unwrap();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 128);
    proxy.release();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 0);
    assert!(backend.count("buffered_bytes") > 128 << 10);

    let head = format!("x: {}\r\n", "x".repeat(60_000));
    let _grown = [(); 80].map(|()| {
        let mut client = backend.connect();
        client.request("GET", "/healthz", &head, "").ok();
        client
    });
    wait_until("idle connections to give memory back", || {
        backend.count("buffered_bytes") <= 4 << 20
    });
    assert_eq!(backend.count("evicted_connections_total"), 0);
}
