//! What the text formats share: decoding, line numbers and the limit on a record's size.

use std::io::Read;

use anyhow::Result;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::args::FileArgs;
use super::cell::quoted;

/// The most that one record may take, in the file or rendered.
pub const MAX_RECORD_BYTES: usize = 1 << 20;

/// Files that were joined with `cat`, or followed across a rotation, have one where each part starts.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Yields UTF-8 without a byte-order mark. Invalid bytes pass, to be reported with their line.
pub fn decode<R: Read>(source: R, args: &FileArgs) -> impl Read + use<R> {
    let encoding = args.encoding.filter(|&named| named != encoding_rs::UTF_8);
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .utf8_passthru(encoding.is_none())
        .bom_override(true)
        .strip_bom(true)
        .build(source)
}

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|_| {
        anyhow::anyhow!(
            "{} is not UTF-8; name the file's encoding, such as --encoding windows-1252",
            quoted(&String::from_utf8_lossy(bytes))
        )
    })
}

/// Counts line ends of every kind, over text that may be cut between a CR and its LF.
#[derive(Default)]
pub struct LineCounter {
    ended: u64,
    after_cr: bool,
}

impl LineCounter {
    pub fn advance(&mut self, text: &[u8]) {
        for at in memchr::memchr2_iter(b'\r', b'\n', text) {
            let after_cr = at
                .checked_sub(1)
                .map_or(self.after_cr, |at| text[at] == b'\r');
            self.ended += u64::from(text[at] == b'\r' || !after_cr);
        }
        self.after_cr = text.last().map_or(self.after_cr, |&last| last == b'\r');
    }

    /// The line that the next byte is on.
    pub fn line(&self) -> u64 {
        self.ended + 1
    }
}
