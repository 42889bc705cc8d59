//! A certificate that cannot be used is refused with its true cause, and the way to mend it.

use harness::{Client, Identity, Run, Server, Target, echo, everyhop, openssl};
use rcgen::ExtendedKeyUsagePurpose::ServerAuth;

use crate::case::{Case, assert_says, is_echoed};
use crate::hierarchy::{ca, leaf};

/// A root, an intermediate signed with `digest`, and a leaf with these extensions.
fn two_levels(digest: &str, extensions: &str) -> Case {
    let request =
        |name| format!("openssl req -newkey rsa:2048 -nodes -keyout {name}.key -subj /CN={name}");
    Case::from_openssl(&[
        &format!("{} -x509 -out cas.pem", request("root")),
        &format!(
            "{} -x509 -CA cas.pem -CAkey root.key -{digest} -out middle.pem",
            request("middle")
        ),
        &format!(
            "{} | openssl x509 -req -CA middle.pem -CAkey middle.key {extensions} -out peer.pem",
            request("peer")
        ),
        "cat middle.pem >> peer.pem",
    ])
}

/// What `--check` of each server, and `inspect`, say of a pair that is to be presented.
#[track_caller]
fn assert_not_served(identity: &Identity, parts: &[&str]) {
    let flags = identity.flags();
    for line in [
        format!(
            "proxy --check --listen 127.0.0.1:0 --mode offload --allow-plaintext --target 127.0.0.1:1 {flags}"
        ),
        format!("backend --check --listen 127.0.0.1:0 --redis redis://127.0.0.1:1 {flags}"),
        format!("certs inspect {} --key {}", identity.cert, identity.key),
    ] {
        let output = everyhop(&line).run();
        assert!(!output.status.success(), "{output:?}");
        let said = output.stdout + &output.stderr;
        parts.iter().for_each(|part| assert_says(&said, part));
        assert!(!said.contains("does not match"), "{said}");
    }
}

#[test]
fn version_1_and_a_critical_extension_are_named() {
    let critical = "-extfile <(printf 'subjectAltName=DNS:localhost\n1.2.3.4=critical,ASN1:NULL')";
    for (extensions, parts) in [
        ("", ["version 1", "-extfile"]),
        (critical, ["critical extension", "1.2.3.4"]),
    ] {
        let case = two_levels("sha256", extensions);
        assert_not_served(&case.peer, &parts);
        case.assert_refused(parts[0]);
    }
}

#[test]
fn a_sha_1_intermediate_is_named() {
    let case = two_levels("sha1", "-extfile <(echo subjectAltName=DNS:localhost)");
    case.assert_refused("\"CN=middle\" is signed with sha1");
    assert_not_served(&case.peer, &["sha1", "-sha256"]);
}

#[test]
fn a_missing_intermediate_is_named() {
    let root = ca("root").self_signed();
    let peer = leaf("peer").signed_by(&ca("middle").signed_by(&root));
    Case::new(&[&peer], &[&root]).assert_refused("\"CN=middle\", which is a missing intermediate");
}

#[test]
fn an_expired_intermediate_in_our_own_chain_fails_the_check() {
    let root = ca("root").self_signed();
    let expired = ca("old").expired().signed_by(&root);
    let issuing = ca("issuing").signed_by(&expired);
    for chain in [
        &[&leaf("peer").signed_by(&expired), &expired][..],
        &[&leaf("peer").signed_by(&issuing), &issuing, &expired],
    ] {
        assert_not_served(&Case::new(chain, &[&root]).peer, &["CN=old", "expired at"]);
    }
}

#[test]
fn the_command_in_the_message_converts_a_file_of_another_format() {
    let root = ca("root").self_signed();
    for (make, name) in [
        (
            "x509 -trustout -addtrust clientAuth -in",
            "TRUSTED CERTIFICATE",
        ),
        ("crl2pkcs7 -nocrl -certfile", "PKCS #7"),
        ("x509 -outform der -in", "DER"),
    ] {
        let mut case = Case::new(&[&leaf("peer").signed_by(&root)], &[&root]);
        let foreign = case.pki.folder.path("foreign");
        openssl(&format!("{make} {} -out {foreign}", case.ca)).success();
        case.ca = foreign;
        let said = case.as_proxy_client().unwrap_err();
        assert_says(&said, name);

        case.ca = case.pki.folder.path("NEW.pem");
        let fix = said.split('`').nth(1).unwrap().replace("NEW.pem", &case.ca);
        harness::command(&fix).run().success();
        assert_eq!(case.as_proxy_client(), Ok(()));
    }
}

#[test]
fn a_certificate_without_client_auth_does_not_replace_a_working_pair() {
    let root = ca("root").self_signed();
    let case = Case::new(&[&leaf("peer").signed_by(&root)], &[&root]);
    let working = case.pki.issue("dialler");
    let target = Target::tls(&case.peer)
        .require_client_from(&case.pki)
        .serve(echo);
    let line = format!(
        "{} {}",
        case.reencrypt_line(&target),
        working.flags_for("target")
    );
    let proxy = Server::start(&line);

    let for_servers = leaf("dialler").with(|p| p.extended_key_usages = vec![ServerAuth]);
    for_servers
        .signed_by(&root)
        .write(&case.pki.folder, "dialler", &[]);
    proxy.wait_for_line("clientAuth");
    assert!(is_echoed(&Client::new(&case.pki), &proxy));

    let redis = format!(
        "--redis rediss://localhost:1 --redis-ca {} {}",
        case.ca,
        working.flags_for("redis")
    );
    for line in [
        line + " --check",
        format!("backend --check --listen 127.0.0.1:0 --allow-plaintext {redis}"),
        format!("ingest - {redis}"),
    ] {
        assert_says(&everyhop(&line).run().failure(2), "clientAuth");
    }
}
