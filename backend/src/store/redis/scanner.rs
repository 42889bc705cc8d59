//! Finds RESP2 and RESP3 replies, and the strings in them, where they lie in the read buffer.

use std::ops::Range;

use crate::query::slice;

/// The longest reply, and so the most that one view of one SKU may hold.
const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_LINE_BYTES: usize = 16 << 10;

/// Resumes where it stopped, so a reply that arrives in many reads is scanned once.
#[derive(Default)]
pub struct Scanner {
    at: usize,
    /// How many values the current reply still lacks. Zero between replies.
    lacking: usize,
    strings: Vec<Range<u32>>,
    others: usize,
}

#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub raw: &'a [u8],
    strings: &'a [Range<u32>],
    /// How many of its values, itself included, are neither bulk strings nor nulls.
    others: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it sent bytes that are not a Redis reply")]
    Syntax,
    #[error("it sent a reply of more than 256 MiB")]
    TooLong,
}

impl Scanner {
    /// The reply at the start of `input`. Until there is one, call it with the same bytes and more.
    pub fn scan<'a>(&'a mut self, input: &'a [u8]) -> Result<Option<Reply<'a>>, Malformed> {
        if self.lacking == 0 {
            (self.at, self.lacking, self.others) = (0, 1, 0);
            self.strings.clear();
        }
        while self.lacking > 0 {
            let Some(end) = self.value(input)? else {
                return Ok(None);
            };
            self.at = end;
            self.lacking -= 1;
        }
        Ok(Some(Reply {
            raw: &input[..self.at],
            strings: &self.strings,
            others: self.others,
        }))
    }

    pub fn is_between_replies(&self) -> bool {
        self.lacking == 0 || self.at == 0
    }

    /// Takes in one string, line or aggregate header if all of it is there, and returns its end.
    #[inline]
    fn value(&mut self, input: &[u8]) -> Result<Option<usize>, Malformed> {
        let Some(&kind) = input.get(self.at) else {
            return Ok(None);
        };
        if self.at > MAX_REPLY_BYTES {
            return Err(Malformed::TooLong);
        }
        let is_bulk = kind == b'$' || kind == b'=' || kind == b'!';
        if !is_bulk && !matches!(kind, b'*' | b'%' | b'~' | b'>') {
            return self.line(kind, input);
        }
        // RESP2 writes a null as a length of -1.
        if input.get(self.at + 1) == Some(&b'-') {
            return expect(input, self.at + 1, b"-1\r\n");
        }
        let Some((length, start)) = length(input, self.at + 1)? else {
            return Ok(None);
        };
        if !is_bulk {
            self.lacking += if kind == b'%' { 2 * length } else { length };
            self.others += 1;
            return Ok(Some(start));
        }
        let end = expect(input, start + length, b"\r\n")?;
        if end.is_some() {
            self.strings.push(start as u32..(start + length) as u32);
        }
        Ok(end)
    }

    fn line(&mut self, kind: u8, input: &[u8]) -> Result<Option<usize>, Malformed> {
        match kind {
            b'_' => return expect(input, self.at + 1, b"\r\n"),
            b'+' | b'-' | b':' | b',' | b'#' | b'(' => {}
            _ => return Err(Malformed::Syntax),
        }
        let rest = &input[self.at..input.len().min(self.at + MAX_LINE_BYTES)];
        let end = match memchr::memchr(b'\r', rest) {
            Some(length) => expect(input, self.at + length, b"\r\n")?,
            None if rest.len() == MAX_LINE_BYTES => return Err(Malformed::Syntax),
            None => None,
        };
        self.others += usize::from(end.is_some());
        Ok(end)
    }
}

/// The usual reply to a read, in one pass: a whole array of nulls and records of 10 to 999 bytes.
/// Appends each record behind a comma, and returns the reply's length. For anything else, or no
/// record at all, it appends nothing and leaves the reply to a [`Scanner`].
#[inline]
pub fn copy_usual_records(input: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let before = out.len();
    let end = copy_array(input, out).filter(|_| out.len() > before);
    if end.is_none() {
        out.truncate(before);
    }
    end
}

#[inline]
fn copy_array(input: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    input.first().filter(|&&kind| kind == b'*')?;
    let (count, at) = length(input, 1).ok()??;
    let (mut rest, digit) = (&input[at..], |byte: u8| usize::from(byte - b'0'));
    for _ in 0..count {
        let (start, length) = match *rest {
            [
                b'$',
                a @ b'0'..=b'9',
                b @ b'0'..=b'9',
                c @ b'0'..=b'9',
                b'\r',
                b'\n',
                b'{',
                ..,
            ] => (6, digit(a) * 100 + digit(b) * 10 + digit(c)),
            [
                b'$',
                a @ b'0'..=b'9',
                b @ b'0'..=b'9',
                b'\r',
                b'\n',
                b'{',
                ..,
            ] => (5, digit(a) * 10 + digit(b)),
            _ => {
                rest = rest.strip_prefix(b"_\r\n")?;
                continue;
            }
        };
        let (string, after) = rest.split_at_checked(start + length + 2)?;
        string.strip_suffix(b"}\r\n")?;
        out.push(b',');
        out.extend_from_slice(&string[start..start + length]);
        rest = after;
    }
    Some(input.len() - rest.len())
}

/// The number at `start`, and the end of its line.
#[inline]
fn length(input: &[u8], start: usize) -> Result<Option<(usize, usize)>, Malformed> {
    let (mut at, mut length) = (start, 0);
    loop {
        match input.get(at) {
            None => return Ok(None),
            Some(digit @ b'0'..=b'9') if at - start < 10 => {
                length = length * 10 + u64::from(digit - b'0')
            }
            Some(_) if at == start => return Err(Malformed::Syntax),
            Some(_) if length > MAX_REPLY_BYTES as u64 => return Err(Malformed::TooLong),
            Some(_) => return Ok(expect(input, at, b"\r\n")?.map(|end| (length as usize, end))),
        }
        at += 1;
    }
}

#[inline]
fn expect<const N: usize>(
    input: &[u8],
    at: usize,
    text: &[u8; N],
) -> Result<Option<usize>, Malformed> {
    match input.get(at..at + N) {
        None => Ok(None),
        Some(found) if found == text => Ok(Some(at + N)),
        Some(_) => Err(Malformed::Syntax),
    }
}

impl<'a> Reply<'a> {
    pub fn is_push(&self) -> bool {
        self.raw[0] == b'>'
    }

    /// Whether it is an array or a map of nothing but strings and nulls.
    pub fn is_flat(&self) -> bool {
        matches!(self.raw[0], b'*' | b'%') && self.others == 1
    }

    pub fn error(&self) -> Option<&'a str> {
        let text = match self.raw[0] {
            b'-' => &self.raw[1..self.raw.len() - 2],
            b'!' => self.strings().next()?,
            _ => return None,
        };
        Some(str::from_utf8(text).unwrap_or("ERR that is not text"))
    }

    /// Its bulk strings at every depth, in order.
    pub fn strings(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone + use<'a> {
        let raw = self.raw;
        self.strings.iter().map(move |range| slice(raw, range))
    }

    /// The fields and values of a flat map.
    pub fn pairs(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone + use<'a> {
        let raw = self.raw;
        self.strings
            .as_chunks()
            .0
            .iter()
            .map(move |[field, value]| (slice(raw, field), slice(raw, value)))
    }

    /// The string that follows the string `name`, as in the reply to `HELLO`.
    pub fn after(&self, name: &str) -> Option<&'a [u8]> {
        self.strings()
            .skip_while(|string| *string != name.as_bytes())
            .nth(1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A value on the wire, and the strings in it.
    type Encoded = (Vec<u8>, Vec<Vec<u8>>);

    fn value() -> impl Strategy<Value = Encoded> {
        let lines = [
            "+OK\r\n",
            "-ERR no\r\n",
            ":-1\r\n",
            "_\r\n",
            "$-1\r\n",
            "*-1\r\n",
            ",1.5\r\n",
            "#t\r\n",
        ];
        let line = prop::sample::select(lines.to_vec())
            .prop_map(|line| (line.as_bytes().to_vec(), vec![]));
        let bulk = prop::collection::vec(prop::sample::select(b"\r\n$*1a\xff".to_vec()), 0..120)
            .prop_map(|bytes| {
                (
                    [format!("${}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat(),
                    vec![bytes],
                )
            });
        prop_oneof![line, bulk].prop_recursive(3, 24, 6, |inner| {
            (prop::collection::vec(inner, 0..6), any::<bool>()).prop_map(|(items, as_map)| {
                let header = match as_map && items.len() % 2 == 0 {
                    true => format!("%{}\r\n", items.len() / 2),
                    false => format!("*{}\r\n", items.len()),
                };
                let (wire, strings): (Vec<_>, Vec<_>) = items.into_iter().unzip();
                (
                    [header.into_bytes(), wire.concat()].concat(),
                    strings.concat(),
                )
            })
        })
    }

    /// Scans `wire` as if it arrived up to each of `ends` in turn.
    fn scan(wire: &[u8], ends: impl IntoIterator<Item = usize>) -> Result<Vec<Encoded>, Malformed> {
        let (mut scanner, mut start, mut replies) = (Scanner::default(), 0, Vec::new());
        for end in ends {
            while let Some(reply) = scanner.scan(&wire[start..end])? {
                assert!(reply.error().is_none() || matches!(reply.raw[0], b'-' | b'!'));
                start += reply.raw.len();
                replies.push((
                    reply.raw.to_vec(),
                    reply.strings().map(<[u8]>::to_vec).collect(),
                ));
            }
        }
        Ok(replies)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn replies_are_the_same_split_at_any_byte(replies in prop::collection::vec(value(), 1..4)) {
            let wire: Vec<u8> = replies.iter().flat_map(|(wire, _)| wire.clone()).collect();
            prop_assert_eq!(&scan(&wire, 0..=wire.len()).unwrap(), &replies);
            for split in 0..wire.len() {
                prop_assert_eq!(&scan(&wire, [split, wire.len()]).unwrap(), &replies);
            }
        }

        #[test]
        fn a_copy_in_one_pass_agrees_with_the_scanner(
            records in prop::collection::vec(prop::option::of("\\{[x}\r\n]{8,150}\\}"), 0..5),
            at: prop::sample::Index,
        ) {
            let encode = |record: &Option<String>| match record {
                Some(record) => format!("${}\r\n{record}\r\n", record.len()),
                None => "_\r\n".to_owned(),
            };
            let items: String = records.iter().map(encode).collect();
            let mut wire = format!("*{}\r\n{items}", records.len()).into_bytes();
            let is_usual = copy_usual_records(&wire, &mut Vec::new()).is_some();
            prop_assert_eq!(is_usual, records.iter().any(Option::is_some));

            let at = at.index(wire.len());
            prop_assert_eq!(copy_usual_records(&wire[..at], &mut Vec::new()), None);
            for byte in [&wire[at..=at], b"\0\r\n-09$*%_{}x"].concat() {
                wire[at] = byte;
                let (mut copied, mut expected) = (b"kept".to_vec(), b"kept".to_vec());
                if let Some(length) = copy_usual_records(&wire, &mut copied) {
                    let mut scanner = Scanner::default();
                    let reply = scanner.scan(&wire).unwrap().unwrap();
                    prop_assert!(reply.is_flat() && reply.raw.len() == length);
                    for record in reply.strings() {
                        prop_assert_eq!([record[0], record[record.len() - 1]], *b"{}");
                        expected.extend([b",", record].concat());
                    }
                }
                prop_assert_eq!(copied, expected);
            }
        }

        #[test]
        fn damage_has_one_outcome_however_it_arrives((mut wire, _) in value(), at: prop::sample::Index) {
            let at = at.index(wire.len());
            for byte in *b"\0\r\n-09$*%!_>x" {
                wire[at] = byte;
                prop_assert_eq!(scan(&wire, 0..=wire.len()), scan(&wire, [wire.len()]));
            }
        }
    }

    #[test]
    fn impossible_replies_are_refused_without_waiting_for_more() {
        for wire in [
            "HTTP/1.1 400",
            "$\r\n",
            "$-2\r\n",
            "$1\r\nab\r\n",
            "*99999999999999999999\r\n",
            "$999999999\r\n",
        ] {
            assert!(scan(wire.as_bytes(), [wire.len()]).is_err(), "{wire:?}");
        }
        let endless = [b'+'; MAX_LINE_BYTES];
        assert!(scan(&endless, [endless.len()]).is_err());
    }
}
