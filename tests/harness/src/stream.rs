//! What a test does with a connection, whether it is plain or TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::ops::DerefMut;
use std::time::Duration;

use rustls::{ConnectionCommon, SideData, StreamOwned};
use socket2::SockRef;

use crate::command::{Run, command};
use crate::wait::DEADLINE;

/// A TCP connection on which no call waits for ever.
pub fn connect(addr: SocketAddr) -> io::Result<TcpStream> {
    prepare(TcpStream::connect_timeout(&addr, DEADLINE)?)
}

pub(crate) fn prepare(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    stream.set_write_timeout(Some(DEADLINE))?;
    Ok(stream)
}

/// What the kernel holds in the queues of a proxy's sockets, by the report of `ss`.
pub fn proxy_queue_bytes(listener: SocketAddr, target: SocketAddr) -> usize {
    let report = command(&format!("ss -Htmn src {listener} or dst {target}")).run();
    let report = report.success();
    let queued = |field: &str| field.strip_prefix(['r', 'w'])?.parse::<usize>().ok();
    report.split(['(', ',']).filter_map(queued).sum()
}

/// `length` bytes with no pattern, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// How the other side ended a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// close_notify, or a FIN on a plain connection.
    Clean,
    /// A FIN without close_notify.
    Truncated,
    Reset,
    /// A fatal alert, or bytes that were not TLS.
    Alert,
}

pub trait Peer: Read + Write {
    fn tcp(&self) -> &TcpStream;

    /// Ends the sending half cleanly. The other half stays open.
    fn half_close(&mut self) -> io::Result<()>;

    /// Closes with a TCP reset.
    fn reset(self)
    where
        Self: Sized,
    {
        let socket = SockRef::from(self.tcp());
        socket.set_linger(Some(Duration::ZERO)).unwrap();
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)?;
        self.flush()
    }

    fn receive(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Everything that is still to come, and how it ends.
    #[track_caller]
    fn receive_all(&mut self) -> (Vec<u8>, End) {
        let mut bytes = Vec::new();
        let end = match self.read_to_end(&mut bytes).map_err(|error| error.kind()) {
            Ok(_) => End::Clean,
            Err(ErrorKind::UnexpectedEof) => End::Truncated,
            Err(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => End::Reset,
            Err(ErrorKind::InvalidData) => End::Alert,
            Err(kind) => panic!("no end after {} bytes: {kind}", bytes.len()),
        };
        (bytes, end)
    }

    /// Whether a few bytes come back unchanged.
    fn echoes(&mut self) -> bool {
        let reply = self.send(b"ping").and_then(|()| self.receive(4));
        reply.is_ok_and(|reply| reply == b"ping")
    }
}

impl Peer for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }

    fn half_close(&mut self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

impl<C, S> Peer for StreamOwned<C, TcpStream>
where
    C: DerefMut<Target = ConnectionCommon<S>>,
    S: SideData,
{
    fn tcp(&self) -> &TcpStream {
        &self.sock
    }

    fn half_close(&mut self) -> io::Result<()> {
        self.conn.send_close_notify();
        self.flush()?;
        self.sock.half_close()
    }
}

impl Peer for Box<dyn Peer> {
    fn tcp(&self) -> &TcpStream {
        (**self).tcp()
    }

    fn half_close(&mut self) -> io::Result<()> {
        (**self).half_close()
    }
}
