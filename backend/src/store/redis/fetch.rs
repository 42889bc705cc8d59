//! One request's reads: cut into bounded batches, sent to all their nodes at once, and retried
//! after redirects and lost connections until the timeout.

use std::future::poll_fn;
use std::mem::take;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::request::{PendingRequest, Retry};
use super::router::Router;
use crate::budget;
use crate::query::{Query, SkuIndex};
use crate::request_id::RequestId;
use crate::store::error::StoreError;

/// The first batch is smaller, since the size of its SKUs is estimated from other requests.
const MAX_FIRST_BATCH_SKUS: usize = 128;
const MAX_BATCH_SKUS: usize = 512;
/// A node with this many of a worker's commands unanswered is given no new requests.
const MAX_BACKLOG: usize = 1 << 17;
/// An invalidated entry and a redirect or two are routine. After that, the nodes need time to agree.
const IMMEDIATE_RETRIES: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(5);

pub struct Fetch {
    router: Rc<Router>,
    request: Rc<PendingRequest>,
    /// The first SKU that has not been in a batch.
    next_sku: SkuIndex,
    /// The estimate from which batches are sized.
    bytes_per_sku: usize,
}

impl Fetch {
    pub fn new(router: Rc<Router>, query: Query, id: RequestId) -> Self {
        Self {
            bytes_per_sku: router.bytes_per_sku(&query).get(),
            router,
            request: PendingRequest::new(id, query),
            next_sku: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        let buffer = self.request.buffer();
        self.next_sku == self.request.query.sku_count()
            && buffer.deferred.is_empty()
            && buffer.is_idle()
    }

    /// The next comma-prefixed records to arrive.
    pub async fn next_records(&mut self) -> Result<Vec<u8>, StoreError> {
        if self.request.buffer().is_idle() {
            self.send_batch()?;
        } else if !self.request.buffer().is_waiting() {
            // The time that the client took over the last chunk does not count toward the timeout.
            self.request.batch_started_at.set(Instant::now());
        }
        for attempt in 0.. {
            let result = poll_fn(|context| self.request.buffer().poll_batch(context)).await;
            if result == Err(StoreError::Timeout) {
                self.router.deployment.request_topology_refresh();
            }
            result?;
            if self.request.buffer().is_waiting() {
                // The rest of the batch is overdue, so what has arrived goes ahead of it.
                break;
            }
            let retries = take(&mut self.request.buffer().retries);
            if retries.is_empty() {
                break;
            }
            if attempt >= IMMEDIATE_RETRIES {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            self.send_retries(retries)?;
        }
        Ok(self.take_records())
    }

    fn send_batch(&mut self) -> Result<(), StoreError> {
        let request = &self.request;
        let query = &request.query;
        let is_first = self.next_sku == 0;
        let size = self.batch_size();
        let mut deferred = take(&mut request.buffer().deferred);
        request.buffer().deferred = deferred.split_off(size.min(deferred.len()));
        let end = self.next_sku + (size - deferred.len()) as SkuIndex;
        let new_skus = self.next_sku..end.min(query.sku_count());
        self.next_sku = new_skus.end;
        let skus = deferred.len() + new_skus.len();
        request.batch_started_at.set(Instant::now());
        request.buffer().estimate = skus * (self.bytes_per_sku + self.bytes_per_sku / 8);
        tracing::debug!(request = request.id, skus, "starting a batch");

        let shards = self.router.shards();
        for sku in deferred.into_iter().chain(new_skus) {
            let shard = shards.of(query.sku(sku));
            match shard.and_then(|shard| shard.choose_reader().schedule_flush()) {
                Some(pipeline) if is_first && pipeline.backlog() >= MAX_BACKLOG => {
                    return Err(StoreError::Overloaded);
                }
                Some(mut pipeline) => pipeline.read(request, sku),
                None => request.buffer().retries.push((sku, Retry::Reroute)),
            }
        }
        self.router.enforce_deadlines(request);
        Ok(())
    }

    /// How many SKUs, with their commands, are estimated to fill a batch.
    fn batch_size(&self) -> usize {
        let locations = self.request.query.locations();
        let command_bytes: usize = locations.map(|location| location.len() + 8).sum();
        let fitting = budget::batch_bytes() / (self.bytes_per_sku + command_bytes).max(1);
        match self.next_sku {
            0 => fitting.clamp(1, MAX_FIRST_BATCH_SKUS),
            _ => fitting.clamp(1, MAX_BATCH_SKUS),
        }
    }

    #[cold]
    fn send_retries(&self, retries: Vec<(SkuIndex, Retry)>) -> Result<(), StoreError> {
        let request = &self.request;
        let started_at = request.batch_started_at.get();
        let has_timed_out = started_at.elapsed() >= self.router.deployment.timeout;
        tracing::debug!(request = request.id, skus = retries.len(), "retrying");
        let shards = self.router.shards();
        for (sku, retry) in retries {
            let shard = shards.of(request.query.sku(sku));
            let connection = match &retry {
                Retry::Reroute => shard.map(|shard| shard.choose_reader().clone()),
                Retry::Primary => shard.map(|shard| shard.primary().clone()),
                Retry::Moved(node) | Retry::Ask(node) => Some(self.router.connect(node)),
            };
            let Some(connection) = connection else {
                self.router.deployment.request_topology_refresh();
                return Err(StoreError::Unavailable);
            };
            match connection.schedule_flush() {
                Some(_) if has_timed_out => return Err(StoreError::Unavailable),
                Some(mut pipeline) => pipeline.retry(request, sku, &retry),
                None if has_timed_out || connection.should_fail_fast(started_at) => {
                    return Err(connection.outage_error());
                }
                // The slot map may name a better node by the next attempt.
                None if matches!(retry, Retry::Moved(_)) => {
                    request.buffer().retries.push((sku, Retry::Reroute))
                }
                None => request.buffer().retries.push((sku, retry)),
            }
        }
        self.router.enforce_deadlines(request);
        Ok(())
    }

    fn take_records(&mut self) -> Vec<u8> {
        let (bytes, skus) = self.request.buffer().take_records(&self.request.query);
        if let Some(bytes_per_sku) = bytes.len().checked_div(skus) {
            self.bytes_per_sku = bytes_per_sku;
            let average = self.router.bytes_per_sku(&self.request.query);
            average.update(|average| (average * 3 + bytes_per_sku) / 4);
        }
        bytes
    }
}
