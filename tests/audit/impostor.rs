//! `audit --impostor`, behind balancers that verify and balancers that do not.

use std::io::Write;
use std::net::SocketAddr;

use harness::{Pki, Server, connect, curl, everyhop};

use crate::balancer::Balancer;

fn impostor(flags: &str) -> Server {
    Server::from_command(&mut everyhop(&format!(
        "audit --impostor 127.0.0.1:0 {flags}"
    )))
}

#[track_caller]
fn assert_ends(mut impostor: Server, code: i32, parts: [&str; 2]) {
    let output = impostor.finish().exits_with(code);
    assert!(
        output.stdout.starts_with(parts[0]) && output.stdout.contains(parts[1]),
        "{output:?}"
    );
    assert!(!(output.stdout + &output.stderr).contains("secret"));
}

/// Sends a request through nginx's stream module, which listens in plaintext.
fn through_nginx(target: SocketAddr, directives: &str) -> Balancer {
    let nginx = Balancer::start("", &format!("proxy_pass {target}; {directives}"));
    curl(&format!("http://{}/secret", nginx.port.addr()));
    nginx
}

#[test]
fn it_catches_nginx_at_its_defaults() {
    for (directives, sent) in [
        ("proxy_ssl on;", "accepted the impostor's certificate"),
        (
            "proxy_ssl on; proxy_protocol on;",
            "accepted the impostor's certificate",
        ),
        ("", "in plaintext"),
    ] {
        let impostor = impostor("");
        let _nginx = through_nginx(impostor.addr(), directives);
        assert_ends(impostor, 1, ["FAIL", sent]);
    }
}

#[test]
fn a_peer_that_leaves_without_an_alert_does_not_pass() {
    let pki = Pki::new();
    let impostor = impostor("--timeout 8s");
    let verify = format!(
        "proxy_ssl on; proxy_ssl_verify on; proxy_ssl_trusted_certificate {};",
        pki.ca
    );
    let _nginx = through_nginx(impostor.addr(), &verify);
    assert_ends(impostor, 1, ["UNKNOWN", "no alert"]);
}

#[test]
fn our_proxy_passes_on_every_kind_of_bad_certificate() {
    let pki = Pki::new();
    let own = pki.issue("proxy").flags();
    let revoked = pki.issue("revoked");
    let crl = pki.crl(&[&revoked]);
    for (presented, alert) in [
        (String::new(), "UnknownCA"),
        (
            pki.leaf("misnamed").hosts(&["a.test"]).issue().flags(),
            "BadCertificate",
        ),
        (
            pki.leaf("old").expired().issue().flags(),
            "CertificateExpired",
        ),
        (revoked.flags(), "CertificateRevoked"),
    ] {
        let impostor = impostor(&presented);
        let proxy = Server::start(&format!(
            "proxy --listen 127.0.0.1:0 --mode reencrypt {own} --target {} --target-ca {} --target-crl {crl}",
            impostor.addr(),
            pki.ca
        ));
        curl(&format!(
            "--cacert {} https://{}/secret",
            pki.ca,
            proxy.addr()
        ));
        assert_ends(impostor, 0, ["PASS", alert]);
    }
}

#[test]
fn health_checks_and_silent_peers_do_not_hold_up_the_verdict() {
    let impostor = impostor("--json");
    drop(connect(impostor.addr()).unwrap());
    let mut stalled = connect(impostor.addr()).unwrap();
    stalled.write_all(b"PROXY ").unwrap();
    curl(&format!("https://{}/secret", impostor.addr()));
    assert_ends(impostor, 0, ["{", r#""verdict": "PASS""#]);
}

#[test]
fn no_verdict_in_time_is_unknown() {
    assert_ends(
        impostor("--timeout 100ms"),
        1,
        ["UNKNOWN", "no peer connected"],
    );
}
