//! `--client-ca` and `--client-crl`.

use harness::{End, Peer, Pki, Server, echo, wait_until};
use rustls::AlertDescription;

use crate::rig::{Mode, Rig, alert, assert_mentions, is_served, logged, resumes};

#[test]
fn only_a_current_certificate_from_the_named_ca_is_let_in() {
    for rig in [Rig::reencrypt(), Rig::new(Mode::Offload)] {
        let clients = Pki::new();
        let (sound, revoked) = (clients.issue("shop"), clients.issue("thief"));
        let (ca, crl) = (&clients.ca, clients.crl(&[&revoked]));
        let target = rig.target(echo);
        let flags = format!("--client-ca {ca} --client-crl {crl}");
        let proxy = rig.proxy(target.addr(), &flags);

        let refusal = alert(&rig.client(), proxy.addr());
        assert_eq!(refusal, AlertDescription::CertificateRequired);
        assert_mentions(logged(&proxy, "client_tls_error"), &["--client-ca"]);
        for (identity, expected) in [
            // The targets' CA is not the clients'.
            (rig.pki.issue("stranger"), AlertDescription::UnknownCA),
            (
                clients.leaf("old").expired().issue(),
                AlertDescription::CertificateExpired,
            ),
            (revoked, AlertDescription::CertificateRevoked),
        ] {
            for client in [rig.client(), rig.client().tls12()] {
                assert_eq!(alert(&client.identity(&identity), proxy.addr()), expected);
            }
        }
        for client in [rig.client(), rig.client().tls12()] {
            assert!(is_served(&client.identity(&sound), proxy.addr()));
        }
    }
}

#[test]
fn revocation_reaches_open_connections_and_resumed_sessions() {
    let rig = Rig::reencrypt();
    let (kept, revoked) = (rig.pki.issue("shop"), rig.pki.issue("thief"));
    let target = rig.target(echo);
    let (ca, crl) = (&rig.pki.ca, rig.pki.crl(&[]));
    let flags = format!("--client-ca {ca} --client-crl {crl} --threads 2");
    let proxy = rig.proxy(target.addr(), &flags);
    let addr = proxy.addr();

    let mut innocent = rig.client().identity(&kept).connect(addr).unwrap();
    let thieves = [rig.client(), rig.client().tls12()].map(|client| client.identity(&revoked));
    let mut open = Vec::new();
    for thief in &thieves {
        // One connection with a full handshake, and one with a resumed one.
        for _ in 0..2 {
            open.push(thief.connect(addr).unwrap());
            assert!(open.last_mut().unwrap().echoes());
        }
        assert!(resumes(thief, addr));
    }

    rig.pki.crl(&[&revoked]);
    for mut stream in open {
        assert_eq!(stream.receive_all().1, End::Reset);
    }
    for thief in &thieves {
        assert_eq!(alert(thief, addr), AlertDescription::CertificateRevoked);
    }
    assert!(innocent.echoes());
    assert_eq!(
        logged(&proxy, "client_revoked")["client_identity"],
        "CN=thief"
    );
}

#[test]
fn revocation_reaches_a_client_that_has_only_its_queue_left_to_read() {
    let rig = Rig::reencrypt();
    let thief = rig.pki.issue("thief");
    let target = rig.target(|mut stream| {
        stream.receive_all();
        stream.send(&vec![0; 512 << 10])?;
        stream.half_close()
    });
    let crl = rig.pki.crl(&[]);
    let flags = format!("--client-ca {} --client-crl {crl}", rig.pki.ca);
    let proxy = rig.proxy(target.addr(), &flags);
    let mut stream = rig.client().identity(&thief).connect(proxy.addr()).unwrap();
    stream.send(b"?").unwrap();
    stream.half_close().unwrap();
    proxy.wait_for_metric("everyhop_proxy_bytes_total{from=\"target\"}", 512 << 10);

    rig.pki.crl(&[&thief]);
    logged(&proxy, "client_revoked");
    assert_eq!(stream.receive_all().1, End::Reset);
}

#[test]
fn revocation_reaches_a_connection_whose_listener_is_gone() {
    let rig = Rig::reencrypt();
    let (thief, target) = (rig.pki.issue("thief"), rig.target(echo));
    let file = |name: &str| {
        format!(
            "group.api.target = '{}'\n[[listener]]\nname = '{name}'\nlisten = '127.0.0.1:0'\ngroup = 'api'",
            target.addr()
        )
    };
    let (config, flags) = (rig.write_file(&file("old")), rig.flags());
    let (ca, crl) = (&rig.pki.ca, rig.pki.crl(&[]));
    let proxy = Server::start(&format!(
        "proxy --config {config} {flags} --client-ca {ca} --client-crl {crl}"
    ));
    let mut open = rig.client().identity(&thief).connect(proxy.addr()).unwrap();

    rig.write_file(&file("new"));
    proxy.reload();
    assert!(open.echoes());
    rig.pki.crl(&[&thief]);
    assert_eq!(open.receive_all().1, End::Reset);
}

#[test]
fn a_handshake_that_straddles_a_revocation_gets_nothing_through() {
    let rig = Rig::reencrypt();
    let thief = rig.pki.issue("thief");
    let target = rig.target(echo);
    let (ca, crl) = (&rig.pki.ca, rig.pki.crl(&[]));
    let flags = format!("--client-ca {ca} --client-crl {crl} --handshake-timeout 60s");
    let proxy = rig.proxy(target.addr(), &flags);

    let (connection, hello) = rig.client().identity(&thief).hello();
    let mut socket = harness::connect(proxy.addr()).unwrap();
    socket.send(&hello).unwrap();
    socket.peek(&mut [0]).unwrap();
    rig.pki.crl(&[&thief]);
    proxy.reload();
    assert!(!rustls::StreamOwned::new(connection, socket).echoes());
}

#[test]
fn replacing_the_ca_voids_its_sessions() {
    let (rig, old, new) = (Rig::reencrypt(), Pki::new(), Pki::new());
    let target = rig.target(echo);
    let ca = rig.pki.folder.copy("clients.pem", &old.ca);
    let proxy = rig.proxy(target.addr(), &format!("--client-ca {ca}"));
    let client = rig.client().identity(&old.issue("shop"));
    assert!(!resumes(&client, proxy.addr()) && resumes(&client, proxy.addr()));

    rig.pki.folder.copy("clients.pem", &new.ca);
    proxy.reload();
    assert_eq!(alert(&client, proxy.addr()), AlertDescription::UnknownCA);
    let client = rig.client().identity(&new.issue("shop"));
    assert!(is_served(&client, proxy.addr()));
}

#[test]
fn a_crl_that_lapses_while_in_use_lets_nobody_in_until_it_is_renewed() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let flags = format!(
        "--client-ca {} --client-crl {}",
        rig.pki.ca,
        rig.pki.crl(&[])
    );
    let proxy = rig.proxy(target.addr(), &flags);
    let client = rig.client().identity(&rig.pki.issue("shop"));

    rig.pki
        .write_crl("crl.pem", &[], time::Duration::seconds(8));
    proxy.reload();
    // These resume, which skips the verifier.
    wait_until("the CRL to lapse", || !is_served(&client, proxy.addr()));
    proxy.wait_for_line("the CRL has lapsed");

    rig.pki.crl(&[]);
    wait_until("the new CRL", || is_served(&client, proxy.addr()));
}
