//! Finds RESP2 and RESP3 replies, and the strings in them, in place in the read buffer.

use std::ops::Range;

/// The longest reply, and so the most that one view of one SKU may hold.
const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_LINE_BYTES: usize = 16 << 10;

/// Resumes where it stopped, so a reply that arrives in many reads is scanned once.
#[derive(Default)]
pub struct Scanner {
    offset: usize,
    /// How many values the current reply still lacks. Zero between replies.
    missing: usize,
    strings: Vec<Range<usize>>,
    non_strings: usize,
}

#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub raw: &'a [u8],
    strings: &'a [Range<usize>],
    /// How many of its values, itself included, are neither bulk strings nor nulls.
    non_strings: usize,
}

enum Token {
    /// A bulk string, and where its bytes are.
    String(Range<usize>),
    Null,
    /// A simple string, a simple error, a number or a boolean.
    Line,
    /// The header of an array, a map, a set or a push.
    Aggregate {
        values: usize,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScanError {
    #[error("it sent bytes that are not a Redis reply")]
    Syntax,
    #[error("it sent a reply of more than 256 MiB")]
    TooLong,
}

impl Scanner {
    /// The reply at the start of `input`. Until there is one, call it with the same bytes and more.
    pub fn scan<'a>(&'a mut self, input: &'a [u8]) -> Result<Option<Reply<'a>>, ScanError> {
        if self.missing == 0 {
            self.offset = 0;
            self.missing = 1;
            self.non_strings = 0;
            self.strings.clear();
        }
        // These stay in registers during the loop, which the fields would not.
        let mut offset = self.offset;
        let mut missing = self.missing;
        while missing > 0
            && let Some((token, end)) = token(input, offset)?
        {
            match token {
                Token::String(range) => self.strings.push(range),
                Token::Null => {}
                Token::Line => self.non_strings += 1,
                Token::Aggregate { values } => {
                    self.non_strings += 1;
                    missing += values;
                }
            }
            offset = end;
            missing -= 1;
        }
        self.offset = offset;
        self.missing = missing;
        Ok((missing == 0).then(|| Reply {
            raw: &input[..offset],
            strings: &self.strings,
            non_strings: self.non_strings,
        }))
    }
}

/// The token at `at` and its end, if all of it is there.
#[inline]
fn token(input: &[u8], at: usize) -> Result<Option<(Token, usize)>, ScanError> {
    let Some(&kind) = input.get(at) else {
        return Ok(None);
    };
    if at > MAX_REPLY_BYTES {
        return Err(ScanError::TooLong);
    }
    let is_bulk = kind == b'$' || kind == b'=' || kind == b'!';
    if !is_bulk && !matches!(kind, b'*' | b'%' | b'~' | b'>') {
        return line(kind, input, at);
    }
    // RESP2 writes a null as a string or an array of length -1.
    if matches!(kind, b'$' | b'*') && input.get(at + 1) == Some(&b'-') {
        return Ok(expect(input, at + 1, b"-1\r\n")?.map(|end| (Token::Null, end)));
    }
    let Some((length, start)) = length(input, at + 1)? else {
        return Ok(None);
    };
    if !is_bulk {
        let values = if kind == b'%' { 2 * length } else { length };
        return Ok(Some((Token::Aggregate { values }, start)));
    }
    let end = expect(input, start + length, b"\r\n")?;
    Ok(end.map(|end| (Token::String(start..start + length), end)))
}

/// As [`token`], for the kinds that have no length.
fn line(kind: u8, input: &[u8], at: usize) -> Result<Option<(Token, usize)>, ScanError> {
    match kind {
        b'_' => return Ok(expect(input, at + 1, b"\r\n")?.map(|end| (Token::Null, end))),
        b'+' | b'-' | b':' | b',' | b'#' | b'(' => {}
        _ => return Err(ScanError::Syntax),
    }
    let rest = &input[at..input.len().min(at + MAX_LINE_BYTES)];
    match memchr::memchr(b'\r', rest) {
        Some(length) => Ok(expect(input, at + length, b"\r\n")?.map(|end| (Token::Line, end))),
        None if rest.len() == MAX_LINE_BYTES => Err(ScanError::Syntax),
        None => Ok(None),
    }
}

/// The number at `start`, and the end of its line.
#[inline]
fn length(input: &[u8], start: usize) -> Result<Option<(usize, usize)>, ScanError> {
    let mut at = start;
    let mut length = 0;
    loop {
        match input.get(at) {
            None => return Ok(None),
            Some(digit @ b'0'..=b'9') if at - start < 10 => {
                length = length * 10 + u64::from(digit - b'0')
            }
            Some(_) if at == start => return Err(ScanError::Syntax),
            Some(_) if length > MAX_REPLY_BYTES as u64 => return Err(ScanError::TooLong),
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
) -> Result<Option<usize>, ScanError> {
    match input.get(at..at + N) {
        None => Ok(None),
        Some(found) if found == text => Ok(Some(at + N)),
        Some(_) => Err(ScanError::Syntax),
    }
}

impl<'a> Reply<'a> {
    pub fn is_push(&self) -> bool {
        self.raw[0] == b'>'
    }

    /// Whether it is an array or a map of nothing but strings and nulls.
    pub fn is_flat(&self) -> bool {
        matches!(self.raw[0], b'*' | b'%') && self.non_strings == 1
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
        self.strings.iter().map(move |range| &raw[range.clone()])
    }

    /// The fields and values of a flat map.
    pub fn pairs(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone + use<'a> {
        let raw = self.raw;
        let pairs = self.strings.as_chunks().0.iter();
        pairs.map(move |[field, value]| (&raw[field.clone()], &raw[value.clone()]))
    }

    /// The string that follows the string `name` in a map, such as the reply to `HELLO`.
    pub fn value_of(&self, name: &str) -> Option<&'a [u8]> {
        self.strings()
            .skip_while(|string| *string != name.as_bytes())
            .nth(1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An encoded value, and the strings in it.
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
                let (encoded, strings): (Vec<_>, Vec<_>) = items.into_iter().unzip();
                (
                    [header.into_bytes(), encoded.concat()].concat(),
                    strings.concat(),
                )
            })
        })
    }

    /// Scans `encoded` as if it arrived up to each of `ends` in turn.
    fn scan(
        encoded: &[u8],
        ends: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Encoded>, ScanError> {
        let mut scanner = Scanner::default();
        let mut start = 0;
        let mut replies = Vec::new();
        for end in ends {
            while let Some(reply) = scanner.scan(&encoded[start..end])? {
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
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn replies_are_the_same_split_at_any_byte(replies in prop::collection::vec(value(), 1..4)) {
            let encoded: Vec<u8> = replies.iter().flat_map(|(encoded, _)| encoded.clone()).collect();
            prop_assert_eq!(&scan(&encoded, 0..=encoded.len()).unwrap(), &replies);
            for split in 0..encoded.len() {
                prop_assert_eq!(&scan(&encoded, [split, encoded.len()]).unwrap(), &replies);
            }
        }

        #[test]
        fn damage_has_one_outcome_however_it_arrives((mut encoded, _) in value(), at: prop::sample::Index) {
            let at = at.index(encoded.len());
            for byte in *b"\0\r\n-09$*%!_>x" {
                encoded[at] = byte;
                prop_assert_eq!(scan(&encoded, 0..=encoded.len()), scan(&encoded, [encoded.len()]));
            }
        }
    }

    #[test]
    fn impossible_replies_are_refused_without_waiting_for_more() {
        for encoded in [
            "HTTP/1.1 400",
            "$\r\n",
            "$-2\r\n",
            "!-1\r\n",
            ">-1\r\n",
            "%-1\r\n",
            "$1\r\nab\r\n",
            "*99999999999999999999\r\n",
            "$999999999\r\n",
        ] {
            assert!(
                scan(encoded.as_bytes(), [encoded.len()]).is_err(),
                "{encoded:?}"
            );
        }
        let endless = [b'+'; MAX_LINE_BYTES];
        assert!(scan(&endless, [endless.len()]).is_err());
    }
}
