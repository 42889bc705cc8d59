//! Opens TCP sockets with the options that every hop uses.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};

/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// Tries each address of `host` in turn. The caller sets the deadline.
pub async fn dial(host: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for address in lookup_host(host).await? {
        match connect(address, false).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// With `speaks_first`, the last ACK of TCP's handshake waits to travel with the first bytes.
pub async fn connect(address: SocketAddr, speaks_first: bool) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    tune(SockRef::from(&socket))?;
    #[cfg(target_os = "linux")]
    if speaks_first {
        SockRef::from(&socket).set_tcp_quickack(false)?;
    }
    socket.connect(address).await
}

/// `[::]` takes IPv4 clients too, unless `is_v6_only`.
pub(crate) fn bind(address: SocketAddr, is_v6_only: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_v6_only)?;
    }
    tune(SockRef::from(&socket))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Accepted sockets inherit these from their listener.
pub(crate) fn tune(socket: SockRef) -> io::Result<()> {
    // With the kernel's nine probes, a peer that has vanished is noticed in under three minutes.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
    socket.set_tcp_keepalive(&probes.with_interval(Duration::from_secs(10)))?;
    socket.set_tcp_nodelay(true)
}
