//! Redis reads no CRL, so `revoke` gives the steps that shut a certificate out.

use harness::{Run, command, wait_until};

use crate::folder::{Certs, assert_says};
use crate::stack::redis;

const WARNING: &str = "Redis reads no CRL, and still admits";

#[test]
fn the_printed_steps_shut_a_revoked_certificate_out_at_any_stage_of_a_rotation() {
    let switched = ["rotate . begin", "rotate . switch"];
    for (name, before_theft, after_theft, revocation) in [
        ("redis-client", &[][..], &[][..], "redis-client"),
        ("redis", &[], &[], "redis"),
        ("redis", &[], &["renew . redis"], "redis --superseded"),
        ("redis-client", &["rotate . begin"], &[], "--serial"),
        ("redis-client", &[], &switched, "--serial"),
        ("redis-client", &switched, &[], "redis-client"),
    ] {
        let certs = Certs::init("");
        let run_all = |lines: &[&str]| {
            for line in lines {
                certs.run(line).success();
            }
        };
        run_all(before_theft);
        certs.keep(name, "stolen");
        let key = certs.read(&format!("{name}.key"));
        certs.0.write("stolen.key", key);
        run_all(after_theft);

        let redis = redis(&certs, "");
        let cli = |name: &str, words: &str| {
            let flags = format!("--tls --cacert ca.pem --cert {name}.pem --key {name}.key");
            let mut cli = command(&format!("redis-cli -u {} {flags} {words}", redis.url()));
            cli.current_dir(certs.0.root());
            cli
        };
        let can_write = |name: &str| cli(name, "SET k v").run().stdout == "OK\n";
        let mut connected = cli("stolen", "BLPOP nothing 0").start();
        wait_until("the thief's connection", || {
            redis.query::<String>(&["CLIENT", "LIST"]).contains("blpop")
        });

        let mut line = format!("revoke . {revocation} ");
        if revocation == "--serial" {
            line += &certs
                .openssl("x509 -noout -serial -in stolen.pem")
                .success();
        }
        let json = certs.copy().run(&format!("{line} --json")).json();
        let text = certs.run(&line).success();
        assert_says(&text, WARNING);
        assert_says(json["warning"].as_str().unwrap(), WARNING);
        let steps = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("  ")));
        assert_eq!(json["next_steps"], serde_json::json!(steps));
        assert_says(&certs.run(&line).success(), WARNING);

        assert_says(&text, "CONFIG SET tls-cert-file");
        for step in steps {
            assert!(can_write("stolen"), "{line}: before {step}");
            let step = step.strip_prefix("everyhop certs ").unwrap();
            certs.run(step).success();
            redis.query::<()>(&["CONFIG", "SET", "tls-cert-file", &certs.0.path("redis.pem")]);
        }
        assert!(!can_write("stolen"), "{line}");
        assert!(can_write("redis-client"), "{line}");

        assert!(connected.is_running());
        assert_says(&text, "CLIENT KILL TYPE normal");
        redis.query::<u64>(&["CLIENT", "KILL", "TYPE", "normal"]);
        assert!(!connected.finish().status.success());
    }
}

#[test]
fn a_certificate_that_redis_never_admitted_gets_no_warning() {
    let certs = Certs::init("");
    for name in ["proxy", "client", "proxy-client"] {
        let said = certs.run(&format!("revoke . {name}")).success();
        assert!(!said.contains(WARNING), "{said}");
    }
}
