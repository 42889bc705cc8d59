//! One line for each connection, covering both hops.

use std::io::{BufRead, BufReader};

use harness::{Peer, Run, Target, binary, command, connect, echo, http_get, wait_until};
use serde_json::{Value, json};

use crate::rig::{Rig, access_log, is_served, logged};

#[track_caller]
fn assert_holds(line: &Value, expected: Value) {
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&line[field], value, "{field} in {line}");
    }
}

#[test]
fn a_line_tells_the_whole_story_of_both_hops() {
    let rig = Rig::reencrypt();
    let target = Target::tls(&rig.target_identity).alpn(&["h2"]).tls12();
    let target = target.serve(|mut stream| {
        let request = stream.receive(3)?;
        stream.send(&request.repeat(10))?;
        echo(stream)
    });
    let flags = format!("--client-ca {}", rig.pki.ca);
    let proxy = rig.proxy(target.addr(), &flags);
    let client = rig.client().alpn(&["h2"]).identity(&rig.pki.issue("shop"));
    for (count, resumed) in [(1, false), (2, true)] {
        let mut stream = client.connect(proxy.addr()).unwrap();
        stream.send(b"abc").unwrap();
        stream.half_close().unwrap();
        stream.receive_all();
        let line = &access_log(&proxy, count)[count - 1];
        let expected = json!({
            "level": "INFO", "listener": "default", "mode": "reencrypt", "outcome": "closed",
            "client": stream.sock.local_addr().unwrap().to_string(), "server_name": "localhost",
            "client_version": "1.3", "client_cipher": "AES-128-GCM",
            "client_group": "X25519MLKEM768", "client_alpn": "h2",
            "client_resumed": resumed, "client_identity": "CN=shop",
            "target": target.addr().to_string(), "target_version": "1.2",
            "target_cipher": "AES-128-GCM", "target_alpn": "h2",
            "target_resumed": resumed, "target_identity": "127.0.0.1", "attempts": 1,
            "bytes_from_client": 3, "bytes_from_target": 30,
        });
        assert_holds(line, expected);
        for timing in ["handshake_ms", "connect_ms", "opening_ms", "duration_ms"] {
            assert!(line[timing].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn the_outcome_names_the_side_that_ended_badly() {
    let rig = Rig::reencrypt();
    let target = rig.target(|mut stream| {
        let order = stream.receive(1)?;
        stream.send(&order)?;
        match order[0] {
            b'r' => stream.reset(),
            b't' => {}
            _ => echo(stream)?,
        }
        Ok(())
    });
    let proxy = rig.proxy(target.addr(), "");
    let outcomes = [
        "target_reset",
        "target_truncated",
        "client_reset",
        "client_truncated",
    ];
    for (at, order) in [b"r", b"t", b"e", b"e"].into_iter().enumerate() {
        let mut client = rig.connect(&proxy);
        client.send(order).unwrap();
        client.receive(1).unwrap();
        match outcomes[at] {
            "client_reset" => client.reset(),
            "client_truncated" => drop(client),
            // As a client does that sees its peer go: it closes, and not politely.
            _ => drop((client.receive_all(), client)),
        }
        assert_eq!(access_log(&proxy, at + 1)[at]["outcome"], outcomes[at]);
    }
}

#[test]
fn a_peers_text_stays_text() {
    let rig = Rig::reencrypt();
    let name = "a\"}\n{\"level\":\"ERROR\"\u{1b}[2J";
    let target = Target::tls(&rig.target_identity).alpn(&[name]).serve(echo);
    let proxy = rig.proxy(target.addr(), &format!("--client-ca {}", rig.pki.ca));
    let client = rig.client().alpn(&[name]).identity(&rig.pki.issue(name));
    assert!(is_served(&client, proxy.addr()));
    let expected = json!({ "client_alpn": name, "client_identity": format!("CN={name}") });
    assert_holds(&logged(&proxy, "client_truncated"), expected);
    assert!(proxy.complaints().is_empty());
}

#[test]
fn the_log_can_be_turned_off_and_connections_are_still_counted() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let mut proxy = rig.proxy(target.addr(), "--access-log=false");
    assert!(is_served(&rig.client(), proxy.addr()));
    proxy.wait_for_metric("everyhop_proxy_connections_closed_total", 1);
    assert!(!proxy.terminate().stderr.contains("outcome"));
}

#[test]
fn a_log_that_nobody_reads_delays_no_connection_and_its_losses_are_counted() {
    let rig = Rig::passthrough();
    let (target, fifo) = (rig.target(echo), rig.pki.folder.path("log"));
    command(&format!("mkfifo {fifo}")).run().success();
    // Long lines fill the queue sooner.
    let name = "x".repeat(20_000);
    let file = rig.write_file(&format!(
        "admin = '127.0.0.1:0'\n[[listener]]\nname = '{name}'\nlisten = '127.0.0.1:0'\ntarget = '{}'",
        target.addr()
    ));
    let script = format!("exec \"$0\" proxy --config {file} 2>{fifo}");
    let _proxy = command("sh -c").arg(script).arg(binary()).start();
    let mut log = BufReader::new(std::fs::File::open(fifo).unwrap()).lines();
    let [addr, admin] = [(); 2].map(|()| {
        let mut lines = log
            .by_ref()
            .flat_map(|line| serde_json::from_str::<Value>(&line.unwrap()));
        let line = lines.find(|line| line["message"] == "listening").unwrap();
        line["address"].as_str().unwrap().parse().unwrap()
    });

    wait_until("dropped lines", || {
        for _ in 0..100 {
            let mut socket = connect(addr).unwrap();
            socket.send(b"not TLS").unwrap();
            socket.receive_all();
        }
        harness::Metrics(http_get(admin, "/metrics").1).sum("everyhop_log_lines_dropped_total")
            > 0.0
    });
    assert!(is_served(&rig.client(), addr));
}

#[test]
fn debug_lines_follow_a_connection_step_by_step() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--log-level debug");
    let mut stream = rig.connect(&proxy);
    assert!(stream.echoes());
    stream.half_close().unwrap();
    logged(&proxy, "closed");
    let client = stream.sock.local_addr().unwrap().to_string();
    let lines = proxy
        .logs()
        .into_iter()
        .filter(|line| line["client"] == client);
    let story: Vec<_> = lines.map(|line| line["message"].clone()).collect();
    let expected = [
        "accepted",
        "read the ClientHello",
        "chose a route",
        "picked a target",
        "finished the client's handshake",
        "relaying",
        "the client has stopped sending",
        "connection",
    ];
    assert_eq!(story, expected);
}

#[test]
fn the_target_identity_is_the_one_verified_when_the_connection_opened() {
    let rig = Rig::reencrypt();
    let identity = rig.pki.leaf("api").hosts(&["old.internal"]).issue();
    let target = Target::tls(&identity).serve(echo);
    let file = rig.write_file("target-name = 'old.internal'");
    let proxy = rig.proxy(target.addr(), &format!("--config {file}"));
    let mut client = rig.connect(&proxy);
    assert!(client.echoes());

    rig.write_file("target-name = 'new.internal'");
    proxy.reload();
    client.half_close().unwrap();
    client.receive_all();
    assert_eq!(logged(&proxy, "closed")["target_identity"], "old.internal");
}
