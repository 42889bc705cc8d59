//! Compresses an answer piece by piece into one gzip member or one zstd frame. Each piece is flushed,
//! and only the last ends the stream, so a decoder reports an answer that was cut.

use std::cell::RefCell;
use std::rc::Rc;

use flate2::{Compress, Compression, Crc, FlushCompress};
use service::memory::{Account, Reservation};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_end, ZSTD_e_flush};
use zstd::zstd_safe::{CCtx, CParameter, InBuffer, OutBuffer, ResetDirective};

use crate::store::Chunk;

const LEVEL: u32 = 1;
/// Records repeat their neighbours, so 32 KiB finds nearly every match. It sizes a stream's context.
const STREAM_WINDOW_LOG: u32 = 15;
/// Deflate, with no name, time or operating system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];

thread_local! {
    static DEFLATE: RefCell<Compress> = RefCell::new(Compress::new(Compression::new(LEVEL), false));
    static ZSTD: RefCell<CCtx<'static>> = RefCell::new(zstd_context(&[]));
    static OUTPUT: RefCell<Vec<u8>> = RefCell::default();
}

pub enum Encoder {
    /// No piece refers to an earlier one, so all answers share the thread's compressor.
    Gzip { crc: Crc, has_begun: bool },
    /// For an answer of one piece, with the thread's context.
    ZstdWhole,
    /// The blocks of a frame depend on each other, and some clients decode only one frame.
    ZstdStream(CCtx<'static>, Reservation),
}

impl Encoder {
    pub fn gzip() -> Self {
        Self::Gzip {
            crc: Crc::new(),
            has_begun: false,
        }
    }

    pub fn zstd_stream(account: &Rc<Account>) -> Self {
        let window = CParameter::WindowLog(STREAM_WINDOW_LOG);
        Self::ZstdStream(zstd_context(&[window]), account.reserve(0))
    }

    pub fn encode(&mut self, piece: Piece) -> Chunk {
        OUTPUT.with_borrow_mut(|output| {
            output.clear();
            // Deflate's fixed codes take at most nine bits for a byte, and zstd expands less.
            output.reserve(piece.bytes.len() + piece.bytes.len() / 8 + 1024);
            match self {
                Self::Gzip { crc, has_begun } => {
                    if !std::mem::replace(has_begun, true) {
                        output.extend(GZIP_HEADER);
                    }
                    DEFLATE.with_borrow_mut(|deflate| gzip(deflate, crc, piece, output));
                }
                Self::ZstdWhole => ZSTD.with_borrow_mut(|context| {
                    let _ = context.reset(ResetDirective::SessionOnly);
                    zstd(context, piece, output);
                }),
                Self::ZstdStream(context, reservation) => {
                    zstd(context, piece, output);
                    reservation.resize(context.sizeof());
                }
            }
            Chunk {
                bytes: output.clone(),
                is_last: piece.is_last,
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub bytes: &'a [u8],
    pub is_last: bool,
}

fn gzip(deflate: &mut Compress, crc: &mut Crc, piece: Piece, output: &mut Vec<u8>) {
    let flush = match piece.is_last {
        true => FlushCompress::Finish,
        false => FlushCompress::Sync,
    };
    deflate.reset();
    let result = deflate.compress_vec(piece.bytes, output, flush);
    assert!(
        result.is_ok() && output.len() < output.capacity(),
        "the output has room"
    );
    crc.update(piece.bytes);
    if piece.is_last {
        output.extend(crc.sum().to_le_bytes());
        output.extend(crc.amount().to_le_bytes());
    }
}

fn zstd(context: &mut CCtx, piece: Piece, output: &mut Vec<u8>) {
    let end = match piece.is_last {
        true => ZSTD_e_end,
        false => ZSTD_e_flush,
    };
    let mut input = InBuffer::around(piece.bytes);
    let unflushed = context.compress_stream2(&mut OutBuffer::around(output), &mut input, end);
    assert_eq!(unflushed, Ok(0), "the output has room");
}

fn zstd_context(parameters: &[CParameter]) -> CCtx<'static> {
    let mut context = CCtx::create();
    let level = CParameter::CompressionLevel(LEVEL as i32);
    for &parameter in parameters.iter().chain([&level]) {
        context
            .set_parameter(parameter)
            .expect("the parameter is in range");
    }
    context
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};

    use super::*;

    fn gunzip(bytes: &[u8]) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        flate2::read::GzDecoder::new(bytes)
            .read_to_end(&mut text)
            .map(|_| text)
    }

    fn unzstd(bytes: &[u8]) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        zstd::Decoder::new(bytes)?
            .single_frame()
            .read_to_end(&mut text)
            .map(|_| text)
    }

    #[test]
    fn interleaved_answers_decode_whole_and_fail_when_cut_between_pieces() {
        let mut rng = fastrand::Rng::with_seed(seed::get());
        let account = Account::open();
        for _ in 0..10 {
            // Bytes from 144 up are the worst for deflate's fixed codes.
            let alphabet = rng.choice([b'a'..=b'c', 0..=255, 144..=255]).unwrap();
            let text: Vec<u8> = (0..rng.usize(2..200_000))
                .map(|_| rng.u8(alphabet.clone()))
                .collect();
            let pieces: Vec<_> = text
                .chunks(rng.usize(text.len() / 8 + 1..text.len()))
                .collect();
            let mut answers = [
                (Encoder::gzip(), gunzip as fn(&[u8]) -> _, Vec::new()),
                (Encoder::gzip(), gunzip, Vec::new()),
                (Encoder::zstd_stream(&account), unzstd, Vec::new()),
            ];
            for (index, bytes) in pieces.iter().enumerate() {
                let is_last = index + 1 == pieces.len();
                for (encoder, decode, sent) in &mut answers {
                    sent.extend(encoder.encode(Piece { bytes, is_last }).bytes);
                    assert!(decode(sent).ok() == is_last.then(|| text.clone()));
                }
            }
            let whole = Piece {
                bytes: &text,
                is_last: true,
            };
            assert!(unzstd(&Encoder::ZstdWhole.encode(whole).bytes).unwrap() == text);
        }
    }
}
