//! JSON Lines and JSON arrays. Values are carried as they were typed, never parsed and reprinted.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, BufRead};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::args::FileArgs;
use super::cell::{Cell, Position, quoted};
use super::layout::{Layout, Naming};
use super::quantity::DecimalMark;
use super::row::{Row, RowSink};
use super::text::{BYTE_ORDER_MARK, LineCounter, MAX_RECORD_BYTES, utf8};

/// How many layouts are cached, one for each list of keys.
const MAX_CACHED_LAYOUTS: usize = 32;

/// Whether text opens as JSON, and not as a table with a title or header in brackets.
pub fn is_json(head: &[u8]) -> bool {
    match head.trim_ascii_start() {
        [b'[', rest @ ..] => {
            !(rest.trim_ascii_start().first()).is_some_and(u8::is_ascii_alphabetic)
        }
        [b'{', rest @ ..] => {
            !(rest.first()).is_some_and(u8::is_ascii_alphanumeric) || head.contains(&b':')
        }
        _ => false,
    }
}

/// Whether JSON follows a few lines of something else, such as a comment or a code fence.
pub fn has_preamble(head: &[u8]) -> bool {
    let mut lines = head.split(|&byte| byte == b'\n').take(5);
    lines.any(|line| matches!(line.trim_ascii(), [b'{' | b'['] | [b'{', b'"', .., b'}']))
}

/// Reads `text`, of which `head` is the start.
pub fn read(
    head: &[u8],
    mut text: impl BufRead,
    args: &FileArgs,
    sink: &mut impl RowSink,
) -> Result<()> {
    ensure!(
        args.columns.is_empty(),
        "this is JSON, whose records name their own columns; leave out --columns"
    );
    let mut objects = Objects::new(args);
    let first_line = head
        .trim_ascii_start()
        .split(|byte| b"\r\n".contains(byte))
        .next();
    let first: Option<Object> = serde_json::from_slice(first_line.unwrap_or_default()).ok();
    if first.is_some_and(|object| object.arrays_of_records(args).is_empty()) {
        let mut lines = Lines::default();
        while lines.read(&mut text, |line, json| objects.line(line, json, sink))? {}
    } else {
        let mut document = Vec::new();
        text.read_to_end(&mut document)?;
        objects.document(&document, sink)?;
    }
    match objects.unmatched_keep.first() {
        Some(name) if !objects.layouts.is_empty() => {
            bail!("no record has the key {}; check --keep", quoted(name))
        }
        _ => Ok(()),
    }
}

/// Cuts text into lines as it arrives, holding no more of one than a record may take.
#[derive(Default)]
pub struct Lines {
    counter: LineCounter,
    partial: Vec<u8>,
}

impl Lines {
    /// Reads once, and calls `each` with the lines that are now whole. Returns false at the end.
    pub fn read(
        &mut self,
        text: &mut impl BufRead,
        mut each: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        let chunk = match text.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            chunk => chunk?,
        };
        let len = chunk.len();
        let mut rest = if len == 0 { b"\n" } else { chunk };
        while let Some(end) = memchr::memchr2(b'\r', b'\n', rest) {
            let mut line = &rest[..end];
            if !self.partial.is_empty() {
                self.push_partial(line);
                line = &self.partial;
            }
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            if !line.trim_ascii().is_empty() {
                each(self.counter.line(), line)?;
            }
            self.partial.clear();
            self.counter.advance(&rest[..=end]);
            rest = &rest[end + 1..];
        }
        self.push_partial(rest);
        self.counter.advance(rest);
        text.consume(len);
        Ok(len > 0)
    }

    /// One byte past the limit is enough for the line to be refused.
    fn push_partial(&mut self, bytes: &[u8]) {
        let remaining = BYTE_ORDER_MARK.len() + MAX_RECORD_BYTES + 1 - self.partial.len();
        self.partial
            .extend_from_slice(&bytes[..bytes.len().min(remaining)]);
    }
}

/// Renders JSON objects, whose keys may differ from one to the next.
pub struct Objects<'a> {
    args: &'a FileArgs,
    layouts: Vec<Arc<Layout>>,
    /// The entries of `--keep` that no object has had.
    unmatched_keep: Vec<String>,
}

impl<'a> Objects<'a> {
    pub fn new(args: &'a FileArgs) -> Self {
        Self {
            args,
            layouts: Vec::new(),
            unmatched_keep: args.keep.clone(),
        }
    }

    pub fn line(&mut self, line: u64, json: &[u8], sink: &mut impl RowSink) -> Result<()> {
        self.record(Position::Line(line), json, sink)
    }

    /// Reads a series of arrays, objects around an array, and records that span lines.
    fn document(&mut self, document: &[u8], sink: &mut impl RowSink) -> Result<()> {
        let mut counter = LineCounter::default();
        let mut counted = 0;
        let mut line_of = |offset: usize| {
            counter.advance(&document[std::mem::replace(&mut counted, offset)..offset]);
            counter.line()
        };
        let text = std::str::from_utf8(document).or_else(|error| {
            let at = error.valid_up_to();
            utf8(&document[at.saturating_sub(20)..document.len().min(at + 20)])
                .context(Position::Line(line_of(at)))
        })?;
        let mut line_of = |value: &str| line_of(value.as_ptr().addr() - text.as_ptr().addr());

        for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            let value = value
                .map_err(|error| anyhow!("this is not valid JSON: {error}"))?
                .get();
            let position = Position::Line(line_of(value));
            let Some(array) = self.array_in(value).context(position)? else {
                self.record(position, value.as_bytes(), sink)?;
                continue;
            };
            for (number, item) in (1..).zip(serde_json::from_str::<Vec<&RawValue>>(array)?) {
                let line = line_of(item.get());
                self.record(Position::Item { line, number }, item.get().as_bytes(), sink)?;
            }
        }
        Ok(())
    }

    /// The array of records that a top-level value is or holds.
    fn array_in<'j>(&self, value: &'j str) -> Result<Option<&'j str>> {
        if !value.starts_with('{') {
            return Ok(Some(value).filter(|value| value.starts_with('[')));
        }
        let object: Object = serde_json::from_str(value)?;
        match object.arrays_of_records(self.args)[..] {
            [] => Ok(None),
            [only] => Ok(Some(object.cells[only].raw())),
            [first, second, ..] => bail!(
                "the object has more than one array, {} and {}; \
                 pipe in the one that holds the records, with jq for example",
                quoted(&object.keys[first]),
                quoted(&object.keys[second])
            ),
        }
    }

    fn record(&mut self, position: Position, json: &[u8], sink: &mut impl RowSink) -> Result<()> {
        let object = Object::parse(json).context(position)?;
        let known = self
            .layouts
            .iter()
            .position(|layout| layout.names == object.keys);
        let layout = match known {
            Some(index) => &self.layouts[index],
            None => {
                let layout =
                    Layout::new(object.names(), Naming::Keys, self.args).context(position)?;
                self.unmatched_keep
                    .retain(|name| layout.not_found.contains(name));
                self.layouts.truncate(MAX_CACHED_LAYOUTS - 1);
                self.layouts.insert(0, Arc::new(layout));
                &self.layouts[0]
            }
        };
        sink.row(Row {
            default_mark: DecimalMark::Point,
            position,
            layout,
            cells: &object.cells,
        })
    }
}

/// An object's members, in their order.
struct Object<'a> {
    keys: Vec<Cow<'a, str>>,
    cells: Vec<Cell<'a>>,
}

impl<'a> Object<'a> {
    fn parse(json: &'a [u8]) -> Result<Self> {
        ensure!(
            json.len() <= MAX_RECORD_BYTES,
            "the record is longer than the limit of 1 MiB"
        );
        let json = utf8(json)?;
        serde_json::from_str(json).map_err(|error| {
            let message = error
                .to_string()
                .replace(" at line 1 column ", " at character ");
            anyhow!("{} is not a JSON object: {message}", quoted(json))
        })
    }

    fn names(&self) -> Vec<String> {
        self.keys.iter().map(|key| key.to_string()).collect()
    }

    /// The members that may push_partial the records, unless the object is a record itself.
    fn arrays_of_records(&self, args: &FileArgs) -> Vec<usize> {
        if Layout::has_sku(&self.names(), args) {
            return Vec::new();
        }
        let opening_with = |first: char| {
            (0..self.cells.len()).filter(move |&member| {
                let items = self.cells[member].raw().strip_prefix('[');
                items.is_some_and(|items| items.trim_start().starts_with(first))
            })
        };
        // An empty array, such as `"errors": []`, counts only on a page without records.
        match opening_with('{').collect::<Vec<_>>() {
            filled if filled.is_empty() => opening_with(']').take(1).collect(),
            filled => filled,
        }
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        struct Members;

        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Object<'de>, M::Error> {
                let mut keys = Vec::with_capacity(16);
                let mut cells = Vec::with_capacity(16);
                while let Some((Key(key), value)) = map.next_entry::<_, &RawValue>()? {
                    keys.push(key);
                    cells.push(Cell::Json(value.get()));
                }
                Ok(Object { keys, cells })
            }
        }

        deserializer.deserialize_map(Members)
    }
}
