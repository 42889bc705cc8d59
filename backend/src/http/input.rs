//! Counts the input that hyper holds before it is part of a request: unfinished headers, and body
//! data that nobody has read.

use std::rc::Rc;

use service::memory::{Account, Reservation};

/// Every connection has a read buffer of this size, which `--max-connections` bounds.
const UNCOUNTED_BYTES: usize = 8 << 10;
/// The longest URL that hyper can represent, so both protocols stop at the same size.
pub const MAX_HEADER_BYTES: usize = 65_535;
/// HTTP/2's flow control window for a connection.
pub const UPLOAD_WINDOW: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Input {
    protocol: Protocol,
    /// Read from the socket, and not yet seen in a request.
    buffered: usize,
    /// The most that `buffered` has been. HTTP/1's read buffer keeps that size.
    peak: usize,
    reservation: Reservation,
}

impl Input {
    pub fn new(protocol: Protocol, account: &Rc<Account>) -> Self {
        Self {
            protocol,
            buffered: 0,
            peak: 0,
            reservation: account.reserve(0),
        }
    }

    pub fn on_read(&mut self, bytes: usize) {
        // Framing is never seen in a request, so the count is cut to what hyper can hold.
        self.buffered = (self.buffered + bytes).min(match self.protocol {
            Protocol::Http1 => MAX_HEADER_BYTES,
            Protocol::Http2 => MAX_HEADER_BYTES + UPLOAD_WINDOW,
        });
        self.peak = self.peak.max(self.buffered);
        self.update();
    }

    pub fn on_parsed(&mut self, bytes: usize) {
        self.buffered = self.buffered.saturating_sub(bytes);
        self.update();
    }

    fn update(&mut self) {
        let held = match self.protocol {
            Protocol::Http1 => self.peak,
            Protocol::Http2 => self.buffered,
        };
        self.reservation
            .resize(held.saturating_sub(UNCOUNTED_BYTES));
    }
}
