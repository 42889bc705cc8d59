//! The servers load the files of openssl, cert-manager and Let's Encrypt, and explain bad ones.

use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use certs::authority::{self, Request, Role};
use harness::{Folder, Run, Server, curl, everyhop};

use crate::folder::{Certs, assert_says};

const P256: &str = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256";

/// `root.pem`, and `middle.pem` below it, as a public CA has.
fn two_level_ca() -> Certs {
    let certs = Certs::empty();
    for (name, issuer) in [("root", ""), ("middle", "-CA root.pem -CAkey root.key")] {
        certs.openssl(&format!("{P256} -out {name}.key")).success();
        certs
            .openssl(&format!(
                "req -x509 -key {name}.key -out {name}.pem -subj /CN={name} {issuer}"
            ))
            .success();
    }
    certs
        .0
        .write("inventory.csv", "sku,location,quantity\nA,L,1\n");
    certs
}

/// Makes `NAME.key` with an openssl command, `NAME.pem` for it, and the chain `NAME.chain`.
fn leaf(certs: &Certs, name: &str, make_key: &str, subject: &str) {
    certs
        .0
        .write(&format!("{name}.key"), certs.openssl(make_key).success());
    certs
        .openssl(&format!(
            "req -x509 -key {name}.key -out {name}.pem -subj {subject} -CA middle.pem -CAkey middle.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=critical,IP:127.0.0.1"
        ))
        .success();
    join(
        certs,
        &format!("{name}.chain"),
        &[&format!("{name}.pem"), "middle.pem"],
    );
}

fn join(certs: &Certs, file: &str, parts: &[&str]) {
    certs.0.write(
        file,
        parts
            .iter()
            .map(|part| certs.read(part))
            .collect::<String>(),
    );
}

fn servers(folder: &Folder, cert: &str, key: &str, target: &str) -> [String; 2] {
    let [cert, key, root, inventory] =
        [cert, key, "root.pem", "inventory.csv"].map(|f| folder.path(f));
    let listen = format!("--threads 1 --listen 127.0.0.1:0 --cert {cert} --key {key}");
    [
        format!("backend {listen} --inventory {inventory}"),
        format!("proxy {listen} --mode reencrypt --target {target} --target-ca {root}"),
    ]
}

/// Both servers present the pair, and curl and the proxy verify it from the root alone.
#[track_caller]
fn assert_serves(certs: &Certs, cert: &str, key: &str) {
    let backend = Server::start(&servers(&certs.0, cert, key, "")[0]);
    let proxy = Server::start(&servers(&certs.0, cert, key, &backend.addr().to_string())[1]);
    let (root, address) = (certs.0.path("root.pem"), proxy.addr());
    let answer = curl(&format!("--cacert {root} https://{address}/v1/inventory/A"));
    assert_says(&answer.success(), r#""quantity":1"#);
}

#[test]
fn every_kind_of_key_that_openssl_writes() {
    let certs = two_level_ca();
    for (name, make_key, label) in [
        ("pkcs1", "genrsa -traditional 2048", "BEGIN RSA PRIVATE KEY"),
        ("pkcs8", "genrsa 2048", "BEGIN PRIVATE KEY"),
        (
            "sec1",
            "ecparam -genkey -name prime256v1",
            "BEGIN EC PARAMETERS",
        ),
        (
            "p384",
            "ecparam -genkey -noout -name secp384r1",
            "BEGIN EC PRIVATE KEY",
        ),
        ("ed25519", "genpkey -algorithm ed25519 -text", "priv:"),
    ] {
        leaf(&certs, name, make_key, "/CN=leaf");
        assert_says(&certs.read(&format!("{name}.key")), label);
        assert_serves(&certs, &format!("{name}.chain"), &format!("{name}.key"));
    }
}

#[test]
fn one_file_from_pkcs12_and_one_saved_on_windows() {
    let certs = two_level_ca();
    leaf(&certs, "leaf", P256, "/CN=leaf");
    certs
        .openssl("pkcs12 -export -in leaf.chain -inkey leaf.key -out p12 -passout pass:x")
        .success();
    certs
        .openssl("pkcs12 -in p12 -passin pass:x -nodes -out both.pem")
        .success();
    assert_says(&certs.read("both.pem"), "Bag Attributes");
    assert_serves(&certs, "both.pem", "both.pem");

    for file in ["leaf.chain", "leaf.key"] {
        certs.0.write(
            file,
            format!(
                "\u{feff}{}",
                certs.read(file).trim_end().replace('\n', "\r\n")
            ),
        );
    }
    assert_serves(&certs, "leaf.chain", "leaf.key");

    for file in ["leaf.chain", "leaf.key"] {
        let text = certs.read(file);
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        certs.0.write(file, utf16);
    }
    assert_serves(&certs, "leaf.chain", "leaf.key");
}

#[test]
fn a_chain_joined_from_files_with_marks_and_no_last_line_break() {
    let certs = two_level_ca();
    leaf(&certs, "leaf", P256, "/CN=leaf");
    let saved = |file| format!("\u{feff}{}", certs.read(file).trim_end());
    certs
        .0
        .write("joined.pem", saved("leaf.pem") + &saved("middle.pem"));
    assert_serves(&certs, "joined.pem", "leaf.key");
}

#[test]
fn a_key_that_lost_its_line_breaks_is_not_quoted() {
    let certs = two_level_ca();
    certs
        .0
        .write("flat.key", certs.read("root.key").replace('\n', " "));
    let [backend, _] = servers(&certs.0, "root.pem", "flat.key", "");
    let said = everyhop(&backend).run().failure(2);
    assert!(
        said.trim_end().ends_with("has lost its line breaks"),
        "{said}"
    );
}

/// Its defaults are an empty subject and a PKCS #1 key, mounted through two links.
#[test]
fn a_cert_manager_secret() {
    let certs = two_level_ca();
    leaf(&certs, "leaf", "genrsa -traditional 2048", "/");
    symlink("..2027_01_01", certs.0.path("..data")).unwrap();
    for (file, source) in [("tls.crt", "leaf.chain"), ("tls.key", "leaf.key")] {
        join(&certs, &format!("..2027_01_01/{file}"), &[source]);
        symlink(format!("..data/{file}"), certs.0.path(file)).unwrap();
    }
    assert_serves(&certs, "tls.crt", "tls.key");
}

/// Links into an archive, and a chain that ends in a root cross-signed by an older one.
#[test]
fn a_certbot_folder() {
    let certs = two_level_ca();
    leaf(&certs, "leaf", P256, "/CN=leaf");
    certs.openssl(&format!("{P256} -out older.key")).success();
    certs
        .openssl("req -x509 -key older.key -out older.pem -subj /CN=older")
        .success();
    certs
        .openssl(
            "req -x509 -key root.key -out cross.pem -subj /CN=root -CA older.pem -CAkey older.key",
        )
        .success();
    join(
        &certs,
        "archive/fullchain1.pem",
        &["leaf.chain", "cross.pem"],
    );
    join(&certs, "archive/privkey1.pem", &["leaf.key"]);
    std::fs::create_dir(certs.0.path("live")).unwrap();
    for file in ["fullchain", "privkey"] {
        symlink(
            format!("../archive/{file}1.pem"),
            certs.0.path(&format!("live/{file}.pem")),
        )
        .unwrap();
    }
    assert_serves(&certs, "live/fullchain.pem", "live/privkey.pem");
}

#[test]
fn a_bad_pair_is_refused_with_its_cause() {
    let certs = two_level_ca();
    leaf(&certs, "leaf", P256, "/CN=leaf");
    for (file, flags) in [("pkcs8.key", ""), ("legacy.key", "-traditional")] {
        certs
            .openssl(&format!(
                "pkey -in leaf.key -out {file} {flags} -aes256 -passout pass:secret"
            ))
            .success();
    }
    certs
        .openssl("x509 -in leaf.pem -outform der -out leaf.der")
        .success();
    join(&certs, "reversed.pem", &["middle.pem", "leaf.pem"]);
    join(
        &certs,
        "shuffled.pem",
        &["leaf.pem", "root.pem", "middle.pem"],
    );
    certs.0.write("cut.pem", &certs.read("leaf.pem")[..200]);
    for (cert, key, cause) in [
        ("leaf.chain", "pkcs8.key", "is encrypted"),
        ("leaf.chain", "legacy.key", "is encrypted"),
        ("leaf.chain", "root.key", "does not match"),
        ("reversed.pem", "leaf.key", "wrong order"),
        ("shuffled.pem", "leaf.key", "wrong order"),
        ("leaf.key", "leaf.chain", "swapped"),
        ("leaf.der", "leaf.key", "DER"),
        ("cut.pem", "leaf.key", "cut short"),
    ] {
        for server in servers(&certs.0, cert, key, "127.0.0.1:1") {
            assert_says(
                &everyhop(&format!("{server} --check")).run().failure(2),
                cause,
            );
        }
    }
}

#[test]
fn a_certificate_that_every_client_would_refuse_is_not_served() {
    let certs = Certs::init("");
    certs.keep("ca", "root");
    certs
        .0
        .write("inventory.csv", "sku,location,quantity\nA,L,1\n");
    let early = Request::new("early", Role::Server, vec!["a.test".parse().unwrap()]);
    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 60 * 60);
    authority::Command::Issue(early)
        .execute(&authority::Folder::at(certs.0.root()), tomorrow, |_| Ok(()))
        .unwrap();
    for (name, cause) in [
        ("client", "not issued for a server"),
        ("early", "not valid until"),
    ] {
        let (cert, key) = (format!("{name}.pem"), format!("{name}.key"));
        for server in servers(&certs.0, &cert, &key, "127.0.0.1:1") {
            assert_says(
                &everyhop(&format!("{server} --check")).run().failure(2),
                cause,
            );
        }
    }
}
