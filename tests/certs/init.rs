//! `certs init`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use harness::{Run, command};

use crate::folder::{Certs, STANDARD, assert_says};

#[test]
fn every_certificate_passes_strict_verification_with_either_kind_of_key() {
    for (key_type, described) in [("p256", "P-256"), ("rsa2048", "(2048 bit)")] {
        let certs = Certs::init(&format!("--key-type {key_type}"));
        certs.verify_all();
        assert_says(&certs.describe("proxy"), described);
        assert_says(&certs.describe("ca"), described);
    }
}

#[test]
fn servers_are_valid_for_loopback_and_each_host() {
    let certs = Certs::init("--host API.example.com --host 10.0.1.7,*.svc.test");
    for name in ["proxy", "backend", "redis"] {
        for host in ["localhost", "api.example.com", "a.svc.test"] {
            certs
                .verify(
                    name,
                    "ca",
                    &format!("-purpose sslserver -verify_hostname {host}"),
                )
                .success();
        }
        for address in ["127.0.0.1", "::1", "10.0.1.7"] {
            certs
                .verify(name, "ca", &format!("-verify_ip {address}"))
                .success();
        }
        certs
            .verify(name, "ca", "-verify_hostname other.test")
            .failure(2);
    }
}

#[test]
fn each_trust_file_admits_only_the_clients_of_its_hop() {
    let certs = Certs::init("");
    for (ca, expected) in [
        ("client-ca", &["client"][..]),
        ("proxy-client-ca", &["proxy-client"]),
        ("redis-client-ca", &["redis", "redis-client"]),
    ] {
        let names = STANDARD.map(|(name, _)| name).into_iter();
        let is_admitted = |name: &&str| {
            certs
                .verify(name, ca, "-purpose sslclient")
                .status
                .success()
        };
        assert_eq!(
            names.filter(is_admitted).collect::<Vec<_>>(),
            expected,
            "{ca}"
        );
    }
}

#[test]
fn keys_are_for_their_owner_alone_and_are_never_printed() {
    let certs = Certs::empty();
    let said = certs.run("init .").success();
    assert_says(&said, "everyhop proxy --listen");
    assert!(!said.contains("PRIVATE KEY"));
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let mut keys = certs.snapshot();
    keys.retain(|_, bytes| String::from_utf8_lossy(bytes).contains("PRIVATE KEY"));
    assert_eq!(keys.len(), 10);
    keys.keys()
        .for_each(|key| assert_eq!(mode(key), 0o600, "{key:?}"));
    assert_eq!(mode(&certs.0.root().join("authority")), 0o700);
}

#[test]
fn a_server_with_hosts_of_its_own_cannot_pose_as_another() {
    let certs = Certs::init(
        "--proxy-host proxy.test --backend-host backend.test,10.0.1.7 --redis-host redis.test",
    );
    let servers = ["proxy", "backend", "redis"];
    for (name, _) in STANDARD {
        for server in servers {
            let holds_name = certs.describe(name).contains(&format!("DNS:{server}.test"));
            assert_eq!(holds_name, name == server, "{name} as {server}");
        }
    }
    certs
        .verify("backend", "ca", "-verify_ip 10.0.1.7")
        .success();
    certs
        .verify("proxy", "ca", "-verify_ip 10.0.1.7")
        .failure(2);

    let said = Certs::empty().run("init . --host a.test").success();
    assert_says(&said, "Every server is valid for a.test");
}

#[test]
fn the_lifetime_holds_for_every_certificate() {
    let certs = Certs::init("--lifetime 30d");
    for (name, _) in STANDARD {
        let check = format!("x509 -in {name}.pem -checkend");
        certs.openssl(&format!("{check} {}", 29 * 86_400)).success();
        certs
            .openssl(&format!("{check} {}", 31 * 86_400))
            .failure(1);
    }
    assert_says(&certs.run("init new --lifetime 398d").failure(2), "397d");
    assert!(!certs.0.root().join("new").exists());
}

#[test]
fn a_folder_with_other_files_is_refused_and_left_as_it_was() {
    for file in [
        "redis.key",
        "Cargo.toml",
        ".tmpconfig",
        "authority/root.key",
    ] {
        let certs = Certs::empty();
        certs.0.write(file, "mine");
        let before = certs.snapshot();
        let said = certs.run("init .").failure(1);
        assert_says(&said, &format!("{file} already exists"));
        assert_eq!(certs.snapshot(), before);
    }
}

#[test]
fn a_finished_folder_is_not_made_again() {
    let certs = Certs::init("");
    let before = certs.snapshot();
    assert_says(&certs.run("init .").failure(1), "overwrites nothing");
    assert_eq!(certs.snapshot(), before);
}

#[test]
fn a_fresh_volume_and_the_remains_of_an_init_count_as_empty() {
    let certs = Certs::empty();
    fs::create_dir(certs.0.path("lost+found")).unwrap();
    for file in [
        ".gitkeep",
        ".tmpa1B2c3",
        "authority/lock",
        "authority/ca-1.key",
    ] {
        certs.0.write(file, "");
    }
    certs.run("init .").success();
    certs.verify_all();
    assert!(!certs.0.root().join(".tmpa1B2c3").exists());
}

#[test]
fn git_adds_nothing_from_a_new_folder_and_only_its_owners_files_from_an_old_one() {
    let certs = Certs::empty();
    let git = |line: &str| {
        let mut git = command(&format!("git {line}"));
        git.current_dir(certs.0.root()).run().success()
    };
    git("init");
    certs.run("init pki").success();
    assert_eq!(git("add --all --dry-run"), "");

    certs.0.write("pki/.gitignore", b"# caf\xe9\n*.log");
    certs.0.write("pki/a.log", "");
    certs.0.write("pki/notes.txt", "");
    assert_says(&git("add --all --dry-run"), "proxy.key");
    certs.run("renew pki --within 1d").success();
    assert_eq!(git("add --all --dry-run"), "add 'pki/notes.txt'\n");
}

#[test]
fn a_url_is_not_a_host() {
    let certs = Certs::empty();
    assert_says(
        &certs.run("init . --host https://a.test").failure(2),
        "leave out the scheme",
    );
    assert!(certs.snapshot().is_empty());
}
