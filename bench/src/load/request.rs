//! A request, and what its answer must be to count.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use memchr::memmem;

use super::failure::Failure;

/// The most of a body that is buffered to be searched or shown.
const MAX_BUFFERED_BYTES: usize = 64 << 20;

/// The requests that each user cycles through.
pub type RequestSet = Arc<[Request]>;

pub struct Request {
    pub(super) uri: http::Uri,
    pub(super) http1: Vec<u8>,
    expected: Expected,
}

enum Expected {
    /// The same bytes as the first answer.
    Same(OnceLock<Fingerprint>),
    Containing(String),
}

impl Request {
    /// Its answers must contain `text`, or, without one, match the first of them.
    pub fn new(uri: http::Uri, text: Option<String>) -> Self {
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        let host = uri.authority().map_or("", |host| host.as_str());
        Self {
            http1: format!("GET {target} HTTP/1.1\r\nhost: {host}\r\n\r\n").into_bytes(),
            expected: text.map_or_else(|| Expected::Same(OnceLock::new()), Expected::Containing),
            uri,
        }
    }

    pub(super) fn empty_body(&self) -> Body {
        match self.expected {
            Expected::Same(_) => Body::default(),
            Expected::Containing(_) => Body::buffered(),
        }
    }

    pub fn check(&self, body: &Body) -> Result<(), Failure> {
        match &self.expected {
            Expected::Same(first)
                if *first.get_or_init(|| body.fingerprint) != body.fingerprint =>
            {
                Err(Failure::OtherBody)
            }
            Expected::Containing(text) if memmem::find(body.bytes(), text.as_bytes()).is_none() => {
                Err(Failure::MissingText)
            }
            _ => Ok(()),
        }
    }
}

/// A length and a sum of bytes. The sum ignores order, because SKUs are answered in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    pub length: u64,
    sum: u8,
}

/// A response body. By default only its fingerprint is kept.
#[derive(Default)]
pub struct Body {
    pub fingerprint: Fingerprint,
    buffer: Option<Vec<u8>>,
}

impl Body {
    pub fn buffered() -> Self {
        Self {
            fingerprint: Fingerprint::default(),
            buffer: Some(Vec::new()),
        }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        let Fingerprint { length, sum } = &mut self.fingerprint;
        *length += bytes.len() as u64;
        *sum = bytes.iter().fold(*sum, |sum, byte| sum.wrapping_add(*byte));
        if let Some(buffer) = self
            .buffer
            .as_mut()
            .filter(|buffer| buffer.len() < MAX_BUFFERED_BYTES)
        {
            buffer.extend_from_slice(bytes);
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

/// The status and timing of a complete answer.
#[derive(Debug)]
pub struct ResponseInfo {
    pub status: u16,
    pub first_byte: Instant,
    pub reusable: bool,
}
