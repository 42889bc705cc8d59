//! Sends one node its updates in pipelined batches, and collects the results.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;

use super::connection::{NodeConnection, SendMode};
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

/// The result of one attempt at the backlog, to which the batches of all nodes add.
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
    outcome: &RefCell<Outcome>,
    bar: &ProgressBar,
) {
    let mode = match route {
        Route::Asking(_) => SendMode::Asking,
        _ if indexes.len() >= BULK_SKUS && connection.is_empty().await => SendMode::EmptyNode,
        _ => SendMode::Normal,
    };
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
        .map(async |(batch, updates)| (batch, connection.apply(&updates, mode).await))
        .buffer_unordered(BATCHES_IN_FLIGHT);

    while let Some((batch, results)) = finished.next().await {
        let outcome = &mut *outcome.borrow_mut();
        let mut severity = Severity::OneSku;
        let mut done = 0;
        let results = results.unwrap_or_else(|error| {
            severity = error.severity();
            outcome.requeue(batch, error);
            Vec::new()
        });
        for (&index, result) in batch.iter().zip(results) {
            match result {
                Ok(changes) => outcome.changes += changes,
                Err(WriteError::WrongType) => outcome.refuse(update_at(index)),
                Err(error) => {
                    severity = severity.max(error.severity());
                    outcome.requeue(&[index], error);
                    continue;
                }
            }
            done += 1;
        }
        bar.inc(done);
        has_failed.set(has_failed.get() || done == 0 && severity > Severity::OneSku);
    }
    let backlog = &mut outcome.borrow_mut().backlog;
    backlog.entry(None).or_default().extend(remaining.get());
}

impl Outcome {
    pub fn requeue(&mut self, indexes: &[usize], error: WriteError) {
        let route = match &error {
            WriteError::Redirected(route) => Some(route.clone()),
            _ => None,
        };
        self.backlog.entry(route).or_default().extend(indexes);
        if Some(error.severity()) > self.worst_error.as_ref().map(WriteError::severity) {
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
