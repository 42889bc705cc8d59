//! MySQL's and MariaDB's connection phase.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

/// The first byte of a packet's payload.
pub const OK: u8 = 0x00;
pub const GREETING: u8 = 10;
pub const ERROR: u8 = 0xff;

const CLIENT_SSL: u32 = 0x0800;
/// CLIENT_LONG_PASSWORD, CLIENT_PROTOCOL_41, CLIENT_SECURE_CONNECTION and CLIENT_PLUGIN_AUTH.
const CAPABILITIES: u32 = 0x0001 | 0x0200 | 0x8000 | 0x0008_0000;
const UTF8MB4: u8 = 45;
const PLUGIN: &[u8] = b"mysql_native_password\0";
/// The fields that an SSLRequest and a HandshakeResponse share.
pub const SSL_REQUEST_BYTES: usize = 32;
const MAX_PAYLOAD_BYTES: usize = 16 << 10;

pub struct Packet {
    pub sequence: u8,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Security {
    Tls,
    Plaintext,
}

impl Packet {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let header = stream.read_u32_le().await?;
        let length = (header & 0x00ff_ffff) as usize;
        if length > MAX_PAYLOAD_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload).await?;
        Ok(Self {
            sequence: (header >> 24) as u8,
            payload,
        })
    }

    pub fn error_code(&self) -> Option<u16> {
        match self.payload[..] {
            [ERROR, low, high, ..] => Some(u16::from_le_bytes([low, high])),
            _ => None,
        }
    }
}

pub fn packet(sequence: u8, payload: &[u8]) -> Vec<u8> {
    let header = payload.len() as u32 | u32::from(sequence) << 24;
    [&header.to_le_bytes()[..], payload].concat()
}

/// Whether a stream opens with a greeting, whose version string starts with a digit.
pub fn is_greeting(stream: &[u8]) -> bool {
    matches!(stream, [_, 0, 0, 0, GREETING, b'0'..=b'9', ..])
}

pub fn greeting() -> Vec<u8> {
    let [a, b, c, d] = (CAPABILITIES | CLIENT_SSL).to_le_bytes();
    let fields: [&[u8]; 7] = [
        b"\x0a8.0.0-impostor\0",
        &1u32.to_le_bytes(),
        b"everyhop\0",
        &[a, b, UTF8MB4, 2, 0, c, d, 21],
        &[0; 10],
        b"audit-nonce-\0",
        PLUGIN,
    ];
    packet(0, &fields.concat())
}

/// Reads a greeting's payload.
pub fn offers_tls(greeting: &[u8]) -> bool {
    const CONNECTION_ID_AND_NONCE: usize = 4 + 8 + 1;
    let after_version = greeting.splitn(2, |byte| *byte == 0).nth(1);
    after_version
        .and_then(|rest| rest.get(CONNECTION_ID_AND_NONCE..))
        .is_some_and(has_ssl_flag)
}

pub fn is_ssl_request(payload: &[u8]) -> bool {
    payload.len() == SSL_REQUEST_BYTES && has_ssl_flag(payload) && has_filler(payload)
}

/// Whether it has the zeros that an SSLRequest and a HandshakeResponse share.
pub fn has_filler(payload: &[u8]) -> bool {
    // MariaDB keeps more capabilities in the last four bytes.
    payload.get(9..28) == Some(&[0; 19])
}

pub fn ssl_request() -> Vec<u8> {
    packet(1, &response_header(Security::Tls))
}

/// A HandshakeResponse that names `user`, and has no password.
pub fn login(user: &str, security: Security) -> Vec<u8> {
    let payload = [
        &response_header(security)[..],
        user.as_bytes(),
        b"\0\0",
        PLUGIN,
    ]
    .concat();
    packet(1 + u8::from(security == Security::Tls), &payload)
}

fn response_header(security: Security) -> Vec<u8> {
    let ssl = if security == Security::Tls {
        CLIENT_SSL
    } else {
        0
    };
    let max_packet = (MAX_PAYLOAD_BYTES as u32).to_le_bytes();
    [
        &(CAPABILITIES | ssl).to_le_bytes()[..],
        &max_packet,
        &[UTF8MB4],
        &[0; 23],
    ]
    .concat()
}

fn has_ssl_flag(capabilities: &[u8]) -> bool {
    let flags = capabilities
        .first_chunk()
        .map(|bytes| u16::from_le_bytes(*bytes));
    flags.is_some_and(|flags| u32::from(flags) & CLIENT_SSL != 0)
}
