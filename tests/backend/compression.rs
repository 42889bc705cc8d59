//! `--compress`, as curl sees it.

use harness::{Redis, wait_until};

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, numbers, stock_many, stocked};

/// The coding, the bytes that were sent and the `Vary` header, and then the sorted SKUs.
fn fetch(backend: &Backend, options: &str, skus: &str) -> (String, usize, Vec<String>) {
    let format = r"-w '\n%header{content-encoding}/%header{vary} %{size_download}'";
    let output = backend.curl(
        &format!("--compressed {format} {options}"),
        &format!("/v1/inventory?skus={skus}"),
    );
    let output = output.success();
    let (body, trailer) = output.rsplit_once('\n').unwrap();
    let (headers, size) = trailer.split_once(' ').unwrap();
    let records: Vec<serde_json::Value> = serde_json::from_str(body).unwrap();
    let mut records: Vec<_> = records.iter().map(ToString::to_string).collect();
    records.sort();
    (headers.to_owned(), size.parse().unwrap(), records)
}

#[test]
fn long_answers_are_compressed_as_the_client_asks_and_decode_to_the_same_records() {
    let redis = stocked();
    let plain = Backend::start(&redis.flags());
    let compressing = Backend::start(&format!("{} --compress", redis.flags()));
    // One chunk, many chunks, and one SKU that is compressed in several pieces.
    for (count, bytes) in [(50, 1000), (600, 1000), (1, 1_000_000)] {
        let skus = stock_many(&redis, count, bytes);
        let (headers, plain_size, expected) = fetch(&plain, "", &skus);
        assert_eq!((&*headers, expected.len()), ("/", count));
        for (options, coding) in [
            ("--http2", "zstd"),
            ("--http1.1 -H 'accept-encoding: zstd'", "zstd"),
            ("--http2 -H 'accept-encoding: zstd;q=0.5, gzip'", "gzip"),
            ("--http1.0 -H 'accept-encoding: gzip'", "gzip"),
            ("-H 'accept-encoding: br'", ""),
        ] {
            let (headers, size, records) = fetch(&compressing, options, &skus);
            assert_eq!(headers, format!("{coding}/accept-encoding"), "{options}");
            assert!(records == expected, "{count} SKUs, {options}");
            assert_eq!(size < plain_size / 10, !coding.is_empty());
        }
    }
    assert_eq!(fetch(&compressing, "", "A").0, "/accept-encoding");
    let no_identity = "-H 'accept-encoding: gzip, identity;q=0'";
    assert_eq!(
        fetch(&compressing, no_identity, "A").0,
        "gzip/accept-encoding"
    );
}

#[test]
fn a_compressed_answer_that_is_cut_is_an_error_to_the_client() {
    let redis = Redis::plain();
    let path = format!("/v1/inventory?skus={}", stock_many(&redis, 600, 1000));
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!(
        "{} --compress --cache-size 0 --redis-timeout 300ms",
        proxy.flags()
    ));
    proxy.inject(r#""sku":"599""#, Fault::Cut);
    for protocol in ["--http1.0", "--http1.1", "--http2"] {
        for coding in ["zstd", "gzip"] {
            let options = format!("{protocol} --compressed -H 'accept-encoding: {coding}'");
            let output = backend.curl(&options, &path);
            assert!(
                !output.status.success() && !output.stdout.ends_with(']'),
                "{options}"
            );
        }
    }
    wait_until("the aborts", || {
        backend.count("unfinished_responses_total{cause=\"store\"}") > 0
    });
}

#[test]
fn a_zstd_stream_counts_its_context_in_the_budget() {
    let redis = Redis::plain();
    stock_many(&redis, 200, 2000);
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!("{} --compress", proxy.flags()));
    proxy.inject(r#""sku":"199""#, Fault::Hold);
    let mut client = backend.connect();
    client.send(
        "GET",
        &format!("/v1/inventory?skus={}", numbers(200)),
        "accept-encoding: zstd\r\n",
        "",
    );
    assert_eq!(
        client.head().unwrap().header("content-encoding"),
        Some("zstd")
    );
    let held = backend.count("buffered_bytes");
    assert!((150_000..700_000).contains(&held), "{held}");
    drop(client);
    proxy.release();
    backend.wait_for_metric("everyhop_backend_buffered_bytes", 0);
}
