//! Which CRLs count, and what they reach.

use std::io::Write;

use harness::{Redis, Run, Server, Target, echo, everyhop, openssl, wait_until};
use rcgen::{CrlDistributionPoint, CrlIssuingDistributionPoint};

use crate::case::{Case, assert_says, is_echoed};
use crate::hierarchy::{ca, in_days, leaf};

#[test]
fn the_highest_number_counts_in_any_order() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&root);
    let case = |crls: [&str; 2]| Case::new(&[&peer], &[&root]).with_crls(crls.concat());
    let before = root.crl(9, &[]);
    let revoked = root.crl(10, &[&peer]);
    let released = root.crl(256, &[]);
    case([&before, &revoked]).assert_refused("revoked");
    case([&revoked, &before]).assert_refused("revoked");
    case([&revoked, &released]).assert_admitted();

    let lapsed = root.crl_with(1, &[], |crl| crl.next_update = in_days(-1));
    case([&lapsed, &before]).assert_admitted();
    let postdated = root.crl_with(11, &[], |crl| crl.this_update = in_days(5));
    case([&postdated, &revoked]).assert_refused("revoked");
    case([&postdated, &before]).assert_admitted();
}

#[test]
fn a_crl_that_the_ca_did_not_sign_does_not_count() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&root);
    let forged = ca("root").self_signed().crl(99, &[]);
    let case = Case::new(&[&peer], &[&root]);
    let case = case.with_crls(root.crl(1, &[&peer]) + &forged);
    case.assert_refused("revoked");
    case.with_crls(forged).assert_refused("covered by none");
}

#[test]
fn each_scope_has_its_own_highest_number() {
    let root = ca("root").self_signed();
    let point = |part: &str| CrlDistributionPoint {
        uris: vec![format!("http://crl.example/{part}")],
    };
    let scoped = |part: &str, number, revoked: &[_]| {
        root.crl_with(number, revoked, |crl| {
            crl.issuing_distribution_point = Some(CrlIssuingDistributionPoint {
                distribution_point: point(part),
                scope: None,
            });
        })
    };
    let peer = leaf("peer").with(|p| p.crl_distribution_points = vec![point("a")]);
    let peer = peer.signed_by(&root);
    let case = |crls: String| Case::new(&[&peer], &[&root]).with_crls(crls);
    case(scoped("b", 7, &[]) + &scoped("a", 2, &[&peer])).assert_refused("revoked");
    case(scoped("b", 7, &[]) + &scoped("a", 2, &[])).assert_admitted();
    case(scoped("b", 7, &[])).assert_refused("covered by none");
}

#[test]
fn each_key_of_a_renewed_ca_has_its_own_crl() {
    let [old, new] = [(); 2].map(|()| ca("root").self_signed());
    for issuer in [&old, &new] {
        let [sound, revoked] = ["sound", "revoked"].map(|name| leaf(name).signed_by(issuer));
        let crls = old.crl(5, &[&revoked]) + &new.crl(1, &[&revoked]);
        Case::new(&[&sound], &[&old, &new])
            .with_crls(&crls)
            .assert_admitted();
        Case::new(&[&revoked], &[&old, &new])
            .with_crls(&crls)
            .assert_refused("revoked");
    }
}

#[test]
fn a_revoked_intermediate_admits_nobody_wherever_it_is() {
    let root = ca("root").self_signed();
    let middle = ca("middle").signed_by(&root);
    let issuing = ca("issuing").signed_by(&middle);
    let peer = leaf("peer").signed_by(&issuing);
    let below = middle.crl(1, &[]) + &issuing.crl(1, &[]);
    for (chain, cas) in [
        (&[&peer, &issuing, &middle][..], &[&root][..]),
        (&[&peer], &[&issuing, &middle, &root]),
        (&[&peer, &issuing], &[&middle]),
    ] {
        let case = Case::new(chain, cas).with_crls(root.crl(1, &[]) + &below);
        case.assert_admitted();
        case.with_crls(root.crl(2, &[&middle]) + &below)
            .assert_refused("revoked");
    }
}

#[test]
fn check_names_the_missing_crl_of_a_root_that_is_in_the_ca_file() {
    let root = ca("root").self_signed();
    let issuing = ca("issuing").signed_by(&root);
    let case = Case::new(&[&leaf("peer").signed_by(&issuing)], &[&root, &issuing]);
    let case = case.with_crls(issuing.crl(1, &[]));
    let said = everyhop(&(case.backend_line() + " --check"))
        .run()
        .failure(2);
    assert_says(
        &said,
        "add a current CRL from its issuer, \"CN=root\", to --client-crl",
    );
}

#[test]
fn der_loads_alone_and_joined_to_others() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&root);
    let case = Case::new(&[&peer], &[&root]);
    let der = |pem: String| {
        let file = case.pki.folder.write("one.crl", pem);
        openssl(&format!("crl -in {file} -outform der -out {file}.der")).success();
        everyhop(&format!("certs inspect {file}.der"))
            .run()
            .success();
        std::fs::read(file + ".der").unwrap()
    };
    let clear = der(root.crl(1, &[]));
    let revoked = der(root.crl(2, &[&peer]));
    let case = case.with_crls(&clear);
    case.assert_admitted();
    let case = case.with_crls([clear, revoked.clone()].concat());
    case.assert_refused("revoked");
    let case = case.with_crls([root.crl(1, &[]).into_bytes(), revoked].concat());
    case.assert_refused("revoked");
}

#[test]
fn a_crl_that_powershell_appended_counts() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&root);
    let appended = format!("\u{feff}{}", root.crl(2, &[&peer]).replace('\n', "\r\n"));
    let mut file = root.crl(1, &[]).into_bytes();
    file.extend(appended.encode_utf16().flat_map(u16::to_le_bytes));
    Case::new(&[&peer], &[&root])
        .with_crls(file)
        .assert_refused("revoked");
}

#[test]
fn check_fails_for_a_crl_that_would_not_be_read_and_for_a_ca_that_has_none() {
    let root = ca("root").self_signed();
    let issuing = ca("issuing").signed_by(&root);
    let case = Case::new(&[&leaf("peer").signed_by(&root)], &[&root]);
    let check = |case: &Case| everyhop(&(case.backend_line() + " --check")).run();
    case.pki
        .folder
        .write("cas.pem", root.pem.clone() + &root.crl(1, &[]));
    assert_says(
        &check(&case).failure(2),
        "name that file with --client-crl too",
    );

    case.pki.folder.write("cas.pem", &root.pem);
    assert_says(
        &check(&case.with_crls(issuing.crl(1, &[]))).failure(2),
        "has no CRL",
    );
}

/// `openssl ca` writes version 1 unless it has a file of CRL numbers.
#[test]
fn version_1_and_delta_crls_from_openssl_revoke() {
    let case = Case::from_openssl(&[
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out cas.pem -subj /CN=root",
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout peer.key -out peer.pem -subj /CN=peer \
         -CA cas.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost",
        "touch index; echo 01 > number
         printf '[v1]\ndatabase=index\n[v2]\ndatabase=index\ncrlnumber=number\n' > conf
         printf '[delta]\n2.5.29.27=critical,ASN1:INTEGER:1\n' >> conf
         ca() { openssl ca -config conf -cert cas.pem -keyfile ca.key -md sha256 \"$@\"; }
         ca -name v1 -gencrl -crldays 9 -out v1-clear.crl
         ca -name v2 -gencrl -crldays 9 -out base.crl
         ca -name v2 -gencrl -crldays 9 -crlexts delta -out delta-clear.crl
         ca -name v1 -revoke peer.pem
         ca -name v1 -gencrl -crldays 9 -out v1-revoked.crl
         ca -name v2 -gencrl -crldays 9 -crlexts delta -out delta.crl",
    ]);
    let read = |name: &str| std::fs::read_to_string(case.pki.folder.path(name)).unwrap();
    let [clear, revoked, base, delta_clear, delta] =
        ["v1-clear", "v1-revoked", "base", "delta-clear", "delta"]
            .map(|it| read(&format!("{it}.crl")));
    let file = case.pki.folder.path("v1-clear.crl");
    assert_says(
        &openssl(&format!("crl -text -in {file}")).success(),
        "Version 1",
    );
    everyhop(&format!("certs inspect {file}")).run().success();

    let case = case.with_crls(&clear);
    case.assert_admitted();
    let case = case.with_crls(clear + &revoked);
    case.assert_refused("revoked");
    let case = case.with_crls(base + &delta);
    case.assert_refused("revoked");
    case.with_crls(delta_clear)
        .assert_refused("covered by none");
}

#[test]
fn inspect_and_check_agree_on_a_crl_file() {
    let root = ca("root").self_signed();
    let current = root.crl(2, &[]);
    let lapsed = root.crl_with(1, &[], |crl| crl.next_update = in_days(-1));
    for (contents, is_sound) in [
        (lapsed.clone() + &current, true),
        (lapsed, false),
        (current.clone() + &current[..200], false),
        ("<html>Not Found</html>".to_owned(), false),
    ] {
        let case = Case::new(&[&root], &[&root]).with_crls(&contents);
        let inspect = format!("certs inspect {}", case.crl.as_ref().unwrap());
        for line in [inspect, case.backend_line() + " --check"] {
            assert_eq!(
                everyhop(&line).run().status.success(),
                is_sound,
                "{line}\n{contents}"
            );
        }
    }
}

#[test]
fn a_reload_that_lowers_the_number_warns() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&root);
    let case = Case::new(&[&peer], &[&root]).with_crls(root.crl(7, &[&peer]));
    let target = Target::tcp(echo);
    let proxy = Server::start(&case.proxy_line(&target));
    let case = case.with_crls(root.crl(6, &[]));
    assert_eq!(
        proxy.wait_for_log("number 6, which is older than number 7")["level"],
        "WARN"
    );
    assert!(is_echoed(&case.client(), &proxy));
}

#[test]
fn a_revoked_redis_is_left_by_the_backend_and_by_a_feed() {
    let root = ca("root").self_signed();
    let peer = leaf("redis").signed_by(&root);
    let case = Case::new(&[&peer], &[&root]).with_crls(root.crl(1, &[]));
    let redis = Redis::builder().tls_as(&case.peer, &case.pki).start();
    let flags = format!(
        "--redis rediss://localhost:{} {}",
        redis.addr().port(),
        case.flags("redis-")
    );

    let config = case.pki.folder.write("backend.toml", "");
    let backend = Server::start(&format!(
        "backend --listen 127.0.0.1:0 --allow-plaintext --config {config} {flags}"
    ));
    backend.wait_until_ready();
    let get = || harness::http_get(backend.addr(), "/v1/inventory?skus=A");
    let mut ingest = everyhop(&format!("ingest - --follow {flags}")).start();
    let mut feed = ingest.take_stdin();
    let mut send = |quantity| {
        writeln!(
            feed,
            r#"{{"sku":"A","location":"L","quantity":{quantity}}}"#
        )
    };
    send(1).unwrap();
    wait_until("the first record", || get().1.contains("quantity"));

    // A mistake in the settings fails the reload, and must not hold back the CRL.
    case.pki.folder.write("backend.toml", "not toml");
    let _case = case.with_crls(root.crl(1, &[]) + &root.crl(2, &[&peer]));
    wait_until("the backend to leave", || get().0 == 503);
    send(2).unwrap();
    ingest.wait_for_line("is revoked");
    assert_says(
        &everyhop(&format!("ingest - {flags}"))
            .run_with("sku,location,quantity\nA,L,3\n")
            .failure(1),
        "is revoked",
    );
}
