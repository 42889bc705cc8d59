//! How long does an open connection wait while one worker serves a burst of full RSA handshakes?
//!
//! `cargo bench --bench burst` measures `reencrypt`. To measure another proxy, add
//! `-- 'COMMAND LINE'`, with the placeholders that `EVERYHOP` uses.
//!
//! The proxy gets one CPU and this program another. A ping is due every millisecond, and its
//! latency counts from when it was due, so a stall weighs as much as it lasts.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::net::SocketAddr;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use harness::{
    Client, ClientStream, Peer, Pki, Port, Run, Target, binary, command, connect, echo, wait_for,
};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};
use rustls::{HandshakeKind, StreamOwned};

const EVERYHOP: &str = "{everyhop} proxy --threads 1 --mode reencrypt --listen {listen} \
    --cert {cert} --key {key} --target {target} --target-ca {ca}";
const HANDSHAKES: usize = 400;
const ROUNDS: usize = 10;
const PING_INTERVAL: Duration = Duration::from_millis(1);

fn main() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let (ours, proxys) = cpus.next().zip(cpus.next()).expect("two CPUs");

    run_on(ours);
    let pki = Pki::new();
    let port = Port::reserve();
    let identity = pki.leaf("proxy").rsa().issue();
    let (announce, echoing_threads) = mpsc::channel();
    let target = Target::tls(&pki.issue("target")).serve(move |mut stream| {
        let first = stream.receive(1)?;
        _ = announce.send(gettid());
        stream.send(&first)?;
        echo(stream)
    });

    let line = env::args().skip(1).find(|arg| arg != "--bench");
    let line = (line.as_deref().unwrap_or(EVERYHOP))
        .replace("{everyhop}", binary().to_str().unwrap())
        .replace("{listen}", &port.addr().to_string())
        .replace("{target}", &target.addr().to_string())
        .replace("{cert}", &identity.cert)
        .replace("{key}", &identity.key)
        .replace("{ca}", &pki.ca);
    run_on(proxys);
    let _proxy = command(&line).start();
    run_on(ours);
    let mut open = wait_for("the proxy", || Client::new(&pki).connect(port.addr()).ok());
    assert!(open.echoes());
    let pinging = [gettid(), echoing_threads.recv().unwrap()].map(|id| id.to_string());
    for thread in fs::read_dir("/proc/self/task").unwrap() {
        let id = thread.unwrap().file_name().into_string().unwrap();
        if !pinging.contains(&id) {
            give_way_to_pings(&id);
        }
    }

    // Bursts start from a thread that has given way already.
    let (order, orders) = mpsc::channel();
    let (deliver, finished) = mpsc::channel();
    let addr = port.addr();
    thread::spawn(move || {
        give_way_to_pings(&gettid().to_string());
        deliver.send(Vec::new()).unwrap();
        orders
            .iter()
            .try_for_each(|clients| deliver.send(burst(addr, clients)))
    });
    finished.recv().unwrap();

    println!("            seconds  pings   p50 ms   p99 ms   max ms");
    let began = Instant::now();
    report(
        "no burst",
        ping_until(&mut open, || began.elapsed().as_secs() >= 1),
    );
    let mut all = Vec::new();
    for round in 1..=ROUNDS {
        // A client of its own for each, so that none can resume.
        let clients = (0..HANDSHAKES).map(|_| Client::new(&pki).hello()).collect();
        order.send(clients).unwrap();
        let mut kept = Vec::new();
        let latencies = ping_until(&mut open, || match finished.try_recv() {
            Err(TryRecvError::Empty) => false,
            streams => {
                kept = streams.expect("every handshake succeeds");
                true
            }
        });
        all.extend(&latencies);
        report(&format!("burst {round}"), latencies);
        drop(kept);
        thread::sleep(Duration::from_millis(500));
    }
    report("all bursts", all);
}

/// Sends every hello at once, and then sees each connection through to an echo.
fn burst(addr: SocketAddr, clients: Vec<(rustls::ClientConnection, Vec<u8>)>) -> Vec<ClientStream> {
    let mut streams = Vec::new();
    for (connection, hello) in clients {
        let mut socket = connect(addr).unwrap();
        socket.send(&hello).unwrap();
        streams.push(StreamOwned::new(connection, socket));
    }
    for stream in &mut streams {
        stream.send(b"!").unwrap();
        assert_ne!(stream.conn.handshake_kind(), Some(HandshakeKind::Resumed));
    }
    for stream in &mut streams {
        stream.receive(1).unwrap();
    }
    streams
}

fn ping_until(stream: &mut ClientStream, mut is_over: impl FnMut() -> bool) -> Vec<Duration> {
    let mut due = Instant::now();
    let mut latencies = Vec::new();
    while !is_over() {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        assert!(stream.echoes());
        // This echo also stands for the pings that fell due while it was under way.
        let answered = Instant::now();
        while due <= answered {
            latencies.push(answered - due);
            due += PING_INTERVAL;
        }
    }
    latencies
}

fn report(label: &str, mut latencies: Vec<Duration>) {
    latencies.sort();
    let pings = latencies.len();
    let seconds = PING_INTERVAL.as_secs_f64() * pings as f64;
    let [p50, p99, max] =
        [50, 99, 100].map(|rank| latencies[(pings - 1) * rank / 100].as_secs_f64() * 1e3);
    println!("{label:<12}{seconds:>7.2}{pings:>7}{p50:>9.2}{p99:>9.2}{max:>9.2}");
}

/// Pins this thread, and whatever it starts from now on.
fn run_on(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).unwrap();
}

/// Keeps this program's side of the burst out of the measurement: the thread, and those that it
/// starts, run only while no ping does.
fn give_way_to_pings(thread: &str) {
    // A target's thread may have ended since it was listed.
    command(&format!("chrt --idle --pid 0 {thread}")).run();
}
