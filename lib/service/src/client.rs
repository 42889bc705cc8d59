//! A connection that a listener has accepted, and how it opens: a PROXY header, then a ClientHello.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use proxy_header::{ParseConfig, ProxyHeader};
use rustls::NamedGroup;
use rustls::server::Acceptor;

use crate::{Endpoint, Stream};

/// A post-quantum hello takes 2 KiB, and one with a large ticket perhaps 8.
const LARGEST_HELLO: usize = 32 << 10;
const HANDSHAKE_RECORD: u8 = 22;

pub struct Client {
    pub stream: Stream,
    pub listener: Arc<Endpoint>,
    /// The peer, or the source that a believed PROXY header names.
    pub address: SocketAddr,
    pub accepted: Instant,
}

/// What routing needs from a ClientHello.
#[derive(Debug, Default)]
pub struct Hello {
    /// In lower case.
    pub server_name: Option<String>,
    /// The ALPN offer, in the client's order.
    pub offer: Vec<Vec<u8>>,
    /// The key exchanges, in the client's order.
    pub groups: Vec<NamedGroup>,
}

/// Why a client never got as far as its first application byte.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// What a balancer's TCP check does. Count it, and do not log it.
    #[error("the client closed without sending anything")]
    Probe,
    #[error(
        "the client is in a network of --accept-proxy-protocol, but sent no valid PROXY header"
    )]
    BadProxyHeader,
    #[error("the client did not open with TLS; it needs https://, or TLS of its own")]
    NotTls,
    #[error("the client sent a PROXY header, but is in no network of --accept-proxy-protocol")]
    UnbelievedProxyHeader,
    #[error("the ClientHello is larger than 32 KiB")]
    HelloTooLarge,
    #[error("the handshake did not end within --handshake-timeout")]
    Timeout,
    #[error(
        "more than {} handshakes are waiting on this worker",
        crate::gate::MOST_WAITING
    )]
    Shed,
    #[error("the client {}", certs::explain_io(.0, "--client-ca", None))]
    Handshake(#[from] io::Error),
}

impl Refusal {
    /// The word for logs and metrics.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Probe => "probe",
            Self::BadProxyHeader | Self::UnbelievedProxyHeader => "bad_proxy_header",
            Self::NotTls => "not_tls",
            Self::HelloTooLarge => "hello_too_large",
            Self::Timeout => "handshake_timeout",
            Self::Shed => "shed",
            Self::Handshake(_) => "client_tls_error",
        }
    }
}

impl Client {
    /// A peer in `believed` must open with a PROXY header, and no other peer's is read.
    /// Returns the destination that the header names.
    pub async fn read_proxy_header(
        &mut self,
        believed: &[IpNet],
    ) -> Result<Option<SocketAddr>, Refusal> {
        if !believed
            .iter()
            .any(|network| network.contains(&self.address.ip()))
        {
            return Ok(None);
        }
        let config = ParseConfig {
            include_tlvs: false,
            ..ParseConfig::default()
        };
        loop {
            match ProxyHeader::parse(self.stream.held(), config) {
                Ok((header, length)) => {
                    let named = header.proxied_address().cloned();
                    self.stream.discard_held(length);
                    self.address = named.as_ref().map_or(self.address, |named| named.source);
                    return Ok(named.map(|named| named.destination));
                }
                Err(proxy_header::Error::BufferTooShort) => self.read_more().await?,
                Err(_) => return Err(Refusal::BadProxyHeader),
            }
        }
    }

    /// Reads the hello, however it is split, and leaves its bytes in the stream.
    pub async fn read_hello(&mut self) -> Result<Hello, Refusal> {
        while self.stream.held().is_empty() {
            self.read_more().await?;
        }
        let mut reader = HelloReader::default();
        loop {
            match reader.read(self.stream.held())? {
                Some(hello) => return Ok(hello),
                None => self.read_more().await?,
            }
        }
    }

    async fn read_more(&mut self) -> Result<(), Refusal> {
        let before = self.stream.held().len();
        match poll_fn(|cx| self.stream.poll_hold(cx)).await {
            Err(_) if before == 0 => Err(Refusal::Probe),
            result => Ok(result?),
        }
    }
}

#[derive(Default)]
struct HelloReader {
    acceptor: Box<Acceptor>,
    read: usize,
}

impl HelloReader {
    /// `opening` is everything that the client has sent so far, and is not empty.
    fn read(&mut self, opening: &[u8]) -> Result<Option<Hello>, Refusal> {
        if opening.starts_with(b"PROXY ") || opening.starts_with(b"\r\n\r\n\0") {
            return Err(Refusal::UnbelievedProxyHeader);
        } else if opening.first() != Some(&HANDSHAKE_RECORD) {
            return Err(Refusal::NotTls);
        }
        while self.read < opening.len() {
            if self.read >= LARGEST_HELLO {
                return Err(Refusal::HelloTooLarge);
            }
            let mut unread = &opening[self.read..opening.len().min(LARGEST_HELLO)];
            self.read += self
                .acceptor
                .read_tls(&mut unread)
                .map_err(|_| Refusal::HelloTooLarge)?;
            match self.acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    return Ok(Some(Hello {
                        groups: hello.named_groups().unwrap_or_default().to_vec(),
                        server_name: hello.server_name().map(str::to_ascii_lowercase),
                        offer: hello
                            .alpn()
                            .into_iter()
                            .flatten()
                            .map(<[u8]>::to_vec)
                            .collect(),
                    }));
                }
                // TLS, but too old for rustls: whoever terminates it sends the fitting alert.
                Err((rustls::Error::PeerIncompatible(_), _)) => return Ok(Some(Hello::default())),
                Err(_) => return Err(Refusal::NotTls),
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The handshake message, without its record header.
    fn hello_message(offer: Vec<Vec<u8>>) -> Vec<u8> {
        let config =
            rustls::ClientConfig::builder_with_provider(certs::Policy::default().provider())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(rustls::RootCertStore::empty())
                .with_no_client_auth();
        let name = "API.example".try_into().unwrap();
        let mut client =
            rustls::ClientConnection::new_with_alpn(config.into(), name, offer).unwrap();
        let mut wire = Vec::new();
        client.write_tls(&mut wire).unwrap();
        let (mut message, mut rest) = (Vec::new(), wire.as_slice());
        while let [_, _, _, high, low, after @ ..] = rest {
            let (fragment, next) = after.split_at(usize::from(u16::from_be_bytes([*high, *low])));
            message.extend_from_slice(fragment);
            rest = next;
        }
        message
    }

    fn read_in_pieces(
        message: &[u8],
        record: usize,
        packet: usize,
    ) -> Result<Option<Hello>, Refusal> {
        let frame =
            |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
        let wire: Vec<u8> = message.chunks(record).flat_map(frame).collect();
        let mut reader = HelloReader::default();
        let ends = (packet..wire.len()).step_by(packet).chain([wire.len()]);
        ends.map(|end| reader.read(&wire[..end]))
            .find_map(Result::transpose)
            .transpose()
    }

    #[test]
    fn an_oversized_hello_is_refused() {
        let message = hello_message(vec![vec![b'x'; 250]; 140]);
        assert!(matches!(
            read_in_pieces(&message, 16_384, 1460),
            Err(Refusal::HelloTooLarge)
        ));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(64) })]

        #[test]
        fn a_hello_reads_the_same_however_it_is_split(record in 1..2000usize, packet in 1..2000usize) {
            let offer = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            let hello = read_in_pieces(&hello_message(offer.clone()), record, packet).unwrap().unwrap();
            prop_assert_eq!(hello.server_name.as_deref(), Some("api.example"));
            prop_assert_eq!(hello.offer, offer);
        }

        #[test]
        fn noise_is_never_a_hello(noise in prop::collection::vec(any::<u8>(), 1..600)) {
            prop_assert!(!matches!(read_in_pieces(&noise, 200, 70), Ok(Some(_))));
        }
    }
}
