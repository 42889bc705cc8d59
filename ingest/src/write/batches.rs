//! Sends one node its updates in pipelined batches, and collects the results.

use std::cell::Cell;
use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;

use super::connection::{BatchOptions, NodeConnection};
use super::error::{Route, Severity, WriteError};
use super::plan::{Changes, Update};

/// Small enough that other clients of Redis hardly wait for a batch.
const BATCH_BYTES: usize = 64 << 10;
/// For each node, so that neither end waits for the other or for the network.
const BATCHES_IN_FLIGHT: usize = 16;
/// With fewer SKUs, asking whether a node is empty saves less than it costs.
const BULK_SKUS: usize = 1_000;

/// The indexes of the updates that are not yet applied. Those under `None` go by the slot map, and
/// the others were redirected.
pub type Backlog = HashMap<Option<Route>, Vec<usize>>;

/// The result of one attempt at some updates.
#[derive(Default)]
pub struct Outcome {
    pub changes: Changes,
    pub refused: u64,
    pub backlog: Backlog,
    pub worst_error: Option<WriteError>,
}

/// Stops when all of `indexes` are sent, or the node fails.
pub async fn write_batches<'a>(
    connection: NodeConnection,
    route: Route,
    indexes: Vec<usize>,
    update_at: &impl Fn(usize) -> Update<'a>,
    bar: &ProgressBar,
) -> Outcome {
    let options = BatchOptions {
        is_asking: route.is_asking,
        was_empty: !route.is_asking && indexes.len() >= BULK_SKUS && connection.is_empty().await,
    };
    let mut outcome = Outcome::default();
    let remaining = Cell::new(&indexes[..]);
    let has_failed = Cell::new(false);

    let batches = std::iter::from_fn(|| {
        let mut bytes = 0;
        let updates: Vec<Update> = (remaining.get().iter().map(|&index| update_at(index)))
            .take_while(|update| {
                let fits = bytes < BATCH_BYTES && !has_failed.get();
                bytes += update.estimated_bytes();
                fits
            })
            .collect();
        let (batch, rest) = remaining.get().split_at(updates.len());
        remaining.set(rest);
        (!batch.is_empty()).then_some((batch, updates))
    });
    let mut finished = stream::iter(batches)
        .map(async |(batch, updates)| (batch, connection.apply(&updates, options).await))
        .buffer_unordered(BATCHES_IN_FLIGHT);

    while let Some((batch, results)) = finished.next().await {
        let results = results.unwrap_or_else(|error| {
            outcome.requeue(batch, error);
            Vec::new()
        });
        let mut done = 0;
        for (&index, result) in batch.iter().zip(results) {
            match result {
                Ok(changes) => outcome.changes += changes,
                Err(WriteError::WrongType) => outcome.refuse(update_at(index)),
                Err(error) => {
                    outcome.requeue(&[index], error);
                    continue;
                }
            }
            done += 1;
        }
        bar.inc(done);
        if done == 0 && outcome.severity() > Some(Severity::OneSku) {
            has_failed.set(true);
        }
    }
    let by_slot_map = outcome.backlog.entry(None).or_default();
    by_slot_map.extend(remaining.get());
    outcome
}

impl Outcome {
    pub fn requeue(&mut self, indexes: &[usize], error: WriteError) {
        let route = match &error {
            WriteError::Redirected(route) => Some(route.clone()),
            _ => None,
        };
        self.backlog.entry(route).or_default().extend(indexes);
        self.record_error(error);
    }

    pub fn merge(&mut self, other: Self) {
        self.changes += other.changes;
        self.refused += other.refused;
        for (route, indexes) in other.backlog {
            self.backlog.entry(route).or_default().extend(indexes);
        }
        if let Some(error) = other.worst_error {
            self.record_error(error);
        }
    }

    fn severity(&self) -> Option<Severity> {
        self.worst_error.as_ref().map(WriteError::severity)
    }

    fn record_error(&mut self, error: WriteError) {
        if Some(error.severity()) > self.severity() {
            self.worst_error = Some(error);
        }
    }

    fn refuse(&mut self, update: Update) {
        self.refused += 1;
        tracing::error!(
            "SKU {:?} was not written: one of its keys is not a hash; delete that key",
            String::from_utf8_lossy(update.name)
        );
    }
}
