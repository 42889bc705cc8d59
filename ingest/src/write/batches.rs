//! One node's share of a load: cut into batches, kept in flight, and accounted for.

use std::cell::Cell;
use std::collections::HashMap;

use everyhop_redis::Address;
use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;

use super::connection::{Approach, Link};
use super::error::Setback;
use super::plan::{Changes, Goal};

/// Roughly the bytes of one batch: small enough that other clients of Redis hardly wait for it.
const BATCH_WEIGHT: usize = 64 << 10;
/// Batches in flight to each node, so that neither end waits for the other or for the network.
const BATCHES_IN_FLIGHT: usize = 16;
/// With fewer SKUs, asking whether a node is empty saves less than it costs.
const BULK_SKUS: usize = 1_000;

/// The numbers of the goals that are still open, by the node to which they were redirected.
pub type Backlog = HashMap<Option<(Address, bool)>, Vec<usize>>;

/// What one node made of its share of the goals.
#[derive(Default)]
pub struct Progress {
    pub changes: Changes,
    pub refused: u64,
    pub backlog: Backlog,
    pub setback: Option<Setback>,
}

/// Sends one node its goals in batches, until they are done or the node fails.
pub async fn work_through<'a>(
    link: Link,
    asking: bool,
    numbers: Vec<usize>,
    goal: &impl Fn(usize) -> Goal<'a>,
    bar: &ProgressBar,
) -> Progress {
    let was_empty = !asking && numbers.len() >= BULK_SKUS && link.is_empty().await;
    let approach = Approach { asking, was_empty };
    let mut progress = Progress::default();
    let (unsent, has_failed) = (Cell::new(&numbers[..]), Cell::new(false));

    let batches = std::iter::from_fn(|| {
        let mut weight = 0;
        let goals: Vec<Goal> = (unsent.get().iter().map(|&number| goal(number)))
            .take_while(|goal| {
                let fits = weight < BATCH_WEIGHT && !has_failed.get();
                weight += goal.weight();
                fits
            })
            .collect();
        let (batch, rest) = unsent.get().split_at(goals.len());
        unsent.set(rest);
        (!batch.is_empty()).then_some((batch, goals))
    });
    let mut settled = stream::iter(batches)
        .map(async |(batch, goals)| (batch, link.settle(&goals, approach).await))
        .buffer_unordered(BATCHES_IN_FLIGHT);

    while let Some((batch, outcomes)) = settled.next().await {
        let outcomes = outcomes.unwrap_or_else(|setback| {
            progress.defer(batch, setback);
            Vec::new()
        });
        let mut done = 0;
        for (&number, outcome) in batch.iter().zip(outcomes) {
            match outcome {
                Ok(changes) => progress.changes += changes,
                Err(Setback::WrongType) => progress.refuse(goal(number)),
                Err(setback) => {
                    progress.defer(&[number], setback);
                    continue;
                }
            }
            done += 1;
        }
        bar.inc(done);
        if done == 0 && progress.setback.as_ref().is_some_and(|s| s.gravity() > 0) {
            has_failed.set(true);
        }
    }
    progress
        .backlog
        .entry(None)
        .or_default()
        .extend(unsent.get());
    progress
}

impl Progress {
    pub fn defer(&mut self, numbers: &[usize], setback: Setback) {
        let route = match &setback {
            Setback::Redirected { to, asking } => Some((to.clone(), *asking)),
            _ => None,
        };
        self.backlog.entry(route).or_default().extend(numbers);
        self.note(setback);
    }

    fn note(&mut self, setback: Setback) {
        if (self.setback.as_ref()).is_none_or(|worst| setback.gravity() > worst.gravity()) {
            self.setback = Some(setback);
        }
    }

    fn refuse(&mut self, goal: Goal) {
        self.refused += 1;
        tracing::error!(
            "SKU {:?} was not written: one of its keys is not a hash; delete that key",
            String::from_utf8_lossy(goal.name)
        );
    }

    pub fn merge(&mut self, other: Self) {
        self.changes += other.changes;
        self.refused += other.refused;
        for (route, numbers) in other.backlog {
            self.backlog.entry(route).or_default().extend(numbers);
        }
        if let Some(setback) = other.setback {
            self.note(setback);
        }
    }
}
