//! The buffers that each thread lends to whichever connection is moving bytes.

use std::cell::RefCell;

/// The most that one wake-up reads. A connection whose peer has stalled holds about this much.
pub(super) const LARGEST_READ: usize = 256 << 10;

thread_local! {
    static INPUT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static OUTPUT: RefCell<Output> = const { RefCell::new(Output::new()) };
}

/// Bytes for the wire. The room behind them stays initialised, so that reuse costs nothing.
pub(super) struct Output {
    room: Vec<u8>,
    filled: usize,
}

impl Output {
    pub(super) const fn new() -> Self {
        Self {
            room: Vec::new(),
            filled: 0,
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.room[..self.filled]
    }

    /// Lets `write` append up to `size` bytes. It returns how many it wrote.
    pub(super) fn fill<E>(
        &mut self,
        size: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        self.filled += write(&mut at_least(&mut self.room, self.filled + size)[self.filled..])?;
        Ok(())
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        let end = self.filled + bytes.len();
        at_least(&mut self.room, end)[self.filled..].copy_from_slice(bytes);
        self.filled = end;
    }
}

pub(super) fn with_input<T>(size: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T {
    INPUT.with_borrow_mut(|input| borrow(at_least(input, size)))
}

pub(super) fn with_output<T>(borrow: impl FnOnce(&mut Output) -> T) -> T {
    OUTPUT.with_borrow_mut(|output| {
        output.filled = 0;
        borrow(output)
    })
}

fn at_least(buffer: &mut Vec<u8>, size: usize) -> &mut [u8] {
    if buffer.len() < size {
        buffer.resize(size, 0);
    }
    &mut buffer[..size]
}
