//! The SKUs that were *wide*, with many or long records, when a connection last read them whole.

use std::hash::BuildHasher;

use foldhash::HashMap;
use inventory::format::View;

/// A reply of this size makes its SKU wide.
pub const WIDE_BYTES: usize = 32 << 10;
const MAX_SKUS: usize = 1 << 16;

/// While it is empty, it costs a read nothing.
#[derive(Default)]
pub struct WideSkus {
    /// By the hash of the SKU and view.
    sizes: HashMap<u64, usize>,
    /// The size of the latest sample that was wide. It decays with each one that is not.
    recent_sample: usize,
}

impl WideSkus {
    #[inline]
    pub fn size_of<'a>(&self, key: impl FnOnce() -> (&'a [u8], View)) -> Option<usize> {
        if self.sizes.is_empty() {
            return None;
        }
        self.sizes.get(&self.hash(key())).copied()
    }

    #[inline]
    pub fn record<'a>(&mut self, key: impl FnOnce() -> (&'a [u8], View), bytes: usize) {
        if bytes >= WIDE_BYTES {
            if self.sizes.len() >= MAX_SKUS {
                self.sizes.clear();
            }
            self.sizes.insert(self.hash(key()), bytes);
        } else if !self.sizes.is_empty() {
            self.sizes.remove(&self.hash(key()));
        }
    }

    /// What a read of unknown size counts for in a window. It rises while samples turn out wide.
    pub fn unknown_bytes(&self) -> usize {
        self.recent_sample.max(WIDE_BYTES)
    }

    pub fn record_sample(&mut self, bytes: usize) {
        self.recent_sample = bytes.max(self.recent_sample - self.recent_sample / 8);
    }

    fn hash(&self, (sku, view): (&[u8], View)) -> u64 {
        self.sizes.hasher().hash_one((sku, view as u8))
    }
}
