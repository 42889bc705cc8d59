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
#[derive(Clone, Copy)]
pub struct BatchOptions {
    /// The SKUs' slots are migrating to this node, so each command follows `ASKING`.
    pub is_asking: bool,
    /// The node held no key when the load began, so there is nothing to compare with.
    pub was_empty: bool,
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
        options: BatchOptions,
    ) -> Result<Vec<Result<Changes, WriteError>>, WriteError> {
        let must_read = |update: &Update| {
            if options.was_empty {
                update.needs_read_of_empty_node()
            } else {
                update.needs_read()
            }
        };
        let mut reads = Pipeline::new();
        for update in updates.iter().filter(|update| must_read(update)) {
            for view in View::ALL {
                if options.is_asking {
                    reads.cmd("ASKING");
                }
                reads.add_command(update.read_command(view));
            }
        }
        let replies = self.send(&reads).await?;
        let per_view = 1 + usize::from(options.is_asking);
        let mut replies = replies.chunks_exact(2 * per_view);

        let mut results = Vec::with_capacity(updates.len());
        let mut writes = Pipeline::with_capacity(4 * updates.len());
        let mut spans = Vec::with_capacity(updates.len());
        for update in updates {
            let start = writes.len();
            let replies = must_read(update).then(|| replies.next()).flatten();
            results.push(
                WriteError::check(replies.unwrap_or_default(), &self.address).map(|()| {
                    let stored = |index: usize| {
                        replies.map(|replies| update.parse_reply(&replies[index - 1]))
                    };
                    let plan = update
                        .plan([per_view, 2 * per_view].map(|n| stored(n).unwrap_or_default()));
                    if !plan.is_empty() && !self.dry_run {
                        // ASKING lasts through the transaction that follows it.
                        if options.is_asking {
                            writes.cmd("ASKING");
                        }
                        plan.write(&mut writes);
                    }
                    plan.changes
                }),
            );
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
        let lost = |error| {
            anyhow!(
                "the connection to Redis at {} failed: {error}",
                self.address
            )
        };
        replies
            .await
            .map_err(|error| WriteError::Unavailable(lost(error)))
    }
}
