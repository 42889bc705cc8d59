//! The record layer against rustls's buffered connection. Both get exactly the plaintext that the
//! other sent or, once the wire has been tampered with, a prefix of it.
//!
//! An input's first byte chooses the side and the TLS version. Each later pair of bytes is one
//! action and its argument.

use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use transport::record_layer::{Outgoing, Output, RecordLayer};

const NAME: &str = "fuzz.test";
const MAX_ACTIONS: usize = 48;
/// rustls refuses a longer run of them than 32.
const MAX_KEY_UPDATES: usize = 16;
/// One handshake message of the largest size, and one record.
const MAX_HEADROOM: usize = (64 << 10) + (19 << 10);

type Configs = (Arc<ClientConfig>, Arc<ServerConfig>);
static CONFIGS: LazyLock<[Configs; 2]> = LazyLock::new(|| [&TLS13, &TLS12].map(configs));

struct Pair {
    ours: RecordLayer,
    peer: Connection,
    /// What the peer has written, and we have not received yet.
    wire: Vec<u8>,
    inbound: Direction,
    outbound: Direction,
    key_updates: usize,
    is_tampered: bool,
    has_failed: bool,
}

#[derive(Default)]
struct Direction {
    sent: Vec<u8>,
    received: Vec<u8>,
    close_sent: bool,
    close_received: bool,
}

pub fn check(input: &[u8]) {
    let Some((&choice, actions)) = input.split_first() else {
        return;
    };
    let mut pair = Pair::new(choice);
    for &[action, argument] in actions.as_chunks().0.iter().take(MAX_ACTIONS) {
        pair.act(action, argument);
    }
    pair.drain();
    for direction in [&pair.inbound, &pair.outbound] {
        assert!(direction.sent.starts_with(&direction.received));
        assert!(direction.close_sent || !direction.close_received);
        if !pair.is_tampered || direction.close_received {
            assert_eq!(direction.received.len(), direction.sent.len());
            assert_eq!(direction.close_received, direction.close_sent);
        }
    }
    assert!(pair.is_tampered || !(pair.has_failed || pair.ours.is_handshaking()));
}

impl Pair {
    fn new(choice: u8) -> Self {
        let (client, server) = CONFIGS[usize::from(choice >> 1 & 1)].clone();
        let name = NAME.try_into().unwrap();
        let (ours, peer) = match choice & 1 {
            0 => (
                RecordLayer::server(server),
                ClientConnection::new(client, name).map(Connection::from),
            ),
            _ => (
                RecordLayer::client(client, name, Vec::new()),
                ServerConnection::new(server).map(Connection::from),
            ),
        };
        let mut pair = Self {
            ours: ours.unwrap(),
            peer: peer.unwrap(),
            wire: Vec::new(),
            inbound: Direction::default(),
            outbound: Direction::default(),
            key_updates: 0,
            is_tampered: false,
            has_failed: false,
        };
        pair.peer.set_buffer_limit(None);
        pair.receive(0);
        pair
    }

    fn act(&mut self, action: u8, argument: u8) {
        // From nothing to two records, with small sizes the most likely.
        let size = usize::from(argument).pow(2) / 2;
        let peer_can_send = !self.peer.is_handshaking() && !self.inbound.close_sent;
        let we_can_send = !self.ours.is_handshaking() && !self.outbound.close_sent;
        match action % 10 {
            0 => self.drain(),
            1 => self.receive(size),
            2 => self.receive(argument.into()),
            3 if peer_can_send => {
                let data = self.inbound.next_data(size);
                let written = self.peer.writer().write_all(data);
                assert!(written.is_ok() || self.is_tampered);
            }
            4 if we_can_send => {
                let data = self.outbound.next_data(size).to_vec();
                self.send(Outgoing::Data(&data));
            }
            5 if peer_can_send && self.key_updates < MAX_KEY_UPDATES => {
                self.key_updates += 1;
                // TLS 1.2 has none.
                let _ = self.peer.refresh_traffic_keys();
            }
            6 if peer_can_send => {
                self.inbound.close_sent = true;
                self.peer.send_close_notify();
            }
            7 if we_can_send => {
                self.outbound.close_sent = true;
                self.send(Outgoing::CloseNotify);
            }
            8 if !self.wire.is_empty() => {
                self.is_tampered = true;
                self.wire[0] ^= argument;
            }
            9 => {
                self.is_tampered = true;
                self.wire.insert(0, argument);
            }
            _ => {}
        }
        self.flush_peer();
    }

    fn drain(&mut self) {
        while !self.wire.is_empty() {
            self.receive(usize::MAX);
        }
    }

    /// Gives our side up to `limit` bytes of the wire.
    fn receive(&mut self, limit: usize) {
        let mut buffer = vec![0; self.ours.headroom()];
        buffer.extend(self.wire.drain(..limit.min(self.wire.len())));
        // A stream reads nothing after close_notify.
        if self.inbound.close_received {
            return;
        }
        let mut output = Output::default();
        let result = self.ours.receive(&mut buffer, &mut output, |data| {
            assert!(!self.has_failed);
            self.inbound.received.extend(data);
        });
        assert!(result.is_err() || !self.has_failed);
        assert!(self.ours.headroom() <= MAX_HEADROOM);
        self.has_failed = result.is_err();
        self.inbound.close_received = self.ours.has_received_close_notify();
        self.give_to_peer(output.bytes());
    }

    fn send(&mut self, outgoing: Outgoing) {
        let mut output = Output::default();
        let result = self.ours.send(outgoing, &mut output);
        assert!(result.is_err() || !self.has_failed);
        self.has_failed = result.is_err();
        self.give_to_peer(output.bytes());
    }

    fn give_to_peer(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.peer.read_tls(&mut bytes).is_ok_and(|count| count > 0) {
            match self.peer.process_new_packets() {
                Ok(state) => self.outbound.close_received = state.peer_has_closed(),
                Err(error) => {
                    assert!(self.is_tampered, "{error}");
                    break;
                }
            }
            // It ends in WouldBlock, unless we have closed.
            let _ = self.peer.reader().read_to_end(&mut self.outbound.received);
        }
        self.flush_peer();
    }

    fn flush_peer(&mut self) {
        while self.peer.wants_write() {
            self.peer.write_tls(&mut self.wire).unwrap();
        }
    }
}

impl Direction {
    /// Counts `size` more bytes as sent, and returns them. They differ from one call to the next.
    fn next_data(&mut self, size: usize) -> &[u8] {
        let start = self.sent.len();
        self.sent.resize(start + size, (start % 251) as u8);
        &self.sent[start..]
    }
}

fn configs(version: &'static rustls::SupportedProtocolVersion) -> Configs {
    let provider = Arc::new(CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519, aws_lc_rs::kx_group::SECP256R1],
        ..aws_lc_rs::default_provider()
    });
    let own = rcgen::generate_simple_self_signed([NAME.to_owned()]).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    // An input must not depend on the ones before it.
    client.resumption = rustls::client::Resumption::disabled();
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.into()], own.signing_key.into())
        .unwrap();
    (client.into(), server.into())
}
