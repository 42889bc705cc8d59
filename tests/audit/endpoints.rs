//! Servers that are not ours, given as endpoints.

use harness::{Nginx, Pki, Port, Redis, Run, everyhop, openssl};

use crate::balancer::Balancer;
use crate::findings::Findings;

pub const OLD_TLS: &str = "ssl_ciphers DEFAULT:@SECLEVEL=0;";

fn audit(pki: &Pki, nginx: &Nginx, flags: &str) -> Findings {
    Findings::of(&format!("https://{} --ca {} {flags}", nginx.addr(), pki.ca))
}

#[test]
fn a_secure_nginx_and_a_secure_redis_pass() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.issue("nginx"), "");
    let redis = Redis::tls(&pki);
    let findings = audit(
        &pki,
        &nginx,
        &format!("{} {} --crl {}", redis.url(), redis.addr(), pki.crl(&[])),
    );
    findings
        .assert_verdicts(&["PASS"; 3])
        .assert_fact("0 pass probed: refuses plaintext, with HTTP 400")
        .assert_fact("0 pass probed: refuses TLS 1.1, TLS 1.0 and SSL 3.0")
        .assert_fact("1 pass probed: not revoked")
        .assert_fact("1 note probed: asks for no client certificate")
        .assert_unchecked("writers' connections");
    assert_eq!(findings.0["hops"][0]["negotiated"]["alpn"], "h2");
}

#[test]
fn each_fault_of_a_certificate_fails_its_own_check() {
    let pki = Pki::new();
    let other = Pki::new();
    let revoked = pki.issue("revoked");
    let flags = format!("--crl {}", pki.crl(&[&revoked]));
    let all_wrong = other.leaf("all").hosts(&["a.test"]).expired().issue();
    for (identity, checks) in [
        (other.issue("untrusted"), &["chain"][..]),
        (pki.leaf("misnamed").hosts(&["a.test"]).issue(), &["name"]),
        (pki.leaf("old").expired().issue(), &["expiry"]),
        (revoked, &["revocation"]),
        (all_wrong, &["chain", "name", "expiry"]),
    ] {
        audit(&pki, &Nginx::tls(&identity, ""), &flags).assert_fails(0, checks);
    }
}

#[test]
fn a_private_ca_is_untrusted_until_it_is_named() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.leaf("api").hosts(&["a.test"]).issue(), "");
    Findings::of(&format!("{} --server-name a.test", nginx.addr())).assert_fails(0, &["chain"]);
    audit(&pki, &nginx, "--server-name A.test").assert_verdicts(&["PASS"]);
    let tunnelled = format!(
        "https://a.test --connect-to a.test:443={} --ca {}",
        nginx.addr(),
        pki.ca
    );
    Findings::of(&tunnelled).assert_verdicts(&["PASS"]);
}

#[test]
fn an_expired_ca_fails_unless_it_has_been_renewed() {
    let pki = Pki::new();
    let [key, current, expired] = ["root.key", "root.pem", "old.pem"].map(|f| pki.folder.path(f));
    let leaf = pki.issue("nginx");
    for line in [
        format!("req -x509 -nodes -newkey rsa:2048 -subj /CN=root -keyout {key} -out {current}"),
        format!("x509 -in {current} -signkey {key} -days -1 -out {expired}"),
        format!(
            "req -x509 -key {} -out {} -subj /CN=a -CA {current} -CAkey {key} \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
            leaf.key, leaf.cert
        ),
    ] {
        openssl(&line).success();
    }
    let nginx = Nginx::tls(&leaf, "");
    let line = format!("{} --ca {expired}", nginx.addr());
    Findings::of(&line).assert_fails(0, &["expiry"]);
    Findings::of(&format!("{line} --ca {current}")).assert_verdicts(&["PASS"]);
}

#[test]
fn a_crl_from_another_ca_proves_nothing() {
    let pki = Pki::new();
    let other = Pki::new();
    let nginx = Nginx::tls(&pki.issue("nginx"), "");
    audit(&pki, &nginx, &format!("--crl {}", other.crl(&[]))).assert_verdicts(&["UNKNOWN"]);
}

#[test]
fn tls_1_0_fails() {
    let pki = Pki::new();
    let versions = "--tls-protocols 'TLSv1 TLSv1.2' --tls-ciphers DEFAULT:@SECLEVEL=0";
    let redis = Redis::builder().tls(&pki).args(versions).start();
    Findings::of(&format!("{} --ca {}", redis.url(), pki.ca))
        .assert_fails(0, &["versions"])
        .assert_fact("0 fail probed: accepts TLS 1.0");
}

#[test]
fn a_limit_on_connections_does_not_hide_tls_1_0() {
    let pki = Pki::new();
    let versions = "--tls-protocols 'TLSv1 TLSv1.2' --tls-ciphers DEFAULT:@SECLEVEL=0";
    let redis = Redis::builder().tls(&pki).args(versions).start();
    let limited = Balancer::start(
        "limit_conn_zone $binary_remote_addr zone=clients:1m;",
        &format!("limit_conn clients 4; proxy_pass {};", redis.addr()),
    );
    Findings::of(&format!("rediss://{} --ca {}", limited.port.addr(), pki.ca))
        .assert_fact("0 fail probed: accepts TLS 1.0");
}

#[test]
fn a_suite_without_encryption_fails() {
    let pki = Pki::new();
    let nginx = Nginx::tls(
        &pki.issue("nginx"),
        "ssl_ciphers HIGH:eNULL:!aNULL:@SECLEVEL=0;",
    );
    audit(&pki, &nginx, "").assert_fails(0, &["suites"]);
}

#[test]
fn a_short_key_fails() {
    let pki = Pki::new();
    let mut weak = pki.issue("weak");
    (weak.cert, weak.key) = (pki.folder.path("c"), pki.folder.path("k"));
    openssl(&format!(
        "req -x509 -nodes -newkey rsa:1024 -subj /CN=a -out {} -keyout {}",
        weak.cert, weak.key
    ))
    .success();
    audit(&pki, &Nginx::tls(&weak, OLD_TLS), "")
        .assert_fact("0 fail probed: the RSA-1024 key is too short");
}

#[test]
fn plaintext_fails_on_loopback_too_and_no_password_is_shown() {
    let redis = Redis::builder().password("hunter2").start();
    let nginx = Nginx::plain("");
    let findings = Findings::of(&format!(
        "redis://:hunter2@{} {} --timeout 6s",
        redis.addr(),
        nginx.addr()
    ));
    findings
        .assert_fails(0, &["plaintext"])
        .assert_fails(1, &["plaintext"]);
    assert!(!findings.0.to_string().contains("hunter2"));
}

#[test]
fn a_port_that_also_serves_plaintext_never_passes() {
    let pki = Pki::new();
    let tls = Nginx::tls(&pki.issue("nginx"), "");
    for (rule, verdict) in [
        ("if ($server_protocol = HTTP/1.0) { return 426; }", "FAIL"),
        ("if ($http_host = '') { return 444; }", "FAIL"),
        ("location = / { return 400; }", "UNKNOWN"),
    ] {
        let plain = Nginx::plain(&format!("{rule} location / {{ return 200 secret; }}"));
        let choice = format!(
            "map $ssl_preread_protocol $to {{ '' {}; default {}; }}",
            plain.addr(),
            tls.addr()
        );
        let both = Balancer::start(&choice, "ssl_preread on; proxy_pass $to;");
        Findings::of(&format!("{} --ca {}", both.port.addr(), pki.ca)).assert_verdicts(&[verdict]);
    }
}

#[test]
fn a_closed_port_is_unknown() {
    let port = Port::reserve();
    Findings::of(&port.addr().to_string())
        .assert_verdicts(&["UNKNOWN"])
        .assert_fact("0 unknown unknown: unreachable from here");
}

#[test]
fn redis_shows_which_clients_it_admits_in_either_version() {
    let pki = Pki::new();
    let other = Pki::new();
    let clients = format!(
        "{} {}",
        pki.issue("ours").flags(),
        other.issue("theirs").flags()
    );
    for version in ["TLSv1.2", "TLSv1.3"] {
        let args = format!("--tls-auth-clients yes --tls-protocols {version}");
        let redis = Redis::builder().tls(&pki).args(&args).start();
        Findings::of(&format!("{} --ca {} {clients}", redis.url(), pki.ca))
            .assert_verdicts(&["PASS"])
            .assert_fact("0 pass probed: refuses clients without a certificate")
            .assert_fact("0 pass probed: admits CN=ours")
            .assert_fact("0 pass probed: refuses CN=theirs");
    }
}

#[test]
fn asking_for_a_certificate_is_not_requiring_one() {
    let pki = Pki::new();
    let redis = Redis::builder()
        .tls(&pki)
        .args("--tls-auth-clients optional")
        .start();
    Findings::of(&format!("{} --ca {}", redis.url(), pki.ca))
        .assert_fact("0 note probed: asks for a client certificate, but completes TLS without one");
}

#[test]
fn a_server_behind_the_proxy_protocol_can_be_probed() {
    let pki = Pki::new();
    let nginx = Nginx::tls_with("proxy_protocol", &pki.issue("nginx"), "");
    audit(&pki, &nginx, "").assert_verdicts(&["UNKNOWN"]);
    audit(&pki, &nginx, "--send-proxy-protocol").assert_verdicts(&["PASS"]);
}

#[test]
fn bad_usage_exits_2_with_its_cause() {
    for (line, cause) in [
        ("", "nothing to audit"),
        ("localhost", "no port"),
        ("redis://:hunter2@localhost:port", "endpoint 1"),
        ("localhost:1 --ca missing.pem", "missing.pem"),
        ("localhost:1 --cert a.pem", "needs one --key"),
        ("localhost:1 --impostor 127.0.0.1:0", "cannot be used with"),
    ] {
        let output = everyhop(&format!("audit {line}")).run().failure(2);
        assert!(
            output.contains(cause) && !output.contains("hunter2"),
            "{output}"
        );
    }
}
