//! One request's reads: cut into bounded batches, sent to all their nodes at once, and followed
//! through redirects and lost connections until the timeout.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::request::{Lookup, Retry};
use super::router::Router;
use crate::budget;
use crate::query::{Query, SkuIndex};
use crate::store::Fault;

/// The first batch rests on a guess at the size of its SKUs, and later ones on what it found.
const FIRST_BATCH_SKUS: usize = 128;
const BATCH_SKUS: usize = 512;
/// A node with this many of a worker's commands unanswered is given no new requests.
const MAX_BACKLOG: usize = 1 << 17;
const RETRY_PAUSE: Duration = Duration::from_millis(5);

pub struct Fetch {
    router: Rc<Router>,
    lookup: Rc<Lookup>,
    /// The first SKU that has not been asked for.
    next: SkuIndex,
    /// SKUs that did not fit their batch.
    deferred: Vec<SkuIndex>,
    sku_bytes: usize,
}

impl Fetch {
    pub fn new(router: Rc<Router>, query: Query) -> Self {
        let sku_bytes = router.sku_bytes(&query).get();
        Self {
            router,
            lookup: Lookup::new(query, Instant::now()),
            next: 0,
            deferred: Vec::new(),
            sku_bytes,
        }
    }

    pub fn is_done(&self) -> bool {
        self.next == self.lookup.query.sku_count()
            && self.deferred.is_empty()
            && self.lookup.is_idle()
    }

    /// The next records to land, each behind a comma.
    pub async fn next(&mut self) -> Result<Vec<u8>, Fault> {
        let is_first = self.next == 0;
        if self.lookup.is_idle() {
            self.send_batch()?;
        } else if !self.lookup.is_expecting() {
            // The time that the client took over the last piece is not the store's.
            self.lookup.begin(Instant::now(), 0);
        }
        for round in 0.. {
            poll_fn(|context| self.lookup.poll_landed(context)).await?;
            if self.lookup.is_expecting() {
                break;
            }
            let retries = self.lookup.take_retries();
            if retries.is_empty() {
                break;
            }
            // A miss and a redirect or two are routine. Past that, the nodes need time to agree.
            if round > 2 {
                Box::pin(tokio::time::sleep(RETRY_PAUSE)).await;
            }
            self.send_again(retries)?;
        }
        let (is_cached, bytes) = (self.lookup.is_mostly_cached(), self.take_records());
        // Gathering would slow each round trip of an answer that comes in pieces.
        if is_cached && is_first && self.is_done() {
            service::pace::count_cached(bytes.len());
        }
        Ok(bytes)
    }

    fn send_batch(&mut self) -> Result<(), Fault> {
        let (lookup, query, now) = (&self.lookup, &self.lookup.query, Instant::now());
        let is_first = self.next == 0;
        let command_bytes: usize = query.locations().map(|location| location.len() + 8).sum();
        let fitting = budget::batch_bytes() / (self.sku_bytes + command_bytes).max(1);
        let size = fitting.clamp(
            1,
            if is_first {
                FIRST_BATCH_SKUS
            } else {
                BATCH_SKUS
            },
        );
        let deferred = self.deferred.len().min(size);
        let fresh = self.next
            ..query
                .sku_count()
                .min(self.next + (size - deferred) as SkuIndex);
        self.next = fresh.end;
        lookup.begin(
            now,
            (deferred + fresh.len()) * (self.sku_bytes + self.sku_bytes / 8),
        );

        let routes = self.router.routes();
        for sku in self.deferred.drain(..deferred).chain(fresh) {
            match routes
                .of(query.sku(sku))
                .and_then(|route| route.reader().session())
            {
                Some(session) if is_first && session.backlog() >= MAX_BACKLOG => {
                    return Err(Fault::Overloaded);
                }
                Some(mut session) => session.read(lookup, sku),
                None => postpone(lookup, sku, Retry::Anywhere),
            }
        }
        self.router.watch(lookup);
        Ok(())
    }

    #[cold]
    fn send_again(&self, retries: Vec<(SkuIndex, Retry)>) -> Result<(), Fault> {
        let (lookup, began) = (&self.lookup, self.lookup.began());
        let is_late = began.elapsed() >= self.router.deployment.timeout;
        let routes = self.router.routes();
        for (sku, retry) in retries {
            let route = routes.of(lookup.query.sku(sku));
            let link = match &retry {
                Retry::Anywhere => route.map(|route| route.reader().clone()),
                Retry::Primary => route.map(|route| route.primary().clone()),
                Retry::Moved(address) | Retry::Ask(address) => Some(self.router.link(address)),
            };
            let Some(link) = link else {
                self.router.deployment.doubt_topology();
                return Err(Fault::Unavailable);
            };
            let Some(mut session) = link.session() else {
                let (fault, is_final) = link.outage(began);
                if is_final || is_late {
                    return Err(fault);
                }
                // The slot map may name a better node by the next round.
                postpone(
                    lookup,
                    sku,
                    if let Retry::Moved(_) = retry {
                        Retry::Anywhere
                    } else {
                        retry
                    },
                );
                continue;
            };
            if is_late {
                return Err(Fault::Unavailable);
            }
            session.read_directly(lookup, sku, matches!(retry, Retry::Ask(_)));
        }
        self.router.watch(lookup);
        Ok(())
    }

    fn take_records(&mut self) -> Vec<u8> {
        self.deferred.append(&mut self.lookup.take_deferred());
        let (bytes, skus) = self.lookup.take_records();
        if let Some(sku_bytes) = bytes.len().checked_div(skus) {
            self.sku_bytes = sku_bytes;
            let recent = self.router.sku_bytes(&self.lookup.query);
            recent.set((recent.get() * 3 + sku_bytes) / 4);
        }
        bytes
    }
}

fn postpone(lookup: &Lookup, sku: SkuIndex, retry: Retry) {
    lookup.expect();
    lookup.retry(sku, retry);
}
