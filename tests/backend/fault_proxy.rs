//! A TCP proxy in front of a real Redis, which can delay, hold, cut or corrupt its replies.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use harness::{Target, wait_until};

pub struct FaultProxy {
    target: Target,
    rules: Arc<Mutex<Rules>>,
}

#[derive(Clone)]
struct Rules {
    redis: SocketAddr,
    delay: Duration,
    fault: Option<(&'static str, Fault)>,
}

/// What happens when the marker turns up in a reply. The bytes before it have been passed on.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Hold,
    Cut,
    Corrupt,
}

impl FaultProxy {
    pub fn before(redis: SocketAddr) -> Self {
        let rules = Arc::new(Mutex::new(Rules {
            redis,
            delay: Duration::ZERO,
            fault: None,
        }));
        let shared = rules.clone();
        Self {
            target: Target::tcp(move |client| forward(client, &shared)),
            rules,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.target.addr()
    }

    pub fn flags(&self) -> String {
        format!("--redis redis://{}", self.addr())
    }

    /// Only new connections go there, as when a DNS name changes.
    pub fn point_at(&self, redis: SocketAddr) {
        self.rules.lock().unwrap().redis = redis;
    }

    pub fn delay(&self, delay: Duration) {
        self.rules.lock().unwrap().delay = delay;
    }

    pub fn inject(&self, marker: &'static str, fault: Fault) {
        self.rules.lock().unwrap().fault = Some((marker, fault));
    }

    pub fn release(&self) {
        self.rules.lock().unwrap().fault = None;
    }
}

fn forward(mut client: TcpStream, rules: &Mutex<Rules>) -> io::Result<()> {
    let current = || rules.lock().unwrap().clone();
    let mut redis = TcpStream::connect(current().redis)?;
    let mut from = client.try_clone()?;
    let mut to = redis.try_clone()?;
    client.set_nodelay(true)?;
    redis.set_nodelay(true)?;
    thread::spawn(move || {
        _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Both)
    });
    let mut buffer = vec![0; 1 << 20];
    while let Ok(length @ 1..) = redis.read(&mut buffer) {
        let rules = current();
        let mut bytes = &buffer[..length];
        thread::sleep(rules.delay);
        if let Some((marker, fault)) = rules.fault
            && let Some(at) = bytes
                .windows(marker.len())
                .position(|window| window == marker.as_bytes())
        {
            client.write_all(&bytes[..at])?;
            bytes = &bytes[at..];
            match fault {
                Fault::Hold => wait_until("the release", || current().fault != rules.fault),
                Fault::Corrupt => client.write_all(b"\r\n\r\n")?,
                Fault::Cut => {}
            }
            if current().fault == Some((marker, Fault::Cut)) {
                break;
            }
        }
        client.write_all(bytes)?;
    }
    client.shutdown(Shutdown::Both)
}
