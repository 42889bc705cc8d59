//! TLS's type codes, integers and vectors.

pub const CHANGE_CIPHER_SPEC: u8 = 20;
pub const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
pub const APPLICATION_DATA: u8 = 23;

pub const CLIENT_HELLO: u8 = 1;
pub const SERVER_HELLO: u8 = 2;

pub const SUPPORTED_VERSIONS: u16 = 43;
pub const KEY_SHARE: u16 = 51;

const MAX_FRAGMENT_BYTES: usize = 1 << 14;

/// Puts handshake messages into records.
pub fn records(version: u16, messages: &[u8]) -> Vec<u8> {
    let record = |fragment| [vec![HANDSHAKE], u16s(&[version]), vector(2, fragment)].concat();
    messages
        .chunks(MAX_FRAGMENT_BYTES)
        .flat_map(record)
        .collect()
}

/// The type and body of the next handshake message, if all of it is there.
pub fn take_message<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    Some((take(bytes, 1)?[0], take_vector(bytes, 3)?))
}

pub fn u16s(u16s: &[u16]) -> Vec<u8> {
    u16s.iter().flat_map(|value| value.to_be_bytes()).collect()
}

/// A TLS vector: `body` after a length of `width` bytes.
pub fn vector(width: usize, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes()[4 - width..], body].concat()
}

pub fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    bytes.split_off(..count)
}

pub fn take_u16(bytes: &mut &[u8]) -> Option<u16> {
    take(bytes, 2)?.try_into().ok().map(u16::from_be_bytes)
}

pub fn take_vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = take(bytes, width)?
        .iter()
        .fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    take(bytes, length)
}
