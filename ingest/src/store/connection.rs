//! A connection to one node, with the node's clock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use everyhop_redis::{Address, Dialer, ErrorKind};
use inventory::format::KEY_PREFIX;
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Pipeline, Value};

use super::error::{StoreError, error_text};

/// How long a node may take over one batch.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// Two clocks drift apart by milliseconds in this time.
const MAX_CLOCK_AGE: Duration = Duration::from_secs(60);

/// Each command that a writer needs, in a form that changes nothing. Redis checks the ACL before
/// the arguments, and so before it finds that this `HSET` lacks a value.
const GRANT_CHECKS: [&str; 11] = [
    "eval return 0",
    "evalsha 0000000000000000000000000000000000000000 0",
    "time",
    "hget {sku:}:check field",
    "hmget {sku:}:check field",
    "hgetall {sku:}:check",
    "hset {sku:}:check field value field",
    "hdel {sku:}:check field",
    "pttl {sku:}:check",
    "pexpire {sku:}:check 1",
    "scan 0 COUNT 1",
];

pub struct Connection {
    pub address: Address,
    connection: MultiplexedConnection,
    /// A moment, and the node's time at or just before it.
    clock: Cell<Option<(Instant, Duration)>>,
}

impl Connection {
    pub async fn open(dialer: &Dialer, address: &Address) -> Result<Self, StoreError> {
        let connection = dialer.connect(address, REPLY_TIMEOUT).await;
        Ok(Self {
            address: address.clone(),
            connection: connection.map_err(StoreError::Unavailable)?,
            clock: Cell::new(None),
        })
    }

    /// A script that is denied a command halfway would leave a SKU half-written.
    pub async fn check_grants(&self) -> Result<(), StoreError> {
        let mut checks = Pipeline::new();
        for check in GRANT_CHECKS {
            checks.cmd(command_name(check));
            checks.arg(check.split(' ').skip(1).collect::<Vec<_>>());
        }
        let mut missing = Vec::new();
        for (check, reply) in GRANT_CHECKS.iter().zip(self.send(&checks).await?) {
            match error_text(&reply).map(|text| ErrorKind::of(&text, &self.address)) {
                Some(ErrorKind::CommandDenied) => missing.push(format!("+{}", command_name(check))),
                Some(ErrorKind::KeyDenied) => missing.push(format!("~{KEY_PREFIX}*")),
                _ => {}
            }
        }
        missing.sort();
        missing.dedup();
        if missing.is_empty() {
            return Ok(());
        }
        Err(StoreError::Fatal(anyhow!(
            "the user's ACL on Redis at {} lacks {}; add that with ACL SETUSER",
            self.address,
            missing.join(" ")
        )))
    }

    /// What the node's clock shows at `moment`, in seconds since 1970, and never more.
    pub async fn time_at(&self, moment: Instant) -> Result<u64, StoreError> {
        let (sampled, time) = match self.clock.get() {
            Some(clock) if clock.0.elapsed() < MAX_CLOCK_AGE => clock,
            _ => self.read_clock().await?,
        };
        let time = time + moment.saturating_duration_since(sampled);
        let past = sampled.saturating_duration_since(moment);
        Ok(time.saturating_sub(past).as_secs())
    }

    pub async fn read_clock(&self) -> Result<(Instant, Duration), StoreError> {
        let (seconds, micros) = self.query(redis::pipe().cmd("TIME")).await?;
        let time = Duration::from_secs(seconds) + Duration::from_micros(micros);
        let clock = (Instant::now(), time);
        self.clock.set(Some(clock));
        Ok(clock)
    }

    /// Sends commands that must all succeed, and converts the last reply.
    pub async fn query<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, StoreError> {
        let mut replies = self.send(commands).await?;
        StoreError::check(&replies, &self.address)?;
        redis::from_redis_value(replies.pop().unwrap_or(Value::Nil)).map_err(|_| {
            StoreError::Fatal(anyhow!("Redis at {} sent a malformed reply", self.address))
        })
    }

    /// One reply for each command. Redis's errors are among the replies.
    pub async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, StoreError> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let mut connection = self.connection.clone();
        let replies = connection.send_packed_commands(commands, 0, commands.len());
        let node = &self.address;
        let lost = |error| anyhow!("the connection to Redis at {node} failed: {error}");
        replies.await.map_err(lost).map_err(StoreError::Unavailable)
    }

    /// One page of the keys that match `pattern`, and the next cursor, which is 0 at the end.
    pub async fn scan(
        &self,
        cursor: u64,
        pattern: &str,
    ) -> Result<(u64, Vec<Vec<u8>>), StoreError> {
        let mut scan = Pipeline::new();
        scan.add_command(scan_command(cursor, pattern, 1000));
        self.query(&scan).await
    }
}

pub fn scan_command(cursor: u64, pattern: &str, count: usize) -> redis::Cmd {
    let mut scan = redis::cmd("SCAN");
    scan.arg(cursor).arg(&["MATCH", pattern, "TYPE", "hash"]);
    scan.arg("COUNT").arg(count);
    scan
}

fn command_name(check: &str) -> &str {
    check.split(' ').next().unwrap_or_default()
}
