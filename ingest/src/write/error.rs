//! Why a write failed, and how much that affects.

use anyhow::{Error, anyhow};
use everyhop_redis::{Address, ErrorKind};
use redis::Value;

pub enum WriteError {
    /// The SKU's slot is on another node.
    Redirected(Route),
    /// The SKU is new to a migrating slot, or only one of its views has migrated.
    Migrating,
    /// One of the SKU's keys is not a hash.
    WrongType,
    /// The node is down or cannot write now. A retry may succeed.
    Unavailable(Error),
    /// Redis needs more memory or disk.
    OutOfSpace(Error),
    Fatal(Error),
}

/// The node to which an update goes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Route {
    /// The owner of its slot.
    Owner(Address),
    /// The node that an `ASK` named, where each command must follow `ASKING`.
    Asking(Address),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Other SKUs are not affected.
    OneSku,
    Unavailable,
    OutOfSpace,
    Fatal,
}

impl WriteError {
    /// Returns the first error among a node's replies, those inside a transaction included.
    pub fn check(replies: &[Value], node: &Address) -> Result<(), Self> {
        let mut values = replies.iter().flat_map(|reply| match reply {
            Value::Array(values) => values.as_slice(),
            _ => std::slice::from_ref(reply),
        });
        let error = values.find_map(|value| match value {
            Value::ServerError(error) => Some(error),
            _ => None,
        });
        let Some(error) = error else {
            return Ok(());
        };
        let text = format!("{} {}", error.code(), error.details().unwrap_or_default());
        let cause = || anyhow!("Redis at {node} answered {text}");
        Err(match ErrorKind::of(&text, node) {
            ErrorKind::Moved(node) => Self::Redirected(Route::Owner(node)),
            ErrorKind::Ask(node) => Self::Redirected(Route::Asking(node)),
            ErrorKind::TryAgain => Self::Migrating,
            ErrorKind::WrongType => Self::WrongType,
            ErrorKind::Unavailable => Self::Unavailable(cause()),
            ErrorKind::OutOfSpace => Self::OutOfSpace(cause()),
            ErrorKind::CommandDenied | ErrorKind::KeyDenied => Self::Fatal(anyhow!(
                "{}; ingest needs ~{{sku:* +multi +exec +hset +hdel +hmget +hgetall +scan, \
                 and on Cluster +asking",
                cause()
            )),
            ErrorKind::Unauthenticated | ErrorKind::Generic | ErrorKind::Unknown => {
                Self::Fatal(cause())
            }
        })
    }

    pub fn severity(&self) -> Severity {
        match self {
            Self::Redirected(_) | Self::Migrating | Self::WrongType => Severity::OneSku,
            Self::Unavailable(_) => Severity::Unavailable,
            Self::OutOfSpace(_) => Severity::OutOfSpace,
            Self::Fatal(_) => Severity::Fatal,
        }
    }
}
