//! The figures are right, for servers whose behaviour is known.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use harness::{Output, Pki};
use serde_json::Value;

use crate::mock::{MockServer, reply};
use crate::{assert_contains, bench, comparison, failed, number, result};

fn measure(pki: &Pki, site: &MockServer, flags: &str) -> Value {
    run(pki, site, flags).json()
}

fn run(pki: &Pki, site: &MockServer, flags: &str) -> Output {
    bench(&format!(
        "--json --ca {} --url site={} {flags}",
        pki.ca,
        site.url()
    ))
}

#[test]
fn an_added_round_trip_is_paid_once_when_kept_alive_and_thrice_on_a_new_connection() {
    let pki = Pki::new();
    let site = MockServer::new(&pki, |_| reply(200, "hello"));
    let report = measure(
        &pki,
        &site,
        "--rtt 300ms --handshakes kept,full --connections 3 --duration 1s --rounds 1",
    );
    // TCP's handshake, TLS 1.3's, and the request.
    for (workload, round_trips) in [("kept", 1.0), ("full", 3.0)] {
        let median = number(&result(&report, "site", workload)["first_byte_p50_ms"]);
        assert_eq!(
            (median / 300.0).floor(),
            round_trips,
            "{workload}: {median} ms"
        );
    }
}

#[test]
fn a_slower_server_is_told_apart_by_the_delay_that_it_adds() {
    let pki = Pki::new();
    let quick = MockServer::new(&pki, |_| reply(200, "hello"));
    let slow = MockServer::new(&pki, |_| {
        sleep(Duration::from_millis(100));
        reply(200, "hello")
    });
    let report = measure(
        &pki,
        &quick,
        &format!(
            "--url slow={} --rate 5 --connections 1 --duration 1s --rounds 6",
            slow.url()
        ),
    );
    let comparison = &report["comparisons"][0];
    assert_eq!(
        (&comparison["label"], &comparison["against"]),
        (&"slow".into(), &"site".into())
    );
    let latency = &comparison["differences"]["p50_ms"];
    assert_eq!(latency["distinguishable"], true, "{latency}");
    assert_eq!(
        (number(&latency["change"]) / 100.0).round(),
        1.0,
        "{latency}"
    );
    assert_contains(&report["conclusion"], "Against site, slow adds ");
    assert_eq!(report["controls"][0]["label"], "site (control)");
}

#[test]
fn a_stall_shows_in_the_tail_of_an_open_loop() {
    let pki = Pki::new();
    // The first 46 requests are samples and warm-up. A hundred more fall due during the stall.
    let site = MockServer::new(&pki, |earlier| {
        if earlier == 60 {
            sleep(Duration::from_secs(1));
        }
        reply(200, "hello")
    });
    let report = measure(
        &pki,
        &site,
        "--rate 100 --connections 1 --duration 2s --rounds 1",
    );
    let found = result(&report, "site", "");
    assert_eq!(found["requests"], 200);
    // Timed from when each was sent, only one of the 200 would be slow.
    assert!(number(&found["p95_ms"]) > 800.0, "{found:#}");
}

#[test]
fn a_stall_of_100_ms_in_2_s_is_found_at_p99() {
    let pki = Pki::new();
    let steady = MockServer::new(&pki, |_| reply(200, "hello"));
    // After 5 samples, each round has 1 opening request, 1 of warm-up and 40 that are timed.
    let stalling = MockServer::new(&pki, |earlier| {
        if earlier == 5 + 4 * 42 + 10 {
            sleep(Duration::from_millis(100));
        }
        reply(200, "hello")
    });
    let flags = "--rate 200 --connections 1 --warm-up 1ms --duration 2s --rounds 10";
    let report = measure(
        &pki,
        &steady,
        &format!("--url stalling={} {flags}", stalling.url()),
    );

    // The five slowest of its 400 requests fell due in the stall's first 20 ms.
    let p99 = |label| number(&result(&report, label, "")["p99_ms"]);
    assert!(p99("stalling") >= 80.0, "{report:#}");
    let difference = &comparison(&report, "stalling", "site")["differences"]["p99_ms"];
    let change = number(&difference["change"]);
    assert!(
        (change - (p99("stalling") - p99("site"))).abs() < 1e-6,
        "{difference}"
    );
    assert!(number(&difference["interval"][1]) >= change, "{difference}");
    assert_ne!(difference["verdict"], "same");
    assert_contains(&report["conclusion"], " ms at p99 (");
}

#[test]
fn errors_are_a_difference_and_over_1_percent_fail_the_run() {
    let pki = Pki::new();
    let sound = MockServer::new(&pki, |_| reply(200, "hello"));
    let flags = "--rate 500 --connections 1 --warm-up 1ms --duration 400ms --rounds 2";
    let failing = |one_in: usize| {
        let site = MockServer::new(&pki, move |earlier| {
            reply(if earlier % one_in == 9 { 503 } else { 200 }, "hello")
        });
        run(
            &pki,
            &sound,
            &format!("--url failing={} {flags}", site.url()),
        )
    };
    assert_eq!(result(&failing(1000).json(), "failing", "")["errors"], 1);

    let report = failed(failing(50));
    let errors = &comparison(&report, "failing", "site")["differences"]["error_percent"];
    assert_eq!(
        (number(&errors["change"]), &errors["verdict"]),
        (2.0, &"higher".into())
    );
    assert_contains(
        &report["conclusion"],
        "The run failed: failing failed 4 of 200 requests",
    );
    assert_eq!(report["decision"]["costs"], Value::Array(Vec::new()));
}

#[test]
fn a_rate_that_was_not_served_is_not_priced() {
    let pki = Pki::new();
    let quick = MockServer::new(&pki, |_| reply(200, "hello"));
    let slow = MockServer::new(&pki, |_| {
        sleep(Duration::from_millis(20));
        reply(200, "hello")
    });
    let flags = "--rate 200 --connections 1 --duration 100ms --rounds 1";
    let report = measure(&pki, &quick, &format!("--url slow={} {flags}", slow.url()));
    assert_eq!(report["decision"]["costs"], Value::Array(Vec::new()));
    assert_contains(&report["decision"]["unsound"], "slow");
    assert_contains(&report["conclusion"], "did not serve that rate");
}

#[test]
fn only_a_good_status_with_the_right_and_whole_body_counts() {
    let pki = Pki::new();
    let site = MockServer::new(&pki, |earlier| match earlier % 10 {
        6 => reply(503, "hello"),
        7 => reply(200, "hullo"),
        8 => reply(200, "hello, again"),
        9 => "HTTP/1.1 200 X\r\nconnection: close\r\ncontent-length: 5\r\n\r\nhel".into(),
        _ => reply(200, "hello"),
    });
    let report = failed(run(
        &pki,
        &site,
        "--rate 100 --connections 1 --duration 1s --rounds 1",
    ));
    let found = result(&report, "site", "");
    assert_eq!(
        (&found["requests"], &found["errors"]),
        (&60.into(), &40.into())
    );
    assert!(number(&found["requests_per_second"]) <= 60.0, "{found:#}");
    assert_contains(
        &report["warnings"],
        "for 10 of 100 requests, site answered with status 503",
    );
    assert_contains(
        &report["warnings"],
        "for 20 of 100 requests, site sent a body that differs",
    );
    assert_contains(
        &report["warnings"],
        "for 10 of 100 requests, site closed the connection before",
    );
}

#[test]
fn a_server_that_only_fails_has_no_throughput_and_fails_the_run() {
    let pki = Pki::new();
    let site = MockServer::new(&pki, |_| reply(500, "quickly"));
    let report = failed(run(&pki, &site, "--duration 100ms"));
    let found = result(&report, "site", "");
    assert_eq!(
        (number(&found["requests_per_second"]), &found["p50_ms"]),
        (0.0, &Value::Null)
    );
    assert!(number(&found["errors"]) > 0.0);
}

#[test]
fn answers_that_vary_are_checked_for_the_expected_text() {
    let pki = Pki::new();
    let site = MockServer::new(&pki, |earlier| {
        reply(
            200,
            &format!("{} {earlier}", ["stock", "oops"][earlier % 2]),
        )
    });
    let flags = "--rate 100 --connections 1 --duration 200ms --rounds 1";
    let unchecked = measure(&pki, &site, flags);
    assert_eq!(result(&unchecked, "site", "")["errors"], 0);
    assert_contains(&unchecked["warnings"], "The answers of site vary");
    let checked = failed(run(&pki, &site, &format!("{flags} --expect stock")));
    assert_eq!(result(&checked, "site", "")["errors"], 10);
}

#[test]
fn the_capacity_is_no_higher_than_the_server_can_go() {
    let pki = Pki::new();
    let one_at_a_time = Mutex::new(());
    let site = MockServer::new(&pki, move |_| {
        let _guard = one_at_a_time.lock().unwrap();
        sleep(Duration::from_millis(20));
        reply(200, "fifty a second")
    });
    let report = measure(
        &pki,
        &site,
        "--find-knee --rate 5 --connections 8 --duration 1s",
    );
    let capacity = &report["knees"][0];
    assert!(
        (5.0..65.0).contains(&number(&capacity["requests_per_second"])),
        "{capacity:#}"
    );
    assert!(
        number(&capacity["safe_requests_per_second"]) < 50.0,
        "{capacity:#}"
    );
    assert_contains(
        &report["conclusion"],
        "A safe load for one instance of site is ",
    );
}
