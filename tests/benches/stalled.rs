//! What can clients make the proxy hold? `cargo bench --bench stalled` fills a `reencrypt` proxy with
//! each kind of stalled client, and reports the peak of its resident memory and kernel queues.
//!
//! Arguments replace the limits of deploy/kubernetes: `-- CLIENTS FLAG…`.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use harness::{
    Client, ClientStream, Peer, Pki, Server, Target, TargetStream, connect, pin_to_core,
    proxy_queue_bytes, resident_bytes,
};
use socket2::SockRef;

const SHIPPED: &str = "2000 --max-connections 2000 --buffer-size 96MiB --receive-buffer 32KiB \
                       --target-receive-buffer 64KiB";
/// Small, so that the peers' own queues do not exhaust the machine.
const PEER_SEND_BUFFER: usize = 32 << 10;

/// It leaves the sockets that it returns open.
type Load = fn(&Client, SocketAddr, usize) -> Vec<TcpStream>;

const LOADS: [(&str, Load); 7] = [
    ("idle", |client, proxy, count| {
        order(client, proxy, count, b'i')
    }),
    ("never read a 15 KiB answer", |client, proxy, count| {
        order(client, proxy, count, b's')
    }),
    ("never read an endless answer", |client, proxy, count| {
        order(client, proxy, count, b'e')
    }),
    (
        "write to a target that does not read",
        |client, proxy, count| write_until_blocked(client, proxy, count, b'i'),
    ),
    ("do both", |client, proxy, count| {
        write_until_blocked(client, proxy, count, b'e')
    }),
    ("31 KiB of a hello", |_, proxy, count| {
        let first = [
            &[22, 3, 1, 0x40, 0, 1, 0, 0x7f, 0][..],
            &[0; (16 << 10) - 4],
        ];
        let second = [&[22, 3, 1, 0x40, 0][..], &[0; 15 << 10]];
        send_raw(proxy, count, &[first.concat(), second.concat()].concat())
    }),
    ("a hello and 100 KiB more", |client, proxy, count| {
        send_raw(
            proxy,
            count,
            &[client.hello().1, vec![22; 100 << 10]].concat(),
        )
    }),
];

fn main() {
    let given =
        Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench")).join(" ") + " ";
    let (count, flags) = (given.split_once(' ').filter(|it| !it.0.is_empty()))
        .unwrap_or(SHIPPED.split_once(' ').unwrap());
    let pki = Pki::new();
    let own = pki.issue("proxy").flags();
    println!(
        "{count} clients that…{:22}peak MiB: process  kernel  together   still open",
        ""
    );
    for (label, load) in LOADS {
        pin_to_core(0);
        let target = Target::tls(&pki.issue("target")).serve(serve);
        // The target's thousands of threads must not starve the proxy, nor its measurement.
        pin_to_core(1);
        let proxy = Server::start(&format!(
            "proxy --threads 1 --listen 127.0.0.1:0 --mode reencrypt {own} --target {} \
             --target-ca {} --handshake-timeout 1m --access-log=false {flags}",
            target.addr(),
            pki.ca
        ));
        let (pid, address, target_address) = (proxy.pid(), proxy.addr(), target.addr());
        let is_done = AtomicBool::new(false);
        let (peaks, open) = thread::scope(|scope| {
            let peaks = scope.spawn(|| {
                let mut peaks = [0; 3];
                while !is_done.load(SeqCst) {
                    thread::sleep(Duration::from_millis(20));
                    let kernel = proxy_queue_bytes(address, target_address);
                    let process = resident_bytes(pid);
                    let now = [process, kernel, process + kernel];
                    peaks = [0, 1, 2].map(|at| peaks[at].max(now[at]));
                }
                peaks.map(|bytes| bytes as f64 / f64::from(1 << 20))
            });
            pin_to_core(0);
            let _sockets = load(&Client::new(&pki), address, count.parse().unwrap());
            let mut relayed = -1.0;
            while std::mem::replace(&mut relayed, proxy.metric("everyhop_proxy_bytes_total"))
                != relayed
            {
                thread::sleep(Duration::from_secs(2));
            }
            is_done.store(true, SeqCst);
            (
                peaks.join().unwrap(),
                proxy.metric("everyhop_connections_open"),
            )
        });
        let [process, kernel, together] = peaks;
        println!("{label:48} {process:8.0} {kernel:7.0} {together:9.0} {open:12}");
    }
}

/// The client's first byte says how long an answer is. Nothing more is read.
fn serve(mut stream: TargetStream) -> io::Result<()> {
    SockRef::from(stream.tcp()).set_send_buffer_size(PEER_SEND_BUFFER)?;
    match stream.receive(1)?[0] {
        b'e' => loop {
            stream.write_all(&[0; 16 << 10])?;
        },
        b's' => stream.send(&[0; 15 << 10])?,
        _ => {}
    }
    while stream.tcp().peer_addr().is_ok() && stream.tcp().peek(&mut [0])? > 0 {
        thread::sleep(Duration::from_secs(2));
    }
    Ok(())
}

fn open_all(client: &Client, proxy: SocketAddr, count: usize) -> Vec<ClientStream> {
    let open = |_| {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.set_recv_buffer_size(2048).unwrap();
        socket.set_send_buffer_size(PEER_SEND_BUFFER).unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        socket.connect(&proxy.into()).unwrap();
        client.handshake(socket.into()).unwrap()
    };
    (0..count).map(open).collect()
}

/// All connect first, and then all send their order at once.
fn order(client: &Client, proxy: SocketAddr, count: usize, order: u8) -> Vec<TcpStream> {
    let mut streams = open_all(client, proxy, count);
    streams.iter_mut().for_each(|it| _ = it.send(&[order]));
    streams.into_iter().map(|it| it.sock).collect()
}

fn write_until_blocked(
    client: &Client,
    proxy: SocketAddr,
    count: usize,
    order: u8,
) -> Vec<TcpStream> {
    let mut streams = open_all(client, proxy, count);
    streams
        .iter()
        .for_each(|it| it.sock.set_nonblocking(true).unwrap());
    let write = |stream: &mut ClientStream| {
        _ = stream.conn.writer().write(&[order; 64 << 10]);
        usize::from(
            stream
                .conn
                .write_tls(&mut stream.sock)
                .is_ok_and(|count| count > 0),
        )
    };
    while streams.iter_mut().map(write).sum::<usize>() > 0 {
        thread::sleep(Duration::from_millis(20));
    }
    streams.into_iter().map(|it| it.sock).collect()
}

fn send_raw(proxy: SocketAddr, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
    let mut sockets = Vec::from_iter((0..count).map(|_| connect(proxy).unwrap()));
    sockets.iter_mut().for_each(|it| _ = it.send(bytes));
    sockets
}
