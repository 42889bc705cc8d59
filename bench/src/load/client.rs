//! Connects to a server: TCP, TLS, and the chosen version of HTTP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use certs::authority::KeyType;
use certs::{KeyExchange, Negotiated, Policy, Verifier};
use clap::ValueEnum;
use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, ClientConfig};
use tokio::io::{AsyncBufRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::failure::Failure;
use super::request::{Body, Request, ResponseInfo};
use super::{http1, http2};
use crate::workload::{Handshake, Http};

/// rustls asks the socket for 4 KiB at a time. This turns a large answer into a few system calls.
const READ_AHEAD: usize = 64 << 10;

#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// None for plain HTTP.
    pub tls: Option<TlsClient>,
}

#[derive(Clone)]
pub struct TlsClient {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
    /// The one in `config`, which knows why it rejected a certificate.
    pub verifier: Arc<Verifier>,
}

impl TlsClient {
    /// The same client, offering only the version and the key exchange of `session`.
    /// `proxy_key` is that of the proxies which it must reach too.
    pub fn limited_to(&self, session: &Negotiated, proxy_key: KeyType) -> anyhow::Result<Self> {
        let group =
            KeyExchange::from_str(&session.key_exchange, true).map_err(anyhow::Error::msg)?;
        let mut key_exchange = vec![group];
        let version = if session.version == "1.2" {
            // In TLS 1.2 the list must also hold the curve of an ECDSA certificate.
            if session.suite.contains("ECDSA") || proxy_key == KeyType::P256 {
                let curves = [KeyExchange::P256, KeyExchange::P384];
                key_exchange.extend(curves.into_iter().filter(|curve| *curve != group));
            }
            &TLS12
        } else {
            &TLS13
        };
        let policy = Policy {
            key_exchange,
            ..Policy::default()
        };
        let config = ClientConfig::builder_with_provider(policy.provider())
            .with_protocol_versions(&[version])?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier.clone())
            .with_client_cert_resolver(self.config.client_auth_cert_resolver.clone());
        Ok(Self {
            config: config.into(),
            ..self.clone()
        })
    }
}

/// One answer, whatever its status.
pub struct Response {
    pub status: u16,
    pub body: Body,
    pub session: Option<Session>,
    /// Without the handshakes.
    pub latency: Duration,
}

pub struct Session {
    pub negotiated: Negotiated,
    pub certificate: Option<CertificateDer<'static>>,
}

impl Endpoint {
    pub async fn fetch(
        &self,
        http: Http,
        request: &Request,
        timeout: Duration,
    ) -> Result<Response, Failure> {
        let exchange = async {
            let (mut connection, session) = self.dialer(http, Handshake::Full).dial().await?;
            let mut body = Body::buffered();
            let sent = Instant::now();
            let reply = connection.send(request, &mut body).await?;
            let latency = sent.elapsed();
            connection.close().await;
            Ok(Response {
                status: reply.status,
                body,
                session,
                latency,
            })
        };
        tokio::time::timeout(timeout, exchange)
            .await
            .unwrap_or(Err(Failure::Timeout))
    }

    /// Each dialer has its own tickets, so that none finds its last ticket taken by another.
    /// Only `Handshake::Resumed` has any, so a "new" connection is never resumed by accident.
    pub(super) fn dialer(&self, http: Http, handshake: Handshake) -> Dialer {
        let mut endpoint = self.clone();
        if let Some(tls) = &mut endpoint.tls {
            let config = Arc::make_mut(&mut tls.config);
            config.alpn_protocols = vec![http.alpn().to_vec()];
            config.resumption = match handshake {
                Handshake::Resumed => Resumption::in_memory_sessions(32),
                Handshake::KeepAlive | Handshake::Full => Resumption::disabled(),
            };
        }
        Dialer { endpoint, http }
    }
}

pub(super) struct Dialer {
    endpoint: Endpoint,
    http: Http,
}

impl Dialer {
    pub async fn dial(&self) -> Result<(Connection, Option<Session>), Failure> {
        let socket = TcpStream::connect(self.endpoint.address)
            .await
            .map_err(Failure::Connect)?;
        socket.set_nodelay(true)?;
        let socket = BufReader::with_capacity(READ_AHEAD, socket);
        let Some(client) = &self.endpoint.tls else {
            return Ok((self.start_http(Box::new(socket)).await?, None));
        };
        let stream =
            TlsConnector::from(client.config.clone())
                .connect(client.name.clone(), socket)
                .await
                .map_err(
                    |error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                        Some(rustls::Error::AlertReceived(
                            AlertDescription::NoApplicationProtocol,
                        )) if self.http == Http::Two => Failure::NoHttp2,
                        _ => Failure::tls(&client.verifier.add_evidence(error)),
                    },
                )?;
        let (_, tls) = stream.get_ref();
        if self.http == Http::Two && tls.alpn_protocol() != Some(self.http.alpn()) {
            return Err(Failure::NoHttp2);
        }
        let session = Session {
            negotiated: Negotiated::of(tls),
            certificate: tls.peer_certificates().and_then(<[_]>::first).cloned(),
        };
        Ok((self.start_http(Box::new(stream)).await?, Some(session)))
    }

    async fn start_http(&self, stream: Box<dyn Stream>) -> Result<Connection, Failure> {
        Ok(match self.http {
            Http::One => Connection::One(http1::Connection::new(stream)),
            Http::Two => Connection::Two(http2::Connection::open(stream).await?),
        })
    }
}

pub(super) trait Stream: AsyncBufRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncBufRead + AsyncWrite + Send + Unpin> Stream for S {}

pub(super) enum Connection {
    One(http1::Connection<Box<dyn Stream>>),
    Two(http2::Connection),
}

impl Connection {
    pub async fn send(
        &mut self,
        request: &Request,
        body: &mut Body,
    ) -> Result<ResponseInfo, Failure> {
        match self {
            Self::One(connection) => connection.send(request, body).await,
            Self::Two(connection) => connection.send(request, body).await,
        }
    }

    pub async fn close(self) {
        if let Self::One(connection) = self {
            connection.close().await;
        }
    }
}
