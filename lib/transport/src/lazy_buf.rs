//! A byte queue that holds no allocation while it is empty, as on an idle connection.

use std::ops::{Deref, DerefMut};

#[derive(Default)]
pub(crate) struct LazyBuf(Option<Box<Queue>>);

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl LazyBuf {
    /// It grows by no more than it needs, since a stalled peer decides how long it is held.
    #[inline]
    pub(crate) fn append(&mut self, more: &[u8]) {
        if !more.is_empty() {
            let queue = self.0.get_or_insert_default();
            queue.bytes.drain(..std::mem::take(&mut queue.start));
            queue.bytes.reserve_exact(more.len());
            queue.bytes.extend_from_slice(more);
        }
    }

    /// Frees the allocation with its last byte.
    pub(crate) fn consume(&mut self, count: usize) {
        self.0.take_if(|queue| {
            queue.start += count;
            queue.start == queue.bytes.len()
        });
    }

    pub(crate) fn clear(&mut self) {
        self.0 = None;
    }
}

impl Deref for LazyBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (self.0.as_ref()).map_or(&[], |queue| &queue.bytes[queue.start..])
    }
}

impl DerefMut for LazyBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        (self.0.as_mut()).map_or(&mut [], |queue| &mut queue.bytes[queue.start..])
    }
}
