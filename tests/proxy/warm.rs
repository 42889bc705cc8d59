//! Target connections that are opened ahead of need.

use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use harness::{Peer, Server, Target, connect, echo, wait_until};

use crate::proxy_protocol::receive_header;
use crate::rig::{Rig, answer_with, ask};

const FLAGS: &str = "--threads 1 --health-check none --warm-connections 8";
const USED: &str = r#"everyhop_proxy_warm_connections_total{result="used"}"#;

/// Repeats `visit` until several warm connections have served it.
fn until_warm(proxy: &Server, mut visit: impl FnMut()) {
    wait_until("warm connections to be used", || {
        (0..5).for_each(|_| visit());
        proxy.metric(USED) >= 5.0
    });
}

#[test]
fn steady_clients_get_warm_connections_and_an_idle_proxy_keeps_none() {
    let rig = Rig::reencrypt();
    let open = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&open);
    let target = rig.target(move |stream| {
        count.fetch_add(1, SeqCst);
        let result = echo(stream);
        count.fetch_sub(1, SeqCst);
        result
    });
    let proxy = rig.proxy(target.addr(), FLAGS);
    until_warm(&proxy, || assert!(rig.connect(&proxy).echoes()));
    proxy.wait_for_log_where("a warm connection", |line| line["target_warm"] == true);
    wait_until("the pool to empty", || open.load(SeqCst) == 0);
}

#[test]
fn a_greeting_that_came_while_a_connection_waited_is_delivered() {
    let rig = Rig::reencrypt();
    let target = rig.target(|mut stream| {
        stream.send(b"220 ready")?;
        echo(stream)
    });
    let proxy = rig.proxy(target.addr(), FLAGS);
    until_warm(&proxy, || {
        let mut client = rig.connect(&proxy);
        assert_eq!(client.receive(9).unwrap(), b"220 ready");
        assert!(client.echoes());
    });
}

#[test]
fn a_waiting_connection_that_the_target_closes_is_never_used() {
    let rig = Rig::reencrypt();
    let (arrive, arrivals) = mpsc::channel();
    let target = rig.target(move |stream| {
        _ = arrive.send(stream.tcp().try_clone()?);
        answer_with('t', stream)
    });
    let proxy = rig.proxy(target.addr(), FLAGS);
    until_warm(&proxy, || assert_eq!(ask(&mut rig.connect(&proxy)), 't'));
    for _ in 0..10 {
        assert_eq!(ask(&mut rig.connect(&proxy)), 't');
        // Lets the refill finish, so that no close races a client.
        thread::sleep(Duration::from_millis(100));
        for socket in arrivals.try_iter() {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
}

#[test]
fn each_client_costs_one_target_connection_by_default_and_with_a_proxy_header() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--threads 1 --health-check none");
    (0..20).for_each(|_| assert!(rig.connect(&proxy).echoes()));
    assert_eq!(target.accepted(), 20);

    let handshake = Target::tls(&rig.target_identity).acceptor();
    let target = Target::tcp(move |mut socket| {
        receive_header(&mut socket)?;
        echo(handshake(socket)?)
    });
    let proxy = rig.proxy(target.addr(), &format!("{FLAGS} --send-proxy-protocol"));
    (0..20).for_each(|_| assert!(rig.connect(&proxy).echoes()));
    assert_eq!(target.accepted(), 20);
}

#[test]
fn hellos_alone_warm_nothing() {
    let rig = Rig::reencrypt();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), FLAGS);
    for _ in 0..20 {
        let mut socket = connect(proxy.addr()).unwrap();
        socket.send(&rig.client().hello().1).unwrap();
        socket.receive(1).unwrap();
    }
    proxy.wait_for_metric("everyhop_connections_open", 0);
    assert_eq!(target.accepted(), 20);
}
