//! Puts one direction of a TCP connection in order, whatever was lost, repeated or reordered.

use std::collections::VecDeque;

use super::packet::Tcp;
use super::stream::Stream;

/// How much waits for an earlier segment before that one counts as lost.
const MAX_WAITING_BYTES: usize = 4 << 20;
const MAX_WAITING_SEGMENTS: usize = 4096;
/// Without a SYN, the earliest of this many segments is taken as the start.
const SEGMENTS_BEFORE_START: usize = 8;
/// A segment that is further than this from the stream belongs to another connection.
const MAX_DISTANCE: i64 = 32 << 20;
/// A FIN and a keep-alive probe each move a sequence number by one, with no data.
const SLACK: i64 = 2;

#[derive(Default)]
pub struct Reassembly {
    pub stream: Stream,
    /// The sequence number of the stream's first byte, if its SYN was seen.
    pub first_sequence: Option<u32>,
    /// The sequence number of the next byte to read, once any packet has been seen.
    next_sequence: Option<u32>,
    /// That byte's offset. Unlike a sequence number, it does not wrap.
    next_offset: i64,
    has_started: bool,
    /// In order of offset.
    waiting: VecDeque<Segment>,
    waiting_bytes: usize,
    /// The first and the highest number that the peer acknowledged.
    acknowledged: Option<(u32, u32)>,
}

struct Segment {
    offset: i64,
    bytes: Box<[u8]>,
    missing: usize,
}

impl Reassembly {
    /// Whether a packet with this header could be part of the stream.
    pub fn fits(&self, tcp: Tcp) -> bool {
        let Some(next) = self.next_sequence else {
            return true;
        };
        let first = tcp.sequence.wrapping_add(1);
        match self.first_sequence {
            Some(known) if tcp.syn => known == first,
            // The SYN of a stream that has been read cannot come later, but a repeat of it can.
            None if tcp.syn => {
                (0..1 << 16).contains(&(distance(first, next) - self.next_offset + 1))
            }
            _ => distance(next, tcp.sequence).abs() <= MAX_DISTANCE,
        }
    }

    pub fn add(&mut self, tcp: Tcp, bytes: &[u8], missing: usize) {
        let sequence = tcp.sequence.wrapping_add(tcp.syn.into());
        let next = *self.next_sequence.get_or_insert(sequence);
        let offset = self.next_offset + distance(next, sequence);
        if tcp.syn && !self.has_started {
            self.first_sequence = Some(sequence);
            self.stream.starts_here();
            self.start_at(offset);
        }
        if bytes.len() + missing > 0 {
            if self.has_started && offset <= self.next_offset {
                self.deliver(offset, bytes, missing);
            } else {
                self.hold(offset, bytes, missing);
            }
        }
        if !self.has_started && self.waiting.len() >= SEGMENTS_BEFORE_START {
            self.start();
        }
        while self.has_started
            && let Some(first) = self.waiting.front()
            && (first.offset <= self.next_offset
                || self.waiting_bytes > MAX_WAITING_BYTES
                || self.waiting.len() > MAX_WAITING_SEGMENTS)
        {
            self.deliver_first();
        }
    }

    pub fn acknowledge(&mut self, number: u32) {
        let (_, highest) = self.acknowledged.get_or_insert((number, number));
        if distance(*highest, number) > 0 {
            *highest = number;
        }
    }

    /// Stops waiting for the segments that are missing so far.
    pub fn flush(&mut self) {
        if !self.has_started && !self.waiting.is_empty() {
            self.start();
        }
        while !self.waiting.is_empty() {
            self.deliver_first();
        }
    }

    /// The peer's acknowledgements show data that the capture lacks, as when it has one direction.
    pub fn finish(&mut self) {
        self.flush();
        if let Some((first, highest)) = self.acknowledged {
            let unseen = distance(self.next_sequence.unwrap_or(first), highest);
            if unseen > SLACK {
                self.stream.skip(unseen as u64);
            }
        }
    }

    pub fn held_bytes(&self) -> usize {
        let slots = self.waiting.capacity() * size_of::<Segment>();
        self.waiting_bytes + slots + self.stream.held_bytes()
    }

    fn start(&mut self) {
        let earliest = self.waiting.front().map_or(0, |first| first.offset);
        self.start_at(if earliest <= SLACK { earliest } else { 0 });
    }

    fn start_at(&mut self, offset: i64) {
        self.has_started = true;
        self.advance(offset - self.next_offset);
    }

    fn hold(&mut self, offset: i64, bytes: &[u8], missing: usize) {
        let at = self.waiting.partition_point(|held| held.offset <= offset);
        let before = at.checked_sub(1).map(|before| &self.waiting[before]);
        if before.is_none_or(|held| held.offset != offset || held.bytes.len() < bytes.len()) {
            self.waiting_bytes += bytes.len();
            self.waiting.insert(
                at,
                Segment {
                    offset,
                    bytes: bytes.into(),
                    missing,
                },
            );
        }
    }

    fn deliver_first(&mut self) {
        let Some(segment) = self.waiting.pop_front() else {
            return;
        };
        self.waiting_bytes -= segment.bytes.len();
        if self.waiting.is_empty() {
            self.waiting = VecDeque::new();
        }
        self.deliver(segment.offset, &segment.bytes, segment.missing);
    }

    fn deliver(&mut self, offset: i64, bytes: &[u8], missing: usize) {
        self.skip_to(offset);
        let repeated = (self.next_offset - offset) as usize;
        if repeated > 0 {
            self.stream.read_late(bytes);
        }
        if let Some(new @ [_, ..]) = bytes.get(repeated..) {
            self.stream.read(new);
            self.advance(new.len() as i64);
        }
        self.skip_to(offset + (bytes.len() + missing) as i64);
    }

    fn skip_to(&mut self, offset: i64) {
        if let count @ 1.. = offset - self.next_offset {
            self.stream.skip(count as u64);
            self.advance(count);
        }
    }

    fn advance(&mut self, count: i64) {
        self.next_offset += count;
        self.next_sequence = self
            .next_sequence
            .map(|next| next.wrapping_add(count as u32));
    }
}

/// How far `to` is ahead of `from`, in sequence numbers, which wrap.
fn distance(from: u32, to: u32) -> i64 {
    to.wrapping_sub(from).cast_signed().into()
}
