//! The answer to a query: a JSON array that is fetched from either store one chunk at a time.

use std::rc::Rc;
use std::sync::Arc;

use inventory::Catalogue;

use super::error::StoreError;
use super::{embedded, redis};
use crate::budget;
use crate::query::Query;
use crate::request_id::RequestId;

/// A worker's handle to the store.
pub enum Store {
    Embedded(Arc<Catalogue>),
    Redis(Rc<redis::Router>),
}

/// Each chunk is bounded, and is fetched only when it is asked for.
pub struct Answer {
    source: Source,
    has_started: bool,
}

enum Source {
    Embedded(embedded::Fetch),
    Redis(redis::Fetch),
}

/// Never empty. An answer's chunks join into one JSON array.
pub struct Chunk {
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

impl Chunk {
    /// Whether it is a whole answer, with no record.
    pub fn is_empty_array(&self) -> bool {
        self.bytes == b"[]"
    }
}

impl Store {
    pub fn has_answered(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(router) => router.deployment.has_answered(),
        }
    }

    pub fn is_responding(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(router) => router.deployment.is_responding(),
        }
    }

    pub fn answer(&self, query: Query, id: RequestId) -> Answer {
        let source = match self {
            Self::Embedded(store) => Source::Embedded(embedded::Fetch::new(store.clone(), query)),
            Self::Redis(router) => Source::Redis(redis::Fetch::new(router.clone(), query, id)),
        };
        Answer {
            source,
            has_started: false,
        }
    }
}

impl Answer {
    pub async fn next_chunk(&mut self) -> Result<Chunk, StoreError> {
        loop {
            // Records are comma-prefixed: the first comma becomes `[`, and `]` follows the last.
            let (mut bytes, is_last) = match &mut self.source {
                Source::Embedded(fetch) => (fetch.next_records(), fetch.is_done()),
                Source::Redis(fetch) => (fetch.next_records().await?, fetch.is_done()),
            };
            if !budget::allows_chunk(bytes.len()) {
                return Err(StoreError::BuffersFull);
            }
            match bytes.first_mut() {
                None if !is_last => continue,
                _ if self.has_started => {}
                Some(comma) => *comma = b'[',
                None => bytes.push(b'['),
            }
            self.has_started = true;
            if is_last {
                bytes.push(b']');
            }
            return Ok(Chunk { bytes, is_last });
        }
    }
}
