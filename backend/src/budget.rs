//! What the process has in flight: the number of requests, and the memory that they hold.
//!
//! Nothing waits on the budget, so a slow reader delays no one. As it fills, answers are fetched in
//! smaller batches. Once it is exhausted, new requests are refused.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const MAX_BATCH_BYTES: usize = 256 << 10;
const MIN_BATCH_BYTES: usize = 8 << 10;
const SMALL_CHUNK_BYTES: usize = 8 * MIN_BATCH_BYTES;
const LARGE_CHUNK_BYTES: usize = 4 * MAX_BATCH_BYTES;

static LIMIT: AtomicUsize = AtomicUsize::new(128 << 20);
static USED: AtomicUsize = AtomicUsize::new(0);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

pub fn used_bytes() -> usize {
    USED.load(Relaxed)
}

pub fn requests_in_flight() -> usize {
    REQUESTS.load(Relaxed)
}

pub fn is_exhausted() -> bool {
    used_bytes() >= LIMIT.load(Relaxed)
}

/// How many bytes an answer should fetch next.
pub fn batch_bytes() -> usize {
    // Batches reach their minimum at 3/8 of the limit, which leaves the rest for many small ones.
    let free = (LIMIT.load(Relaxed) / 8 * 3).saturating_sub(used_bytes());
    (free / 128).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES)
}

/// Whether an answer may hold a chunk of this size. A batch cannot be smaller than one SKU, so
/// this is what bounds the memory of answers with very large SKUs.
pub fn allows_chunk(bytes: usize) -> bool {
    let limit = LIMIT.load(Relaxed);
    match bytes {
        ..=SMALL_CHUNK_BYTES => true,
        _ if bytes <= LARGE_CHUNK_BYTES => !is_exhausted(),
        _ => used_bytes() <= limit / 8 || used_bytes() + bytes <= limit / 2,
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

impl Reservation {
    pub fn new(bytes: usize) -> Self {
        let mut reservation = Self(0);
        reservation.resize(bytes);
        reservation
    }

    pub fn resize(&mut self, bytes: usize) {
        if bytes != self.0 {
            USED.fetch_add(bytes.wrapping_sub(self.0), Relaxed);
            self.0 = bytes;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Counts one request in [`requests_in_flight`] until it is dropped.
pub struct InFlight(());

impl InFlight {
    pub fn begin() -> Self {
        REQUESTS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        REQUESTS.fetch_sub(1, Relaxed);
    }
}
