//! Writes a ClientHello and reads the answer, for versions and suites that rustls will not speak.

use rustls::CipherSuite;

pub const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_HELLO: u8 = 2;

const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const POINT_FORMATS: u16 = 11;
const SIGNATURE_ALGORITHMS: u16 = 13;
const EXTENDED_MASTER_SECRET: u16 = 23;
const SUPPORTED_VERSIONS: u16 = 43;
const KEY_SHARE: u16 = 51;

/// TLS_EMPTY_RENEGOTIATION_INFO_SCSV (RFC 5746): listed among the suites, but not one.
const RENEGOTIATION_SCSV: u16 = 0x00ff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Ssl3 = 0x0300,
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    /// A ServerHello, or a HelloRetryRequest, which names the same choices.
    Hello {
        version: u16,
        suite: u16,
    },
    Alert,
    NotTls,
}

impl Version {
    pub const ALL: [Self; 5] = [
        Self::Tls13,
        Self::Tls12,
        Self::Tls11,
        Self::Tls10,
        Self::Ssl3,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ssl3 => "SSL 3.0",
            Self::Tls10 => "TLS 1.0",
            Self::Tls11 => "TLS 1.1",
            Self::Tls12 => "TLS 1.2",
            Self::Tls13 => "TLS 1.3",
        }
    }

    /// Every suite that has a name, for this version.
    pub fn suites(self) -> Vec<u16> {
        let candidates: Vec<u16> = match self {
            Self::Tls13 => (0x1301..=0x1305).collect(),
            // Modern ones come first, because some servers read only the start of a long list.
            _ => (0xcca8..=0xccae)
                .chain(0xc001..=0xc0ff)
                .chain(1..RENEGOTIATION_SCSV)
                .collect(),
        };
        let is_named = |suite: &u16| CipherSuite::from(*suite).as_str().is_some();
        candidates.into_iter().filter(is_named).collect()
    }
}

/// The IANA name.
pub fn suite_name(suite: u16) -> String {
    let name = CipherSuite::from(suite).as_str();
    name.map_or_else(
        || format!("0x{suite:04X}"),
        |name| name.replace("TLS13_", "TLS_"),
    )
}

/// One record, which offers `version` and `suites`.
pub fn client_hello(
    version: Version,
    suites: &[u16],
    name: Option<&str>,
    random: [u8; 32],
) -> Vec<u8> {
    let mut body = u16s(&[version.min(Version::Tls12) as u16]);
    body.extend(random);
    body.extend(vector(1, &[]));
    body.extend(vector(2, &u16s(&[suites, &[RENEGOTIATION_SCSV]].concat())));
    body.extend(vector(1, &[0]));
    body.extend(vector(2, &extensions(version, name)));
    let message = [vec![CLIENT_HELLO], vector(3, &body)].concat();
    let record_version = u16s(&[version.min(Version::Tls10) as u16]);
    [vec![HANDSHAKE], record_version, vector(2, &message)].concat()
}

fn extensions(version: Version, name: Option<&str>) -> Vec<u8> {
    let mut all = Vec::new();
    let mut add = |kind: u16, body: &[u8]| all.extend([u16s(&[kind]), vector(2, body)].concat());
    if let Some(name) = name {
        add(
            SERVER_NAME,
            &vector(2, &[vec![0], vector(2, name.as_bytes())].concat()),
        );
    }
    add(EXTENDED_MASTER_SECRET, &[]);
    add(POINT_FORMATS, &vector(1, &[0]));
    // X25519, the NIST curves, X448 and the Brainpool curves.
    let mut groups = vec![29, 23, 24, 25, 30, 26, 27, 28];
    if version == Version::Tls13 {
        // The ML-KEM hybrids, and finite fields.
        groups.extend((0x11eb..=0x11ed).chain(0x0100..=0x0104));
        add(SUPPORTED_VERSIONS, &vector(1, &u16s(&[version as u16])));
        // With no share the server asks for a retry, which costs it no cryptography.
        add(KEY_SHARE, &vector(2, &[]));
    }
    add(SUPPORTED_GROUPS, &vector(2, &u16s(&groups)));
    if version >= Version::Tls12 {
        // RSA-PSS and EdDSA, then RSA, DSA and ECDSA with each hash from SHA-512 down to SHA-1.
        let classic = (2..=6)
            .rev()
            .flat_map(|hash| (1..=3).map(move |key| hash << 8 | key));
        let schemes: Vec<u16> = (0x0804..=0x080b).chain(classic).collect();
        add(SIGNATURE_ALGORITHMS, &vector(2, &u16s(&schemes)));
    }
    all
}

/// Reads a server's first bytes. `None` means that more are needed.
pub fn parse_reply(mut bytes: &[u8]) -> Option<Reply> {
    let mut message = Vec::new();
    loop {
        if ![ALERT, HANDSHAKE].contains(bytes.first()?) {
            return Some(Reply::NotTls);
        }
        let kind = take(&mut bytes, 3)?[0];
        let fragment = take_vector(&mut bytes, 2)?;
        match (kind, fragment) {
            // A warning, such as for an unknown server name, may precede the hello.
            (ALERT, [1, _]) => continue,
            (ALERT, _) => return Some(Reply::Alert),
            _ => message.extend(fragment),
        }
        if let [kind, rest @ ..] = &message[..]
            && let Some(body) = take_vector(&mut { rest }, 3)
        {
            let hello = server_hello(body).filter(|_| *kind == SERVER_HELLO);
            return Some(hello.unwrap_or(Reply::NotTls));
        }
    }
}

fn server_hello(mut body: &[u8]) -> Option<Reply> {
    let mut version = take_u16(&mut body)?;
    let _random = take(&mut body, 32)?;
    let _session = take_vector(&mut body, 1)?;
    let suite = take_u16(&mut body)?;
    let _compression = take(&mut body, 1)?;
    let mut extensions = take_vector(&mut body, 2).unwrap_or_default();
    while let Some(kind) = take_u16(&mut extensions) {
        let mut extension = take_vector(&mut extensions, 2)?;
        if kind == SUPPORTED_VERSIONS {
            version = take_u16(&mut extension)?;
        }
    }
    Some(Reply::Hello { version, suite })
}

fn u16s(u16s: &[u16]) -> Vec<u8> {
    u16s.iter().flat_map(|value| value.to_be_bytes()).collect()
}

/// A TLS vector: `body` after a length of `width` bytes.
fn vector(width: usize, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes()[4 - width..], body].concat()
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    bytes.split_off(..count)
}

fn take_u16(bytes: &mut &[u8]) -> Option<u16> {
    take(bytes, 2)?.try_into().ok().map(u16::from_be_bytes)
}

fn take_vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = take(bytes, width)?
        .iter()
        .fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    take(bytes, length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn records(message: &[u8], size: usize) -> Vec<u8> {
        let record = |fragment| [vec![HANDSHAKE, 3, 3], vector(2, fragment)].concat();
        message.chunks(size).flat_map(record).collect()
    }

    fn tls13_hello(suite: u16) -> Vec<u8> {
        let extension = u16s(&[SUPPORTED_VERSIONS, 2, 0x0304]);
        let body = [
            vec![3, 3],
            vec![7; 32],
            vec![0],
            u16s(&[suite]),
            vec![0],
            vector(2, &extension),
        ];
        [vec![SERVER_HELLO], vector(3, &body.concat())].concat()
    }

    #[test]
    fn rustls_reads_our_hello() {
        let hello = client_hello(
            Version::Tls13,
            &Version::Tls13.suites(),
            Some("a.test"),
            [0; 32],
        );
        let mut acceptor = rustls::server::Acceptor::default();
        acceptor.read_tls(&mut &hello[..]).unwrap();
        let accepted = acceptor
            .accept()
            .map_err(|(error, _)| error)
            .unwrap()
            .unwrap();
        assert_eq!(accepted.client_hello().server_name(), Some("a.test"));
    }

    #[test]
    fn only_a_fatal_alert_is_a_refusal() {
        let warning = vec![ALERT, 3, 3, 0, 2, 1, 112];
        let hello = parse_reply(&[warning, records(&tls13_hello(0x1301), 99)].concat());
        assert!(matches!(hello, Some(Reply::Hello { .. })));
        assert_eq!(parse_reply(&[ALERT, 3, 3, 0, 2, 2, 70]), Some(Reply::Alert));
        assert_eq!(parse_reply(b"HTTP/1.1 400"), Some(Reply::NotTls));
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn a_hello_reads_the_same_however_it_is_cut(suite: u16, size in 1..60usize) {
            let bytes = records(&tls13_hello(suite), size);
            for end in 0..bytes.len() {
                prop_assert_eq!(parse_reply(&bytes[..end]), None);
            }
            prop_assert_eq!(parse_reply(&bytes), Some(Reply::Hello { version: 0x0304, suite }));
        }

        #[test]
        fn a_damaged_hello_is_never_taken_for_a_refusal(at in 0..50usize, byte: u8) {
            let mut message = tls13_hello(0x1301);
            message[at] = byte;
            prop_assert_ne!(parse_reply(&records(&message, 99)), Some(Reply::Alert));
        }
    }
}
