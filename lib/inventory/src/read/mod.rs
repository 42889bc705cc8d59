//! Reads an inventory file of any supported format, and checks all of it.

mod args;
mod cell;
mod delimited;
mod json;
mod layout;
mod number_format;
mod quantity;
mod render;
mod render_thread;
mod table;
mod workbook;

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;

pub use args::FileArgs;
pub use json::{Lines, Objects};
pub use render::Renderer;
pub use render::Skipped;

use super::Catalogue;

/// The most that one record may take, in the file or rendered.
const MAX_RECORD_BYTES: usize = 1 << 20;

/// Files that were joined with `cat`, or followed across a rotation, have one at each seam.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A file that was read and found sound.
pub struct Inventory {
    pub catalogue: Catalogue,
    pub skipped: Skipped,
}

/// Reads the file at `path`, or standard input for `-`.
pub fn read(path: &Path, args: &FileArgs) -> Result<Inventory> {
    read_with_progress(path, args, &ProgressBar::hidden())
}

pub fn read_with_progress(
    path: &Path,
    args: &FileArgs,
    progress: &ProgressBar,
) -> Result<Inventory> {
    parse(progress.wrap_read(open(path)?), args).with_context(|| name(path))
}

pub fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(Box::new(file))
}

fn name(path: &Path) -> String {
    if path == "-" {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

/// The content decides the format: exports are often misnamed, and a pipe has no name.
fn parse(mut source: impl Read, args: &FileArgs) -> Result<Inventory> {
    let mut renderer = Renderer::new(args);
    let mut magic = take(&mut source, 4)?;
    match magic[..] {
        [b'P', b'K', 3, 4] => {
            source.read_to_end(&mut magic)?;
            workbook::read(magic, args, &mut renderer)?;
        }
        [0xD0, 0xCF, 0x11, 0xE0] => {
            bail!("this is an old .xls workbook, or one with a password; save it as .xlsx or CSV")
        }
        [0x1F, 0x8B, ..] => bail!("this file is compressed; pipe it in: zcat FILE | everyhop …"),
        _ => {
            let mut text = decode(Cursor::new(magic).chain(source), args);
            let head = take(&mut text, 2 * MAX_RECORD_BYTES)?;
            if head.trim_ascii().is_empty() {
                bail!("the file is empty");
            }
            if head.iter().take(8).any(|&byte| byte == 0) {
                bail!(
                    "this is not text; if it is UTF-16 without a byte-order mark, \
                     add --encoding utf-16le"
                );
            }
            let text = BufReader::with_capacity(1 << 16, head.as_slice().chain(text));
            render_thread::relay(&mut renderer, |rows| match json::starts(&head) {
                true => json::read(&head, text, args, rows),
                false => delimited::read(&head, text, args, rows),
            })?;
        }
    }
    renderer.finish()
}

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

fn take(source: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|_| {
        anyhow::anyhow!(
            "{} is not UTF-8; name the file's encoding, such as --encoding windows-1252",
            cell::quoted(&String::from_utf8_lossy(bytes))
        )
    })
}

/// Counts line ends of every kind, over text that may be cut between a CR and its LF.
#[derive(Default)]
struct LineCounter {
    ended: u64,
    after_cr: bool,
}

impl LineCounter {
    fn pass(&mut self, text: &[u8]) {
        for at in memchr::memchr2_iter(b'\r', b'\n', text) {
            let after_cr = at
                .checked_sub(1)
                .map_or(self.after_cr, |at| text[at] == b'\r');
            self.ended += u64::from(text[at] == b'\r' || !after_cr);
        }
        self.after_cr = text.last().map_or(self.after_cr, |&last| last == b'\r');
    }

    /// The line that the next byte is on.
    fn line(&self) -> u64 {
        self.ended + 1
    }
}
