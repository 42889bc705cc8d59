//! The hash through which loads and feeds know of each other. docs/redis.md lists its fields.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use inventory::Version;
use inventory::format::STATE_KEY;
use redis::Pipeline;

use crate::store::{Connection, Store, StoreError};

/// Redis refuses a write this long after its writer last read the state.
pub const WRITE_WINDOW: Duration = Duration::from_secs(8);
/// A load that has not renewed its lease for this long is presumed dead, and feeds stop marking.
pub const MAX_LEASE_SILENCE: Duration = Duration::from_secs(600);
/// The longest that a load may take, and so how long marks are kept.
pub const MAX_LOAD_TIME: Duration = Duration::from_secs(24 * 3600);

pub const LEASE: &str = "lease";
/// Changes with each batch of any feed.
pub const FED: &str = "fed";
/// Exists once any writer has used versions.
pub const VERSIONED: &str = "versioned";
/// With a feed's id: the deadline of the batch that it is writing, and that batch's id.
pub const BATCH_PREFIX: &str = "batch:";
/// The newest version of the last versioned `--replace`. With a location, of `--replace-locations`.
pub const SNAPSHOT_PREFIX: &str = "snapshot:";

#[derive(Clone, Default)]
pub struct State {
    fields: HashMap<String, String>,
    /// When it was read, in seconds on its node's clock.
    pub time: u64,
}

impl State {
    pub async fn connection(store: &Store) -> Result<Rc<Connection>, StoreError> {
        store.owner_of(b"").await
    }

    /// Reads it after `commands`, in the same round trip.
    pub async fn read_after(node: &Connection, mut commands: Pipeline) -> Result<Self, StoreError> {
        let time = node.time_at(Instant::now()).await?;
        let fields = node.query(commands.hgetall(STATE_KEY)).await?;
        Ok(Self { fields, time })
    }

    pub async fn read(store: &Store) -> Result<Self, StoreError> {
        Self::read_after(&*Self::connection(store).await?, Pipeline::new()).await
    }

    /// For a dry run, which need not be allowed `TIME`.
    pub async fn read_without_time(store: &Store) -> Result<Self, StoreError> {
        let node = Self::connection(store).await?;
        let fields = node.query(redis::pipe().hgetall(STATE_KEY)).await?;
        Ok(Self { fields, time: 0 })
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        self.fields.get(field).map(String::as_str)
    }

    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        let fields = (self.fields.iter()).filter(move |(field, _)| field.starts_with(prefix));
        fields.map(|(field, value)| (field.as_str(), value.as_str()))
    }

    /// The lease's holder, which is empty if it has ended, and how long ago it was renewed.
    pub fn lease(&self) -> Option<(&str, Duration)> {
        let (renewed, holder) = split_time(self.get(LEASE)?);
        Some((
            holder,
            Duration::from_secs(self.time.saturating_sub(renewed)),
        ))
    }

    /// The load for which feeds must mark their records.
    pub fn running_load(&self) -> Option<&str> {
        let (holder, silence) = self.lease()?;
        Some(holder).filter(|holder| !holder.is_empty() && silence < MAX_LEASE_SILENCE)
    }

    /// The snapshots by location. The one of the whole store is under the empty name.
    pub fn snapshots(&self) -> foldhash::HashMap<&[u8], Version<'_>> {
        let snapshots = self.with_prefix(SNAPSHOT_PREFIX);
        snapshots
            .map(|(field, text)| {
                (
                    &field.as_bytes()[SNAPSHOT_PREFIX.len()..],
                    Version::new(text),
                )
            })
            .collect()
    }
}

/// The value of a lease or a batch: a time, and an id.
pub fn split_time(value: &str) -> (u64, &str) {
    let (time, id) = value.split_once(' ').unwrap_or((value, ""));
    (time.parse().unwrap_or(0), id)
}

pub fn new_id() -> String {
    format!("{:x}", fastrand::u64(..))
}
