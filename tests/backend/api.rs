//! The routes, which give the same answers from every store and on every protocol.

use harness::{Folder, Redis, Run, Server, curl, everyhop};

use crate::fixture::{Backend, numbers, stock_many, stocked};

const INVENTORY: &str =
    "sku,location,quantity\nA,NYC,7\nA,SEA,0\nB,NYC,2\n\"x,{y} é/+\",\"N, Y\",3\n";
const A_NYC: &str = r#"{"sku":"A","location":"NYC","quantity":7}"#;
const A_SEA: &str = r#"{"sku":"A","location":"SEA","quantity":0}"#;
const B_NYC: &str = r#"{"sku":"B","location":"NYC","quantity":2}"#;

/// Runs `check` on the embedded store, on Redis, and on Redis with the cache cold and warm.
fn on_every_store(check: impl Fn(&Backend)) {
    let folder = Folder::new();
    let redis = Redis::plain();
    let file = folder.write("inventory.csv", INVENTORY);
    everyhop(&format!("ingest {file} {}", redis.flags()))
        .run()
        .success();
    check(&Backend::start(&format!("--inventory {file}")));
    check(&Backend::start(&format!(
        "{} --cache-size 0 --threads 2",
        redis.flags()
    )));
    let cached = Backend::start(&redis.flags());
    (0..3).for_each(|_| check(&cached));
}

/// The records of an answer as text, sorted, since SKUs come as they arrive.
fn sorted(body: &str) -> Vec<String> {
    let records: Vec<Box<serde_json::value::RawValue>> = serde_json::from_str(body).unwrap();
    let mut records: Vec<_> = records
        .iter()
        .map(|record| record.get().to_owned())
        .collect();
    records.sort();
    records
}

#[test]
fn a_list_gives_each_existing_record_once_on_every_protocol() {
    on_every_store(|backend| {
        for protocol in ["--http1.0 --no-alpn", "--http1.1", "--http2"] {
            let body = backend
                .curl(protocol, "/v1/inventory?skus=A,missing,B,A&sku=B")
                .success();
            assert_eq!(sorted(&body), [A_NYC, A_SEA, B_NYC]);
            let body = backend
                .curl(
                    &format!("{protocol} --data skus=B,A --data locations=NYC"),
                    "/v1/inventory",
                )
                .success();
            assert_eq!(sorted(&body), [A_NYC, B_NYC]);
        }
    });
}

#[test]
fn missing_locations_leave_no_null_and_no_stray_comma() {
    on_every_store(|backend| {
        assert_eq!(
            backend
                .get("/v1/inventory?skus=B,A,C&locations=x,SEA,y,SEA")
                .ok(),
            format!("[{A_SEA}]")
        );
        assert_eq!(backend.get("/v1/inventory?skus=A,B&locations=x").ok(), "[]");
    });
}

#[test]
fn one_sku_takes_the_same_options_and_may_not_be_found() {
    on_every_store(|backend| {
        let body = backend
            .get("/v1/inventory/A?location=SEA&view=availability")
            .ok();
        assert_eq!(body, r#"[{"sku":"A","location":"SEA","in_stock":false}]"#);
        backend.get("/v1/inventory/missing").problem(404);
        backend.get("/v1/inventory/B?locations=SEA").problem(404);
    });
}

#[test]
fn names_may_hold_commas_braces_spaces_and_any_text() {
    on_every_store(|backend| {
        for url in [
            "/v1/inventory?sku=x,%7By%7D+%C3%A9/%2B&location=N,+Y",
            "/v1/inventory/x,%7By%7D%20%C3%A9%2F+",
        ] {
            assert_eq!(backend.get(url).records()[0]["sku"], "x,{y} é/+");
        }
    });
}

#[test]
fn a_form_saved_with_a_line_break_keeps_its_last_sku() {
    on_every_store(|backend| {
        assert_eq!(
            backend.connect().post("skus=missing,B\r\n").ok(),
            format!("[{B_NYC}]")
        )
    });
}

#[test]
fn a_form_of_several_lines_is_refused_and_not_half_answered() {
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    let detail = backend.connect().post("skus=B,\nA\n").problem(400);
    assert!(detail.contains("more than one line"), "{detail}");
}

#[test]
fn a_refusal_reaches_an_http2_client_that_is_still_sending() {
    let folder = Folder::new();
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    let file = folder.write("long", "x".repeat(10 << 20));
    for (options, status) in [("", "413"), ("-H content-type:text/plain", "415")] {
        let options = format!("--http2 --no-fail {options} --data-binary @{file}");
        let problem = backend.curl(&options, "/v1/inventory").success();
        assert!(problem.contains(status), "{problem}");
    }
}

#[test]
fn head_gives_the_length_and_no_body() {
    on_every_store(|backend| {
        for protocol in ["--http1.1", "--http2"] {
            let head = backend
                .curl(&format!("--head {protocol}"), "/v1/inventory/B")
                .success();
            assert!(
                head.contains(&format!("content-length: {}", B_NYC.len() + 2)),
                "{head}"
            );
        }
        assert_eq!(backend.count("unfinished_responses_total"), 0);
    });
}

#[test]
fn a_bad_request_is_a_problem_that_names_its_cause() {
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    let too_long = format!("/v1/inventory/{}", "x".repeat(257));
    for (method, url, status, cause) in [
        ("GET", "/v1/inventory", 400, "no SKU"),
        ("GET", "/v1/inventory?skus=A&view=brief", 400, "\"brief\""),
        (
            "GET",
            "/v1/inventory?skus=A&locatoins=L",
            400,
            "\"locatoins\"",
        ),
        ("GET", "/v1/inventory/A?skus=B", 400, "already names"),
        ("GET", "/v1/inventory/%FF", 400, "UTF-8"),
        ("GET", &too_long, 400, "257 bytes"),
        ("GET", "/v1/inventoryx", 404, "routes"),
        ("DELETE", "/v1/inventory/A", 405, "GET"),
    ] {
        let detail = backend
            .connect()
            .request(method, url, "", "")
            .problem(status);
        assert!(detail.contains(cause), "{url}: {detail}");
    }
    backend
        .connect()
        .request(
            "POST",
            "/v1/inventory",
            "content-type: application/json\r\n",
            "{}",
        )
        .problem(415);
    assert_eq!(backend.count("requests_total{status=\"400\"}"), 6);
}

#[test]
fn requests_are_served_up_to_the_limits_and_refused_past_them() {
    let redis = Redis::plain();
    let skus = stock_many(&redis, 10_000, 10);
    let backend = Backend::start(&redis.flags());
    assert_eq!(
        backend
            .connect()
            .post(&format!("skus={skus}"))
            .records()
            .len(),
        10_000
    );
    assert_eq!(
        backend
            .connect()
            .post(&format!("skus=1,2&locations=L,{}", numbers(999)))
            .records()
            .len(),
        2
    );
    assert!(
        backend
            .connect()
            .post(&format!("skus={skus},more"))
            .problem(400)
            .contains("10000")
    );
    assert!(
        backend
            .connect()
            .post(&format!("skus=1&locations={}", numbers(1001)))
            .problem(400)
            .contains("1000")
    );

    // The length alone is enough: the body never comes.
    let mut client = backend.connect();
    client.send_raw("POST /v1/inventory HTTP/1.1\r\nhost: x\r\ncontent-length: 10000000\r\n\r\n");
    client.response().unwrap().problem(413);

    for protocol in ["--http1.1", "--http2"] {
        let status = |url: &str| {
            backend
                .curl(&format!("{protocol} -o /dev/null -w %{{http_code}}"), url)
                .success()
        };
        assert_eq!(status(&format!("/v1/inventory?skus={skus}")), "200");
        assert_eq!(
            status(&format!(
                "/v1/inventory?skus={skus}&_={}",
                "x".repeat(13_000)
            )),
            "414"
        );
    }
}

#[test]
fn skus_far_larger_than_the_last_ones_all_arrive_once() {
    let redis = stocked();
    let skus = stock_many(&redis, 60, 100_000);
    let backend = Backend::start(&redis.flags());
    for _ in 0..3 {
        (0..30).for_each(|_| assert_eq!(backend.quantity("A"), Some(1)));
        let records = backend.get(&format!("/v1/inventory?skus={skus}")).records();
        let mut found: Vec<usize> = records
            .iter()
            .map(|record| record["sku"].as_str().unwrap().parse().unwrap())
            .collect();
        found.sort();
        assert_eq!(found, Vec::from_iter(0..60));
    }
}

#[test]
fn plain_http_needs_the_flag_and_speaks_both_versions() {
    let folder = Folder::new();
    let line = format!(
        "backend --listen 127.0.0.1:0 --inventory {}",
        folder.write("inventory.csv", INVENTORY)
    );
    assert!(
        everyhop(&line)
            .run()
            .failure(2)
            .contains("--allow-plaintext")
    );
    let backend = Server::start(&format!("{line} --allow-plaintext"));
    for protocol in ["--http1.1", "--http2-prior-knowledge"] {
        assert_eq!(
            curl(&format!(
                "{protocol} http://{}/v1/inventory/B",
                backend.addr()
            ))
            .success(),
            format!("[{B_NYC}]")
        );
    }
}
