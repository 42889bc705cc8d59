//! Makes Redis hold a catalogue. Each SKU is read, planned and committed on its own, in pipelined
//! batches, so any step can be repeated: after a conflict, a redirect, an outage or an interrupted run.

mod plan;
mod rules;
mod stored;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use futures_util::{StreamExt, future, stream};
use indicatif::ProgressBar;
use inventory::format::View;
use inventory::{Catalogue, Sku};
use redis::Pipeline;

use crate::store::{Commit, Connection, Severity, Store, StoreError, unassigned_slot};
use plan::Plan;
pub use plan::{Changes, Counts};
pub use rules::{Rules, Scope};
pub use stored::Key;
use stored::{Query, Stored};

/// Small enough that other clients of Redis hardly wait for a batch.
const BATCH_BYTES: usize = 64 << 10;
/// For each node, so that neither end waits for the other or for the network.
const BATCHES_IN_FLIGHT: usize = 16;

pub struct Writer<'a> {
    store: &'a Store,
    catalogue: &'a Catalogue,
    /// The SKUs that only Redis has. Their indexes follow those of the catalogue.
    unlisted: Vec<Box<[u8]>>,
    stages: Vec<Cell<Stage>>,
    pub bar: ProgressBar,
    pub tally: RefCell<Tally>,
    /// The worst error of the current attempt.
    error: RefCell<Option<StoreError>>,
}

/// What to do with each SKU.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// Find out what would change.
    Survey,
    /// Change it, with commits that are valid until this function's moment.
    Write(&'a dyn Fn() -> Instant),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unread,
    /// Redis has none of its keys, so it needs no read.
    Absent,
    /// The survey found a change to make. Plans take too much memory to keep, so it is read again.
    Surveyed,
    /// Its last attempt failed, so all of its keys are read.
    Failed,
    Done,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// What the survey found, with the stored records that it saw.
    pub forecast: Changes,
    pub counts: Counts,
    /// What has been done.
    pub changes: Changes,
    /// The SKUs that were left alone because a key of theirs is not a hash.
    pub refused: u64,
    /// Grows with each step that succeeds for a SKU.
    pub progress: u64,
}

impl Stage {
    fn needs(self, step: Step) -> bool {
        match step {
            Step::Survey => matches!(self, Self::Unread | Self::Failed),
            Step::Write(_) => self != Self::Done,
        }
    }
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, catalogue: &'a Catalogue, unlisted: Vec<Box<[u8]>>) -> Self {
        Self {
            store,
            catalogue,
            stages: vec![Cell::new(Stage::Unread); catalogue.skus().len() + unlisted.len()],
            unlisted,
            bar: ProgressBar::hidden(),
            tally: RefCell::default(),
            error: RefCell::default(),
        }
    }

    /// The indexes of the SKUs that the file has, and of those that it lacks.
    pub fn ranges(&self) -> [Range<usize>; 2] {
        let listed = self.catalogue.skus().len();
        [0..listed, listed..self.stages.len()]
    }

    /// How many SKUs still need `step`.
    pub fn due(&self, step: Step) -> usize {
        (self.stages.iter().filter(|stage| stage.get().needs(step))).count()
    }

    /// Spares the reads. A commit still fails if a feed has written the SKU meanwhile.
    pub fn assume_empty_store(&self) {
        (self.stages.iter()).for_each(|stage| stage.set(Stage::Absent));
    }

    /// Takes `step` once with each SKU of `indexes` that still needs it, on all nodes at once.
    pub async fn attempt(
        &self,
        step: Step<'_>,
        indexes: Range<usize>,
        rules: &Rules<'_>,
    ) -> Result<(), StoreError> {
        let topology = self.store.topology();
        let mut by_shard = vec![Vec::new(); topology.shards().len()];
        for index in indexes.filter(|&index| self.stages[index].get().needs(step)) {
            match topology.shard_of(self.sku(index).0) {
                Some(shard) => by_shard[shard].push(index),
                None => self.fail(&[index], unassigned_slot()),
            }
        }
        let shards = topology.shards().iter().zip(&by_shard);
        let shards = shards.filter(|(_, indexes)| !indexes.is_empty());
        future::join_all(shards.map(async |(shard, indexes)| {
            match self.store.connection_to(&shard.primary).await {
                Ok(node) => self.send_batches(&node, indexes, step, rules).await,
                Err(error) => self.fail(&[], error),
            }
        }))
        .await;
        self.error.take().map_or(Ok(()), Err)
    }

    /// Stops when all of `indexes` are sent, or the node fails.
    async fn send_batches(
        &self,
        node: &Connection,
        indexes: &[usize],
        step: Step<'_>,
        rules: &Rules<'_>,
    ) {
        let has_failed = Cell::new(false);
        let mut remaining = indexes;
        let batches = std::iter::from_fn(|| {
            let mut bytes = 0;
            let fitting = remaining.iter().take_while(|&&index| {
                let fits = bytes < BATCH_BYTES;
                bytes += self.estimated_bytes(index);
                fits
            });
            let batch;
            (batch, remaining) = remaining.split_at(fitting.count());
            (!batch.is_empty() && !has_failed.get()).then_some(batch)
        });
        let send = async |batch| {
            if let Err(error) = self.send_batch(node, batch, step, rules).await {
                has_failed.set(true);
                self.fail(batch, error);
            }
        };
        (stream::iter(batches).for_each_concurrent(BATCHES_IN_FLIGHT, send)).await;
    }

    /// One round trip to read, and one to commit what differs.
    async fn send_batch(
        &self,
        node: &Connection,
        batch: &[usize],
        step: Step<'_>,
        rules: &Rules<'_>,
    ) -> Result<(), StoreError> {
        let queries: Vec<_> = batch
            .iter()
            .map(|&index| self.query(index, rules))
            .collect();
        let mut reads = Pipeline::new();
        queries.iter().for_each(|query| query.append_to(&mut reads));
        let replies = node.send(&reads).await?;
        let mut replies = &replies[..];

        let deadline = match step {
            Step::Survey => None,
            Step::Write(deadline) => Some(node.time_at(deadline()).await?),
        };
        let mut commits = Pipeline::new();
        let mut committed = Vec::new();
        for (&index, query) in batch.iter().zip(queries) {
            let own;
            (own, replies) = replies.split_at(query.commands());
            if !self.has_succeeded(index, StoreError::check(own, &node.address))? {
                continue;
            }
            let stored = query.parse(own);
            let (name, sku) = self.sku(index);
            let plan = Plan::new(sku, &stored, rules).map_err(StoreError::Fatal)?;
            match deadline {
                None => self.record_survey(index, &plan, &stored),
                Some(_) if plan.is_empty() && !rules.is_feed => self.finish(index, plan.changes),
                Some(deadline) => {
                    (plan.commit(name, &stored, rules)).append_to(&mut commits, deadline);
                    committed.push((index, plan.changes));
                }
            }
        }

        let replies = node.send(&commits).await?;
        for ((index, changes), reply) in committed.into_iter().zip(&replies) {
            if self.has_succeeded(index, Commit::check_reply(reply, &node.address))? {
                self.finish(index, changes);
            }
        }
        self.bar.inc(batch.len() as u64);
        Ok(())
    }

    fn query(&self, index: usize, rules: &Rules) -> Query<'_> {
        let (name, sku) = self.sku(index);
        let keys: &[Key] = match self.stages[index].get() {
            Stage::Absent => &[],
            Stage::Failed => &Key::ALL,
            _ => rules.keys,
        };
        Query::new(name, keys, sku.filter(|_| !rules.scope.replaces()))
    }

    /// Deals with an error that concerns one SKU, and passes on one that concerns its node.
    fn has_succeeded(
        &self,
        index: usize,
        result: Result<(), StoreError>,
    ) -> Result<bool, StoreError> {
        match result {
            Ok(()) => return Ok(true),
            Err(StoreError::WrongType) => {
                self.tally.borrow_mut().refused += 1;
                self.finish(index, Changes::default());
                tracing::error!(
                    "SKU {:?} was not written: one of its keys is not a hash; delete that key",
                    String::from_utf8_lossy(self.sku(index).0)
                );
            }
            // Behind a proxy, the SKUs of one shard can be unavailable while the others are not.
            Err(error) if error.severity() <= Severity::Unavailable => self.fail(&[index], error),
            Err(error) => return Err(error),
        }
        Ok(false)
    }

    fn record_survey(&self, index: usize, plan: &Plan, stored: &Stored) {
        match (plan.is_empty(), stored.is_empty()) {
            (true, _) => self.finish(index, plan.changes),
            (false, true) => self.stages[index].set(Stage::Absent),
            (false, false) => self.stages[index].set(Stage::Surveyed),
        }
        let tally = &mut *self.tally.borrow_mut();
        tally.forecast += plan.changes;
        tally.counts += plan.counts;
        tally.progress += 1;
    }

    fn finish(&self, index: usize, changes: Changes) {
        self.stages[index].set(Stage::Done);
        let tally = &mut *self.tally.borrow_mut();
        tally.changes += changes;
        tally.progress += 1;
    }

    fn fail(&self, indexes: &[usize], error: StoreError) {
        for stage in indexes.iter().map(|&index| &self.stages[index]) {
            if stage.get() != Stage::Done {
                stage.set(Stage::Failed);
            }
        }
        let worst = &mut *self.error.borrow_mut();
        if Some(error.severity()) > worst.as_ref().map(StoreError::severity) {
            *worst = Some(error);
        }
    }

    /// A SKU's name, and what the file says about it.
    fn sku(&self, index: usize) -> (&[u8], Option<Sku<'a>>) {
        match index.checked_sub(self.catalogue.skus().len()) {
            Some(unlisted) => (&self.unlisted[unlisted], None),
            None => {
                let sku = self.catalogue.sku(index as u32);
                (sku.name().as_bytes(), Some(sku))
            }
        }
    }

    /// Roughly the bytes that reading or writing a SKU moves.
    fn estimated_bytes(&self, index: usize) -> usize {
        let records = self
            .sku(index)
            .1
            .into_iter()
            .flat_map(Sku::records_and_removals);
        let sizes = records.map(|record| 64 + record.json(View::Full).len());
        256 + sizes.sum::<usize>()
    }
}
