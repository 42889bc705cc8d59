//! What a handshake agreed on, in the words that logs, metrics and reports share.

use std::borrow::Cow;
use std::fmt;

use rustls::{CipherSuite, CommonState, HandshakeKind, NamedGroup, ProtocolVersion};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Negotiated {
    /// `1.2` or `1.3`.
    pub version: Cow<'static, str>,
    /// Such as `AES-128-GCM`.
    pub cipher: Cow<'static, str>,
    /// The whole suite's IANA name, such as `TLS_AES_128_GCM_SHA256`.
    pub suite: Cow<'static, str>,
    /// Such as `X25519MLKEM768`. A resumed TLS 1.2 session has `none`.
    #[serde(rename = "group")]
    pub key_exchange: Cow<'static, str>,
    pub alpn: Option<String>,
    pub resumed: bool,
}

impl Negotiated {
    /// For a finished handshake. Connections of rustls and tokio-rustls dereference to the argument.
    pub fn of(connection: &CommonState) -> Self {
        let suite = connection
            .negotiated_cipher_suite()
            .map_or("none", |s| suite_name(s.suite()));
        let cipher = [
            ("AES_128", "AES-128-GCM"),
            ("AES_256", "AES-256-GCM"),
            ("CHACHA", "CHACHA20-POLY1305"),
        ]
        .into_iter()
        .find_map(|(part, cipher)| suite.contains(part).then_some(cipher));
        let group = match connection
            .negotiated_key_exchange_group()
            .map(|group| group.name())
        {
            Some(NamedGroup::secp256r1) => "P-256",
            Some(NamedGroup::secp384r1) => "P-384",
            other => other.and_then(|group| group.as_str()).unwrap_or("none"),
        };
        let version = match connection.protocol_version() {
            Some(ProtocolVersion::TLSv1_3) => "1.3",
            Some(ProtocolVersion::TLSv1_2) => "1.2",
            _ => "none",
        };
        Self {
            version: version.into(),
            cipher: cipher.unwrap_or(suite).into(),
            suite: suite.into(),
            key_exchange: group.into(),
            alpn: connection
                .alpn_protocol()
                .map(|name| String::from_utf8_lossy(name).into_owned()),
            resumed: connection.handshake_kind() == Some(HandshakeKind::Resumed),
        }
    }

    pub fn is_post_quantum(&self) -> bool {
        self.key_exchange.contains("MLKEM")
    }
}

/// Reads `TLS 1.3  AES-128-GCM  X25519MLKEM768  h2`.
impl fmt::Display for Negotiated {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts =
            [&self.version, &self.cipher, &self.key_exchange].map(|part| part.escape_debug());
        write!(f, "TLS {}  {}  {}", parts[0], parts[1], parts[2])?;
        self.alpn
            .iter()
            .try_for_each(|alpn| write!(f, "  {}", alpn.escape_debug()))
    }
}

fn suite_name(suite: CipherSuite) -> &'static str {
    match suite {
        CipherSuite::TLS13_AES_128_GCM_SHA256 => "TLS_AES_128_GCM_SHA256",
        CipherSuite::TLS13_AES_256_GCM_SHA384 => "TLS_AES_256_GCM_SHA384",
        CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 => "TLS_CHACHA20_POLY1305_SHA256",
        other => other.as_str().unwrap_or("unknown"),
    }
}
