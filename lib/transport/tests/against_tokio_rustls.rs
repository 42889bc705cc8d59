//! The record layer and the stream, with tokio-rustls as the peer.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock};
use std::task::Poll;

use certs::{CertLoader, Policy, TrustFiles};
use everyhop_transport::record_layer::{Outgoing, Output, RecordLayer};
use everyhop_transport::{ClientTlsSettings, Connector, Resumption, Stream};
use futures_util::FutureExt;
use proptest::prelude::*;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use rustls::version::{TLS12, TLS13};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, SupportedCipherSuite, Tls12CipherSuite,
    Tls13CipherSuite,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

static IDENTITY: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());

#[derive(Clone, Copy, Debug, PartialEq)]
enum Version {
    Tls12,
    Tls13,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Client,
    Server,
}

#[derive(Clone, Debug)]
enum Event {
    PeerSends(usize),
    WeSend(usize),
    PeerUpdatesKeys,
}

/// How the peer stops sending, and what the other end must make of it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    CloseNotify,
    /// The wire ends between two records, or inside one.
    Truncated {
        extra_bytes: usize,
    },
    DamagedRecord,
}

/// One suite, whose keys may encrypt only `record_limit` records.
fn provider(version: Version, record_limit: u64) -> Arc<CryptoProvider> {
    let common = |real: &CipherSuiteCommon| CipherSuiteCommon {
        confidentiality_limit: record_limit,
        ..*real
    };
    let real = match version {
        Version::Tls12 => cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        Version::Tls13 => cipher_suite::TLS13_AES_128_GCM_SHA256,
    };
    let suite = match real {
        SupportedCipherSuite::Tls12(real) => {
            SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite {
                common: common(&real.common),
                ..*real
            })))
        }
        SupportedCipherSuite::Tls13(real) => {
            SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite {
                common: common(&real.common),
                ..*real
            })))
        }
    };
    Arc::new(CryptoProvider {
        cipher_suites: vec![suite],
        ..default_provider()
    })
}

fn server_config(provider: Arc<CryptoProvider>) -> Arc<ServerConfig> {
    let key = IDENTITY.signing_key.serialize_der().try_into().unwrap();
    let builder =
        ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13, &TLS12]);
    let config = (builder.unwrap().with_no_client_auth())
        .with_single_cert(vec![IDENTITY.cert.der().clone()], key);
    config.unwrap().into()
}

fn client_config(provider: Arc<CryptoProvider>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).unwrap();
    let builder =
        ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13, &TLS12]);
    (builder
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth())
    .into()
}

/// `length` bytes that differ with their place in the stream.
fn payload(offset: usize, length: usize) -> Vec<u8> {
    (offset..offset + length)
        .map(|at| (at % 251) as u8)
        .collect()
}

/// Our record layer, at one end of an in-memory pipe that takes short writes.
struct Ours {
    layer: RecordLayer,
    wire: DuplexStream,
    /// The sizes of the pieces in which it is given the wire's bytes.
    splits: std::iter::Cycle<std::vec::IntoIter<usize>>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    error: Option<rustls::Error>,
}

impl Ours {
    fn receive(&mut self, wire: &[u8]) {
        let mut buffer = [&vec![0; self.layer.headroom()], wire].concat();
        let mut output = Output::default();
        let result =
            (self.layer).receive(&mut buffer, &mut output, |data| self.received.extend(data));
        self.error = result.err();
        self.unsent.extend(output.bytes());
    }

    fn send(&mut self, outgoing: Outgoing) -> Result<(), rustls::Error> {
        let mut output = Output::default();
        let result = self.layer.send(outgoing, &mut output);
        self.unsent.extend(output.bytes());
        result
    }

    /// Moves what can move now, and says whether anything did.
    fn pump(&mut self) -> bool {
        let written = self
            .wire
            .write(&self.unsent)
            .now_or_never()
            .map_or(0, Result::unwrap);
        self.unsent.drain(..written);
        let mut piece = vec![0; self.splits.next().unwrap()];
        let read = self
            .wire
            .read(&mut piece)
            .now_or_never()
            .map_or(0, Result::unwrap);
        if read > 0 {
            self.receive(&piece[..read]);
        }
        written + read > 0
    }

    /// Runs the peer's `step` to its end, and then until nothing more moves.
    fn drive<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = std::pin::pin!(step);
        let mut idle_rounds = 0;
        loop {
            if let Some(result) = step.as_mut().now_or_never() {
                while self.pump() {}
                return result;
            }
            idle_rounds = if self.pump() { 0 } else { idle_rounds + 1 };
            assert!(idle_rounds < 9, "both ends are waiting");
        }
    }
}

fn connect(
    role: Role,
    version: Version,
    record_limit: u64,
    pipe_size: usize,
    splits: Vec<usize>,
) -> (Ours, TlsStream<DuplexStream>) {
    let ours = provider(version, record_limit);
    let theirs = provider(version, u64::MAX);
    let name = || "localhost".try_into().unwrap();
    let (wire, peer_wire) = duplex(pipe_size);
    let layer = match role {
        Role::Client => RecordLayer::client(client_config(ours), name(), Vec::new()),
        Role::Server => RecordLayer::server(server_config(ours)),
    };
    let mut ours = Ours {
        layer: layer.unwrap(),
        wire,
        splits: splits.into_iter().cycle(),
        unsent: Vec::new(),
        received: Vec::new(),
        error: None,
    };
    ours.receive(&[]);
    let peer = match role {
        Role::Client => ours
            .drive(TlsAcceptor::from(server_config(theirs)).accept(peer_wire))
            .unwrap()
            .into(),
        Role::Server => ours
            .drive(TlsConnector::from(client_config(theirs)).connect(name(), peer_wire))
            .unwrap()
            .into(),
    };
    assert!(!ours.layer.is_handshaking());
    (ours, peer)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let size = prop_oneof![4 => 1..200usize, 1 => 16_380..16_390usize, 1 => 1..50_000usize];
    let event = prop_oneof![
        3 => size.clone().prop_map(Event::PeerSends),
        3 => size.prop_map(Event::WeSend),
        1 => Just(Event::PeerUpdatesKeys),
    ];
    prop::collection::vec(event, 0..16)
}

fn endings() -> impl Strategy<Value = Ending> {
    prop_oneof![
        Just(Ending::CloseNotify),
        (0..20usize).prop_map(|extra_bytes| Ending::Truncated { extra_bytes }),
        Just(Ending::DamagedRecord),
    ]
}

fn update_keys(peer: &mut TlsStream<impl Sized>) {
    // TLS 1.2 has no key updates, and refuses.
    let _ = match peer {
        TlsStream::Client(peer) => peer.get_mut().1.refresh_traffic_keys(),
        TlsStream::Server(peer) => peer.get_mut().1.refresh_traffic_keys(),
    };
}

/// The start of a record of application data that no key has sealed.
fn forged_record() -> Vec<u8> {
    [&[23, 3, 3, 0, 40][..], &[7; 40]].concat()
}

proptest! {
    #![proptest_config(seed::proptest(200))]

    #[test]
    fn the_record_layer_carries_every_byte_and_reports_each_end_as_what_it_is(
        role in prop_oneof![Just(Role::Client), Just(Role::Server)],
        version in prop_oneof![Just(Version::Tls12), Just(Version::Tls13)],
        pipe_size in prop_oneof![8..64usize, 64..70_000usize],
        splits in prop::collection::vec(prop_oneof![1..8usize, 8..40_000usize], 1..5),
        events in events(),
        ending in endings(),
    ) {
        // With so low a limit, our end of TLS 1.3 updates its keys by itself.
        let record_limit = if version == Version::Tls13 { 6 } else { u64::MAX };
        let (mut ours, mut peer) = connect(role, version, record_limit, pipe_size, splits);
        let mut peer_sent = 0;
        let mut we_sent = 0;
        for event in events {
            match event {
                Event::PeerSends(length) => {
                    let data = payload(peer_sent, length);
                    ours.drive(async { peer.write_all(&data).await.and(peer.flush().await) })?;
                    peer_sent += length;
                }
                Event::WeSend(length) => {
                    ours.send(Outgoing::Data(&payload(we_sent, length)))?;
                    let mut arrived = vec![0; length];
                    ours.drive(peer.read_exact(&mut arrived))?;
                    prop_assert!(arrived == payload(we_sent, length));
                    we_sent += length;
                }
                Event::PeerUpdatesKeys => update_keys(&mut peer),
            }
        }
        ours.drive(peer.flush())?;

        match ending {
            Ending::CloseNotify => ours.drive(peer.shutdown())?,
            Ending::Truncated { extra_bytes } => ours.receive(&forged_record()[..extra_bytes]),
            Ending::DamagedRecord => ours.receive(&forged_record()),
        }
        prop_assert!(ours.received == payload(0, peer_sent));
        prop_assert_eq!(ours.layer.has_received_close_notify(), ending == Ending::CloseNotify);
        prop_assert_eq!(ours.error.is_some(), ending == Ending::DamagedRecord);

        // Our direction outlives a half-close. After an error, the peer gets an alert and no data.
        let reply = ours.send(Outgoing::Data(b"reply")).and(ours.send(Outgoing::CloseNotify));
        let mut rest = Vec::new();
        let end = ours.drive(peer.read_to_end(&mut rest)).map_err(|error| error.kind());
        match ending {
            Ending::DamagedRecord => prop_assert!(reply.is_err() && end == Err(ErrorKind::InvalidData) && rest.is_empty()),
            _ => prop_assert!(reply.is_ok() && end.is_ok() && rest == b"reply"),
        }
    }
}

#[test]
fn at_the_tls_1_2_record_limit_all_earlier_records_arrive_and_no_close_notify() {
    let (mut ours, mut peer) = connect(Role::Client, Version::Tls12, 20, 4096, vec![4096]);
    let sent = (0..)
        .take_while(|_| ours.send(Outgoing::Data(b"x")).is_ok())
        .count();
    assert_eq!(sent, 19, "Finished was the first record");
    assert_eq!(
        ours.send(Outgoing::CloseNotify),
        Err(rustls::Error::EncryptError)
    );
    ours.drive(async { peer.write_all(b"more").await.and(peer.flush().await) })
        .unwrap();
    ours.wire.shutdown().now_or_never().unwrap().unwrap();

    let mut arrived = Vec::new();
    let end = peer.read_to_end(&mut arrived).now_or_never().unwrap();
    assert_eq!(arrived.len(), sent);
    assert_eq!(end.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

/// A stream whose socket takes little at a time, and its peer.
async fn connect_over_tcp(
    version: Version,
) -> io::Result<(Stream, TlsStream<tokio::net::TcpStream>)> {
    let ca = tempfile::NamedTempFile::new()?;
    std::fs::write(&ca, IDENTITY.cert.pem())?;
    let settings = ClientTlsSettings {
        policy: Policy::default(),
        servers: TrustFiles {
            cas: vec![ca.path().into()],
            crls: Vec::new(),
            ca_flag: "--ca",
            are_pins: false,
        },
        key_pair: None,
    };
    let tls = settings.load(&mut CertLoader::default()).unwrap();
    let connector = Connector::new(&tls, "localhost".try_into().unwrap());

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let socket = TcpSocket::new_v4()?;
    socket.set_send_buffer_size(4096)?;
    socket.set_nodelay(true)?;
    let mut stream = Stream::new(socket.connect(listener.local_addr()?).await?);
    let accepted = listener.accept().await?.0;
    accepted.set_nodelay(true)?;
    let acceptor = TlsAcceptor::from(server_config(provider(version, u64::MAX)));
    let (_, peer) = tokio::try_join!(
        connector.connect(&mut stream, &[], Resumption::Never),
        acceptor.accept(accepted)
    )?;
    Ok((stream, peer.into()))
}

proptest! {
    #![proptest_config(seed::proptest(40))]

    #[test]
    fn a_stream_survives_short_reads_and_writes_and_tells_each_end(
        version in prop_oneof![Just(Version::Tls12), Just(Version::Tls13)],
        parts in prop::collection::vec(prop_oneof![1..100usize, 1..150_000usize], 1..4),
        read_size in prop_oneof![16..100usize, 100..300_000usize],
        ending in prop_oneof![endings().prop_map(Some), Just(None)],
    ) {
        let total = parts.iter().sum();
        let exchange = async {
            let (mut stream, mut peer) = connect_over_tcp(version).await?;
            let data = payload(0, total);
            let mut rest = &data[..];
            let mut slices: Vec<_> = (parts.iter()).map(|length| io::IoSlice::new(rest.split_off(..*length).unwrap())).collect();
            let write = async {
                let mut slices = &mut slices[..];
                while !slices.is_empty() {
                    let written = stream.write_vectored(slices).await?;
                    io::IoSlice::advance_slices(&mut slices, written);
                }
                stream.shutdown().await
            };
            let mut echo = Vec::new();
            tokio::try_join!(write, peer.read_to_end(&mut echo))?;

            let answer = async {
                update_keys(&mut peer);
                peer.write_all(&echo).await?;
                peer.flush().await?;
                match ending {
                    Some(Ending::CloseNotify) => return peer.shutdown().await,
                    Some(Ending::Truncated { extra_bytes }) => peer.get_mut().0.write_all(&forged_record()[..extra_bytes]).await?,
                    Some(Ending::DamagedRecord) => peer.get_mut().0.write_all(&forged_record()).await?,
                    None => return Ok(()),
                }
                peer.get_mut().0.shutdown().await
            };
            let mut arrived = vec![0; total];
            let read = async {
                for piece in arrived.chunks_mut(read_size) {
                    stream.read_exact(piece).await?;
                    // Peeking must lose nothing.
                    let _ = poll_fn(|cx| Poll::Ready(stream.poll_peek(cx))).await;
                }
                Ok(())
            };
            tokio::try_join!(answer, read)?;
            assert!(arrived == data);
            if ending.is_none() {
                socket2::SockRef::from(peer.get_ref().0).set_linger(Some(std::time::Duration::ZERO))?;
                drop(peer);
            }
            io::Result::Ok(stream.read(&mut [0]).await.map_err(|error| error.kind()))
        };
        let end = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(exchange)?;
        prop_assert_eq!(end, match ending {
            Some(Ending::CloseNotify) => Ok(0),
            Some(Ending::Truncated { .. }) => Err(ErrorKind::UnexpectedEof),
            Some(Ending::DamagedRecord) => Err(ErrorKind::InvalidData),
            None => Err(ErrorKind::ConnectionReset),
        });
    }
}
