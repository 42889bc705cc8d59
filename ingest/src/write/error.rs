//! What it means when Redis does not do as asked, and how long that is borne.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use everyhop_redis::Address;
use redis::Value;

/// How long the load of a file goes on without progress. A Cluster fails over in about 20 s.
const FILE_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub enum Setback {
    /// The SKU's slot is on another node: for good, or with `asking` while it moves there.
    Redirected {
        to: Address,
        asking: bool,
    },
    /// The SKU is new to a slot that is moving, or only one of its views has moved.
    InTransit,
    /// One of the SKU's keys is not a hash. Other SKUs are not affected.
    WrongType,
    /// Time may mend it.
    Outage(Error),
    /// Redis needs room, in memory or on disk.
    Full(Error),
    Fatal(Error),
}

impl Setback {
    /// The first error among a node's replies, those inside a transaction included.
    pub fn among(replies: &[Value], node: &Address) -> Option<Self> {
        let error = replies.iter().find_map(|reply| match reply {
            Value::ServerError(error) => Some(error),
            Value::Array(replies) => replies.iter().find_map(|reply| match reply {
                Value::ServerError(error) => Some(error),
                _ => None,
            }),
            _ => None,
        })?;
        let (code, details) = (error.code(), error.details().unwrap_or_default());
        let refusal = || anyhow!("Redis at {node} answered {code} {details}");
        Some(match code {
            "MOVED" | "ASK" => match node.redirected(details) {
                Some(to) => Self::Redirected {
                    to,
                    asking: code == "ASK",
                },
                None => Self::Fatal(refusal()),
            },
            "TRYAGAIN" => Self::InTransit,
            "WRONGTYPE" => Self::WrongType,
            "OOM" | "MISCONF" => Self::Full(refusal()),
            _ if code == "NOPERM" || details.contains("NOPERM") => Self::Fatal(anyhow!(
                "{}; ingest needs ~{{sku:* +multi +exec +hset +hdel +hmget +hgetall +scan, \
                 and on Cluster +asking",
                refusal()
            )),
            "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "CLUSTERDOWN"
            | "EXECABORT" => Self::Outage(refusal()),
            _ if details.starts_with("max number of clients") => Self::Outage(refusal()),
            _ => Self::Fatal(refusal()),
        })
    }

    /// Orders setbacks by how much they stand in the way. Zero concerns one SKU alone.
    pub fn gravity(&self) -> u8 {
        match self {
            Self::Redirected { .. } | Self::InTransit | Self::WrongType => 0,
            Self::Outage(_) => 1,
            Self::Full(_) => 2,
            Self::Fatal(_) => 3,
        }
    }
}

/// Spaces the attempts at one piece of work, and ends them.
pub struct Patience {
    endless: bool,
    since: Instant,
    pause: Duration,
    has_warned: bool,
}

impl Patience {
    pub fn new(endless: bool) -> Self {
        Self {
            endless,
            since: Instant::now(),
            pause: Duration::ZERO,
            has_warned: false,
        }
    }

    pub fn progressed(&mut self) {
        if self.has_warned {
            tracing::info!("Redis is back");
        }
        *self = Self::new(self.endless);
    }

    /// Waits until the next attempt is due, or gives up. The first comes at once, because a
    /// connection that was closed while idle is no outage.
    pub async fn bear(&mut self, setback: Setback) -> Result<()> {
        let cause = match setback {
            Setback::Outage(cause) => cause,
            Setback::Full(cause) if self.endless => cause,
            Setback::Full(cause) | Setback::Fatal(cause) => return Err(cause),
            Setback::Redirected { .. } | Setback::InTransit => {
                anyhow!("a Cluster slot has not finished moving")
            }
            Setback::WrongType => return Err(anyhow!("Redis holds a key of the wrong type")),
        };
        let waited = self.since.elapsed();
        if !self.endless && waited > FILE_PATIENCE {
            return Err(cause.context(format!("gave up after {FILE_PATIENCE:?} without progress")));
        }
        if !self.has_warned && waited > LONGEST_PAUSE {
            tracing::warn!("waiting for Redis: {cause:#}");
            self.has_warned = true;
        }
        if !self.pause.is_zero() {
            tokio::time::sleep(self.pause).await;
        }
        self.pause = (self.pause * 2).clamp(Duration::from_millis(2), LONGEST_PAUSE);
        Ok(())
    }
}
