//! One connection to the impostor. It keeps nothing that it is sent.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use certs::Policy;
use rustls::server::{Acceptor, ClientHello, NoServerSessionStorage};
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, ServerConfig};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::LazyConfigAcceptor;
use transport::proxy_protocol;

use super::certificates::Certificates;
use super::series::{Case, End, Series};
use crate::endpoint::Protocol;
use crate::probe::alert;
use crate::starttls::{mysql, postgres, smtp};
use crate::tls::HANDSHAKE;

/// The pause before looking again at a first message that is incomplete.
const PAUSE: Duration = Duration::from_millis(10);
const MAX_PROXY_HEADER_BYTES: usize = 16 + u16::MAX as usize;
const MAX_SMTP_COMMANDS: usize = 16;

pub struct Session<'a> {
    /// As configured, or as the client turned out to speak.
    pub protocol: Protocol,
    /// The certificate that was presented.
    pub case: Option<Case>,
    certificates: &'a Certificates,
    series: &'a RefCell<Series>,
}

/// What a client does after the exchange that precedes TLS.
#[derive(PartialEq)]
enum Next {
    Tls,
    Plaintext,
    Leaves,
}

impl<'a> Session<'a> {
    pub fn new(
        protocol: Protocol,
        certificates: &'a Certificates,
        series: &'a RefCell<Series>,
    ) -> Self {
        Self {
            protocol,
            case: None,
            certificates,
            series,
        }
    }

    pub async fn run(&mut self, mut stream: TcpStream) -> End {
        match self.before_tls(&mut stream).await {
            Ok(Next::Tls) => self.tls(stream).await.unwrap_or(End::ClosedEarly),
            Ok(Next::Plaintext) => End::SentPlaintext,
            Ok(Next::Leaves) | Err(_) => End::ClosedEarly,
        }
    }

    async fn before_tls(&mut self, stream: &mut TcpStream) -> io::Result<Next> {
        match self.protocol {
            Protocol::Mysql => stream.write_all(&mysql::greeting()).await?,
            Protocol::Smtp => {
                stream
                    .write_all(b"220 everyhop-audit.invalid ESMTP\r\n")
                    .await?
            }
            _ => {}
        }
        skip_proxy_header(stream).await?;
        if self.protocol == Protocol::Mysql {
            match mysql::Packet::read(stream).await?.payload {
                payload if mysql::is_ssl_request(&payload) => {}
                // COM_QUIT, as from a health check.
                payload if payload.len() <= 1 => return Ok(Next::Leaves),
                _ => return Ok(Next::Plaintext),
            }
        } else if self.protocol == Protocol::Smtp || starts_with(stream, b"EHLO ").await? {
            self.protocol = Protocol::Smtp;
            match offer_smtp(stream).await? {
                Next::Tls => {}
                other => return Ok(other),
            }
        }
        for (request, answer) in [
            (postgres::GSSENC_REQUEST, postgres::NO),
            (postgres::SSL_REQUEST, postgres::YES),
        ] {
            if starts_with(stream, &request).await? {
                self.protocol = Protocol::Postgres;
                stream.read_u64().await?;
                stream.write_u8(answer).await?;
            }
        }
        let mut first = [0];
        Ok(match stream.peek(&mut first).await? {
            0 => Next::Leaves,
            _ if first == [HANDSHAKE] => Next::Tls,
            _ => Next::Plaintext,
        })
    }

    async fn tls(&mut self, stream: TcpStream) -> Result<End> {
        let address = stream.local_addr()?.ip().to_canonical().to_string();
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let config = self.config(&start.client_hello(), address)?;
        let mut tls = match start.into_stream(Arc::new(config)).await {
            Ok(tls) => tls,
            Err(error) => return Ok(rejection(&error).unwrap_or(End::ClosedEarly)),
        };
        Ok(match self.sends_data(&mut tls).await {
            Ok(true) => End::SentData,
            Ok(false) => End::ClosedAfterHandshake,
            Err(error) => rejection(&error).unwrap_or(End::ClosedAfterHandshake),
        })
    }

    /// A few bytes are proof enough, and nothing more is read.
    async fn sends_data(&self, tls: &mut (impl AsyncRead + Unpin)) -> io::Result<bool> {
        let mut start = [0; 4];
        let count = tls.read(&mut start).await?;
        // A client that verifies after the handshake may still say goodbye.
        Ok(match self.protocol {
            _ if count == 0 => false,
            Protocol::Smtp => !start.eq_ignore_ascii_case(b"QUIT"),
            Protocol::Postgres => !postgres::TERMINATE.starts_with(&start),
            _ => true,
        })
    }

    /// Accepts the peer's SNI and ALPN, so that the certificate is its only reason to refuse.
    fn config(&mut self, hello: &ClientHello<'_>, address: String) -> Result<ServerConfig> {
        let case = self.series.borrow().next_case(fastrand::usize(..));
        let names = hello
            .server_name()
            .map(str::to_owned)
            .into_iter()
            .chain([address]);
        let certified = self.certificates.make(case, names.collect())?;
        self.case = Some(case);
        let mut config = ServerConfig::builder_with_provider(Policy::default().provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        config.session_storage = Arc::new(NoServerSessionStorage {});
        let offered = hello.alpn().into_iter().flatten();
        config.alpn_protocols = offered.map(<[u8]>::to_vec).collect();
        Ok(config)
    }
}

async fn offer_smtp(stream: &mut TcpStream) -> io::Result<Next> {
    for _ in 0..MAX_SMTP_COMMANDS {
        let line = smtp::read_line(stream).await?;
        match line.split(' ').next().unwrap_or_default() {
            "EHLO" | "LHLO" => {
                stream
                    .write_all(b"250-everyhop-audit.invalid\r\n250 STARTTLS\r\n")
                    .await?
            }
            "HELO" | "NOOP" | "RSET" => stream.write_all(b"250 OK\r\n").await?,
            "STARTTLS" => return stream.write_all(b"220 Ready\r\n").await.map(|()| Next::Tls),
            "QUIT" => {
                return stream
                    .write_all(b"221 Bye\r\n")
                    .await
                    .map(|()| Next::Leaves);
            }
            _ => return Ok(Next::Plaintext),
        }
    }
    Ok(Next::Leaves)
}

/// Waits until the next bytes can tell, and consumes none.
async fn starts_with(stream: &TcpStream, prefix: &[u8]) -> io::Result<bool> {
    let mut buffer = vec![0; prefix.len()];
    loop {
        match stream.peek(&mut buffer).await? {
            length if length == 0 || !buffer[..length].eq_ignore_ascii_case(&prefix[..length]) => {
                return Ok(false);
            }
            length if length == prefix.len() => return Ok(true),
            _ => sleep(PAUSE).await,
        }
    }
}

async fn skip_proxy_header(stream: &mut TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; MAX_PROXY_HEADER_BYTES];
    loop {
        let length = stream.peek(&mut buffer).await?;
        match proxy_protocol::parse(&buffer[..length]) {
            Ok(Some(header)) => {
                return stream
                    .read_exact(&mut buffer[..header.length])
                    .await
                    .map(drop);
            }
            Ok(None) if length > 0 => sleep(PAUSE).await,
            _ => return Ok(()),
        }
    }
}

/// Only an alert about the certificate counts: any other says nothing about verification.
fn rejection(error: &io::Error) -> Option<End> {
    use AlertDescription::*;
    match alert(error)? {
        alert @ (BadCertificate
        | UnsupportedCertificate
        | CertificateRevoked
        | CertificateExpired
        | CertificateUnknown
        | UnknownCA
        | DecryptError) => Some(End::Rejected(alert)),
        _ => None,
    }
}
