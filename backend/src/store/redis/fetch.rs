//! One request's reads: cut into bounded batches, sent to all their nodes at once, and retried
//! after redirects and lost connections until the timeout.
//!
//! A batch becomes one chunk. It takes one *round* of reads, or two if it starts with a sample.

use std::future::poll_fn;
use std::mem::take;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::queue::Priority;
use super::request::{PendingRequest, Retry, Stage};
use super::router::Router;
use super::wide_skus::WIDE_BYTES;
use crate::query::{Query, SkuIndex};
use crate::requester::{RequestId, Requester};
use crate::store::batch::batch_bytes;
use crate::store::error::StoreError;

/// The estimates for a request's first batch.
const INITIAL_SKU_BYTES: usize = 2 << 10;
const INITIAL_RECORD_BYTES: usize = 128;
const MAX_FIRST_BATCH_SKUS: usize = 128;
const MAX_BATCH_SKUS: usize = 512;
/// An invalidated entry and a redirect or two are routine. After that, the nodes need time to agree.
const IMMEDIATE_RETRIES: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(5);

pub struct Fetch {
    request: Rc<PendingRequest>,
    /// The first SKU that has not been in a round.
    next_sku: SkuIndex,
    /// The estimate from which rounds are sized. It comes from this request alone.
    bytes_per_sku: usize,
    /// How many SKUs were deferred before this batch. Its sample says nothing of those.
    earlier_deferred: usize,
}

impl Fetch {
    pub fn new(query: Query, id: RequestId, requester: &Rc<Requester>) -> Self {
        let bytes_per_sku = match query.locations().len() {
            0 => INITIAL_SKU_BYTES,
            locations => locations * INITIAL_RECORD_BYTES,
        };
        Self {
            bytes_per_sku,
            request: PendingRequest::new(id, query, requester),
            next_sku: 0,
            earlier_deferred: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        let buffer = self.request.buffer();
        self.next_sku == self.request.query.sku_count()
            && buffer.deferred.is_empty()
            && buffer.is_idle()
    }

    /// The next comma-prefixed records to arrive.
    pub async fn next_records(&mut self, router: &Rc<Router>) -> Result<Vec<u8>, StoreError> {
        if self.request.buffer().is_idle() {
            self.send_batch(router)?;
        } else if !self.request.buffer().is_waiting() {
            // The time that the client took over the last chunk does not count toward the timeout.
            self.request.round_started_at.set(Instant::now());
        }
        loop {
            self.wait_for_round(router).await?;
            if !self.send_rest_of_batch(router)? {
                return Ok(self.take_records());
            }
        }
    }

    fn send_batch(&mut self, router: &Rc<Router>) -> Result<(), StoreError> {
        let query = &self.request.query;
        let size = self.skus_in(batch_bytes()).max(1);
        // Named locations bound the size of a reply, and after wide SKUs the batch is small already.
        let is_bounded = query.is_filtered() || self.bytes_per_sku >= WIDE_BYTES;
        let estimate = is_bounded.then_some(self.bytes_per_sku);
        let deferred = self.take_deferred(0, size.min(MAX_BATCH_SKUS));
        self.earlier_deferred = self.request.buffer().deferred.len();
        if !deferred.is_empty() {
            return self.send_round(router, deferred.into_iter(), estimate, Priority::New);
        }
        let size = match self.next_sku {
            0 => size.min(MAX_FIRST_BATCH_SKUS),
            _ => size.min(MAX_BATCH_SKUS),
        };
        let skus = self.next_sku..query.sku_count().min(self.next_sku + size as SkuIndex);
        self.next_sku = skus.end;
        self.send_round(router, skus, estimate, Priority::New)
    }

    /// After a sample, sends as many of the deferred SKUs as fit into the chunk, if any do.
    fn send_rest_of_batch(&mut self, router: &Rc<Router>) -> Result<bool, StoreError> {
        let buffer = self.request.buffer();
        let was_sample = self.request.allowance.bytes_per_sku().is_none();
        if !was_sample || buffer.deferred.is_empty() || buffer.is_waiting() {
            return Ok(false);
        }
        let Some(mean) = buffer.mean_reply_bytes() else {
            return Ok(false);
        };
        let room = batch_bytes().saturating_sub(buffer.arrived_bytes());
        drop(buffer);
        self.bytes_per_sku = mean;
        let rest = self.take_deferred(self.earlier_deferred, self.skus_in(room));
        if rest.is_empty() {
            return Ok(false);
        }
        self.send_round(router, rest.into_iter(), Some(mean), Priority::Resumed)?;
        Ok(true)
    }

    fn send_round(
        &self,
        router: &Rc<Router>,
        skus: impl ExactSizeIterator<Item = SkuIndex>,
        bytes_per_sku: Option<usize>,
        priority: Priority,
    ) -> Result<(), StoreError> {
        let request = &self.request;
        tracing::debug!(request = request.id, skus = skus.len(), "starting a round");
        request.round_started_at.set(Instant::now());
        (request.allowance).begin_round(skus.len(), bytes_per_sku);
        request.buffer().begin_round();
        let shards = router.shards();
        for sku in skus {
            let shard = shards.of(request.query.sku(sku));
            match shard.and_then(|shard| shard.choose_reader().handler_or_redial()) {
                Some(mut pipeline) => pipeline.read(request, sku, priority)?,
                None => request.buffer().retries.push((sku, Retry::Reroute)),
            }
        }
        router.enforce_deadlines(request);
        Ok(())
    }

    /// Ends when every read has arrived or been deferred, or some have and the rest are overdue.
    async fn wait_for_round(&self, router: &Rc<Router>) -> Result<(), StoreError> {
        for attempt in 0.. {
            let result = poll_fn(|context| self.request.buffer().poll_batch(context)).await;
            if result == Err(StoreError::Timeout) {
                router.deployment.request_topology_refresh();
            }
            result?;
            if self.request.buffer().is_waiting() || self.request.buffer().retries.is_empty() {
                break;
            }
            if attempt >= IMMEDIATE_RETRIES {
                Box::pin(tokio::time::sleep(RETRY_DELAY)).await;
            }
            self.send_retries(router)?;
        }
        Ok(())
    }

    #[cold]
    fn send_retries(&self, router: &Rc<Router>) -> Result<(), StoreError> {
        let request = &self.request;
        let retries = take(&mut request.buffer().retries);
        let started_at = request.round_started_at.get();
        let has_timed_out = started_at.elapsed() >= router.deployment.timeout;
        tracing::debug!(request = request.id, skus = retries.len(), "retrying");
        let allowance = &request.allowance;
        allowance.begin_round(retries.len(), allowance.bytes_per_sku());
        let shards = router.shards();
        for (sku, retry) in retries {
            let shard = shards.of(request.query.sku(sku));
            let connection = match &retry {
                Retry::Reroute => shard.map(|shard| shard.choose_reader().clone()),
                Retry::Primary => shard.map(|shard| shard.primary().clone()),
                Retry::Moved(node) | Retry::Ask(node) => Some(router.connect(node)),
            };
            let Some(connection) = connection else {
                router.deployment.request_topology_refresh();
                return Err(StoreError::Unavailable);
            };
            match connection.handler_or_redial() {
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
        router.enforce_deadlines(request);
        Ok(())
    }

    /// How many SKUs, with their commands, are estimated to fit.
    fn skus_in(&self, bytes: usize) -> usize {
        let locations = self.request.query.locations();
        let command_bytes: usize = locations.map(|location| location.len() + 8).sum();
        bytes / (self.bytes_per_sku + command_bytes).max(1)
    }

    fn take_deferred(&self, start: usize, count: usize) -> Vec<SkuIndex> {
        let deferred = &mut self.request.buffer().deferred;
        let end = deferred.len().min(start + count);
        deferred.drain(start..end).collect()
    }

    fn take_records(&mut self) -> Vec<u8> {
        let (bytes, skus) = self.request.buffer().take_records(&self.request.query);
        if let Some(mean) = bytes.len().checked_div(skus) {
            // One narrow SKU among wide ones must not make the next batch large.
            self.bytes_per_sku = match self.bytes_per_sku {
                wide @ WIDE_BYTES.. => mean.max(wide / 2),
                _ => mean,
            };
        }
        if !bytes.is_empty() {
            self.request.stage.set(Stage::Responding);
        }
        bytes
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.request.abandon();
    }
}
