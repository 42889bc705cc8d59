//! Streaming, and a standalone Redis that fails in each way that it can.

use harness::{Peer, Redis, Run, Signal, command, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, key, numbers, stock, stock_many, stocked};
use crate::http2;

const LAST: &str = r#""sku":"LAST""#;

fn behind_a_proxy(flags: &str) -> (Redis, FaultProxy, Backend) {
    let redis = stocked();
    stock(&redis, "LAST", 2);
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!("{} {flags}", proxy.flags()));
    (redis, proxy, backend)
}

#[test]
fn the_first_byte_leaves_before_the_last_redis_reply_arrives() {
    let (_redis, proxy, backend) = behind_a_proxy("");
    proxy.inject(LAST, Fault::Hold);
    let mut client = backend.connect();
    client.send("GET", "/v1/inventory?skus=A,LAST", "", "");
    assert_eq!(client.head().unwrap().status, 200);
    let first = client.chunk().unwrap();
    assert!(first.starts_with("[{") && !first.contains(LAST), "{first}");

    proxy.release();
    let records: Vec<serde_json::Value> =
        serde_json::from_str(&(first + &client.chunks().unwrap())).unwrap();
    assert_eq!(records.len(), 2);
}

#[test]
fn a_failure_after_the_first_byte_is_an_error_to_the_client_on_every_protocol() {
    let (redis, proxy, backend) = behind_a_proxy("--cache-size 0");
    let plain = harness::Server::start(&format!(
        "backend --listen 127.0.0.1:0 --allow-plaintext --cache-size 0 --redis-timeout 30s {}",
        proxy.flags()
    ));
    redis.query::<()>(&["SET", &key("BAD"), "text"]);
    let path = "/v1/inventory?skus=A,LAST,BAD";
    let secure = format!("--cacert {} {}", backend.pki.ca, backend.url(path));
    let clear = format!("http://{}{path}", plain.addr());
    for request in [
        format!("--http1.0 --no-alpn {secure}"),
        format!("--http1.1 {secure}"),
        format!("--http2 {secure}"),
        format!("--http1.0 {clear}"),
        format!("--http1.1 {clear}"),
    ] {
        proxy.inject(LAST, Fault::Hold);
        // curl's trace goes out line by line, unlike the body.
        let mut curl = command(&format!("curl -q --noproxy * -sS -v {request}")).start();
        curl.wait_for_line("< content-type: application/json");
        proxy.release();
        let output = curl.finish();
        assert!(
            !output.status.success() && !output.stdout.ends_with(']'),
            "{request}: {}",
            output.stdout
        );
    }
    backend.wait_for_metric(
        "everyhop_backend_unfinished_responses_total{cause=\"store\"}",
        3,
    );
}

#[test]
fn redis_dying_after_the_first_byte_aborts_the_stream() {
    let mut redis = Redis::plain();
    let skus = stock_many(&redis, 2000, 20_000);
    let backend = Backend::start(&format!("{} --redis-timeout 3s", redis.flags()));
    let mut client = backend.connect();
    client.send_form(&format!("skus={skus}"));
    assert_eq!(client.head().unwrap().status, 200);
    redis.stop();
    assert!(client.chunks().is_err());
}

#[test]
fn a_silent_redis_gives_a_504_and_loses_its_connection() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --redis-timeout 500ms", redis.flags()));
    backend.wait_for_status("/v1/inventory/A", 200);
    redis.process.signal(Signal::STOP);
    backend.wait_for_status("/v1/inventory/A", 504).problem(504);
    backend.wait_for_metric("everyhop_backend_redis_connections", 0);
    backend.get("/v1/inventory/A").problem(504);
    redis.process.signal(Signal::CONT);
    backend.wait_for_status("/v1/inventory/A", 200);
}

#[test]
fn redis_may_start_late_and_restart() {
    let mut redis = Redis::plain();
    redis.stop();
    let backend = Backend::unready(&format!(
        "{} --redis-timeout 500ms --threads 2",
        redis.flags()
    ));
    backend.get("/healthz").ok();
    backend.get("/readyz").problem(503);
    assert_eq!(
        backend
            .wait_for_status("/v1/inventory/A", 503)
            .header("retry-after"),
        Some("1")
    );
    for quantity in 1..=2 {
        redis.restart();
        stock(&redis, "A", quantity);
        assert_eq!(
            backend.wait_for_status("/v1/inventory/A", 200).records()[0]["quantity"],
            quantity
        );
        redis.stop();
        backend.wait_for_status("/v1/inventory/A", 503);
        backend.get("/readyz").ok();
    }
}

#[test]
fn a_read_that_loses_its_connection_is_repeated_unseen() {
    for fault in [Fault::Cut, Fault::Corrupt] {
        let (_redis, proxy, backend) = behind_a_proxy("");
        proxy.inject(LAST, fault);
        let mut client = backend.connect();
        client.send("GET", "/v1/inventory?skus=A,LAST", "", "");
        wait_until("a lost connection", || {
            backend.count("redis_connection_failures_total") > 0
        });
        proxy.release();
        assert_eq!(client.response().unwrap().records().len(), 2);
    }
}

#[test]
fn a_cancelled_request_leaves_its_reply_to_nobody() {
    let (_redis, proxy, backend) = behind_a_proxy("");
    proxy.inject(LAST, Fault::Hold);
    let url = backend.url("/v1/inventory/LAST");
    let mut curl = command(&format!(
        "curl -q --noproxy * --http2 --cacert {} {url}",
        backend.pki.ca
    ))
    .start();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 1);
    curl.kill();
    backend.wait_for_metric("everyhop_backend_requests_total{status=\"499\"}", 1);

    let mut client = backend.connect();
    client.send("GET", "/v1/inventory/A", "", "");
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 1);
    proxy.release();
    let records = client.response().unwrap().records();
    assert_eq!((records.len(), &records[0]["sku"]), (1, &"A".into()));
}

#[test]
fn bad_data_fails_only_the_requests_that_name_it() {
    let redis = stocked();
    redis.query::<()>(&["SET", &key("string"), "text"]);
    redis.query::<()>(&["HSET", &key("empty"), "L", ""]);
    let backend = Backend::start(&redis.flags());
    for sku in ["string", "empty", "string", "empty"] {
        assert!(
            backend
                .get(&format!("/v1/inventory?skus={sku},A"))
                .problem(502)
                .contains(sku)
        );
        assert_eq!(backend.quantity("A"), Some(1));
    }
    let line = backend.wait_for_log("cannot read a key");
    assert_eq!(
        (&line["level"], &line["key"]),
        (&"ERROR".into(), &key("string").into())
    );
    assert_eq!(backend.count("redis_connection_failures_total"), 0);
}

#[test]
fn every_stream_of_a_connection_may_be_cancelled_at_once() {
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    let path = format!("/v1/inventory?skus=A,{}", numbers(50));
    let mut client = http2::open(&backend);
    let streams = (1..256).step_by(2);
    let mut frames = Vec::from_iter(streams.clone().flat_map(|id| http2::get(id, &path)));
    frames.extend(streams.flat_map(http2::cancel));
    frames.extend(http2::get(257, &path));
    // The backend finds them all waiting, as after a stall.
    backend.signal(Signal::STOP);
    client.send(&frames).unwrap();
    backend.signal(Signal::CONT);
    assert!(http2::wait_for_frame(&mut client, 0).starts_with(b"[{"));
}

#[test]
fn the_store_check_fails_while_redis_is_silent_or_gone_and_readiness_does_not() {
    let mut redis = stocked();
    let backend = Backend::start(&redis.flags());
    backend.wait_for_status("/readyz/store", 200);
    redis.process.signal(Signal::STOP);
    backend.wait_for_status("/readyz/store", 503).problem(503);
    redis.stop();
    backend.get("/readyz/store").problem(503);
    backend.get("/readyz").ok();
    redis.restart();
    backend.wait_for_status("/readyz/store", 200);
}
