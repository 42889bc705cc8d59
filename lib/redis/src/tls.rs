//! TLS to Redis. A connection ends when its node is no longer trusted.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::{Context as _, Result};
use certs::{CertLoader, Policy, Purpose, TrustFiles};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use transport::{
    ClientTls, ClientTlsSettings, Connector, KeyPairFiles, Resumption, ServerName, Stream,
    TrustWatch, Verdict,
};

use crate::args::RedisArgs;

#[derive(PartialEq)]
pub struct Tls {
    pub client: Arc<ClientTls>,
    name: Option<String>,
}

pub struct TlsStream {
    pub stream: Stream,
    trust: TrustWatch,
    verdict: Verdict,
}

impl Tls {
    pub fn load(args: &RedisArgs, certs: &mut CertLoader) -> Result<Self> {
        let name = args.redis_name.clone();
        (name.as_deref().map(ServerName::try_from).transpose())
            .context("--redis-name is neither a host name nor an IP address")?;
        let settings = ClientTlsSettings {
            policy: Policy::default(),
            servers: TrustFiles {
                cas: args.redis_ca.clone(),
                crls: args.redis_crl.clone(),
                ca_flag: "--redis-ca",
                are_pins: false,
            },
            key_pair: KeyPairFiles::new(&args.redis_cert, &args.redis_key, "--redis-", "Redis")?,
        };
        let client = settings.load(certs)?;
        Ok(Self { client, name })
    }

    /// Whether both admit the same nodes, now and after any change to their files.
    pub fn trusts_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.client.servers, &other.client.servers) && self.name == other.name
    }

    pub fn name_for<'a>(&'a self, host: &'a str) -> &'a str {
        self.name.as_deref().unwrap_or(host)
    }

    /// These connections are few and long-lived, so none resumes a session.
    pub async fn connect(&self, socket: TcpStream, host: &str) -> io::Result<TlsStream> {
        let name =
            ServerName::try_from(self.name_for(host).to_owned()).map_err(io::Error::other)?;
        let connector = Connector::new(&self.client, name);
        let mut stream = Stream::new(socket);
        let trust = connector
            .connect(&mut stream, &[], Resumption::Never)
            .await?;
        Ok(TlsStream {
            stream,
            trust,
            verdict: Verdict::Trusted,
        })
    }
}

pub fn explain(error: &io::Error) -> String {
    certs::explain_io(error, "--redis-ca", Some("--redis-name"))
}

impl AsyncRead for TlsStream {
    /// In TLS 1.3, Redis's refusal of our certificate arrives after the handshake.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, into);
        read.map_err(|error| match error.get_ref() {
            Some(_) => io::Error::new(error.kind(), format!("it {}", explain(&error))),
            None => error,
        })
    }
}

impl AsyncWrite for TlsStream {
    /// Every use of a connection starts with a write.
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let Self {
            stream,
            trust,
            verdict,
        } = self.get_mut();
        if *verdict == Verdict::Trusted && trust.is_outdated() {
            *verdict = trust.verify(stream.peer_chain(), Purpose::Server);
        }
        if *verdict != Verdict::Trusted {
            let why = "its certificate is no longer trusted";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, why)));
        }
        Pin::new(stream).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
