//! Reads an inventory file of any supported format, and checks all of it.

mod args;
mod cell;
mod delimited;
mod feed;
mod json;
mod layout;
mod number_format;
mod quantity;
mod render;
mod render_thread;
mod row;
mod table;
mod text;
mod workbook;

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

pub use args::FileArgs;
pub use feed::{Feed, FeedBatch};
use render::Renderer;
pub use render::{Inventory, Skipped};
use text::{MAX_RECORD_BYTES, decode};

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

/// Opens the file at `path`, or standard input for `-`.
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

/// Reads CSV, TSV, JSON or a workbook. The content decides which: exports are often misnamed, and
/// a pipe has no name.
pub fn parse(mut source: impl Read, args: &FileArgs) -> Result<Inventory> {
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
            render_thread::run(&mut renderer, |rows| match json::is_json(&head) {
                true => json::read(&head, text, args, rows),
                false => delimited::read(&head, text, args, rows),
            })?;
        }
    }
    renderer.finish()
}

fn take(source: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
