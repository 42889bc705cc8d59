//! The answer to a query: a JSON array that is fetched from either store one chunk at a time.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use inventory::Catalogue;

use super::error::StoreError;
use super::{batch, embedded, redis};
use crate::query::Query;
use crate::requester::{RequestId, Requester};

/// A worker's handle to the store.
pub enum Store {
    Embedded(Current<Arc<Catalogue>>),
    Redis(Current<Rc<redis::Router>>),
}

/// An answer takes its contents afresh for each chunk, so a slow reader keeps nothing alive that a
/// reload has replaced.
type Current<T> = Rc<RefCell<T>>;

/// Each chunk is bounded, and is fetched only when it is asked for.
pub struct Answer {
    source: Source,
    has_started: bool,
}

enum Source {
    Embedded(embedded::Fetch, Current<Arc<Catalogue>>),
    Redis(redis::Fetch, Current<Rc<redis::Router>>),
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
    pub fn embedded(catalogue: Arc<Catalogue>) -> Self {
        Self::Embedded(Rc::new(RefCell::new(catalogue)))
    }

    pub fn redis(router: Rc<redis::Router>) -> Self {
        Self::Redis(Rc::new(RefCell::new(router)))
    }

    pub async fn wait_until_connected(&self) {
        if let Self::Redis(router) = self {
            let router = router.borrow().clone();
            router.wait_until_connected().await;
        }
    }

    /// Unfinished answers go on from `new`, if it is of the same kind.
    pub fn replace(&mut self, new: Self) {
        match (&*self, &new) {
            (Self::Embedded(old), Self::Embedded(new)) => old.swap(new),
            (Self::Redis(old), Self::Redis(new)) => old.swap(new),
            _ => *self = new,
        }
    }

    pub fn has_answered(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(router) => router.borrow().deployment.has_answered(),
        }
    }

    pub fn is_responding(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(router) => router.borrow().deployment.is_responding(),
        }
    }

    pub fn answer(&self, query: Query, id: RequestId, requester: &Rc<Requester>) -> Answer {
        let source = match self {
            Self::Embedded(catalogue) => {
                Source::Embedded(embedded::Fetch::new(query), catalogue.clone())
            }
            Self::Redis(router) => {
                Source::Redis(redis::Fetch::new(query, id, requester), router.clone())
            }
        };
        Answer {
            source,
            has_started: false,
        }
    }
}

impl Answer {
    pub fn is_from_redis(&self) -> bool {
        matches!(self.source, Source::Redis(..))
    }

    pub async fn next_chunk(&mut self) -> Result<Chunk, StoreError> {
        loop {
            // Records are comma-prefixed: the first comma becomes `[`, and `]` follows the last.
            let (mut bytes, is_last) = match &mut self.source {
                Source::Embedded(fetch, catalogue) => {
                    (fetch.next_records(&catalogue.borrow()), fetch.is_done())
                }
                Source::Redis(fetch, router) => {
                    let router = router.borrow().clone();
                    (fetch.next_records(&router).await?, fetch.is_done())
                }
            };
            if !batch::allows_chunk(bytes.len()) {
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
