//! TCP sockets, with the options that every hop uses.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::RecvFlags;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};

/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 256 << 10;

/// Who sends the first bytes of a connection.
#[derive(Clone, Copy)]
pub enum SpeaksFirst {
    /// The last ACK of TCP's handshake can then travel with those bytes.
    Client,
    Unknown,
}

/// Whether a listener on `[::]` takes IPv4 clients too.
#[derive(Clone, Copy, PartialEq)]
pub enum Ipv6Mode {
    DualStack,
    V6Only,
}

/// Whether traffic to this name or address stays on this machine. Every command asks here before
/// it lets anything go unencrypted.
pub fn is_loopback(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

/// Tries each address of `host` in turn. The caller sets the deadline.
pub async fn dial(host: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for address in lookup_host(host).await? {
        match connect(address, SpeaksFirst::Unknown).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub async fn connect(address: SocketAddr, speaks_first: SpeaksFirst) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    set_options(SockRef::from(&socket))?;
    #[cfg(target_os = "linux")]
    if let SpeaksFirst::Client = speaks_first {
        SockRef::from(&socket).set_tcp_quickack(false)?;
    }
    socket.connect(address).await
}

pub fn bind(address: SocketAddr, mode: Ipv6Mode) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(mode == Ipv6Mode::V6Only)?;
    }
    set_options(SockRef::from(&socket))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Accepted sockets inherit these from their listener.
pub fn set_options(socket: SockRef) -> io::Result<()> {
    // With the kernel's nine probes, a peer that has vanished is noticed in under three minutes.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
    socket.set_tcp_keepalive(&probes.with_interval(Duration::from_secs(10)))?;
    // Otherwise the kernel queues megabytes for a slow reader. Bytes in flight do not count.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    socket.set_tcp_nodelay(true)
}

/// Unlike tokio's `poll_read`, this needs no exclusive borrow of the socket.
pub(crate) fn poll_recv(
    socket: &TcpStream,
    cx: &mut Context,
    into: &mut [u8],
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_read_ready(cx))?;
        let mut count = None;
        let result = socket.try_io(Interest::READABLE, || {
            let (read, _) = rustix::net::recv(socket, &mut *into, RecvFlags::empty())?;
            count = Some(read);
            // A short read has emptied the socket. Telling tokio saves a recv that returns EAGAIN.
            match read < into.len() {
                true => Err(io::ErrorKind::WouldBlock.into()),
                false => Ok(()),
            }
        });
        match (count, result) {
            (Some(count), _) => return Poll::Ready(Ok(count)),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}
