//! The changes that may cut the cost of double TLS.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lever {
    KeepConnections,
    ResumeSessions,
    WarmConnections,
    ClassicalKeyExchange,
    ShorterHop2,
    SmallerAnswers,
}

impl Lever {
    pub const ALL: [Self; 6] = [
        Self::KeepConnections,
        Self::ResumeSessions,
        Self::WarmConnections,
        Self::ClassicalKeyExchange,
        Self::ShorterHop2,
        Self::SmallerAnswers,
    ];

    pub fn description(self) -> &'static str {
        match self {
            Self::KeepConnections => "clients keep every connection",
            Self::ResumeSessions => "clients resume their sessions",
            Self::WarmConnections => "--warm-connections 8",
            Self::ClassicalKeyExchange => "hop 2 without post-quantum keys",
            Self::ShorterHop2 => "no round trip on hop 2",
            Self::SmallerAnswers => "answers of one SKU",
        }
    }
}
