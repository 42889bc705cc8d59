//! A server to probe: how to connect to it, and what request to send.

use std::io;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use transport::proxy_protocol;

#[derive(Clone, Debug)]
pub struct Server {
    /// `HOST:PORT`.
    pub address: String,
    pub name: ServerName<'static>,
    pub protocol: Protocol,
    pub send_proxy_header: bool,
    /// For each connection.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Redis,
    /// HTTP, or anything else: most servers answer an HTTP request in some way.
    Other,
}

impl Server {
    pub(super) async fn dial(&self) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        if self.send_proxy_header {
            stream.write_all(&proxy_protocol::local()).await?;
        }
        Ok(stream)
    }

    /// A request that reads no data and changes none. It has no `Host:` line, which Redis would
    /// log as an attack.
    pub(super) fn request(&self) -> &'static [u8] {
        match self.protocol {
            Protocol::Redis => b"*1\r\n$4\r\nPING\r\n",
            Protocol::Other => b"HEAD / HTTP/1.0\r\n\r\n",
        }
    }
}

pub fn http_status(reply: &[u8]) -> Option<u16> {
    let digits = reply.strip_prefix(b"HTTP/")?.get(4..7)?;
    str::from_utf8(digits).ok()?.parse().ok()
}
