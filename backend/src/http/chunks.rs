//! An answer's chunks as they are sent: as the store gave them, or compressed.

use std::rc::Rc;

use service::memory::{self, Account, Reservation};

use super::accept_encoding::{AcceptEncoding, Coding};
use super::encoder::{Encoder, Piece};
use super::exchange::Exchange;
use crate::store::{Answer, Chunk, StoreError, counted_bytes};

/// A shorter answer fits into one packet anyway, with its headers.
const MIN_COMPRESSED_BYTES: usize = 1400;
/// The most that is compressed without letting other requests run. It takes under a millisecond.
const MAX_PIECE_BYTES: usize = 320 << 10;

pub struct Chunks {
    answer: Answer,
    compression: Option<Box<Compression>>,
}

struct Compression {
    coding: Coding,
    encoder: Encoder,
    /// The store's latest chunk, until all of it is compressed.
    input: Chunk,
    compressed: usize,
    reservation: Reservation,
}

impl Chunks {
    /// Chooses the coding by the answer's `first` chunk, and returns that as it is to be sent.
    pub fn begin(
        first: Chunk,
        answer: Answer,
        accepted: AcceptEncoding,
        account: &Rc<Account>,
    ) -> (Chunk, Self) {
        let Some((coding, encoder)) = choose_encoder(&first, accepted, account) else {
            let compression = None;
            return (
                first,
                Self {
                    answer,
                    compression,
                },
            );
        };
        let mut compression = Box::new(Compression {
            coding,
            encoder,
            input: first,
            compressed: 0,
            reservation: account.reserve(0),
        });
        let first = compression.next_piece();
        let compression = Some(compression);
        (
            first,
            Self {
                answer,
                compression,
            },
        )
    }

    pub fn coding(&self) -> Option<Coding> {
        self.compression.as_ref().map(|it| it.coding)
    }

    pub async fn next(&mut self, exchange: &Exchange) -> Result<Chunk, StoreError> {
        let Some(compression) = &mut self.compression else {
            return exchange.next_chunk(&mut self.answer).await;
        };
        if compression.input.bytes.is_empty() {
            compression.input = exchange.next_chunk(&mut self.answer).await?;
        }
        Ok(compression.next_piece())
    }
}

impl Compression {
    fn next_piece(&mut self) -> Chunk {
        let rest = &self.input.bytes[self.compressed..];
        let bytes = &rest[..rest.len().min(MAX_PIECE_BYTES)];
        let ends_input = bytes.len() == rest.len();
        let is_last = ends_input && self.input.is_last;
        let chunk = self.encoder.encode(Piece { bytes, is_last });
        self.compressed += bytes.len();
        if ends_input {
            self.input.bytes = Vec::new();
            self.compressed = 0;
        }
        self.reservation
            .resize(counted_bytes(self.input.bytes.capacity()));
        chunk
    }
}

fn choose_encoder(
    first: &Chunk,
    accepted: AcceptEncoding,
    account: &Rc<Account>,
) -> Option<(Coding, Encoder)> {
    let is_short = first.is_last && first.bytes.len() < MIN_COMPRESSED_BYTES;
    if is_short && !accepted.refuses_identity() {
        return None;
    }
    let is_one_piece = first.is_last && first.bytes.len() <= MAX_PIECE_BYTES;
    // A zstd stream holds a context for as long as its client reads.
    let may_hold_context = memory::spare() > 0 || accepted.refuses_identity();
    accepted.codings().find_map(|coding| {
        let encoder = match coding {
            Coding::Gzip => Encoder::gzip(),
            Coding::Zstd if is_one_piece => Encoder::ZstdWhole,
            Coding::Zstd if may_hold_context => Encoder::zstd_stream(account),
            Coding::Zstd => return None,
        };
        Some((coding, encoder))
    })
}
