//! Reads the server name that a client asks for, and tells a malformed one from none.

use std::net::{IpAddr, SocketAddr};

use super::codec::{records, take, take_message, take_u16, take_vector};
use super::names::Version;

const SERVER_NAME: u16 = 0;

#[derive(Debug)]
pub enum SentName {
    Absent,
    /// A DNS name or an IP address.
    Valid(Box<str>),
    /// A server may act on a name that the audit cannot check.
    Unreadable,
}

impl SentName {
    /// `None` means that `messages` does not start with a whole ClientHello.
    pub fn of(messages: &[u8]) -> Option<Self> {
        let (_, body) = take_message(&mut &messages[..])?;
        let Ok(Some(hello)) = transport::hello::parse(&records(Version::TLS12.0, messages)) else {
            return Some(Self::Unreadable);
        };
        Some(match (hello.server_name, first_name(body)) {
            (Some(name), _) => Self::Valid(name.into()),
            (None, Some(name)) => address(name).map_or(Self::Unreadable, |address| {
                Self::Valid(address.to_string().into())
            }),
            (None, None) => Self::Absent,
        })
    }
}

/// As it was sent, in the body of a well-formed hello.
fn first_name(mut body: &[u8]) -> Option<&[u8]> {
    let _version_and_random = take(&mut body, 34)?;
    let _session = take_vector(&mut body, 1)?;
    let _suites = take_vector(&mut body, 2)?;
    let _compression = take_vector(&mut body, 1)?;
    let mut extensions = take_vector(&mut body, 2)?;
    loop {
        let kind = take_u16(&mut extensions)?;
        let mut extension = take_vector(&mut extensions, 2)?;
        if kind == SERVER_NAME {
            let _list_length_and_type = take(&mut extension, 3)?;
            return take_vector(&mut extension, 2);
        }
    }
}

/// RFC 6066 forbids an address here, but some clients send the one that they dial.
fn address(name: &[u8]) -> Option<IpAddr> {
    let name = str::from_utf8(name).ok()?;
    let with_port = name.parse().map(|socket: SocketAddr| socket.ip());
    with_port.or(name.trim_matches(['[', ']']).parse()).ok()
}
