//! How much of an answer is fetched at once. Batches shrink as the memory budget fills.

use service::memory;

const MAX_BATCH_BYTES: usize = 256 << 10;
const MIN_BATCH_BYTES: usize = 8 << 10;
const LARGE_CHUNK_BYTES: usize = 4 * MAX_BATCH_BYTES;

/// How many bytes an answer should fetch next.
pub fn batch_bytes() -> usize {
    (memory::spare() / 128).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES)
}

/// The most that a round of reads may bring, if its SKUs are larger than estimated.
pub fn max_round_bytes() -> usize {
    2 * batch_bytes()
}

/// Whether an answer may hold a chunk of this size. A batch cannot be smaller than one SKU, so a
/// very large SKU would make its connection the largest holder. It is refused in place of an eviction.
pub fn allows_chunk(bytes: usize) -> bool {
    let used = memory::used();
    let limit = memory::limit();
    bytes <= LARGE_CHUNK_BYTES || used <= limit / 8 || used + bytes <= limit / 2
}

/// What a chunk counts for in the budget. One that is larger than the budget can still be sent.
pub fn counted_bytes(capacity: usize) -> usize {
    capacity.min(memory::limit() / 2)
}
