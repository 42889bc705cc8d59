//! What peers that do not read can make the proxy hold, in its heap and in the kernel.

use std::io::{self, Write};
use std::net::TcpStream;

use harness::{
    Peer, Server, Signal, Target, connect, echo, proxy_queue_bytes, wait_for, wait_until,
};
use socket2::SockRef;

use crate::rig::{Mode, Rig, assert_mentions, connect_from, logged};

const BUFFERED: &str = "everyhop_proxy_buffered_bytes";

/// Sends without end after an `f`, `count` KiB after a byte of that value below 97, and else echoes.
fn script(mut stream: Box<dyn Peer>) -> io::Result<()> {
    SockRef::from(stream.tcp()).set_send_buffer_size(32 << 10)?;
    match stream.receive(1)?[0] {
        b'f' => loop {
            stream.write_all(&[0; 16 << 10])?;
        },
        count @ ..b'a' => {
            stream.send(&vec![0; usize::from(count) << 10])?;
            stream.half_close()
        }
        _ => echo(stream),
    }
}

/// Waits until the proxy has read from its target, and has stopped.
fn wait_until_stalled(proxy: &Server) {
    let mut history = Vec::new();
    wait_until("the transfers to stall", || {
        history.push(proxy.metric("everyhop_proxy_bytes_total{from=\"target\"}"));
        matches!(history[..], [.., a, _, _, _, _, _, b] if a == b && b > 0.0)
    });
}

fn unsent_bytes(client: &TcpStream) -> usize {
    // Another test's client can have the same port.
    let proxy = client.peer_addr().unwrap();
    let ss = format!("ss -Htn src {proxy} dst {}", client.local_addr().unwrap());
    let report = harness::Run::run(&mut harness::command(&ss)).success();
    report.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn the_kernel_queues_little_for_a_reader_that_was_fast_and_then_stops() {
    for rig in [Rig::passthrough(), Rig::reencrypt()] {
        let target = rig.target(script);
        let proxy = rig.proxy(target.addr(), "");
        let mut client = rig.connect(&proxy);
        client.send(b"f").unwrap();
        // This lets the kernel grow the send buffer to megabytes.
        client.receive(16 << 20).unwrap();
        wait_until_stalled(&proxy);
        assert!((1..400 << 10).contains(&unsent_bytes(client.tcp())));
        assert!(proxy.metric(BUFFERED) > 0.0);
        drop(client);
        proxy.wait_for_metric(BUFFERED, 0);
    }
}

#[test]
fn past_the_budget_stalled_readers_give_way_and_nobody_else_notices() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.target(script);
    let proxy = rig.proxy(target.addr(), "--buffer-size 16MiB --threads 2");
    let mut bystander = rig.connect(&proxy);
    bystander.send(b"e").unwrap();
    let client = rig.client();
    let stall = |_| {
        let mut stream = client.connect(proxy.addr()).unwrap();
        stream.send(b"f").unwrap();
        assert!(bystander.echoes());
        stream
    };
    let _stalled = Vec::from_iter((0..200).map(stall));
    wait_until_stalled(&proxy);
    assert_mentions(&logged(&proxy, "evicted")["error"], &["--buffer-size"]);
    assert!(proxy_queue_bytes(proxy.addr(), target.addr()) < 20 << 20);
    assert!(proxy.metric(BUFFERED) <= f64::from(20 << 20));
    wait_until("the count to cover what the kernel holds", || {
        proxy_queue_bytes(proxy.addr(), target.addr()) as f64 <= 1.05 * proxy.metric(BUFFERED)
    });
    assert!(bystander.echoes());
}

#[test]
fn receive_buffers_bound_what_both_peers_can_queue_while_the_proxy_does_not_run() {
    let rig = Rig::passthrough();
    let (sender, accepted) = std::sync::mpsc::channel();
    let target = Target::tcp(move |stream| sender.send(stream).map_err(io::Error::other));
    let flags = "--allow-plaintext --health-check none --receive-buffer 16KiB --target-receive-buffer 32KiB";
    let proxy = rig.proxy(target.addr(), flags);
    let peers = [connect(proxy.addr()).unwrap(), accepted.recv().unwrap()];
    proxy.signal(Signal::STOP);
    for mut peer in &peers {
        peer.set_nonblocking(true).unwrap();
        while peer.write(&[0; 16 << 10]).is_ok() {}
    }
    assert!((16 << 10..64 << 10).contains(&proxy_queue_bytes(proxy.addr(), target.addr())));
}

#[test]
fn an_answer_that_is_still_queued_at_a_clean_end_stays_counted_and_arrives_whole() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.target(script);
    let proxy = rig.proxy(target.addr(), "--buffer-size 16MiB");
    let socket = connect_from([127, 0, 0, 1], &proxy);
    SockRef::from(&socket).set_recv_buffer_size(4096).unwrap();
    let mut client = rig.client().handshake(socket).unwrap();
    client.send(&[96]).unwrap();
    client.half_close().unwrap();
    wait_until_stalled(&proxy);
    assert!(proxy.metric(BUFFERED) > 0.0);
    assert_eq!(proxy.metric("everyhop_connections_open"), 1.0);

    SockRef::from(client.tcp())
        .set_recv_buffer_size(1 << 20)
        .unwrap();
    assert_eq!(client.receive_all().0.len(), 96 << 10);
    logged(&proxy, "closed");
}

#[test]
fn a_client_cannot_queue_bytes_while_it_waits_for_its_server_hello() {
    let rig = Rig::reencrypt();
    let hung = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = rig.proxy(
        hung.local_addr().unwrap(),
        "--connect-timeout 1h --health-check none",
    );
    let mut client = connect(proxy.addr()).unwrap();
    client.send(&rig.client().hello().1).unwrap();
    let _dialled = hung.accept().unwrap();
    wait_for("a refusal", || client.send(&[0; 16 << 10]).err());
    logged(&proxy, "hello_too_large");
}

#[test]
fn long_unfinished_handshake_messages_share_the_budget_of_hellos() {
    let rig = Rig::new(Mode::Offload);
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--handshake-timeout 1h");
    let hello = rig.client().tls12().hello().1;
    // Four records of a Certificate message that is a little longer.
    let mut records = [&[22, 3, 3, 0x3f, 0][..], &[0; 0x3f00]].concat().repeat(4);
    records[5..9].copy_from_slice(&[11, 0, 0xff, 0]);
    let stall = |_| {
        let mut socket = connect(proxy.addr()).unwrap();
        socket.send(&hello).unwrap();
        socket.receive(1).unwrap();
        _ = socket.send(&records);
        socket
    };
    let _stalled = Vec::from_iter((0..600).map(stall));
    assert_mentions(&logged(&proxy, "shed")["error"], &["32 MiB"]);
    assert!(rig.connect(&proxy).echoes());
}
