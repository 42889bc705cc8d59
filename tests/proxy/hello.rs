//! However a connection opens, it costs no more than that connection.

use std::thread;
use std::time::Duration;

use harness::{End, Peer, Server, Target, connect, echo, noise, openssl, resident_bytes};
use rustls::{NamedGroup, StreamOwned};

use crate::rig::{Mode, Rig, access_log, ask, assert_mentions, is_served, logged};

/// The same handshake message, in records of `size` bytes.
fn in_records(hello: &[u8], size: usize) -> Vec<u8> {
    let (header, message) = hello.split_at(5);
    let record = |part: &[u8]| [&header[..3], &(part.len() as u16).to_be_bytes(), part].concat();
    message.chunks(size).flat_map(record).collect()
}

#[test]
fn a_post_quantum_hello_is_routed_however_it_is_split() {
    for rig in Rig::each_mode() {
        let (named, other) = (rig.tagged_target('n'), rig.tagged_target('o'));
        let file = rig.write_file(&format!(
            r#"
            [[listener]]
            listen = "127.0.0.1:0"
            target = "{}"
            route = [{{ server-name = "localhost", target = "{}" }}]
            "#,
            other.addr(),
            named.addr()
        ));
        let proxy = Server::start(&format!("proxy --config {file} {}", rig.flags()));
        for (record, packet) in [(16_384, 1200), (16_384, 3), (500, 10_000), (7, 333)] {
            let (connection, hello) = rig.client().hello();
            let mut socket = connect(proxy.addr()).unwrap();
            for (number, piece) in in_records(&hello, record).chunks(packet).enumerate() {
                socket.send(piece).unwrap();
                if number < 10 {
                    // Lets the proxy read each of the first pieces alone.
                    thread::sleep(Duration::from_millis(5));
                }
            }
            let mut stream = StreamOwned::new(connection, socket);
            assert_eq!(ask(&mut stream), 'n');
            let group = stream.conn.negotiated_key_exchange_group().unwrap();
            assert_eq!(group.name(), NamedGroup::X25519MLKEM768);
        }
    }
}

#[test]
fn a_client_that_guesses_the_wrong_key_exchange_is_asked_again() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--key-exchange P-384");
    let mut client = rig.connect(&proxy);
    assert!(client.echoes());
    let group = client.conn.negotiated_key_exchange_group().unwrap();
    assert_eq!(group.name(), NamedGroup::secp384r1);
}

#[test]
fn tls_older_than_1_2_is_refused_with_an_alert() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "");
    let line = format!(
        "s_client -connect {} -tls1_1 -cipher ALL@SECLEVEL=0",
        proxy.addr()
    );
    assert_mentions(openssl(&line).failure(1), &["alert"]);
    assert_mentions(logged(&proxy, "client_tls_error"), &["TLS 1.1 or older"]);
}

#[test]
fn passthrough_routes_an_old_hello_and_a_name_with_a_port() {
    let rig = Rig::passthrough();
    let [default, named] = [(); 2].map(|()| Target::tcp(|mut stream| stream.receive(1).map(drop)));
    let proxy = rig.proxy_from(&format!(
        "health-check = 'none'\n[[listener]]\nlisten = '127.0.0.1:0'\ntarget = '{}'\n\
         route = [{{ server-name = 'api.test', target = '{}' }}]",
        default.addr(),
        named.addr()
    ));
    for flags in [
        "-tls1 -servername api.test",
        "-tls1_1 -servername API.test",
        "-servername api.test:8443",
    ] {
        openssl(&format!(
            "s_client -connect {} -cipher ALL@SECLEVEL=0 {flags}",
            proxy.addr()
        ));
    }
    assert_eq!([default.accepted(), named.accepted()], [0, 3]);
}

#[test]
fn where_the_proxy_ends_tls_a_name_with_a_port_is_named_in_the_log() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "");
    openssl(&format!(
        "s_client -connect {} -servername localhost:443",
        proxy.addr()
    ))
    .failure(1);
    assert_mentions(logged(&proxy, "client_tls_error"), &["includes a port"]);
}

#[test]
fn unfinished_large_hellos_share_a_budget_and_keep_nobody_else_out() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--handshake-timeout 60s --threads 1");
    let before = resident_bytes(proxy.pid());
    let message = [&[1, 0, 0x7f, 0][..], &[0; 31_000]].concat();
    let unfinished = in_records(&[&[22, 3, 1, 0, 0][..], &message].concat(), 16_000);
    let stalled: Vec<_> = (0..3000)
        .map(|_| {
            let mut socket = connect(proxy.addr()).unwrap();
            _ = socket.send(&unfinished);
            socket
        })
        .collect();
    assert_mentions(logged(&proxy, "shed"), &["32 MiB"]);
    assert!(is_served(&rig.client(), proxy.addr()));
    assert!(resident_bytes(proxy.pid()) - before < stalled.len() * unfinished.len() * 3 / 4);
}

#[test]
fn a_balancers_probes_are_counted_and_not_logged() {
    for rig in Rig::each_mode() {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "");
        for _ in 0..10 {
            drop(connect(proxy.addr()).unwrap());
            connect(proxy.addr()).unwrap().reset();
        }
        let probes = r#"everyhop_proxy_connections_closed_total{outcome="probe"}"#;
        proxy.wait_for_metric(probes, 20);

        assert!(is_served(&rig.client(), proxy.addr()));
        assert_eq!(access_log(&proxy, 1).len(), 1);
        assert!(proxy.complaints().is_empty());
    }
}

#[test]
fn a_damaged_opening_costs_one_connection_and_at_most_one_line() {
    const ATTEMPTS: usize = 150;
    for rig in Rig::each_mode() {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "--threads 1");
        let mut open = rig.connect(&proxy);
        let mut random = fastrand::Rng::with_seed(seed::get());
        for attempt in 0..ATTEMPTS {
            let (_, mut bytes) = rig.client().hello();
            let at = random.usize(1..bytes.len());
            match attempt % 4 {
                0 => bytes = noise(random.u64(..), at),
                1 => bytes.truncate(at),
                2 => bytes[at % 150] ^= random.u8(1..),
                _ => bytes.extend(noise(random.u64(..), at)),
            }
            let mut socket = connect(proxy.addr()).unwrap();
            socket.send(&bytes).unwrap();
            _ = socket.half_close();
            socket.receive_all();
        }
        assert!(open.echoes());
        proxy.wait_for_metric("everyhop_proxy_connections_open", 1);
        assert_eq!(access_log(&proxy, ATTEMPTS).len(), ATTEMPTS);
        assert!(proxy.complaints().is_empty());
        assert!(!proxy.stderr().contains("panicked"));
    }
}

#[test]
fn a_stalled_handshake_is_ended_at_its_timeout() {
    for rig in Rig::each_mode() {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "--handshake-timeout 300ms");
        let (_, hello) = rig.client().hello();
        let mut openings = vec![&hello[..0], &hello[..100]];
        if rig.mode != Mode::Passthrough {
            openings.push(&hello);
        }
        for opening in &openings {
            let mut socket = connect(proxy.addr()).unwrap();
            socket.send(opening).unwrap();
            socket.receive_all();
        }
        for line in access_log(&proxy, openings.len()) {
            assert_eq!(line["outcome"], "handshake_timeout");
        }
    }
}

#[test]
fn a_hello_past_the_size_limit_is_refused() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "");
    let name = "x".repeat(250);
    let client = |names: usize| rig.client().alpn(&vec![name.as_str(); names]);
    assert!(is_served(&client(100), proxy.addr()));
    assert!(!is_served(&client(140), proxy.addr()));
    assert_mentions(logged(&proxy, "hello_too_large"), &["32 KiB"]);
}

#[test]
fn plain_http_to_a_tls_port_is_named_in_the_log() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "");
    let mut socket = connect(proxy.addr()).unwrap();
    socket.send(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(socket.receive_all(), (vec![], End::Reset));
    assert_mentions(logged(&proxy, "not_tls"), &["https://"]);
}
