//! The ways to reach Redis, and what is refused.

use harness::{Pki, Redis, Run, Signal, Tap, everyhop, wait_until};

use crate::fixture::{Backend, key, record, stock, stocked};

fn usage_error(flags: &str) -> String {
    let pki = Pki::new();
    everyhop(&format!(
        "backend --listen 127.0.0.1:0 {} --check {flags}",
        pki.issue("backend").flags()
    ))
    .run()
    .failure(2)
}

/// Waits for a warning whose `error` contains `text`.
fn wait_for_error(backend: &Backend, text: &str) {
    backend.wait_for_log_where(text, |line| {
        line["error"]
            .as_str()
            .is_some_and(|error| error.contains(text))
    });
}

#[test]
fn a_unix_socket_and_a_numbered_database_are_read() {
    let redis = stocked();
    redis.query::<()>(&["MOVE", &key("A"), "3"]);
    for url in [
        format!("{}?db=3", redis.unix_url()),
        format!("{}/3", redis.url()),
    ] {
        assert_eq!(
            Backend::start(&format!("--redis {url}")).quantity("A"),
            Some(1)
        );
    }
}

#[test]
fn hop_three_is_encrypted_verified_and_reported() {
    let pki = Pki::new();
    let redis = Redis::builder()
        .tls(&pki)
        .password("s3cret")
        .args("--tls-auth-clients yes")
        .start();
    stock(&redis, "A", 1);
    let tap = Tap::before(redis.addr());
    let identity = pki.issue("client").flags_for("redis");
    let backend = Backend::start(&format!(
        "--redis rediss://:s3cret@{} --redis-ca {} {identity}",
        tap.addr(),
        pki.ca
    ));
    assert_eq!(backend.quantity("A"), Some(1));
    assert!(tap.bytes() > 0 && !tap.saw("sku") && !tap.saw("s3cret"));

    let hops = backend.hops().to_string();
    assert!(
        hops.contains(&tap.addr().to_string()) && hops.contains("1.3"),
        "{hops}"
    );
    assert!(!hops.contains("s3cret") && !backend.stderr().contains("s3cret"));
}

#[test]
fn a_redis_that_does_not_verify_is_never_read() {
    let pki = Pki::new();
    let untrusted = Pki::new();
    for (identity, cause) in [
        (untrusted.issue("redis"), "--redis-ca"),
        (
            pki.leaf("misnamed").hosts(&["elsewhere.test"]).issue(),
            "--redis-name",
        ),
        (pki.leaf("old").expired().issue(), "expired"),
    ] {
        let redis = Redis::builder().tls_as(&identity, &pki).start();
        let backend = Backend::unready(&format!("{} --redis-timeout 500ms", redis.flags()));
        wait_for_error(&backend, cause);
        backend.wait_for_status("/v1/inventory/A", 503);
        backend.get("/readyz").problem(503);
    }
}

#[test]
fn redis_name_stands_in_for_the_host() {
    let pki = Pki::new();
    let redis = Redis::builder()
        .tls_as(&pki.leaf("redis").hosts(&["cache.test"]).issue(), &pki)
        .start();
    assert_eq!(
        Backend::start(&format!("{} --redis-name cache.test", redis.flags())).quantity("A"),
        None
    );
}

#[test]
fn revoking_redis_closes_the_open_connection() {
    let pki = Pki::new();
    let identity = pki.issue("redis");
    let redis = Redis::builder().tls_as(&identity, &pki).start();
    stock(&redis, "A", 1);
    let backend = Backend::start(&format!(
        "{} --redis-crl {} --redis-timeout 500ms",
        redis.flags(),
        pki.crl(&[])
    ));
    let mut client = backend.connect();
    wait_until("an answer", || client.get("/v1/inventory/A").status == 200);
    pki.crl(&[&identity]);
    wait_for_error(&backend, "revoked");
    wait_until("a refusal", || client.get("/v1/inventory/A").status == 503);
    backend.wait_for_metric("everyhop_backend_redis_connections", 0);
}

#[test]
fn a_wrong_password_is_named_and_a_new_one_needs_no_restart() {
    let pki = Pki::new();
    let redis = Redis::builder().password("right").start();
    redis.query::<()>(&["HSET", &key("A"), "L", &record("A", "L", 1)]);
    let file = pki.folder.write("password", "wr0ng\n");
    let backend = Backend::unready(&format!(
        "--redis {} --redis-password-file {file}",
        redis.url()
    ));
    wait_for_error(&backend, "--redis-password-file");
    assert!(!backend.stderr().contains("wr0ng"));

    pki.folder.write("password", "\u{feff}right\r\n");
    backend.signal(Signal::HUP);
    backend.wait_until_ready();
    assert_eq!(backend.quantity("A"), Some(1));
}

#[test]
fn a_missing_password_is_named() {
    let redis = Redis::builder().password("right").start();
    let backend = Backend::unready(&format!("--redis {}", redis.url()));
    wait_for_error(&backend, "--redis-password-file");
    backend.get("/readyz").problem(503);
}

#[test]
fn unsafe_or_unclear_settings_are_usage_errors() {
    for (flags, fix) in [
        ("--redis redis://redis.test", "--allow-plaintext"),
        ("--redis rediss://localhost/#insecure", "--redis-ca"),
        ("--redis localhost:6379", "rediss://HOST:PORT"),
        (
            "--redis redis://localhost --redis rediss://localhost",
            "differ",
        ),
        ("--redis redis://localhost --redis-name x", "rediss://"),
        ("--redis redis://localhost --inventory x.csv", "--inventory"),
        (
            "--redis redis://localhost --redis-timeout 0s",
            "--redis-timeout",
        ),
        ("--inventory absent.csv", "absent.csv"),
        ("", "--inventory"),
    ] {
        let error = usage_error(flags);
        assert!(error.contains(fix), "{flags}: {error}");
    }
}

#[test]
fn a_connection_closed_while_idle_is_not_blamed_on_the_tls_settings() {
    let redis = stocked();
    let backend = Backend::start(&redis.flags());
    let has_asked = || {
        let clients: String = redis.query(&["CLIENT", "LIST"]);
        let mut clients = clients.lines();
        clients.any(|it| it.contains("cmd=role") && it.contains("resp=2"))
    };
    wait_until("the topology to be read", has_asked);
    redis.query::<u64>(&["CLIENT", "KILL", "TYPE", "normal"]);
    wait_until("it to be read again", has_asked);
    assert!(
        !backend.stderr().contains("rediss://"),
        "{}",
        backend.stderr()
    );
}

#[test]
fn a_reload_to_another_redis_takes_the_old_one_out_of_the_metrics() {
    let old = stocked();
    let new = stocked();
    let pki = Pki::new();
    let write_config = |redis: &Redis| {
        pki.folder
            .write("backend.toml", format!("redis = [\"{}\"]\n", redis.url()))
    };
    let backend = Backend::start(&format!("--config {}", write_config(&old)));
    let is_listed = |redis: &Redis| {
        backend
            .metrics()
            .0
            .contains(&format!("\"{}\"", redis.addr()))
    };
    assert!(is_listed(&old));
    write_config(&new);
    backend.reload();
    wait_until("the series to change", || {
        is_listed(&new) && !is_listed(&old)
    });
}

#[test]
fn a_server_without_auth_does_not_put_the_password_in_the_log() {
    let redis = Redis::builder().args("--rename-command AUTH ''").start();
    let backend = Backend::unready(&format!("--redis redis://:s3cret@{}", redis.addr()));
    wait_for_error(&backend, "unknown command");
    assert!(!backend.stderr().contains("s3cret"));
}
