//! Sessions resume where they should, and nowhere else.

use std::sync::mpsc;

use harness::{DEADLINE, Nginx, Peer, Run, Target, command, echo};
use rustls::{AlertDescription, HandshakeKind};

use crate::rig::{Rig, alert, resumes};

#[test]
fn a_client_resumes_on_any_worker_and_across_a_renewal() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--threads 3");
    for client in [rig.client(), rig.client().tls12()] {
        assert!(!resumes(&client, proxy.addr()));
        let _busy_workers = [(); 2].map(|()| rig.connect(&proxy));
        assert!(resumes(&client, proxy.addr()));
        rig.pki.issue("proxy");
        proxy.reload();
        assert!(resumes(&client, proxy.addr()));
    }
}

#[test]
fn a_session_from_an_open_listener_does_not_open_one_that_needs_a_certificate() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy_from(&format!(
        r#"
        mode = "reencrypt"
        cert = "proxy.pem"
        key = "proxy.key"
        group.api = {{ target = "{}", target-ca = "ca.pem" }}
        listener = [
            {{ name = "public", listen = "127.0.0.1:0", group = "api", allow-weaker-access = true }},
            {{ name = "private", listen = "127.0.0.1:0", group = "api", client-ca = "ca.pem" }},
        ]
        "#,
        target.addr()
    ));
    let (public, private) = (proxy.listener("public"), proxy.listener("private"));
    for client in [rig.client(), rig.client().tls12()] {
        assert!(!resumes(&client, public) && resumes(&client, public));
        assert_eq!(
            alert(&client, private),
            AlertDescription::CertificateRequired
        );
    }
}

/// rustls keeps a session to its name, but OpenSSL offers one wherever it is told to.
#[test]
fn a_session_from_an_open_name_does_not_open_one_that_needs_a_certificate() {
    let rig = Rig::reencrypt();
    let nginx = Nginx::tls(&rig.target_identity, "return 200 served;");
    let proxy = rig.proxy_from(&format!(
        r#"
        [[listener]]
        listen = "127.0.0.1:0"
        mode = "reencrypt"
        cert = "proxy.pem"
        key = "proxy.key"
        target = "{}"
        target-ca = "ca.pem"
        allow-weaker-access = true

        [[listener.route]]
        server-name = "private.example"
        client-ca = "ca.pem"
        "#,
        nginx.addr()
    ));
    let (addr, session) = (proxy.addr(), rig.pki.folder.path("session"));
    for version in ["-tls1_3", "-tls1_2"] {
        let visit = |name: &str, flag: &str| {
            let line = format!(
                "openssl s_client -connect {addr} {version} -servername {name} \
                 {flag} {session} -ign_eof"
            );
            command(&line).run_with("GET / HTTP/1.0\r\n\r\n").stdout
        };
        assert!(visit("public.example", "-sess_out").contains("served"));
        assert!(visit("public.example", "-sess_in").contains("Reused"));
        let private = visit("private.example", "-sess_in");
        assert!(!private.contains("served"), "{private}");
    }
}

#[test]
fn targets_that_share_a_name_each_resume_their_own_sessions() {
    let rig = Rig::reencrypt();
    let (report, reports) = mpsc::channel();
    let targets = [(); 12].map(|()| {
        let report = report.clone();
        Target::tls(&rig.target_identity).serve(move |mut stream| {
            let request = stream.receive(4)?;
            _ = report.send(stream.conn.handshake_kind());
            stream.send(&request)
        })
    });
    let flags = "--target-name localhost";
    let proxy = rig.balancer(&targets.each_ref(), flags);
    for expected in [
        HandshakeKind::Full,
        HandshakeKind::Resumed,
        HandshakeKind::Resumed,
    ] {
        for _ in &targets {
            assert!(rig.connect(&proxy).echoes());
            assert_eq!(reports.recv_timeout(DEADLINE).unwrap(), Some(expected));
        }
    }
}

#[test]
fn instances_that_share_ticket_keys_resume_each_others_sessions_through_a_rotation() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let [old, new] = ["a1", "b2"].map(|byte| byte.repeat(32));
    let keys = rig.pki.folder.write("tickets", &old);
    let [first, second] =
        [(); 2].map(|()| rig.proxy(target.addr(), &format!("--ticket-keys {keys}")));
    let alone = rig.proxy(target.addr(), "");
    let visitor = || {
        let client = rig.client();
        assert!(!resumes(&client, first.addr()));
        client
    };
    let [now, during, after] = [(); 3].map(|()| visitor());

    assert!(resumes(&now, second.addr()));
    assert!(!resumes(&now, alone.addr()));

    rig.pki.folder.write("tickets", format!("{new}\n{old}\n"));
    second.reload();
    assert!(resumes(&during, second.addr()));

    rig.pki.folder.write("tickets", &new);
    second.reload();
    assert!(resumes(&during, second.addr()));
    assert!(!resumes(&after, second.addr()));
    assert!(!second.stderr().contains(&old));
}
