//! `--url`, against nginx.

use std::fs;

use harness::{Folder, Nginx, Pki, Port};

use crate::{assert_contains, bench, number, result};

const SHORT: &str = "--connections 2 --duration 200ms --rounds 2";

#[test]
fn each_kind_of_handshake_is_what_it_says_on_both_http_versions() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.issue("nginx"), "");
    nginx.folder.write("page", harness::noise(1, 200_000));
    let flags = format!(
        "--ca {} --url a=https://{}/page --http 1.1,2 --handshakes kept,resumed,full",
        pki.ca,
        nginx.addr()
    );
    let report = bench(&format!("--json {SHORT} {flags}")).json();

    assert_eq!(report["results"].as_array().unwrap().len(), 6);
    for (http, alpn) in [("1.1", "http/1.1"), ("2", "h2")] {
        for (handshake, resumed) in [("kept", 0.0), ("resumed", 1.0), ("full", 0.0)] {
            let found = result(&report, "a", &format!("HTTP/{http}, {handshake}"));
            let hop = &found["hops"][0];
            assert_eq!(
                (number(&found["errors"]), number(&found["answer_bytes"])),
                (0.0, 200_000.0),
                "{found:#}"
            );
            assert_eq!(number(&hop["resumed_share"]), resumed, "{found:#}");
            assert_eq!(hop["sessions"][0]["alpn"], alpn);
            let handshakes = if handshake == "kept" {
                4.0
            } else {
                number(&found["requests"])
            };
            assert_eq!(
                number(&hop["sessions"][0]["count"]),
                handshakes,
                "{found:#}"
            );
        }
    }
}

#[test]
fn a_server_that_closes_connections_gracefully_has_no_errors() {
    let pki = Pki::new();
    let nginx = Nginx::tls(
        &pki.issue("nginx"),
        "keepalive_requests 10; return 200 hello;",
    );
    let flags = "--http 1.1,2 --connections 2 --streams 4 --rate 1000 --duration 200ms --rounds 1";
    let report = bench(&format!(
        "--json --ca {} --url a=https://{} {flags}",
        pki.ca,
        nginx.addr()
    ))
    .json();
    for http in ["HTTP/1.1", "HTTP/2"] {
        let found = result(&report, "a", http);
        assert_eq!(
            (&found["requests"], &found["errors"]),
            (&200.into(), &0.into()),
            "{found:#}"
        );
    }
}

#[test]
fn servers_that_negotiate_differently_get_a_warning() {
    let pki = Pki::new();
    let identity = pki.issue("nginx");
    let usual = Nginx::tls(&identity, "return 200 hello;");
    let other = Nginx::tls(
        &identity,
        "ssl_conf_command Ciphersuites TLS_AES_256_GCM_SHA384; ssl_session_tickets off; return 200 hello;",
    );
    let urls = format!(
        "--url a=https://{} --url b=https://{}",
        usual.addr(),
        other.addr()
    );
    let report = bench(&format!(
        "--json {SHORT} --handshakes resumed --ca {} {urls}",
        pki.ca
    ))
    .json();
    assert_contains(&report["warnings"], "negotiated differently");
    assert_contains(&report["warnings"], "AES-256-GCM");
    assert_contains(&report["warnings"], "b resumed under 95%");
}

#[test]
fn a_client_certificate_is_presented() {
    let pki = Pki::new();
    let nginx = Nginx::tls(
        &pki.issue("nginx"),
        &format!(
            "ssl_verify_client on; ssl_client_certificate {}; return 200 hello;",
            pki.ca
        ),
    );
    let line = format!("{SHORT} --ca {} --url a=https://{}", pki.ca, nginx.addr());
    assert_contains(
        bench(&line).exits_with(1).stdout,
        "answered with status 400",
    );
    assert_contains(
        bench(&format!("{line} {}", pki.issue("client").flags())).success(),
        "a answered ",
    );
}

#[test]
fn a_url_that_cannot_be_reached_or_verified_stops_the_run_with_the_cause() {
    let pki = Pki::new();
    let untrusted = Pki::new();
    let closed = Port::reserve();
    let nginx = Nginx::tls_with("", &pki.issue("nginx"), "return 200 hello;");
    let plain = Nginx::plain("return 200 hello;");
    let cases = [
        (closed.addr(), &pki, "", "could not be reached"),
        (plain.addr(), &pki, "", "does not speak TLS"),
        (nginx.addr(), &untrusted, "", "untrusted CA"),
        (
            nginx.addr(),
            &pki,
            "--server-name other.test",
            "not \"other.test\"",
        ),
        (nginx.addr(), &pki, "--http 2", "protocol"),
    ];
    for (address, trusted, flags, cause) in cases {
        let output = bench(&format!(
            "--ca {} --url edge=https://{address} {flags}",
            trusted.ca
        ))
        .exits_with(1);
        assert_contains(&output.stderr, &format!("edge (https://{address})"));
        assert_contains(&output.stderr, cause);
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn plain_http_must_be_allowed() {
    let nginx = Nginx::plain("return 200 hello;");
    let line = format!("{SHORT} --url http://{}/?a=b", nginx.addr());
    assert_contains(bench(&line).failure(2), "--allow-plaintext");
    assert_contains(
        bench(&format!("{line} --allow-plaintext")).success(),
        "plaintext",
    );
}

#[test]
fn bad_usage_is_refused_before_any_load() {
    let closed = Port::reserve();
    let url = format!("https://{}", closed.addr());
    let cases = [
        (format!("--url a={url} --url a={url}"), "two candidates"),
        (format!("--url a={}", closed.addr()), "https://"),
        (
            format!("--url a=https://user:secret@{}", closed.addr()),
            "password",
        ),
        (format!("--url a={url} --modes direct"), "--modes"),
        (format!("--url a={url} --rtt hop2=1ms"), "only hop 1"),
        (format!("--url a={url} --ca missing.pem"), "missing.pem"),
        ("--peer reencrypt=true".into(), "two candidates"),
        ("--rate 0".into(), "--rate"),
        ("--rounds 0".into(), "--rounds"),
        ("--duration 0s".into(), "--duration"),
        ("--streams 4 --http 1.1".into(), "--http 2"),
        ("--html missing/report.html".into(), "no folder"),
    ];
    for (line, cause) in cases {
        let error = bench(&line).failure(2);
        assert_contains(&error, cause);
        assert!(!error.contains("secret"), "{error}");
    }
}

#[test]
fn labels_stay_text_in_every_report() {
    let pki = Pki::new();
    let folder = Folder::new();
    let nginx = Nginx::tls(&pki.issue("nginx"), "return 200 hello;");
    let html = folder.path("report.html");
    let svg = folder.path("chart.svg");
    let url = format!("https://{}", nginx.addr());
    let urls = format!("--url '<script>x</script>={url}' --url '\x1b[2J\"b={url}/<i>'");
    let table = bench(&format!(
        "{SHORT} --ca {} {urls} --html {html} --svg {svg}",
        pki.ca
    ))
    .success();

    assert_contains(&table, "<script>x</script>");
    assert!(!table.contains('\x1b'));
    for file in [html, svg] {
        let markup = fs::read_to_string(file).unwrap();
        assert_contains(&markup, "&lt;script&gt;x&lt;/script&gt;");
        assert_contains(&markup, "<svg");
        for unwanted in ["<script", "<i>", "\x1b", "src=", "href="] {
            assert!(!markup.contains(unwanted), "{unwanted:?} in {markup}");
        }
    }
}
