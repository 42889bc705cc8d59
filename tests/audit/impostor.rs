//! `audit --impostor`, behind balancers that verify and balancers that do not.

use std::io::Write;
use std::net::SocketAddr;

use harness::{Pki, Server, connect, curl, everyhop, wait_until};

use crate::balancer::Balancer;

pub fn impostor(flags: &str) -> Server {
    impostor_at("127.0.0.1:0", flags)
}

pub fn impostor_at(address: &str, flags: &str) -> Server {
    Server::from_command(&mut everyhop(&format!(
        "audit --impostor {address} {flags}"
    )))
}

#[track_caller]
pub fn assert_ends(mut impostor: Server, code: i32, parts: [&str; 2]) {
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
    let impostor = impostor("--timeout 4s");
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

/// The flags that give the impostor a CA and a CRL, and the files that make a client trust them.
fn issuer(pki: &Pki) -> (String, String) {
    let crl = pki.crl(&[&pki.issue("revoked")]);
    (
        format!(
            "--issuer-cert {} --issuer-key {} --crl {crl}",
            pki.ca,
            pki.ca_key()
        ),
        crl,
    )
}

fn until_it_ends(impostor: &mut Server, request: &str) {
    wait_until("the series to end", || {
        curl(request);
        !impostor.is_running()
    });
}

#[test]
fn a_series_finds_the_one_check_that_a_client_leaves_out() {
    let pki = Pki::new();
    let other = Pki::new();
    let (flags, crl) = issuer(&pki);
    for (client, code, parts) in [
        (
            format!("--cacert {} --crlfile {crl}", pki.ca),
            0,
            ["PASS", "rejected a revoked certificate"],
        ),
        (
            format!("--cacert {}", pki.ca),
            1,
            ["FAIL", "accepted a revoked certificate"],
        ),
        (
            format!("--cacert {}", other.ca),
            1,
            ["UNKNOWN", "prove nothing"],
        ),
    ] {
        let mut impostor = impostor(&flags);
        let url = format!("https://{}/secret ", impostor.addr());
        until_it_ends(&mut impostor, &format!("{client} {}", url.repeat(8)));
        assert_ends(impostor, code, parts);
    }
}

#[test]
fn with_an_issuer_nginx_passes_though_it_sends_no_alert() {
    let pki = Pki::new();
    let (flags, crl) = issuer(&pki);
    let mut impostor = impostor(&format!("{flags} --server-name api.test"));
    let verify = format!(
        "proxy_ssl on; proxy_ssl_verify on; proxy_ssl_name api.test; proxy_ssl_trusted_certificate {}; proxy_ssl_crl {crl};",
        pki.ca
    );
    let nginx = through_nginx(impostor.addr(), &verify);
    until_it_ends(
        &mut impostor,
        &format!("http://{}/secret ", nginx.port.addr()).repeat(20),
    );
    assert_ends(impostor, 0, ["PASS", "sent nothing"]);
}
