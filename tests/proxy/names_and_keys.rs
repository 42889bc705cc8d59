//! Targets known by a URI or a pinned key, and two certificates for one name.

use harness::{End, Identity, Nginx, Peer, Pki, Server, Target, curl, echo, openssl};

use crate::rig::{Rig, assert_mentions, is_served, logged};

fn pinning(rig: &Rig, target: std::net::SocketAddr, pin: &str) -> Server {
    Server::start(&format!(
        "proxy --listen 127.0.0.1:0 --mode reencrypt {} --target {target} --target-pin {pin} \
         --drain-timeout 0s",
        rig.proxy_identity.flags()
    ))
}

#[test]
fn a_uri_name_is_verified_in_place_of_the_host() {
    let mut rig = Rig::reencrypt();
    rig.target_identity = (rig.pki.leaf("db"))
        .hosts(&["spiffe://td/db", "127.0.0.1"])
        .issue();
    let target = rig.target(echo);
    let right = rig.proxy(target.addr(), "--target-name spiffe://td/db");
    assert!(is_served(&rig.client(), right.addr()));
    let wrong = rig.proxy(target.addr(), "--target-name spiffe://td/DB");
    assert!(!is_served(&rig.client(), wrong.addr()));
    assert_mentions(
        &logged(&wrong, "no_target")["error"],
        &["spiffe://td/db", "--target-name"],
    );
}

#[test]
fn a_pin_trusts_its_key_and_nothing_that_the_key_has_signed() {
    let rig = Rig::reencrypt();
    let other = Pki::new();
    let nameless = other.leaf("appliance").hosts(&[]).expired().issue();
    let target = Target::tls(&nameless).serve(echo);
    let pin = rig.pki.folder.copy("pin.pem", &nameless.cert);
    let proxy = pinning(&rig, target.addr(), &pin);
    let mut open = rig.connect(&proxy);
    assert!(open.echoes());
    assert_eq!(proxy.hops()["hops"][1]["policy"]["pinned"], true);

    rig.pki.folder.copy("pin.pem", &other.ca);
    proxy.reload();
    assert_eq!(open.receive_all().1, End::Reset);
    assert!(!is_served(&rig.client(), proxy.addr()));
    assert_mentions(
        &logged(&proxy, "no_target")["error"],
        &["not pinned", "--target-pin"],
    );
}

#[test]
fn a_pinned_certificate_is_of_no_use_without_its_key() {
    let rig = Rig::reencrypt();
    let pinned = &rig.target_identity.cert;
    let thief = Identity::read(pinned, &rig.pki.issue("thief").key);
    for target in [Target::tls(&thief), Target::tls(&thief).tls12()] {
        let target = target.serve(echo);
        let proxy = pinning(&rig, target.addr(), pinned);
        assert!(!is_served(&rig.client(), proxy.addr()));
        assert_mentions(
            &logged(&proxy, "no_target")["error"],
            &["does not match the key"],
        );
    }
}

#[test]
fn a_pin_follows_its_key_into_a_version_1_certificate() {
    let rig = Rig::reencrypt();
    let Identity { cert, key, .. } = &rig.target_identity;
    let [request, old] = ["old.csr", "old.pem"].map(|name| rig.pki.folder.path(name));
    openssl(&format!(
        "req -new -key {key} -subj /CN=printer -out {request}"
    ))
    .success();
    openssl(&format!(
        "x509 -req -in {request} -signkey {key} -out {old}"
    ))
    .success();
    for version in ["TLSv1.2", "TLSv1.3"] {
        let directives = format!("ssl_protocols {version}; return 200 $ssl_protocol;");
        let nginx = Nginx::tls(&Identity::read(&old, key), &directives);
        let proxy = pinning(&rig, nginx.addr(), cert);
        let answer = curl(&format!(
            "--cacert {} https://{}/",
            rig.pki.ca,
            proxy.addr()
        ));
        assert_eq!(answer.success(), version);
    }
}

#[test]
fn the_hello_chooses_between_an_ecdsa_and_an_rsa_certificate() {
    let mut rig = Rig::reencrypt();
    let ecdsa = rig.pki.issue("ecdsa");
    rig.proxy_identity = rig.pki.leaf("rsa").rsa().issue();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), &ecdsa.flags());
    for (options, chosen) in [
        ("", &ecdsa),
        ("-tls1_2", &ecdsa),
        ("-sigalgs rsa_pss_rsae_sha256", &rig.proxy_identity),
        (
            "-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256",
            &rig.proxy_identity,
        ),
    ] {
        let shown = openssl(&format!("s_client -connect {} {options}", proxy.addr())).success();
        let pem = std::fs::read_to_string(&chosen.cert).unwrap();
        assert!(shown.contains(pem.trim()), "{options}: {shown}");
    }
    let expiries = "everyhop_expiry_timestamp_seconds{kind=\"certificate\"}";
    assert_eq!(proxy.metrics().values(expiries).len(), 2);
}
