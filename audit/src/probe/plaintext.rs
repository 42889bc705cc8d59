//! Finds what a server does with a request in the clear.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::hello;
use super::server::{Protocol, Server, http_status};

/// Room for an error page.
const MAX_REPLY_BYTES: u64 = 4096;

#[derive(Debug, PartialEq, Eq)]
pub enum Plaintext {
    /// With a TLS alert.
    Refused,
    /// It closed without sending anything.
    Dropped,
    /// With HTTP 400, 426 or 497, and a text that mentions HTTPS or TLS.
    UseTls(u16),
    /// With such a status and no such text, so perhaps for another reason.
    HttpError(u16),
    Answered,
    Silent,
}

impl Server {
    /// A server that accepts both TLS and plaintext may have refused the first request only for
    /// being HTTP/1.0, or for having no `Host`. This one is an ordinary HTTP/1.1 request.
    pub(super) async fn plaintext_retry(&self) -> Plaintext {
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
            Ok(Ok(stream)) => self.plaintext(stream, request).await,
            _ => Plaintext::Silent,
        }
    }

    pub(super) async fn plaintext(&self, mut stream: TcpStream, request: &[u8]) -> Plaintext {
        let mut reply = Vec::new();
        let exchange = async {
            stream.write_all(request).await?;
            let mut stream = stream.take(MAX_REPLY_BYTES);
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
                match text.contains("HTTPS") || text.contains("TLS") {
                    true => Self::UseTls(http_status),
                    false => Self::HttpError(http_status),
                }
            }
            _ => Self::Answered,
        }
    }

    fn needs_more(&self) -> bool {
        matches!(self, Self::HttpError(_))
    }

    /// Whether the server may have had another reason than the lack of TLS.
    pub(super) fn is_inconclusive(&self) -> bool {
        self.needs_more() || *self == Self::Dropped
    }
}
