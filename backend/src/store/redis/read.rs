//! One SKU of one request, on its way to a node and back.

use std::rc::Rc;

use everyhop_redis::Address;
use inventory::format::View;

use super::request::{PendingRequest, Retry};
use crate::query::SkuIndex;
use crate::store::error::StoreError;

pub struct Read {
    pub request: Rc<PendingRequest>,
    pub sku: SkuIndex,
    pub mode: ReadMode,
    pub width: Width,
    /// Whether it was sent though its size was unknown.
    pub is_sample: bool,
    /// The bytes that it is expected to bring, once it is in flight.
    pub cost: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadMode {
    /// Through the cache, if there is one.
    Cached,
    /// It has requested a fill, whose records serve it even if they cannot be kept.
    Filling,
    Direct,
    /// Direct, after `ASKING`.
    Asking,
}

/// Which of a connection's two queues a read takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Narrow,
    Wide,
}

impl Read {
    pub fn key(&self) -> (&[u8], View) {
        (self.request.query.sku(self.sku), self.request.query.view())
    }

    pub fn retry(&self, retry: Retry) {
        self.request.buffer().push_retry(self.sku, retry);
    }

    pub fn defer(&self) {
        self.request.buffer().push_deferred(self.sku);
    }

    pub fn fail(&self, error: StoreError) {
        self.request.buffer().push_error(error);
    }

    /// Logs one step of the read at the debug level.
    #[inline]
    pub fn log(&self, node: &Address, step: &str) {
        tracing::debug!(
            request = self.request.id,
            sku = &*String::from_utf8_lossy(self.key().0),
            %node,
            "{step}"
        );
    }
}
