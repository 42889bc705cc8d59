//! A connection to one node, and the two round trips that apply a batch of updates on it.

use std::time::Duration;

use anyhow::anyhow;
use everyhop_redis::{Address, Dialer};
use inventory::format::View;
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, Value};

use super::error::WriteError;
use super::plan::{Changes, Update};

/// How long a node may take over one batch.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct NodeConnection {
    pub address: Address,
    connection: MultiplexedConnection,
    dry_run: bool,
}

/// How a batch is sent.
#[derive(Clone, Copy, PartialEq)]
pub enum SendMode {
    Normal,
    /// The SKUs' slots are migrating to this node, so each command follows `ASKING`.
    Asking,
    /// The node held no key when the load began, so there is nothing to compare with.
    EmptyNode,
}

impl NodeConnection {
    pub async fn open(
        dialer: &Dialer,
        address: &Address,
        dry_run: bool,
    ) -> Result<Self, WriteError> {
        let connection = dialer.connect(address, REPLY_TIMEOUT).await;
        let node = Self {
            address: address.clone(),
            connection: connection.map_err(WriteError::Unavailable)?,
            dry_run,
        };
        if !dry_run {
            // If MULTI were refused later, the writes pipelined behind it would run one by one.
            node.send_checked(redis::pipe().cmd("MULTI").cmd("EXEC"))
                .await?;
        }
        Ok(node)
    }

    /// False also when the ACL does not allow `DBSIZE`.
    pub async fn is_empty(&self) -> bool {
        let replies = self.send(redis::pipe().cmd("DBSIZE")).await;
        matches!(replies.as_deref(), Ok([Value::Int(0)]))
    }

    /// Reads what the node holds, and writes what differs. Returns each update's result.
    pub async fn apply(
        &self,
        updates: &[Update<'_>],
        mode: SendMode,
    ) -> Result<Vec<Result<Changes, WriteError>>, WriteError> {
        let is_asking = mode == SendMode::Asking;
        let must_read = |update: &Update| match mode {
            SendMode::EmptyNode => update.needs_read_of_empty_node(),
            _ => update.needs_read(),
        };
        let mut reads = Pipeline::new();
        for update in updates.iter().filter(|update| must_read(update)) {
            for view in View::ALL {
                if is_asking {
                    reads.cmd("ASKING");
                }
                reads.add_command(update.read_command(view));
            }
        }
        let replies = self.send(&reads).await?;
        let per_view = 1 + usize::from(is_asking);
        let mut replies = replies.chunks_exact(2 * per_view);

        let mut results = Vec::with_capacity(updates.len());
        let mut writes = Pipeline::with_capacity(4 * updates.len());
        let mut spans = Vec::with_capacity(updates.len());
        for update in updates {
            let start = writes.len();
            let replies = must_read(update).then(|| replies.next()).flatten();
            let replies = replies.unwrap_or_default();
            results.push(WriteError::check(replies, &self.address).map(|()| {
                let stored = |index| replies.get(index).map(|reply| update.parse_reply(reply));
                let plan =
                    update.plan([1, 2].map(|n| stored(n * per_view - 1).unwrap_or_default()));
                if !plan.is_empty() && !self.dry_run {
                    // ASKING lasts through the transaction that follows it.
                    if is_asking {
                        writes.cmd("ASKING");
                    }
                    plan.write(&mut writes);
                }
                plan.changes
            }));
            spans.push(start..writes.len());
        }

        let replies = self.send(&writes).await?;
        for (result, span) in results.iter_mut().zip(spans) {
            if let Err(error) = WriteError::check(&replies[span], &self.address) {
                *result = Err(error);
            }
        }
        Ok(results)
    }

    /// Sends commands that must all succeed.
    pub async fn send_checked(&self, commands: &Pipeline) -> Result<Vec<Value>, WriteError> {
        let replies = self.send(commands).await?;
        WriteError::check(&replies, &self.address).map(|()| replies)
    }

    /// One reply for each command. Redis's errors are among the replies.
    async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, WriteError> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let mut connection = self.connection.clone();
        let replies = connection.send_packed_commands(commands, 0, commands.len());
        let node = &self.address;
        let lost = |error| anyhow!("the connection to Redis at {node} failed: {error}");
        replies.await.map_err(lost).map_err(WriteError::Unavailable)
    }
}
