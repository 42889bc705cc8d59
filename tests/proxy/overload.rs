//! No work for a client that has left, bounded work for one that stays, and no lockout at the limit.

use std::net::{SocketAddr, TcpListener};

use harness::{Peer, Port, Server, connect, echo};
use socket2::Socket;

use crate::rig::{Mode, Rig, connect_as, connect_from, logged};

const TLS_ERRORS: &str = "everyhop_proxy_target_errors_total{reason=\"tls\"}";

fn proxy_to(rig: &Rig, targets: impl Iterator<Item = SocketAddr>, more: &str) -> Server {
    let targets: String = targets.map(|it| format!(" --target {it}")).collect();
    let flags = rig.flags();
    Server::start(&format!(
        "proxy --listen 127.0.0.1:0 --health-check none {flags} {targets} {more}"
    ))
}

/// The kernel accepts for these, and nothing ever answers.
fn hung_targets() -> [TcpListener; 6] {
    [(); 6].map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
}

#[test]
fn dialling_stops_when_the_client_closes_or_resets() {
    for flags in ["", "--send-proxy-protocol"] {
        for linger in [None, Some(std::time::Duration::ZERO)] {
            let rig = Rig::reencrypt();
            let hung = hung_targets();
            let target = hung[0].local_addr().unwrap();
            let flags = format!("--connect-timeout 1h {flags}");
            let proxy = proxy_to(&rig, [target].into_iter(), &flags);
            let mut client = connect(proxy.addr()).unwrap();
            client.send(&rig.client().alpn(&["h2"]).hello().1).unwrap();
            let _dialled = hung[0].accept().unwrap();

            Socket::from(client).set_linger(linger).unwrap();
            logged(&proxy, "client_left");
            proxy.wait_for_metric("everyhop_connections_open", 0);
        }
    }
}

#[test]
fn half_a_hello_times_out_and_does_not_reach_the_default_route() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let address = target.addr();
    let proxy = rig.proxy_from(&format!(
        "allow-plaintext = true\nhandshake-timeout = '500ms'\nhealth-check = 'none'\n\
         [[listener]]\nlisten = '127.0.0.1:0'\ntarget = '{address}'\n\
         [[listener.route]]\nserver-name = 'localhost'\ntarget = '{address}'\n"
    ));
    let mut client = connect(proxy.addr()).unwrap();
    client.send(&rig.client().hello().1[..50]).unwrap();
    logged(&proxy, "handshake_timeout");
    assert_eq!(target.accepted(), 0);
}

#[test]
fn a_client_that_waits_gets_three_timeouts_at_most() {
    let rig = Rig::reencrypt();
    let hung = hung_targets();
    let targets = hung.iter().map(|it| it.local_addr().unwrap());
    let proxy = proxy_to(&rig, targets, "--connect-timeout 200ms");
    assert!(rig.client().connect(proxy.addr()).is_err());
    logged(&proxy, "no_target");
    assert!((1.0..=3.0).contains(&proxy.metric(TLS_ERRORS)));
}

#[test]
fn a_client_gets_ten_attempts_at_most() {
    let rig = Rig::passthrough();
    let closed = [(); 15].map(|()| Port::reserve());
    let proxy = proxy_to(&rig, closed.iter().map(Port::addr), "");
    assert!(rig.client().connect(proxy.addr()).is_err());
    logged(&proxy, "no_target");
    let errors = proxy.metric("everyhop_proxy_target_errors_total{reason=\"connect\"}");
    assert_eq!(errors, 10.0);
}

#[test]
fn a_newcomer_takes_the_place_of_the_oldest_silent_connection() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.target(echo);
    let flags = "--max-connections 20 --handshake-timeout 1h --threads 1";
    let proxy = rig.proxy(target.addr(), flags);
    let silent = [(); 20].map(|()| connect_from([127, 0, 0, 2], &proxy));
    proxy.wait_for_metric("everyhop_proxy_connections_open", 20);

    let mut newcomers = [(); 5].map(|()| rig.connect(&proxy));
    assert!(newcomers.iter_mut().all(Peer::echoes));
    let oldest = silent[0].local_addr().unwrap().to_string();
    assert_eq!(logged(&proxy, "shed")["client"], oldest);
    proxy.wait_for_metric("everyhop_connections_open", 20);
}

#[test]
fn established_connections_stay_and_another_address_gets_the_reserve() {
    for rig in Rig::each_mode() {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "--max-connections 16");
        let from = |source| rig.client().handshake(connect_from(source, &proxy));
        let mut held = [(); 16].map(|()| rig.connect(&proxy));
        assert!(held.iter_mut().all(Peer::echoes));
        assert!(rig.client().connect(proxy.addr()).is_err());

        let mut newcomer = from([127, 0, 0, 2]).unwrap();
        assert!(newcomer.echoes());
        assert!(rig.client().connect(proxy.addr()).is_err());
        assert!(held.iter_mut().all(Peer::echoes));
    }
}

#[test]
fn behind_a_balancer_the_address_in_the_header_is_the_one_that_counts() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let flags = "--max-connections 16 --accept-proxy-protocol 127.0.0.1";
    let proxy = rig.proxy(target.addr(), flags);
    let from = |source| rig.client().handshake(connect_as(source, &proxy));
    let mut held = [(); 16].map(|()| from("192.0.2.1").unwrap());
    assert!(from("192.0.2.1").is_err());
    assert_eq!(logged(&proxy, "shed")["client"], "192.0.2.1:1000");

    assert!(from("192.0.2.2").unwrap().echoes());
    assert!(held.iter_mut().all(Peer::echoes));
}

#[test]
fn connections_that_await_their_header_make_no_room_beyond_the_limit() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let flags = "--max-connections 16 --accept-proxy-protocol 127.0.0.1 --handshake-timeout 1h";
    let proxy = rig.proxy(target.addr(), flags);
    let from = |host| {
        let socket = connect_as(&format!("192.0.2.{host}"), &proxy);
        rig.client().handshake(socket)
    };
    let _silent = [(); 10].map(|()| connect(proxy.addr()).unwrap());
    proxy.wait_for_metric("everyhop_proxy_connections_open", 10);

    let admitted = Vec::from_iter((1..=30).filter_map(|host| from(host).ok()));
    // The reserve is one connection.
    assert_eq!(admitted.len(), 17);
}
