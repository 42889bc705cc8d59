//! Bytes that cannot move yet. Most streams have none, and then pay for one pointer.

use std::ops::{Deref, DerefMut};

#[derive(Default)]
pub(super) struct Kept(Option<Box<Queue>>);

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl Kept {
    #[inline]
    pub(super) fn append(&mut self, more: &[u8]) {
        if !more.is_empty() {
            let queue = self.0.get_or_insert_default();
            queue.bytes.drain(..std::mem::take(&mut queue.start));
            queue.bytes.extend_from_slice(more);
        }
    }

    /// Frees the allocation with its last byte.
    pub(super) fn consume(&mut self, count: usize) {
        self.0.take_if(|queue| {
            queue.start += count;
            queue.start == queue.bytes.len()
        });
    }

    pub(super) fn clear(&mut self) {
        self.0 = None;
    }
}

impl Deref for Kept {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
            .as_ref()
            .map_or(&[], |queue| &queue.bytes[queue.start..])
    }
}

impl DerefMut for Kept {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
            .as_mut()
            .map_or(&mut [], |queue| &mut queue.bytes[queue.start..])
    }
}
