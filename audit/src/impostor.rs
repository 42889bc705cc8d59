//! `--impostor`: a target with an untrusted certificate, which shows whether a balancer verifies it.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use certs::{Identity, Policy, printable};
use futures_util::stream::{FuturesUnordered, StreamExt};
use proxy_header::{ParseConfig, ProxyHeader};
use rustls::pki_types::ServerName;
use rustls::server::{Acceptor, ClientHello};
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, ServerConfig};
use serde::Serialize;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_rustls::LazyConfigAcceptor;

use crate::fact::Verdict;
use crate::options::Audit;
use crate::probe::alert;
use crate::untrusted_cert;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CONNECTIONS: usize = 512;
/// The pause before looking again at a PROXY header that is incomplete, or after a failed accept.
const PAUSE: Duration = Duration::from_millis(10);
const MAX_PROXY_HEADER_BYTES: usize = 16 + u16::MAX as usize;

#[derive(Debug)]
pub struct Impostor {
    /// Without one, each peer is shown a self-signed certificate for the name that it asks for.
    identity: Option<Identity>,
    /// A further name for that certificate.
    name: Option<ServerName<'static>>,
    timeout: Duration,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub format: u32,
    pub verdict: Verdict,
    /// The peer whose connection decided the verdict.
    pub peer: Option<SocketAddr>,
    pub reason: String,
}

/// How one connection ended.
enum End {
    SentData,
    SentPlaintext,
    Rejected(AlertDescription),
    /// It completed TLS and closed, as a health check does, and as nginx does when it verifies.
    ClosedAfterHandshake,
    ClosedEarly,
}

impl Impostor {
    pub fn new(options: &Audit) -> Result<Self> {
        options.check_key_count()?;
        ensure!(
            options.certs.len() <= 1,
            "--impostor presents one certificate; give --cert once"
        );
        Ok(Self {
            identity: options.load_identities()?.pop(),
            name: options.server_name.clone(),
            timeout: options.timeout.unwrap_or(DEFAULT_TIMEOUT),
        })
    }

    /// Serves until the first verdict, or until the timeout.
    pub async fn serve(&self, listener: TcpListener) -> Finding {
        let finding = |verdict, peer, reason| Finding {
            format: 1,
            verdict,
            peer,
            reason,
        };
        let mut open = FuturesUnordered::new();
        let mut connections = 0;
        let mut completed = 0;
        let mut deadline = std::pin::pin!(sleep(self.timeout));
        loop {
            tokio::select! {
                () = &mut deadline => break,
                accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, peer)) => {
                        connections += 1;
                        open.push(async move { (peer, self.handle(stream).await) });
                    }
                    Err(_) => sleep(PAUSE).await,
                },
                Some((peer, end)) = open.next() => {
                    let (verdict, what) = match end.unwrap_or(End::ClosedEarly) {
                        End::SentData => (Verdict::Fail, "accepted the impostor's certificate and sent it application data".to_owned()),
                        End::SentPlaintext => (Verdict::Fail, "sent the impostor application data in plaintext".to_owned()),
                        End::Rejected(alert) => (Verdict::Pass, format!("rejected the impostor's certificate with the alert {alert:?}")),
                        End::ClosedAfterHandshake => {
                            completed += 1;
                            continue;
                        }
                        End::ClosedEarly => continue,
                    };
                    return finding(verdict, Some(peer), format!("{peer} {what}"));
                }
            }
        }
        let reason = self.timeout_reason(connections, completed);
        finding(Verdict::Unknown, None, reason)
    }

    fn timeout_reason(&self, connections: u64, completed: u64) -> String {
        let waited = self.timeout;
        match (connections, completed) {
            (0, _) => format!("no peer connected within {waited:?}; point the balancer here"),
            (_, 0) => format!(
                "no peer sent data or an alert within {waited:?} (connections: {connections}); \
                 send a request through the balancer"
            ),
            _ => format!(
                "peers completed TLS and left with no data and no alert (handshakes: {completed}); \
                 health checks do that, and so do balancers that verify after the handshake"
            ),
        }
    }

    async fn handle(&self, mut stream: TcpStream) -> Result<End> {
        const TLS_HANDSHAKE: u8 = 22;
        skip_proxy_header(&mut stream).await?;
        let mut first = [0];
        match stream.peek(&mut first).await? {
            0 => return Ok(End::ClosedEarly),
            _ if first != [TLS_HANDSHAKE] => return Ok(End::SentPlaintext),
            _ => {}
        }
        let local = stream.local_addr()?;
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let config = self.config(&start.client_hello(), local)?;
        let mut tls = match start.into_stream(Arc::new(config)).await {
            Ok(tls) => tls,
            Err(error) => return Ok(rejection(&error).unwrap_or(End::ClosedEarly)),
        };
        // One byte is proof enough, and nothing more is read.
        Ok(match tls.read_u8().await {
            Ok(_) => End::SentData,
            Err(error) => rejection(&error).unwrap_or(End::ClosedAfterHandshake),
        })
    }

    /// Accepts the peer's SNI and ALPN, so that the certificate is its only reason to refuse.
    fn config(&self, hello: &ClientHello<'_>, local: SocketAddr) -> Result<ServerConfig> {
        let certified = match &self.identity {
            Some(identity) => identity.certified(),
            None => {
                let address = local.ip().to_canonical().to_string();
                let given = self.name.as_ref().map(ServerName::to_str);
                let names = [hello.server_name(), given.as_deref(), Some(&address)];
                let names = names.into_iter().flatten().map(str::to_owned);
                untrusted_cert::self_signed(names.collect())?
            }
        };
        let mut config = ServerConfig::builder_with_provider(Policy::default().provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        let offered = hello.alpn().into_iter().flatten();
        config.alpn_protocols = offered.map(<[u8]>::to_vec).collect();
        Ok(config)
    }
}

async fn skip_proxy_header(stream: &mut TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; MAX_PROXY_HEADER_BYTES];
    loop {
        let length = stream.peek(&mut buffer).await?;
        match ProxyHeader::parse(&buffer[..length], ParseConfig::default()) {
            Ok((_, length)) => return stream.read_exact(&mut buffer[..length]).await.map(drop),
            Err(proxy_header::Error::BufferTooShort) if length > 0 => sleep(PAUSE).await,
            Err(_) => return Ok(()),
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

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  {}", self.verdict, printable(&self.reason))
    }
}
