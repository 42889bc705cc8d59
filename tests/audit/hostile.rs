//! Servers that hang, send garbage or misreport, and certificates with hostile names.

use std::io::{self, Read, Write};

use harness::{Nginx, Pki, Run, Target, everyhop, noise, openssl};
use serde_json::{Value, json};

use crate::findings::Findings;

#[test]
fn a_server_that_hangs_is_unknown() {
    let silent = Target::tcp(|mut stream| io::copy(&mut stream, &mut io::sink()).map(drop));
    Findings::of(&format!(
        "{0} --proxy-admin {0} --timeout 300ms",
        silent.addr()
    ))
    .assert_verdicts(&["UNKNOWN", "UNKNOWN"]);
}

#[test]
fn endless_garbage_never_passes() {
    let warning = [21, 3, 3, 0, 2, 1, 112];
    for garbage in [
        noise(1, 4096),
        warning.repeat(99),
        [22, 3, 3, 0, 1, 0xff].repeat(99),
        [22, 3, 3, 0, 0].repeat(99),
    ] {
        let server = Target::tcp(move |mut stream| {
            loop {
                stream.write_all(&garbage)?;
            }
        });
        let findings = Findings::of(&format!(
            "{0} --backend-admin {0} --timeout 2s",
            server.addr()
        ));
        assert_eq!(findings.0["hops"][0]["verdict"], "UNKNOWN");
        assert_ne!(findings.0["hops"][1]["verdict"], "PASS");
    }
}

#[test]
fn names_from_a_certificate_stay_text() {
    let pki = Pki::new();
    let hostile = pki.issue("hostile");
    let subject = "/CN=<script>alert(1)<\\/script>\x1b[2J\nhop 1 PASS\u{202e}";
    let cert = &hostile.cert;
    let key = &hostile.key;
    openssl(&format!("req -x509 -utf8 -key {key} -out {cert} -subj '{subject}' -addext 'subjectAltName=DNS:<img src=x>'")).success();
    let nginx = Nginx::tls(&hostile, "");
    let page = pki.folder.path("report.html");
    let line = format!(
        "audit {} --ca {} --html {page} --timeout 20s",
        nginx.addr(),
        pki.ca
    );

    let terminal = everyhop(&line).run().exits_with(1).stdout;
    assert!(terminal.contains(r"\u{1b}[2J\nhop"), "{terminal}");
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;script&gt;alert(1)") && page.contains("&lt;img src=x&gt;"));
    for raw in ["<script", "<img", "\x1b", "\u{202e}", "://"] {
        assert!(!page.contains(raw), "{raw:?} in the page");
    }
    assert!(!terminal.contains(['\x1b', '\u{202e}']) && !terminal.contains("\nhop 1"));
}

/// An admin endpoint that reports whatever a test likes.
fn admin(hops: Value) -> Target {
    let body = json!({ "format": 1, "role": "proxy", "version": "0", "hops": hops }).to_string();
    Target::tcp(move |mut stream| {
        let _ = stream.read(&mut [0; 4096])?;
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    })
}

fn hop(direction: &str, nginx: &Nginx, transport: &str) -> Value {
    json!({
        "direction": direction, "address": nginx.addr().to_string(), "transport": transport,
        "server_names": [], "proxy_protocol": false, "negotiated": [], "peer_certificates": [],
    })
}

#[test]
fn a_passthrough_that_ends_tls_itself_fails() {
    let pki = Pki::new();
    let [front, back] = ["front", "back"].map(|name| Nginx::tls(&pki.issue(name), ""));
    let admin = admin(json!([
        hop("inbound", &front, "passthrough"),
        hop("outbound", &back, "passthrough")
    ]));
    Findings::of(&format!("--proxy-admin {} --ca {}", admin.addr(), pki.ca))
        .assert_verdicts(&["FAIL", "PASS"])
        .assert_fails(0, &["passthrough"]);
}

/// Through tunnels, servers on different machines seem to have one address.
#[test]
fn one_servers_report_does_not_hide_anothers_at_the_same_address() {
    let pki = Pki::new();
    let nginx = Nginx::tls(&pki.issue("nginx"), "");
    let [secure, open] = ["tls", "plaintext"].map(|transport| {
        admin(json!([
            hop("inbound", &nginx, transport),
            hop("outbound", &nginx, "tls")
        ]))
    });
    let admins = format!(
        "--proxy-admin {} --proxy-admin {}",
        secure.addr(),
        open.addr()
    );
    Findings::of(&format!("{admins} --ca {}", pki.ca)).assert_verdicts(&["PASS", "FAIL", "PASS"]);
}

#[test]
fn a_reported_need_for_client_certificates_is_probed() {
    let pki = Pki::new();
    let open = Nginx::tls(&pki.issue("open"), "");
    let mut listener = hop("inbound", &open, "tls");
    listener["policy"] = json!({
        "min_version": "1.2", "verifies_peer": true, "checks_revocation": false,
        "certificates": [], "authorities": [],
    });
    let admin = admin(json!([listener]));
    Findings::of(&format!("--proxy-admin {} --ca {}", admin.addr(), pki.ca))
        .assert_fails(0, &["client_certificate"])
        .assert_fact("1 unknown unknown: the proxy knows no target");
}
