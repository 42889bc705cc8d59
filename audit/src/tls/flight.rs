//! Reads a server's first flight: its hello and, before TLS 1.3, its certificates and group.

use rustls::pki_types::CertificateDer;

use super::codec::{ALERT, HANDSHAKE, KEY_SHARE, SERVER_HELLO, SUPPORTED_VERSIONS};
use super::codec::{take, take_message, take_u16, take_vector};
use super::names::{Group, Suite, Version};

const CERTIFICATE: u8 = 11;
const SERVER_KEY_EXCHANGE: u8 = 12;
const CERTIFICATE_STATUS: u8 = 22;
const NAMED_CURVE: u8 = 3;
/// How the `random` of a HelloRetryRequest starts (RFC 8446, 4.1.3).
const RETRY_RANDOM: [u8; 8] = [0xcf, 0x21, 0xad, 0x74, 0xe5, 0x9a, 0x61, 0x11];

/// What a server chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub version: Version,
    pub suite: Suite,
    pub group: Option<Group>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Flight {
    pub choice: Choice,
    /// A HelloRetryRequest, which names the same choices as a ServerHello.
    pub is_retry: bool,
    pub chain: Vec<CertificateDer<'static>>,
    /// Whether later messages can add nothing.
    pub is_complete: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Flight(Flight),
    Alert,
    NotTls,
}

impl Reply {
    /// Reads a server's first records. `None` means that more are needed.
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let mut messages = Vec::new();
        let mut end = None;
        while let Some(&kind) = bytes.first() {
            if kind != ALERT && kind != HANDSHAKE {
                end = Some(Self::NotTls);
                break;
            }
            match (
                kind,
                take(&mut bytes, 3).and_then(|_| take_vector(&mut bytes, 2)),
            ) {
                (_, None) => break,
                // A warning, such as for an unknown server name, may precede the hello.
                (ALERT, Some([1, _])) => {}
                (ALERT, _) => {
                    end = Some(Self::Alert);
                    break;
                }
                (_, Some(fragment)) => messages.extend(fragment),
            }
        }
        if take_message(&mut &messages[..]).is_none() {
            return end;
        }
        let Some(mut flight) = Flight::parse(&messages) else {
            return Some(Self::NotTls);
        };
        flight.is_complete |= end.is_some();
        Some(Self::Flight(flight))
    }
}

impl Flight {
    /// `messages` is the content of the server's handshake records so far. `None` means that it
    /// does not start with a whole ServerHello.
    pub fn parse(mut messages: &[u8]) -> Option<Self> {
        let (SERVER_HELLO, hello) = take_message(&mut messages)? else {
            return None;
        };
        let mut flight = Self::of_hello(hello)?;
        let mut certificates = &[][..];
        let mut optional = &[CERTIFICATE, CERTIFICATE_STATUS][..];
        while !flight.is_complete
            && let Some((kind, mut body)) = take_message(&mut messages)
        {
            match optional.iter().position(|expected| *expected == kind) {
                Some(at) => optional = &optional[at + 1..],
                None => flight.is_complete = true,
            }
            match kind {
                CERTIFICATE => certificates = take_vector(&mut body, 3).unwrap_or_default(),
                SERVER_KEY_EXCHANGE => flight.choice.group = group(flight.choice.suite, body),
                _ => {}
            }
        }
        while let Some(der) = take_vector(&mut certificates, 3).filter(|der| !der.is_empty()) {
            flight.chain.push(der.to_vec().into());
        }
        Some(flight)
    }

    fn of_hello(mut body: &[u8]) -> Option<Self> {
        let mut version = take_u16(&mut body).filter(|code| code >> 8 == 3)?;
        let random = take(&mut body, 32)?;
        let _session = take_vector(&mut body, 1)?;
        let suite = Suite(take_u16(&mut body)?);
        let _compression = take(&mut body, 1)?;
        let mut extensions = match body {
            [] => body,
            _ => take_vector(&mut body, 2)?,
        };
        let mut group = None;
        while let Some(kind) = take_u16(&mut extensions) {
            let mut extension = take_vector(&mut extensions, 2)?;
            match kind {
                SUPPORTED_VERSIONS => version = take_u16(&mut extension)?,
                KEY_SHARE => group = take_u16(&mut extension).map(Group::Named),
                _ => {}
            }
        }
        let version = Version(version);
        Some(Self {
            choice: Choice {
                version,
                suite,
                group,
            },
            is_retry: random.starts_with(&RETRY_RANDOM),
            chain: Vec::new(),
            is_complete: version >= Version::TLS13,
        })
    }
}

/// The group in a ServerKeyExchange.
fn group(suite: Suite, mut body: &[u8]) -> Option<Group> {
    if suite.uses_psk() {
        let _hint = take_vector(&mut body, 2)?;
    }
    if suite.uses_curve() {
        let is_named = take(&mut body, 1)? == [NAMED_CURVE];
        return take_u16(&mut body).filter(|_| is_named).map(Group::Named);
    }
    let prime = take_vector(&mut body, 2).filter(|_| suite.uses_prime())?;
    let start = prime.iter().position(|byte| *byte != 0)?;
    let bits = (prime.len() - start) * 8 - prime[start].leading_zeros() as usize;
    Some(Group::Prime(bits.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tls::codec::{u16s, vector};

    fn records(message: &[u8], size: usize) -> Vec<u8> {
        let record = |fragment| [vec![HANDSHAKE, 3, 3], vector(2, fragment)].concat();
        message.chunks(size).flat_map(record).collect()
    }

    fn hello(suite: u16, extensions: &[u16]) -> Vec<u8> {
        let fields = [vec![3, 3], vec![7; 32], vec![0], u16s(&[suite]), vec![0]];
        let body = [fields.concat(), vector(2, &u16s(extensions))].concat();
        [vec![SERVER_HELLO], vector(3, &body)].concat()
    }

    fn tls13_hello(suite: u16) -> Vec<u8> {
        hello(suite, &[SUPPORTED_VERSIONS, 2, 0x0304])
    }

    #[test]
    fn only_a_fatal_alert_is_a_refusal() {
        let warning = vec![ALERT, 3, 3, 0, 2, 1, 112];
        let hello = Reply::parse(&[warning, records(&tls13_hello(0x1301), 99)].concat());
        assert!(matches!(hello, Some(Reply::Flight(_))));
        assert_eq!(
            Reply::parse(&[ALERT, 3, 3, 0, 2, 2, 70]),
            Some(Reply::Alert)
        );
        assert_eq!(Reply::parse(b"HTTP/1.1 400"), Some(Reply::NotTls));
    }

    #[test]
    fn a_prime_is_measured_without_its_leading_zeros() {
        const DHE_RSA_WITH_AES_128_GCM: u16 = 0x009e;
        let prime = [vec![0, 0x7f], vec![1; 127]].concat();
        let key_exchange = [vec![SERVER_KEY_EXCHANGE], vector(3, &vector(2, &prime))];
        let messages = [hello(DHE_RSA_WITH_AES_128_GCM, &[]), key_exchange.concat()].concat();
        let flight = Flight::parse(&messages).unwrap();
        assert_eq!(flight.choice.group, Some(Group::Prime(1023)));
        assert!(flight.is_complete);
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn a_hello_reads_the_same_however_it_is_cut(suite: u16, size in 1..60usize) {
            let bytes = records(&tls13_hello(suite), size);
            for end in 0..bytes.len() {
                prop_assert_eq!(Reply::parse(&bytes[..end]), None);
            }
            let Some(Reply::Flight(flight)) = Reply::parse(&bytes) else { panic!() };
            prop_assert_eq!((flight.choice.version, flight.choice.suite), (Version::TLS13, Suite(suite)));
        }

        #[test]
        fn a_damaged_hello_is_never_taken_for_a_refusal(at in 0..50usize, byte: u8) {
            let mut message = tls13_hello(0x1301);
            message[at] = byte;
            prop_assert_ne!(Reply::parse(&records(&message, 99)), Some(Reply::Alert));
        }
    }
}
