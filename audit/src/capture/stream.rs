//! Classifies one direction of a TCP connection, from its bytes in order and the gaps between them.

use std::mem;

use super::preamble::{Next, Preamble};
use super::records::{self, HEADER_BYTES, MAX_RECORD_BYTES, Records};
use super::signature::{self, LONG_TEXT_BYTES};
use super::summary::{Class, Content, Role};
use crate::tls::{ALERT, HANDSHAKE};

/// How much is gathered, of bytes that are not TLS, before they are classified.
const SAMPLE_BYTES: usize = 256;
/// A certificate can hold this much text in a row, so after a gap less than it proves nothing.
const CERTIFICATE_TEXT_BYTES: usize = 512;

#[derive(Default)]
pub struct Stream {
    pub records: Records,
    pub has_gaps: bool,
    state: State,
    /// Whether the capture has the stream's first byte, and every one since.
    is_whole: bool,
    /// Bytes that the current state has not decided on.
    buffer: Vec<u8>,
    /// How many of them are known to start no record.
    scanned: usize,
    preamble: Preamble,
    /// The class of whatever was neither preamble nor TLS.
    other: Option<Class>,
    signature: Option<(&'static str, Option<Role>)>,
    /// Whether any byte could not be tied to a record when the position was lost again.
    has_loose_bytes: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// In the preamble, or at the start of the capture.
    #[default]
    Opening,
    Records,
    /// Looking for a record's header, in bytes that may be the middle of a record.
    Searching,
    /// Gathering a sample of bytes that are not TLS.
    Sampling,
    /// Only text can still change the class.
    Classified,
}

impl Stream {
    /// Call it if the capture has the stream's SYN.
    pub fn starts_here(&mut self) {
        self.is_whole = true;
    }

    pub fn read(&mut self, bytes: &[u8]) {
        match self.state {
            State::Records => self.read_records(bytes),
            State::Classified if self.other == Some(Class::Plaintext) => {}
            State::Classified => self.check_for_text(bytes),
            State::Opening | State::Searching | State::Sampling => {
                self.buffer.extend_from_slice(bytes);
                match self.state {
                    State::Opening => self.read_opening(End::NotYet),
                    State::Searching => self.search(),
                    _ => self.sample(),
                }
            }
        }
    }

    /// For bytes that came too late to be read in order.
    pub fn read_late(&mut self, bytes: &[u8]) {
        if self.other != Some(Class::Plaintext)
            && let Some(signature) = signature::recognise(bytes)
            // A greeting's or a reply's text may belong to the preamble.
            && !self.preamble.has_text()
        {
            self.signature.get_or_insert(signature);
            self.set_class(Class::Plaintext);
        }
    }

    /// Notes that `count` bytes are not in the capture.
    pub fn skip(&mut self, count: u64) {
        self.flush(End::Gap);
        if self.state == State::Records && !self.records.skip(count) {
            self.records.lose_step();
            self.state = State::Searching;
        }
        if self.state == State::Searching && !self.records.is_proven {
            self.state = State::Opening;
        }
        self.has_gaps = true;
        self.is_whole = false;
    }

    pub fn finish(&mut self) -> Content {
        // An idle connection's keep-alive probe may carry one byte.
        if self.state == State::Opening && !self.is_whole && self.buffer.len() == 1 {
            self.buffer.retain(|byte| *byte != 0);
        }
        self.flush(End::Last);
        self.records.finish();
        let preamble = &self.preamble;
        Content::Data(match self.other {
            Some(class) => class,
            None if self.has_loose_bytes => Class::Unknown,
            None if self.records.is_proven => Class::Tls,
            None if self.has_gaps || self.state != State::Opening => Class::Unknown,
            None if preamble.has_free_text() || preamble.has_text() && !self.is_whole => {
                Class::Plaintext
            }
            None if preamble.is_empty() => return Content::Nothing,
            None => return Content::Preamble,
        })
    }

    pub fn protocol(&self) -> Option<&'static str> {
        self.preamble
            .protocol
            .or(self.signature.map(|(protocol, _)| protocol))
    }

    pub fn role(&self) -> Option<Role> {
        let by_signature = self.signature.and_then(|(_, role)| role);
        self.records.role.or(self.preamble.role).or(by_signature)
    }

    pub fn held_bytes(&self) -> usize {
        self.buffer.capacity() + self.records.held_bytes()
    }

    fn read_opening(&mut self, end: End) {
        let mut buffer = mem::take(&mut self.buffer);
        let mut start = 0;
        while let rest @ [first, ..] = &buffer[start..] {
            // Only a handshake or an alert can be a stream's first record.
            let is_header = records::could_start_header(rest)
                && (!self.is_whole || [HANDSHAKE, ALERT].contains(first));
            let next = self.preamble.next(rest, end != End::NotYet);
            match next {
                Next::Message(length) => start += length,
                Next::NewKeys => return self.set_class(Class::Encrypted),
                _ if is_header && rest.len() > HEADER_BYTES => {
                    if self.is_whole {
                        self.records.start_in_step();
                    }
                    self.state = State::Records;
                    return self.read_records(rest);
                }
                _ if end == End::NotYet && (is_header || next == Next::Incomplete) => break,
                Next::Incomplete if end == End::Gap && self.preamble.allows_partial_line(rest) => {
                    return;
                }
                _ => {
                    self.state = if self.is_whole {
                        State::Sampling
                    } else {
                        State::Searching
                    };
                    return self.read(rest);
                }
            }
        }
        if start < buffer.len() {
            buffer.drain(..start);
            self.buffer = buffer;
        }
    }

    fn read_records(&mut self, bytes: &[u8]) {
        let Err(rest) = self.records.read(bytes) else {
            return;
        };
        self.buffer = rest;
        let was_in_step = self.records.is_in_step();
        self.records.lose_step();
        if was_in_step {
            self.state = State::Sampling;
            self.sample();
        } else {
            // The header was chance. The next bytes, or the end, go on with the search.
            self.state = State::Searching;
            self.has_loose_bytes = true;
        }
    }

    fn search(&mut self) {
        let scanned = mem::take(&mut self.scanned);
        let mut windows = self.buffer[scanned..].windows(HEADER_BYTES + 1);
        let found = windows
            .position(records::could_start_header)
            .map(|at| scanned + at);
        match found.filter(|at| *at <= MAX_RECORD_BYTES) {
            Some(at) => {
                let buffer = mem::take(&mut self.buffer);
                let (skipped, rest) = buffer.split_at(at);
                let is_hello = records::hello_role(&rest[HEADER_BYTES..]).is_some();
                // What precedes a later handshake record may be the end of a certificate.
                if rest[0] != HANDSHAKE || is_hello {
                    self.check_loose_bytes(skipped);
                }
                // No record's end precedes a hello, so those bytes were something else.
                if rest[0] == HANDSHAKE && is_hello && at > 0 {
                    self.set_class(Class::Unknown);
                }
                if self.state == State::Searching {
                    self.has_loose_bytes = false;
                    self.state = State::Records;
                    self.read_records(rest);
                }
            }
            None if self.buffer.len() > MAX_RECORD_BYTES + HEADER_BYTES => self.classify_sample(),
            None if signature::recognise(&self.buffer).is_some() => self.classify_sample(),
            None => self.scanned = self.buffer.len().saturating_sub(HEADER_BYTES),
        }
    }

    /// Decides on the buffer, since no bytes will directly follow it.
    fn flush(&mut self, end: End) {
        if self.state == State::Opening {
            self.read_opening(end);
        }
        if self.state == State::Searching && !self.buffer.is_empty() {
            self.search();
        }
        match self.state {
            State::Sampling => self.classify_sample(),
            State::Searching if !self.buffer.is_empty() => {
                let buffer = mem::take(&mut self.buffer);
                self.scanned = 0;
                self.check_loose_bytes(&buffer);
                self.has_loose_bytes = true;
            }
            _ => {}
        }
    }

    /// For bytes that may be the middle of a record. A gap never proves plaintext: they must.
    fn check_loose_bytes(&mut self, bytes: &[u8]) {
        let min_text = match (self.has_gaps, self.records.is_encrypted) {
            (false, _) => 0,
            (true, true) => LONG_TEXT_BYTES,
            (true, false) => CERTIFICATE_TEXT_BYTES,
        };
        self.read_late(bytes);
        if bytes.len() >= min_text && signature::is_text(bytes) && !self.may_be_preamble(bytes) {
            self.set_class(Class::Plaintext);
        }
    }

    /// Whether text may be what remains of a preamble, such as SSH's lists of algorithms.
    fn may_be_preamble(&self, text: &[u8]) -> bool {
        let is_cut = self.has_gaps
            && self.preamble.protocol.is_some()
            && !self.records.is_proven
            && self.other != Some(Class::Encrypted);
        is_cut || !self.is_whole && signature::lists_ssh_algorithms(text)
    }

    fn sample(&mut self) {
        if self.buffer.len() >= SAMPLE_BYTES {
            self.classify_sample();
        }
    }

    /// For bytes that are known not to be TLS.
    fn classify_sample(&mut self) {
        let sample = mem::take(&mut self.buffer);
        self.signature = signature::recognise(&sample);
        let is_text = [
            signature::is_text,
            signature::has_long_text,
            signature::starts_with_line,
        ]
        .iter()
        .any(|test| test(&sample))
            && !self.may_be_preamble(&sample);
        self.set_class(match self.signature.is_some() || is_text {
            true => Class::Plaintext,
            false => Class::Unknown,
        });
    }

    fn check_for_text(&mut self, bytes: &[u8]) {
        self.read_late(bytes);
        if signature::has_long_text(bytes) && !self.may_be_preamble(bytes) {
            self.set_class(Class::Plaintext);
        }
    }

    fn set_class(&mut self, class: Class) {
        self.other = self.other.max(Some(class));
        self.state = State::Classified;
        self.buffer = Vec::new();
    }
}

/// What directly follows the bytes in hand.
#[derive(Clone, Copy, PartialEq)]
enum End {
    NotYet,
    Gap,
    Last,
}
