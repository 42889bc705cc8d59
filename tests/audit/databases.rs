//! Servers and clients that switch to TLS in mid-connection: PostgreSQL, MariaDB and SMTP.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::process::Command;

use harness::{Identity, Pki, Port, Process, Run, Server, Signal, Target, command, curl, echo};

use crate::findings::Findings;
use crate::impostor::{assert_ends, impostor, impostor_at};

/// The shell script that makes a database in `folder` and serves it.
pub fn postgres_script(
    folder: &str,
    address: SocketAddr,
    pki: &Pki,
    own: &Identity,
    hba: &str,
) -> String {
    format!(
        "PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
         initdb --no-sync --no-locale --username=postgres --auth=trust {folder} >/dev/null
         exec postgres -D {folder} -h {} -p {} -k '' -c ssl=on -c ssl_cert_file={} -c ssl_key_file={} \
             -c ssl_ca_file={} -c hba_file={hba} -c shared_buffers=1MB -c dynamic_shared_memory_type=mmap",
        address.ip(), address.port(), own.cert, own.key, pki.ca
    )
}

/// PostgreSQL refuses to run as root, or as a user who has no name.
pub const AS_A_USER: &str = "unshare --map-user=65534 --map-group=65534 sh -e";

fn as_a_user(script: &str) -> Command {
    let mut command = command(&format!("{AS_A_USER} -c"));
    command.arg(script);
    command
}

#[test]
fn postgresql_is_asked_in_its_own_protocol() {
    let pki = Pki::new();
    let port = Port::reserve();
    let hba = pki.folder.write("hba", "host all all all trust");
    let script = postgres_script(
        &pki.folder.path("data"),
        port.addr(),
        &pki,
        &pki.issue("db"),
        &hba,
    );
    let server = as_a_user(&script).start();
    server.wait_for_line("ready to accept connections");
    let reload = |server: &Process, lines: &str| {
        let count = || server.stderr().matches("reloading configuration").count();
        let before = count();
        pki.folder.write("hba", lines);
        server.signal(Signal::HUP);
        harness::wait_until("the reload", || count() > before);
    };
    let address = port.addr();
    let audit = |endpoint: &str| Findings::of(&format!("{endpoint} --ca {}", pki.ca));
    let url = format!("postgres://{address}");

    // With or without a scheme, and whichever line of pg_hba.conf allows plaintext.
    audit(&address.to_string()).assert_findings(&[&format!("fail plaintext {address}")]);
    for lines in [
        "hostssl all postgres all trust\nhostnossl all postgres all reject\nhost all all all md5",
        "hostssl all all all trust\nhost replication all all md5",
    ] {
        reload(&server, lines);
        audit(&url).assert_findings(&[&format!("fail plaintext {address}")]);
    }
    reload(&server, "hostssl all app all scram-sha-256");
    audit(&url).assert_findings(&[&format!("unknown plaintext {address}")]);

    let policy = pki.folder.write("policy.toml", "require.mutual-tls = true");
    let as_app = format!("postgres://app:hunter2@{address}/postgres --policy {policy}");
    audit(&as_app).assert_findings(&[&format!("fail mutual-tls {address}")]);
    reload(
        &server,
        "hostssl all app all scram-sha-256 clientcert=verify-ca",
    );
    let findings = audit(&as_app);
    findings
        .assert_verdict("PASS")
        .assert_fact("0 pass probed: refuses clients without a certificate");
    assert!(!findings.0.to_string().contains("hunter2"));

    // Behind a proxy that ends TLS, it is TLS from the first byte.
    let (own, client) = (pki.issue("proxy").flags(), pki.issue("client").flags());
    let proxy = Server::start(&format!(
        "proxy --threads 1 --listen 127.0.0.1:0 --mode offload {own} --client-ca {} --target {address}",
        pki.ca
    ));
    audit(&format!("{0} postgres://{0} {client}", proxy.addr())).assert_verdicts(&["PASS"; 2]);
}

/// As PostgreSQL 17 and later do, which also take TLS with no SSLRequest.
#[test]
fn hanging_up_on_a_protocol_that_it_does_not_speak_proves_nothing() {
    let pki = Pki::new();
    for (first, verdict) in [
        (&b"\0\0\0\x08\x04\xd2\x16\x2f"[..], "FAIL"),
        (b"\0private", "UNKNOWN"),
    ] {
        let accept = Target::tls(&pki.issue("db")).acceptor();
        let server = Target::tcp(move |mut stream| {
            let mut start = [0; 8];
            stream.peek(&mut start)?;
            if start == first {
                stream.read_exact(&mut start)?;
                stream.write_all(b"S")?;
            } else if start[4..] == [0, 3, 0, 0] {
                let _ = stream.read(&mut [0; 999])?;
                return stream.write_all(b"R\0\0\0\x08\0\0\0\0");
            } else if start[0] != 22 {
                return Ok(());
            }
            accept(stream).map(drop)
        });
        Findings::of(&format!("{} --ca {}", server.addr(), pki.ca)).assert_verdicts(&[verdict]);
    }
}

#[test]
fn mariadb_is_asked_in_its_own_protocol() {
    let pki = Pki::new();
    let own = pki.issue("db");
    let port = Port::reserve();
    let address = port.addr();
    let data = pki.folder.path("data");
    let flags =
        format!("--no-defaults --datadir={data} --skip-innodb --default-storage-engine=Aria");
    as_a_user(&format!("mariadb-install-db {flags} --skip-test-db"))
        .run()
        .success();
    let users = pki.folder.write("users.sql", "create or replace user app;");
    let start = |more: &str| {
        let listen = format!(
            "--socket={data}/socket --bind-address=127.0.0.1 --port={}",
            address.port()
        );
        let server = as_a_user(&format!(
            "exec mariadbd {flags} {listen} --init-file={users} {more}"
        ))
        .start();
        server.wait_for_line("ready for connections");
        server
    };
    // The first names a user that does not exist, and the second one that has no password.
    let audit = || Findings::of(&format!("{address} mysql://app@{address} --ca {}", pki.ca));
    let mut server = start("--skip-ssl");
    audit()
        .assert_verdicts(&["FAIL"; 2])
        .assert_fact("0 fail probed: does not offer TLS");
    let tls = format!(
        "--ssl-cert={} --ssl-key={} --tls-version=TLSv1.3",
        own.cert, own.key
    );
    for (more, verdicts) in [
        ("", ["UNKNOWN", "FAIL"]),
        ("--require-secure-transport", ["UNKNOWN", "PASS"]),
    ] {
        server.terminate();
        server = start(&format!("{tls} {more}"));
        audit().assert_verdicts(&verdicts);
    }
}

fn mail_server(pki: &Pki, greeting: &'static str, mail_in_the_clear: &'static str) -> Target {
    let accept = Target::tls(&pki.issue("mail")).acceptor();
    Target::tcp(move |mut stream| {
        stream.write_all(greeting.as_bytes())?;
        for line in BufReader::new(stream.try_clone()?).lines() {
            match line?.split(' ').next() {
                Some("EHLO") => stream.write_all(b"250-mail.test\r\n250 STARTTLS\r\n")?,
                Some("MAIL") => stream.write_all(mail_in_the_clear.as_bytes())?,
                Some("STARTTLS") => {
                    return stream
                        .write_all(b"220 Go\r\n")
                        .and_then(|()| echo(accept(stream)?));
                }
                _ => break,
            }
        }
        io::Result::Ok(())
    })
}

#[test]
fn a_greeting_is_not_data() {
    let pki = Pki::new();
    for (greeting, answer, verdict) in [
        (
            "220 mail.test\r\n",
            "530 Must issue a STARTTLS command first\r\n",
            "PASS",
        ),
        ("220 mail.test\r\n", "250 OK\r\n", "FAIL"),
        ("* OK IMAP4rev1\r\n", "", "UNKNOWN"),
    ] {
        let server = mail_server(&pki, greeting, answer);
        Findings::of(&format!("{} --ca {} --timeout 2s", server.addr(), pki.ca))
            .assert_verdicts(&[verdict]);
    }
}

#[test]
fn the_impostor_speaks_to_psql() {
    let pki = Pki::new();
    for (options, code, parts) in [
        (
            format!("sslmode=verify-full sslrootcert={}", pki.ca),
            0,
            ["PASS", "UnknownCA"],
        ),
        ("sslmode=require".to_owned(), 1, ["FAIL", "accepted"]),
        ("sslmode=disable".to_owned(), 1, ["FAIL", "in plaintext"]),
        // It rejects the certificate, and then comes back without TLS.
        (
            format!("sslmode=prefer sslrootcert={}", pki.ca),
            1,
            ["FAIL", "in plaintext"],
        ),
    ] {
        let impostor = impostor("");
        command(&format!(
            "psql -Xw 'host=127.0.0.1 port={} user=secret {options}'",
            impostor.addr().port()
        ))
        .run();
        assert_ends(impostor, code, parts);
    }
}

#[test]
fn the_impostor_speaks_to_mysql_and_mail_clients() {
    let pki = Pki::new();
    let verify = format!("--ssl-verify-server-cert --ssl-ca={}", pki.ca);
    for (flags, code, parts) in [
        (&*verify, 0, ["PASS", "UnknownCA"]),
        (
            "--ssl --disable-ssl-verify-server-cert",
            1,
            ["FAIL", "accepted"],
        ),
        ("--skip-ssl", 1, ["FAIL", "in plaintext"]),
    ] {
        let impostor = impostor_at("mysql://127.0.0.1:0", "");
        command(&format!(
            "mariadb --no-defaults -h 127.0.0.1 -P {} -u secret {flags}",
            impostor.addr().port()
        ))
        .run();
        assert_ends(impostor, code, parts);
    }
    for (flags, code, parts) in [
        ("--ssl-reqd", 0, ["PASS", "UnknownCA"]),
        ("--ssl-reqd --insecure", 1, ["FAIL", "accepted"]),
        ("", 1, ["FAIL", "in plaintext"]),
    ] {
        let impostor = impostor_at("smtp://127.0.0.1:0", "");
        curl(&format!(
            "smtp://{} --mail-from secret@a.test --mail-rcpt b@a.test -T /dev/null {flags}",
            impostor.addr()
        ));
        assert_ends(impostor, code, parts);
    }
}
