//! Finds what a server does with a request in the clear.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::hello;
use super::server::{Protocol, Server, http_status};

/// Room for an error page.
const LONGEST_REPLY: u64 = 4096;

#[derive(Debug, PartialEq, Eq)]
pub enum Plaintext {
    /// With a TLS alert.
    Refused,
    /// It closed without a word.
    Dropped,
    /// With a status that servers use for "use HTTPS", and for other complaints too.
    Rebuffed {
        http_status: u16,
        names_tls: bool,
    },
    Answered,
    Silent,
}

impl Server {
    pub(super) async fn plaintext(&self, stream: TcpStream) -> Plaintext {
        self.ask_in_the_clear(stream, self.request()).await
    }

    /// A server that takes both TLS and plaintext may have turned the first request down only for
    /// being HTTP/1.0, or for naming no host. This one is as a real client's.
    pub(super) async fn plaintext_in_full(&self) -> Plaintext {
        let host = match self.name.to_str() {
            name if name.contains(':') => format!("[{name}]"),
            name => name.into_owned(),
        };
        let get = format!("GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        let request = match self.protocol {
            Protocol::Redis => self.request(),
            Protocol::Other => get.as_bytes(),
        };
        match timeout(self.timeout, self.dial()).await {
            Ok(Ok(stream)) => self.ask_in_the_clear(stream, request).await,
            _ => Plaintext::Silent,
        }
    }

    async fn ask_in_the_clear(&self, mut stream: TcpStream, request: &[u8]) -> Plaintext {
        let mut reply = Vec::new();
        let exchange = async {
            stream.write_all(request).await?;
            let mut stream = stream.take(LONGEST_REPLY);
            while stream.read_buf(&mut reply).await? > 0 && Plaintext::of(&reply).needs_more() {}
            std::io::Result::Ok(())
        };
        match timeout(self.timeout, exchange).await {
            Err(_) if reply.is_empty() => Plaintext::Silent,
            _ => Plaintext::of(&reply),
        }
    }
}

impl Plaintext {
    fn of(reply: &[u8]) -> Self {
        match (reply.first(), http_status(reply)) {
            (None, _) => Self::Dropped,
            (Some(&hello::ALERT), _) => Self::Refused,
            (_, Some(http_status @ (400 | 426 | 497))) => {
                let text = String::from_utf8_lossy(reply);
                Self::Rebuffed {
                    http_status,
                    names_tls: text.contains("HTTPS") || text.contains("TLS"),
                }
            }
            _ => Self::Answered,
        }
    }

    fn needs_more(&self) -> bool {
        matches!(
            self,
            Self::Rebuffed {
                names_tls: false,
                ..
            }
        )
    }

    /// Whether the server may have had another reason than the want of TLS.
    pub(super) fn is_doubtful(&self) -> bool {
        self.needs_more() || *self == Self::Dropped
    }
}
