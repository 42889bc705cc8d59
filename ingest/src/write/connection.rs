//! A connection to one node, and the two round trips that settle a batch of SKUs on it.

use std::time::Duration;

use anyhow::anyhow;
use everyhop_redis::{Address, Dialer};
use inventory::format::View;
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, Value};

use super::error::Setback;
use super::plan::{Changes, Goal};

/// How long a node may take over one batch.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Link {
    address: Address,
    connection: MultiplexedConnection,
    dry_run: bool,
}

/// How a batch is sent.
#[derive(Clone, Copy)]
pub struct Approach {
    /// The SKUs' slots are on their way to this node.
    pub asking: bool,
    /// The node held no key when the load began, so there is nothing to compare with.
    pub was_empty: bool,
}

impl Link {
    pub async fn open(dialer: &Dialer, address: &Address, dry_run: bool) -> Result<Self, Setback> {
        let connection = dialer.connect(address, REPLY_TIMEOUT).await;
        let link = Self {
            address: address.clone(),
            connection: connection.map_err(Setback::Outage)?,
            dry_run,
        };
        if !dry_run {
            // Were MULTI refused later, the writes pipelined behind it would run one by one.
            link.demand(redis::pipe().cmd("MULTI").cmd("EXEC")).await?;
        }
        Ok(link)
    }

    /// A user who may not ask is simply told no.
    pub async fn is_empty(&self) -> bool {
        let replies = self.send(redis::pipe().cmd("DBSIZE")).await;
        matches!(replies.as_deref(), Ok([Value::Int(0)]))
    }

    /// Reads what the node holds, and writes what differs. Gives each goal's outcome.
    pub async fn settle(
        &self,
        goals: &[Goal<'_>],
        approach: Approach,
    ) -> Result<Vec<Result<Changes, Setback>>, Setback> {
        let must_read = |goal: &Goal| goal.depends_on_store(approach.was_empty);
        let mut reads = Pipeline::new();
        for goal in goals.iter().filter(|goal| must_read(goal)) {
            for view in View::ALL {
                if approach.asking {
                    reads.cmd("ASKING");
                }
                reads.add_command(goal.read(view));
            }
        }
        let replies = self.send(&reads).await?;
        let per_view = 1 + usize::from(approach.asking);
        let mut replies = replies.chunks_exact(2 * per_view);

        let mut outcomes = Vec::with_capacity(goals.len());
        let mut writes = Pipeline::with_capacity(4 * goals.len());
        let mut spans = Vec::with_capacity(goals.len());
        for goal in goals {
            let start = writes.len();
            let replies = must_read(goal).then(|| replies.next()).flatten();
            outcomes.push(self.check(replies.unwrap_or_default()).map(|()| {
                let stored = |index: usize| replies.map(|replies| goal.stored(&replies[index - 1]));
                let plan =
                    goal.plan([per_view, 2 * per_view].map(|n| stored(n).unwrap_or_default()));
                if !plan.is_empty() && !self.dry_run {
                    // ASKING lasts through the transaction that follows it.
                    if approach.asking {
                        writes.cmd("ASKING");
                    }
                    plan.write(&mut writes);
                }
                plan.changes
            }));
            spans.push(start..writes.len());
        }

        let replies = self.send(&writes).await?;
        for (outcome, span) in outcomes.iter_mut().zip(spans) {
            if let Err(setback) = self.check(&replies[span]) {
                *outcome = Err(setback);
            }
        }
        Ok(outcomes)
    }

    /// Sends commands that must all succeed.
    pub async fn demand(&self, commands: &Pipeline) -> Result<Vec<Value>, Setback> {
        let replies = self.send(commands).await?;
        self.check(&replies).map(|()| replies)
    }

    fn check(&self, replies: &[Value]) -> Result<(), Setback> {
        Setback::among(replies, &self.address).map_or(Ok(()), Err)
    }

    /// One reply for each command. Redis's errors are among the replies.
    async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, Setback> {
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
        replies.await.map_err(|error| Setback::Outage(lost(error)))
    }
}
