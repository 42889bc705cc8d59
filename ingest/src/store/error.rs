//! Why a step failed, and how much that affects.

use anyhow::{Error, anyhow};
use everyhop_redis::{Address, ErrorKind};
use redis::Value;

pub enum StoreError {
    /// Another writer changed the keys after they were read, or Redis has dropped the script.
    Conflict,
    /// The key's slot is on another node, or on its way there.
    Moving,
    /// One of the SKU's keys is not a hash.
    WrongType,
    /// The node is down or cannot write now. A retry may succeed.
    Unavailable(Error),
    /// Redis needs more memory or disk.
    OutOfSpace(Error),
    Fatal(Error),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Conflict,
    /// Other SKUs are not affected.
    OneSku,
    Unavailable,
    OutOfSpace,
    Fatal,
}

impl StoreError {
    /// Returns the first error among a node's replies.
    pub fn check(replies: &[Value], node: &Address) -> Result<(), Self> {
        (replies.iter().find_map(error_text)).map_or(Ok(()), |text| Err(Self::of(&text, node)))
    }

    pub fn of(text: &str, node: &Address) -> Self {
        let cause = || anyhow!("Redis at {node} answered {text}");
        match ErrorKind::of(text, node) {
            ErrorKind::Moved(_) | ErrorKind::Ask(_) | ErrorKind::TryAgain => Self::Moving,
            ErrorKind::WrongType => Self::WrongType,
            ErrorKind::Unknown if text.starts_with("NOSCRIPT") => Self::Conflict,
            // Proxies report their outages in words of their own, such as `upstream failure`.
            ErrorKind::Unavailable | ErrorKind::Unknown => Self::Unavailable(cause()),
            ErrorKind::OutOfSpace => Self::OutOfSpace(cause()),
            ErrorKind::CommandDenied | ErrorKind::KeyDenied => {
                Self::Fatal(anyhow!("{}; add that to the user's ACL", cause()))
            }
            ErrorKind::Unauthenticated | ErrorKind::Generic => Self::Fatal(cause()),
        }
    }

    pub fn severity(&self) -> Severity {
        match self {
            Self::Conflict => Severity::Conflict,
            Self::Moving | Self::WrongType => Severity::OneSku,
            Self::Unavailable(_) => Severity::Unavailable,
            Self::OutOfSpace(_) => Severity::OutOfSpace,
            Self::Fatal(_) => Severity::Fatal,
        }
    }

    pub fn into_cause(self) -> Error {
        match self {
            Self::Conflict => anyhow!("another writer keeps changing the same keys"),
            Self::Moving => anyhow!("a Cluster slot has not finished moving"),
            Self::WrongType => anyhow!("Redis holds a key under {{sku: that is not a hash"),
            Self::Unavailable(cause) | Self::OutOfSpace(cause) | Self::Fatal(cause) => cause,
        }
    }
}

pub fn error_text(reply: &Value) -> Option<String> {
    let Value::ServerError(error) = reply else {
        return None;
    };
    let details = error.details().unwrap_or_default();
    Some(format!("{} {details}", error.code()))
}
