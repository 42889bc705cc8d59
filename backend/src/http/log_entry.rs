//! What a request keeps only for its line in the access log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use hyper::{Method, Request, Uri, Version};

/// A `traceparent` takes 55 bytes, and a UUID 36.
const MAX_HEADER_BYTES: usize = 256;

pub struct LogEntry {
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub request_id: Option<String>,
    pub traceparent: Option<String>,
    /// `None` unless Redis was asked.
    pub redis_time: Cell<Option<Duration>>,
}

/// Adds its own lifetime to an entry's time in Redis, even if the request is cancelled.
pub struct RedisTimer<'a>(&'a LogEntry, Instant);

impl LogEntry {
    pub fn new<B>(request: &Request<B>) -> Self {
        let header = |name: &str| {
            let value = request.headers().get(name)?.as_bytes();
            Some(String::from_utf8_lossy(&value[..value.len().min(MAX_HEADER_BYTES)]).into_owned())
        };
        Self {
            method: request.method().clone(),
            uri: request.uri().clone(),
            version: request.version(),
            request_id: header("x-request-id"),
            traceparent: header("traceparent"),
            redis_time: Cell::new(None),
        }
    }

    pub fn time_redis(&self) -> RedisTimer<'_> {
        RedisTimer(self, Instant::now())
    }
}

impl Drop for RedisTimer<'_> {
    fn drop(&mut self) {
        let Self(entry, began) = self;
        let before = entry.redis_time.get().unwrap_or_default();
        entry.redis_time.set(Some(before + began.elapsed()));
    }
}
