//! SKUs with very many or very long records, beside ordinary ones.

use harness::{Redis, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, calls, numbers, stock, stock_many, stocked};

#[test]
fn a_request_of_unknown_size_starts_with_a_sample() {
    let redis = Redis::plain();
    let skus = stock_many(&redis, 128, 100_000);
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&proxy.flags());
    proxy.inject("note", Fault::Hold);
    let mut client = backend.connect();
    client.send_form(&format!("skus={skus}"));
    wait_until("the first reads", || calls(&redis, "hvals") > 0);
    assert!(calls(&redis, "hvals") <= 10);
    proxy.release();
    assert_eq!(client.response().unwrap().records().len(), 128);
}

#[test]
fn wide_skus_behind_narrow_ones_are_not_asked_for_all_at_once() {
    let redis = Redis::plain();
    let wide = stock_many(&redis, 100, 100_000);
    let narrow: Vec<_> = (0..2000).map(|number| format!("N{number}")).collect();
    narrow.iter().for_each(|sku| stock(&redis, sku, 1));
    for count in [20, 700, 2000] {
        let backend = Backend::start(&format!("{} --cache-size 0", redis.flags()));
        let before = calls(&redis, "hvals");
        let form = format!("skus={},{wide}", narrow[..count].join(","));
        assert_eq!(backend.connect().post(&form).records().len(), count + 100);
        // Replies that overfill a chunk are dropped and read again, so a flood shows as repeats.
        let repeats = calls(&redis, "hvals") - before - (count + 100) as u64;
        assert!(repeats < 50, "{repeats} repeats after {count} narrow SKUs");
    }
}

#[test]
fn a_narrow_read_passes_the_wide_ones_that_wait() {
    let redis = stocked();
    stock_many(&redis, 30, 300_000);
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!("{} --cache-size 0", proxy.flags()));
    backend
        .connect()
        .post(&format!("skus={}", numbers(30)))
        .ok();
    let before = calls(&redis, "hvals");
    proxy.inject("note", Fault::Hold);
    let ask = |sku: &str| {
        let mut client = backend.connect();
        client.send("GET", &format!("/v1/inventory/{sku}"), "", "");
        client
    };
    let mut clients: Vec<_> = (0..30).map(|sku| ask(&sku.to_string())).collect();
    backend.wait_for_metric("everyhop_backend_requests_in_flight", 30);
    wait_until("a window of wide reads", || {
        calls(&redis, "hvals") == before + 4
    });
    clients.push(ask("A"));
    wait_until("the narrow read", || calls(&redis, "hvals") == before + 5);
    proxy.release();
    for client in &mut clients {
        assert_eq!(client.response().unwrap().records().len(), 1);
    }
}
