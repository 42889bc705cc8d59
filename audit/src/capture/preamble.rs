//! What a protocol may send in the clear before it encrypts: a PROXY header, the STARTTLS exchange,
//! or SSH's key exchange. It reads one direction, a message at a time.

use transport::proxy_protocol;

use super::records;
use super::signature::is_printable;
use super::summary::Role::{self, Client, Server};
use crate::starttls::{mysql, postgres};

/// Room for SSH's post-quantum key exchange, and a host certificate.
const MAX_BYTES: usize = 32 << 10;
const MAX_LINE_BYTES: usize = 1024;
const LDAP_START_TLS: &[u8] = b"1.3.6.1.4.1.1466.20037";
const SSH_KEXINIT: u8 = 20;
const SSH_NEWKEYS: u8 = 21;

/// How a server's text starts. FTP greets as SMTP does, and a capture may lack the greeting.
const GREETINGS: [(&str, &str); 5] = [
    ("220 ", "smtp"),
    ("220-", "smtp"),
    ("250-", "smtp"),
    ("* OK", "imap"),
    ("+OK ", "pop3"),
];
/// All that a client may say before TLS. A final space allows an argument.
const COMMANDS: [(&str, &str); 8] = [
    ("EHLO ", "smtp"),
    ("LHLO ", "smtp"),
    ("STARTTLS", "smtp"),
    ("CAPA", "pop3"),
    ("STLS", "pop3"),
    ("FEAT", "ftp"),
    ("AUTH TLS", "ftp"),
    ("AUTH SSL", "ftp"),
];
/// These follow a tag.
const IMAP_COMMANDS: [&str; 2] = ["CAPABILITY", "STARTTLS"];

#[derive(Default)]
pub struct Preamble {
    pub protocol: Option<&'static str>,
    pub role: Option<Role>,
    bytes: usize,
    has_text: bool,
    /// The server has said more than a greeting and SMTP's answer to EHLO.
    has_free_text: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    /// A message of the preamble, with its length.
    Message(usize),
    /// SSH's last message in the clear.
    NewKeys,
    Incomplete,
    Other,
}

impl Preamble {
    /// `is_last` means that no bytes directly follow these.
    pub fn next(&mut self, bytes: &[u8], is_last: bool) -> Next {
        let next = match self.protocol {
            Some("ssh") => ssh_packet(bytes),
            _ => self.first_match(bytes, is_last),
        };
        match next {
            Next::Message(length) if self.bytes + length <= MAX_BYTES => self.bytes += length,
            Next::Message(_) => return Next::Other,
            Next::Incomplete if bytes.len() > MAX_BYTES => return Next::Other,
            _ => {}
        }
        next
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn has_text(&self) -> bool {
        self.has_text
    }

    /// Whether it was data after all, if no TLS follows.
    pub fn has_free_text(&self) -> bool {
        self.has_free_text
    }

    fn first_match(&mut self, bytes: &[u8], is_last: bool) -> Next {
        let answer = |bytes: &[u8]| postgres_answer(bytes, is_last);
        type Parser<'a> = &'a dyn Fn(&[u8]) -> Next;
        let binary: [(Parser, _, _); 7] = [
            (&proxy_header, None, Client),
            (&postgres_request, Some("postgresql"), Client),
            (&answer, Some("postgresql"), Server),
            (&mysql_greeting, Some("mysql"), Server),
            (&mysql_ssl_request, Some("mysql"), Client),
            (&ldap_request, Some("ldap"), Client),
            (&ldap_response, Some("ldap"), Server),
        ];
        let mut is_incomplete = false;
        for (parse, protocol, role) in binary {
            if self.protocol.is_some_and(|known| Some(known) != protocol) {
                continue;
            }
            match parse(bytes) {
                Next::Message(length) => {
                    self.protocol = protocol;
                    self.role = Some(role);
                    return Next::Message(length);
                }
                next => is_incomplete |= next == Next::Incomplete,
            }
        }
        match self.line(bytes) {
            Next::Other if is_incomplete => Next::Incomplete,
            next => next,
        }
    }

    fn line(&mut self, bytes: &[u8]) -> Next {
        let mut start = bytes.iter().take(MAX_LINE_BYTES);
        let end = match start.position(|byte| *byte == b'\n' || !is_printable(byte)) {
            Some(end) if bytes[end] == b'\n' => end,
            None if bytes.len() < MAX_LINE_BYTES => return Next::Incomplete,
            _ => return Next::Other,
        };
        let line = String::from_utf8_lossy(bytes[..end].trim_ascii_end()).to_ascii_uppercase();
        if self.has_text && self.role == Some(Server) {
            self.has_free_text |= !line.starts_with("220") && !line.starts_with("250");
        } else if self.protocol.is_none()
            && (line.starts_with("SSH-2.0-") || line.starts_with("SSH-1.99-"))
        {
            self.protocol = Some("ssh");
        } else if let Some((protocol, role)) = classify_line(&line)
            && (self.protocol.is_none() || self.has_text && role == Client)
        {
            self.protocol = Some(protocol);
            self.role = Some(role);
            self.has_text = true;
        } else {
            return Next::Other;
        }
        Next::Message(end + 1)
    }

    /// Whether the start of a line, which nothing follows, may belong to the preamble.
    pub fn allows_partial_line(&self, bytes: &[u8]) -> bool {
        let line = String::from_utf8_lossy(bytes).to_ascii_uppercase();
        let mut starts = GREETINGS
            .iter()
            .chain(&COMMANDS)
            .map(|(start, _)| *start)
            .chain(["SSH-", "PROXY "]);
        // An IMAP command starts with any tag.
        self.role == Some(Server)
            || bytes.len() < 24
            || !bytes.iter().all(is_printable)
            || starts.any(|start| line.starts_with(start) || start.starts_with(line.trim_end()))
    }
}

/// `line` is in upper case.
fn classify_line(line: &str) -> Option<(&'static str, Role)> {
    if let Some((_, protocol)) = GREETINGS.iter().find(|(start, _)| line.starts_with(start)) {
        return Some((protocol, Server));
    }
    let is_command = |command: &str| match line.strip_prefix(command) {
        Some(argument) if command.ends_with(' ') => !argument.contains(' '),
        rest => rest == Some(""),
    };
    if let Some((_, protocol)) = COMMANDS.iter().find(|(command, _)| is_command(command)) {
        return Some((protocol, Client));
    }
    let (_tag, command) = line.split_once(' ')?;
    match command.starts_with("OK ") {
        true => Some(("imap", Server)),
        false => IMAP_COMMANDS.contains(&command).then_some(("imap", Client)),
    }
}

fn whole(bytes: &[u8], length: usize) -> Next {
    if bytes.len() >= length {
        Next::Message(length)
    } else {
        Next::Incomplete
    }
}

fn literal(bytes: &[u8], message: &[u8]) -> Next {
    match bytes
        .iter()
        .zip(message)
        .all(|(found, expected)| found == expected)
    {
        true => whole(bytes, message.len()),
        false => Next::Other,
    }
}

fn proxy_header(bytes: &[u8]) -> Next {
    if literal(bytes, b"PROXY ") == Next::Other && literal(bytes, b"\r\n\r\n\0") == Next::Other {
        return Next::Other;
    }
    match proxy_protocol::parse(bytes) {
        Ok(Some(header)) => Next::Message(header.length),
        Ok(None) => Next::Incomplete,
        Err(_) => Next::Other,
    }
}

fn postgres_request(bytes: &[u8]) -> Next {
    match literal(bytes, &postgres::SSL_REQUEST) {
        Next::Other => literal(bytes, &postgres::GSSENC_REQUEST),
        next => next,
    }
}

/// One letter, which only what follows can tell from the start of a word.
fn postgres_answer(bytes: &[u8], is_last: bool) -> Next {
    let (length, rest) = match bytes {
        [postgres::NO, postgres::YES, rest @ ..] => (2, rest),
        [postgres::NO | postgres::YES, rest @ ..] => (1, rest),
        _ => return Next::Other,
    };
    match records::could_start_header(rest) {
        true if is_last || rest.len() >= records::HEADER_BYTES => Next::Message(length),
        true => Next::Incomplete,
        false => Next::Other,
    }
}

fn mysql_greeting(bytes: &[u8]) -> Next {
    match bytes {
        _ if mysql::is_greeting(bytes) => whole(bytes, 4 + usize::from(bytes[0])),
        [_, rest @ ..]
            if rest.len() < 5 && literal(rest, &[0, 0, 0, mysql::GREETING]) != Next::Other =>
        {
            Next::Incomplete
        }
        _ => Next::Other,
    }
}

fn mysql_ssl_request(bytes: &[u8]) -> Next {
    let length = 4 + mysql::SSL_REQUEST_BYTES;
    match literal(bytes, &[mysql::SSL_REQUEST_BYTES as u8, 0, 0, 1]) {
        Next::Other => Next::Other,
        _ if bytes
            .get(4..length)
            .is_some_and(|payload| !mysql::is_ssl_request(payload)) =>
        {
            Next::Other
        }
        _ => whole(bytes, length),
    }
}

fn ldap_request(bytes: &[u8]) -> Next {
    match ldap_operation(bytes, 0x77) {
        Next::Message(length) if !bytes[..length].ends_with(LDAP_START_TLS) => Next::Other,
        next => next,
    }
}

fn ldap_response(bytes: &[u8]) -> Next {
    ldap_operation(bytes, 0x78)
}

/// A short LDAPMessage: a sequence of a message id and the operation with this tag.
fn ldap_operation(bytes: &[u8], tag: u8) -> Next {
    match bytes {
        [0x30, length @ 0..0x80, 2, 1, _, found, ..] if *found == tag => {
            whole(bytes, 2 + usize::from(*length))
        }
        [0x30, 0x84, 0, 0, 0, length, 2, 1, _, found, ..] if *found == tag => {
            whole(bytes, 6 + usize::from(*length))
        }
        [0x30, ..] if bytes.len() < 10 => Next::Incomplete,
        _ => Next::Other,
    }
}

fn ssh_packet(bytes: &[u8]) -> Next {
    let Some((&[a, b, c, d, _padding, kind], body)) = bytes.split_first_chunk() else {
        return Next::Incomplete;
    };
    let length = 4 + u32::from_be_bytes([a, b, c, d]) as usize;
    // Numbers from 50 belong to the sign-in, which must be encrypted.
    if length > MAX_BYTES || !length.is_multiple_of(8) || kind >= 50 {
        return Next::Other;
    }
    match (whole(bytes, length), kind) {
        (Next::Message(_), SSH_NEWKEYS) => Next::NewKeys,
        (Next::Message(_), SSH_KEXINIT) if prefers_no_cipher(body) => Next::Other,
        (next, _) => next,
    }
}

/// After a cookie, a KEXINIT lists key exchanges, host keys, and the ciphers of each direction.
fn prefers_no_cipher(kexinit: &[u8]) -> bool {
    let mut rest = kexinit.get(16..).unwrap_or_default();
    let lists = std::iter::from_fn(|| {
        let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        rest.split_off(..length as usize)
    });
    lists
        .skip(2)
        .take(2)
        .any(|ciphers| ciphers.starts_with(b"none"))
}
