//! Where records come from, and how they become the pieces of a JSON array.

mod embedded;
pub mod redis;

use std::rc::Rc;
use std::sync::Arc;

use inventory::Catalogue;

use crate::budget;
use crate::query::Query;

/// A worker's way to the records.
pub enum Store {
    Embedded(Arc<Catalogue>),
    Redis(Rc<redis::Router>),
}

/// Why there is no answer. The text goes to clients, so it names no node; the log does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the store is unavailable")]
    Unavailable,
    #[error("the store did not answer in time")]
    Timeout,
    #[error("the store has too many commands waiting")]
    Overloaded,
    #[error("the server's buffers are full")]
    NoRoom,
    #[error("the store holds something other than a hash of JSON objects for SKU {0:?}")]
    BadData(String),
    #[error("the store refused to read SKU {0:?}")]
    Refused(String),
}

/// An answer that is fetched one bounded piece at a time, and only when asked.
pub struct Answer {
    source: Source,
    is_open: bool,
}

enum Source {
    Embedded(embedded::Fetch),
    Redis(redis::Fetch),
}

/// Never empty. An answer's pieces join into one JSON array.
pub struct Piece {
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

impl Store {
    pub fn has_answered(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Redis(router) => router.deployment.has_answered(),
        }
    }

    pub fn answer(&self, query: Query) -> Answer {
        let source = match self {
            Self::Embedded(store) => Source::Embedded(embedded::Fetch::new(store.clone(), query)),
            Self::Redis(router) => Source::Redis(redis::Fetch::new(router.clone(), query)),
        };
        Answer {
            source,
            is_open: false,
        }
    }
}

impl Answer {
    pub async fn next(&mut self) -> Result<Piece, Fault> {
        loop {
            // Sources put a comma before every record, so framing is a matter of two bytes.
            let (mut bytes, is_last) = match &mut self.source {
                Source::Embedded(fetch) => (fetch.next(), fetch.is_done()),
                Source::Redis(fetch) => (fetch.next().await?, fetch.is_done()),
            };
            if !budget::has_room_for(bytes.len()) {
                return Err(Fault::NoRoom);
            }
            match bytes.first_mut() {
                None if !is_last => continue,
                _ if self.is_open => {}
                Some(comma) => *comma = b'[',
                None => bytes.push(b'['),
            }
            self.is_open = true;
            if is_last {
                bytes.push(b']');
            }
            return Ok(Piece { bytes, is_last });
        }
    }
}
