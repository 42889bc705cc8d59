//! Do the proxy's descriptors and memory stay flat under churn?
//!
//! `cargo bench --bench soak -- [MINUTES [MODE]]` holds 9,000 connections open through the proxy,
//! while others come and end in every way, clean or not. It fails if anything has grown.

#![allow(clippy::unwrap_used, reason = "a panic is how this check fails")]

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use harness::{
    Client, Peer, Pki, Server, Target, TargetStream, connect, echo, noise, resident_bytes,
    wait_until,
};
use rustix::process::{Resource, getrlimit, setrlimit};

const HELD: usize = 9_000;
const CONNECTIONS_PER_SECOND: u32 = 150;
/// The allocator's high-water mark is still settling after the first minute.
const MEMORY_TOLERANCE: f64 = 1.05;

// A client's first byte tells the target how to behave.
const HOLD: u8 = b'h';
const ECHO: u8 = b'e';
const RESET: u8 = b'r';
const TRUNCATE: u8 = b't';
const FLOOD: u8 = b'f';

fn main() {
    let mut args = env::args().skip(1).filter(|arg| arg != "--bench");
    let minutes: u32 = args.next().map_or(10, |text| text.parse().unwrap());
    let mode = args.next().unwrap_or_else(|| "reencrypt".to_owned());
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();

    let pki = Pki::new();
    let (hold, held_by_target) = mpsc::channel();
    let target = Target::tls(&pki.issue("target")).serve(move |stream| obey(stream, &hold));
    let tls = match mode.as_str() {
        "passthrough" => String::new(),
        _ => format!("{} --target-ca {}", pki.issue("proxy").flags(), pki.ca),
    };
    let proxy = Server::start(&format!(
        "proxy --listen 127.0.0.1:0 --target {} --mode {mode} {tls} --idle-timeout 24h",
        target.addr()
    ));
    proxy.wait_until_ready();
    let addr = proxy.addr();
    let client = Client::new(&pki);
    let sample = |when: &str| {
        let descriptors = proxy.descriptors();
        let memory = resident_bytes(proxy.pid());
        let mebibytes = memory as f64 / f64::from(1 << 20);
        println!("{when:<36}{descriptors:>7} descriptors{mebibytes:>9.1} MiB");
        (descriptors, mebibytes)
    };

    let (at_rest, _) = sample("at rest");
    let open = || {
        let mut stream = client.connect(addr).unwrap();
        stream.send(&[HOLD]).unwrap();
        (stream, held_by_target.recv().unwrap())
    };
    let held: Vec<_> = (0..HELD).map(|_| open()).collect();
    sample(&format!("{HELD} open"));

    let mut churn = Churn::new(&client, addr);
    let memory: Vec<f64> = (1..=minutes)
        .map(|minute| {
            churn.run_for(Duration::from_secs(60));
            sample(&format!("minute {minute}, {} churned", churn.count)).1
        })
        .collect();
    drop(churn);

    for (mut client, mut target) in held {
        target.send(b"!").unwrap();
        assert_eq!(client.receive(1).unwrap(), b"!");
    }
    wait_until("every descriptor to be freed", || {
        proxy.descriptors() <= at_rest
    });
    sample("all still worked, and were closed");
    assert!(memory[memory.len() - 1] <= memory[0] * MEMORY_TOLERANCE);
}

fn obey(mut stream: TargetStream, hold: &Sender<TargetStream>) -> io::Result<()> {
    match stream.receive(1)?[0] {
        HOLD => hold.send(stream).unwrap(),
        ECHO => echo(stream)?,
        RESET => stream.reset(),
        TRUNCATE => stream.send(b"half an ans")?,
        _ => stream.send(&vec![0; 1 << 20])?,
    }
    Ok(())
}

struct Churn<'a> {
    client: &'a Client,
    addr: SocketAddr,
    count: u32,
    /// Connections that stopped in mid-hello, for the handshake timeout to clear.
    stalled: VecDeque<TcpStream>,
}

impl<'a> Churn<'a> {
    fn new(client: &'a Client, addr: SocketAddr) -> Self {
        Self {
            client,
            addr,
            count: 0,
            stalled: VecDeque::new(),
        }
    }

    fn run_for(&mut self, length: Duration) {
        let mut next = Instant::now();
        let end = next + length;
        while Instant::now() < end {
            self.connect_once().unwrap();
            self.count += 1;
            next += Duration::from_secs(1) / CONNECTIONS_PER_SECOND;
            thread::sleep(next.saturating_duration_since(Instant::now()));
        }
    }

    fn connect_once(&mut self) -> io::Result<()> {
        let raw = |bytes: &[u8]| {
            let mut stream = connect(self.addr)?;
            stream.send(bytes).map(|()| stream)
        };
        let tls = |order: u8| {
            let mut stream = self.client.connect(self.addr)?;
            stream.send(&[order]).map(|()| stream)
        };
        match self.count % 11 {
            0 => drop(raw(b"")?),
            1 => drop(raw(&noise(self.count.into(), 300))?),
            2 => raw(&self.client.hello().1[..100])?.reset(),
            3 => raw(&self.client.hello().1)?.reset(),
            4 => {
                self.stalled.push_front(raw(&self.client.hello().1[..100])?);
                self.stalled.truncate(300);
            }
            5 => {
                let mut stream = tls(ECHO)?;
                assert!(stream.echoes());
                stream.half_close()?;
                stream.receive_all();
            }
            6 => tls(ECHO)?.reset(),
            7 => drop(tls(ECHO)?),
            8 => drop(tls(RESET)?.receive_all()),
            9 => drop(tls(TRUNCATE)?.receive_all()),
            _ => {
                let mut stream = tls(FLOOD)?;
                stream.receive(1000)?;
                stream.reset();
            }
        }
        Ok(())
    }
}
