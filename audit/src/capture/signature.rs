//! Recognises plaintext. Each test needs enough structure that ciphertext does not meet it by chance.

use super::summary::Role::{self, Client, Server};
use crate::starttls::mysql;

/// How much of a sample is examined.
const SAMPLE_BYTES: usize = 1024;
/// Random bytes start such a run about once in 10^20.
pub const LONG_TEXT_BYTES: usize = 48;

type Signature = (&'static str, Option<Role>);

const PREFIXES: [(&[u8], Signature); 16] = [
    (b"HTTP/1.", ("http", Some(Server))),
    (b"PRI * HTTP/2.0\r\n", ("http", Some(Client))),
    (b"+OK\r\n", ("redis", Some(Server))),
    (b"+PONG\r\n", ("redis", Some(Server))),
    (b"+FULLRESYNC ", ("redis", Some(Server))),
    (b"-ERR ", ("redis", Some(Server))),
    (b"-NOAUTH ", ("redis", Some(Server))),
    (b"PING\r\n", ("redis", Some(Client))),
    (b"RCmb\0", ("redis", None)),
    (b"MAIL FROM:", ("smtp", Some(Client))),
    (b"RCPT TO:", ("smtp", Some(Client))),
    (b"AMQP\0", ("amqp", Some(Client))),
    (b"R\0\0\0\x08\0\0\0\0", ("postgresql", Some(Server))),
    (b"Z\0\0\0\x05", ("postgresql", Some(Server))),
    (b"\0\0\0\x10\x04\xd2\x16\x2e", ("postgresql", Some(Client))),
    (b"\x07\0\0\x01\0\0\0", ("mysql", Some(Server))),
];

const HTTP_METHODS: [&[u8]; 8] = [
    b"GET /",
    b"HEAD /",
    b"POST /",
    b"PUT /",
    b"DELETE /",
    b"PATCH /",
    b"OPTIONS ",
    b"CONNECT ",
];

/// The plaintext protocol whose message `bytes` start with, and the role of its sender.
pub fn recognise(bytes: &[u8]) -> Option<Signature> {
    if let Some((_, found)) = PREFIXES
        .iter()
        .find(|(prefix, _)| bytes.starts_with(prefix))
    {
        return Some(*found);
    }
    if HTTP_METHODS.iter().any(|method| bytes.starts_with(method)) {
        return Some(("http", Some(Client)));
    }
    redis(bytes).or_else(|| binary(bytes))
}

fn redis(bytes: &[u8]) -> Option<Signature> {
    let (kind, rest) = bytes.split_first()?;
    let digits = rest
        .iter()
        .take(10)
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let rest = rest[digits..]
        .strip_prefix(b"\r\n")
        .filter(|_| digits > 0)?;
    match kind {
        // Commands and some replies are arrays of strings.
        b'*' if rest.starts_with(b"$") => Some(("redis", None)),
        b'$' => {
            let length = str::from_utf8(&bytes[1..=digits]).ok()?.parse().ok()?;
            rest.get(length..)?
                .starts_with(b"\r\n")
                .then_some(("redis", Some(Server)))
        }
        _ => None,
    }
}

fn binary(bytes: &[u8]) -> Option<Signature> {
    const MONGODB_OP_QUERY: [u8; 4] = 2004u32.to_le_bytes();
    const MONGODB_OP_MSG: [u8; 4] = 2013u32.to_le_bytes();
    let has_text_at = |at: usize| {
        bytes
            .get(at..at + 6)
            .is_some_and(|text| text.iter().all(is_printable))
    };
    match bytes {
        // A StartupMessage, then a Query, a Parse and a SASL request.
        [0, 0, _, _, 0, 3, 0, _, b'a'..=b'z', ..] => Some(("postgresql", Some(Client))),
        [b'Q', 0, 0, ..] if has_text_at(5) && bytes.ends_with(&[0]) => {
            Some(("postgresql", Some(Client)))
        }
        [b'P', 0, 0, _, _, 0, ..] if has_text_at(6) => Some(("postgresql", Some(Client))),
        [b'R', 0, 0, 0, _, 0, 0, 0, 3..=10, ..] => Some(("postgresql", Some(Server))),
        // A HandshakeResponse, then COM_QUERY and COM_STMT_PREPARE.
        [_, _, 0, 1, payload @ ..]
            if payload.len() > mysql::SSL_REQUEST_BYTES && mysql::has_filler(payload) =>
        {
            Some(("mysql", Some(Client)))
        }
        [low, high, 0, 0, 3 | 22, ..]
            if has_text_at(7)
                && bytes.len() == 4 + usize::from(u16::from_le_bytes([*low, *high])) =>
        {
            Some(("mysql", Some(Client)))
        }
        [0x10, _, 0, 4, b'M', b'Q', b'T', b'T', ..] => Some(("mqtt", Some(Client))),
        [_, _, _, 0, _, _, _, _, 0, 0, 0, 0, rest @ ..]
            if rest.starts_with(&MONGODB_OP_MSG) || rest.starts_with(&MONGODB_OP_QUERY) =>
        {
            Some(("mongodb", Some(Client)))
        }
        _ => None,
    }
}

/// Whether nearly all of `bytes` is text. Ciphertext can meet this if it is only a few bytes long.
pub fn is_text(bytes: &[u8]) -> bool {
    let sample = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    let text: usize = sample
        .utf8_chunks()
        .map(|chunk| chunk.valid())
        .map(count_text)
        .sum();
    match sample.len() {
        0..4 => false,
        4..8 => sample.iter().all(is_printable) && sample.ends_with(b"\n"),
        8..16 => sample.iter().all(is_printable),
        length => text * 10 >= length * 9 && is_varied(sample),
    }
}

/// Whether there is a long run of text near the start of `bytes`.
pub fn has_long_text(bytes: &[u8]) -> bool {
    let sample = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    // Such a run covers the whole of one of these, and most are ruled out by their first bytes.
    let has_block = sample
        .chunks_exact(LONG_TEXT_BYTES / 2)
        .any(|block| block.iter().all(is_printable));
    let mut runs = sample.split(|byte| !is_printable(byte));
    has_block && runs.any(|run| run.len() >= LONG_TEXT_BYTES && is_varied(run))
}

/// For bytes that are known to start a message, and not to be TLS.
pub fn starts_with_line(bytes: &[u8]) -> bool {
    let run = bytes
        .split(|byte| !is_printable(byte))
        .next()
        .unwrap_or_default();
    run.len() >= 16 && run.contains(&b'\n') && is_varied(run)
}

pub fn lists_ssh_algorithms(bytes: &[u8]) -> bool {
    let sample = String::from_utf8_lossy(&bytes[..bytes.len().min(SAMPLE_BYTES)]);
    [
        "@openssh.com,",
        ",hmac-sha",
        ",diffie-hellman-group",
        ",ecdh-sha2-",
    ]
    .iter()
    .any(|part| sample.contains(part))
}

fn count_text(text: &str) -> usize {
    let kept = text
        .chars()
        .filter(|c| !c.is_control() || c.is_ascii_whitespace());
    kept.map(char::len_utf8).sum()
}

pub fn is_printable(byte: &u8) -> bool {
    matches!(byte, b' '..=b'~' | b'\t' | b'\r' | b'\n')
}

/// Padding is not text.
fn is_varied(bytes: &[u8]) -> bool {
    let seen = bytes
        .iter()
        .fold(0u128, |seen, byte| seen | 1 << (byte & 0x7f));
    seen.count_ones() >= 5
}
