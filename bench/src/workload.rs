//! What can be varied about a request, and about the stack that it crosses.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// No proxy
    Direct,
    /// One TLS session, from the client to the backend
    Passthrough,
    /// One TLS session, from the client to the proxy
    Offload,
    /// Two TLS sessions
    Reencrypt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Handshake {
    /// Connections are kept alive
    #[value(name = "kept")]
    KeepAlive,
    /// Each request opens a connection, and resumes a session
    Resumed,
    /// Each request opens a connection, with a full handshake
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Http {
    #[value(name = "1.1", alias = "1")]
    One,
    #[value(name = "2")]
    Two,
}

impl Http {
    pub fn alpn(self) -> &'static [u8] {
        match self {
            Self::One => b"http/1.1",
            Self::Two => b"h2",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum AnswerSize {
    /// One SKU: 8 records
    Small,
    /// 50 SKUs: 400 records
    Typical,
    /// 1,000 SKUs: 8,000 records
    Large,
}

impl AnswerSize {
    pub fn skus(self) -> usize {
        match self {
            Self::Small => 1,
            Self::Typical => 50,
            Self::Large => 1000,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// None for a URL, which decides its own answer.
    pub answer: Option<AnswerSize>,
    pub http: Http,
    pub handshake: Handshake,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(answer) = self.answer {
            write!(f, "{}, ", name(&answer))?;
        }
        let connection = match self.handshake {
            Handshake::KeepAlive => "kept alive",
            Handshake::Resumed => "resumed handshake",
            Handshake::Full => "full handshake",
        };
        write!(f, "HTTP/{}, {connection}", name(&self.http))
    }
}

/// A value as it is written on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}
