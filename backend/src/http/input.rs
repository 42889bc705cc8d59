//! Counts what hyper holds for a connection outside its requests: unfinished headers, body data
//! that nobody has read, and the buffers and tables that earlier requests made it grow.

use std::rc::Rc;

use service::memory::{Account, Reservation};

/// Any connection may hold this much, which `--max-connections` bounds.
const UNCOUNTED_BYTES: usize = 24 << 10;
/// What h2's tables keep for each stream that was open at once, as measured.
const STREAM_BYTES: usize = 1280;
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
    /// The longest head so far. Its buffer and a copy of it keep their size.
    peak_head: usize,
    peak_requests: usize,
    reservation: Reservation,
}

impl Input {
    pub fn new(protocol: Protocol, account: &Rc<Account>) -> Self {
        Self {
            protocol,
            buffered: 0,
            peak_head: 0,
            peak_requests: 0,
            reservation: account.reserve(0),
        }
    }

    pub fn on_read(&mut self, bytes: usize) {
        // Framing is never seen in a request, so the count is cut to what hyper can hold.
        self.buffered = (self.buffered + bytes).min(match self.protocol {
            Protocol::Http1 => MAX_HEADER_BYTES,
            Protocol::Http2 => MAX_HEADER_BYTES + UPLOAD_WINDOW,
        });
        if self.protocol == Protocol::Http1 {
            self.peak_head = self.peak_head.max(self.buffered);
        }
        self.update();
    }

    /// `open` counts this request too.
    pub fn on_request(&mut self, head_bytes: usize, open: usize) {
        self.peak_head = self.peak_head.max(head_bytes);
        self.peak_requests = self.peak_requests.max(open);
        self.on_parsed(head_bytes);
    }

    /// Whether earlier requests have left memory that only a new connection gives back.
    pub fn has_grown(&self) -> bool {
        self.retained() > UNCOUNTED_BYTES
    }

    fn retained(&self) -> usize {
        2 * self.peak_head + STREAM_BYTES * self.peak_requests
    }

    pub fn on_parsed(&mut self, bytes: usize) {
        self.buffered = self.buffered.saturating_sub(bytes);
        self.update();
    }

    fn update(&mut self) {
        let held = match self.protocol {
            Protocol::Http1 => self.retained(),
            Protocol::Http2 => self.retained() + self.buffered,
        };
        self.reservation
            .resize(held.saturating_sub(UNCOUNTED_BYTES));
    }
}
