//! Reads a ClientHello of any TLS version, and applies no TLS policy to it.

use std::borrow::Cow;

use rustls::pki_types::DnsName;

/// On the wire. A post-quantum hello takes 2 KiB, and one with a large ticket perhaps 8.
pub const MAX_SIZE: usize = 32 << 10;

const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const HOST_NAME: u8 = 0;
const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const ALPN: u16 = 16;

#[derive(Debug, Default, PartialEq)]
pub struct ClientHello {
    /// In lower case, without a port or a final dot. It is absent if the client sent no DNS name.
    pub server_name: Option<String>,
    /// In the client's order, as are the key exchanges.
    pub alpn: Vec<Vec<u8>>,
    pub(crate) key_exchanges: Vec<u16>,
}

#[derive(Debug, PartialEq)]
pub enum Error {
    NotTls,
    TooLarge,
}

/// `bytes` is all that the client has sent so far. `None` asks for more.
pub fn parse(bytes: &[u8]) -> Result<Option<ClientHello>, Error> {
    let mut records = Reader(&bytes[..bytes.len().min(MAX_SIZE)]);
    let mut message = Cow::Borrowed(&[][..]);
    loop {
        if !matches!(
            records.0,
            [] | [HANDSHAKE_RECORD] | [HANDSHAKE_RECORD, 3, ..]
        ) {
            return Err(Error::NotTls);
        }
        match records.take(3).and_then(|_| records.prefixed(2)) {
            None if bytes.len() >= MAX_SIZE => return Err(Error::TooLarge),
            None => return Ok(None),
            Some(Reader([])) => return Err(Error::NotTls),
            Some(Reader(fragment)) if message.is_empty() => message = fragment.into(),
            Some(Reader(fragment)) => message.to_mut().extend_from_slice(fragment),
        }
        if message[0] != CLIENT_HELLO {
            return Err(Error::NotTls);
        } else if let Some(body) = Reader(&message[1..]).prefixed(3) {
            return parse_body(body).map(Some).ok_or(Error::NotTls);
        }
    }
}

fn parse_body(mut body: Reader) -> Option<ClientHello> {
    let _version_and_random = body.take(34)?;
    let _session_id = body.prefixed(1)?;
    let _cipher_suites = body.prefixed(2)?;
    let _compression_methods = body.prefixed(1)?;
    let mut hello = ClientHello::default();
    if body.0.is_empty() {
        return Some(hello);
    }
    let mut extensions = body.prefixed(2)?;
    let mut has_server_name = false;
    while !extensions.0.is_empty() {
        let kind = extensions.u16()?;
        let mut extension = extensions.prefixed(2)?;
        match kind {
            // With two names, the target might act on another than the one that was routed by.
            SERVER_NAME if has_server_name => return None,
            SERVER_NAME => {
                let mut names = extension.prefixed(2)?;
                let is_host_name = names.take(1)? == [HOST_NAME];
                hello.server_name = host_name(names.prefixed(2)?.0).filter(|_| is_host_name);
                has_server_name = names.0.is_empty().then_some(true)?;
            }
            SUPPORTED_GROUPS => {
                let mut groups = extension.prefixed(2)?;
                hello.key_exchanges = std::iter::from_fn(|| groups.u16()).collect();
            }
            ALPN => {
                let mut protocols = extension.prefixed(2)?;
                while !protocols.0.is_empty() {
                    let protocol = protocols.prefixed(1).filter(|name| !name.0.is_empty())?;
                    hello.alpn.push(protocol.0.to_vec());
                }
            }
            _ => {}
        }
    }
    Some(hello)
}

/// Some clients send `HOST:PORT`.
fn host_name(sent: &[u8]) -> Option<String> {
    let sent = str::from_utf8(sent).ok()?;
    let host = match sent.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => sent,
    };
    DnsName::try_from(host).ok()?;
    Some(host.trim_end_matches('.').to_ascii_lowercase())
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    /// A field that follows its own length, which takes `width` bytes.
    fn prefixed(&mut self, width: usize) -> Option<Self> {
        let digits = self.take(width)?.iter();
        let length = digits.fold(0, |length, byte| length << 8 | usize::from(*byte));
        self.take(length).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn prefixed(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
    }

    /// A TLS 1.0 hello with these server_name extensions, without its record header.
    fn old_hello(names: &[&str]) -> Vec<u8> {
        let extension = |name: &&str| {
            let entry = [vec![0], prefixed(2, name.as_bytes())].concat();
            [vec![0, 0], prefixed(2, &prefixed(2, &entry))].concat()
        };
        let extensions: Vec<u8> = names.iter().flat_map(extension).collect();
        let fixed = [&[3, 1][..], &[7; 32], &[0, 0, 2, 0, 47, 1, 0]].concat();
        [
            vec![CLIENT_HELLO],
            prefixed(3, &[fixed, prefixed(2, &extensions)].concat()),
        ]
        .concat()
    }

    /// rustls's own hello, without its record headers.
    fn modern_hello(alpn: Vec<Vec<u8>>) -> Vec<u8> {
        let verifier = certs::Verifier::new(&certs::Trust::empty());
        let config = certs::Policy::default().client(verifier, None).unwrap();
        let name = "API.example".try_into().unwrap();
        let mut client =
            rustls::ClientConnection::new_with_alpn(config.into(), name, alpn).unwrap();
        let mut wire = Vec::new();
        client.write_tls(&mut wire).unwrap();
        let mut records = Reader(&wire);
        let fragments = std::iter::from_fn(|| records.take(3).and_then(|_| records.prefixed(2)));
        fragments.flat_map(|fragment| fragment.0).copied().collect()
    }

    fn parse_in_pieces(
        message: &[u8],
        record: usize,
        packet: usize,
    ) -> Result<Option<ClientHello>, Error> {
        let frame = |part: &[u8]| [vec![HANDSHAKE_RECORD, 3, 1], prefixed(2, part)].concat();
        let wire: Vec<u8> = message.chunks(record).flat_map(frame).collect();
        let ends = (0..wire.len()).step_by(packet).chain([wire.len()]);
        ends.map(|end| parse(&wire[..end]))
            .find_map(Result::transpose)
            .transpose()
    }

    #[test]
    fn the_name_is_read_from_any_version_and_without_its_port() {
        let name = |names: &[&str]| {
            parse_in_pieces(&old_hello(names), 999, 999).map(|it| it.unwrap().server_name)
        };
        assert_eq!(name(&["Legacy.test"]), Ok(Some("legacy.test".into())));
        assert_eq!(name(&["api.test."]), Ok(Some("api.test".into())));
        assert_eq!(name(&["api.test:8443"]), Ok(Some("api.test".into())));
        for names in [
            &[][..],
            &["10.0.0.1:443"],
            &["[::1]:443"],
            &["a\nb"],
            &["api.test:x"],
        ] {
            assert_eq!(name(names), Ok(None), "{names:?}");
        }
        assert_eq!(name(&["a.test", "b.test"]), Err(Error::NotTls));
    }

    #[test]
    fn a_name_of_another_type_is_no_host_name() {
        let mut message = old_hello(&["a.test"]);
        let name_type = message.len() - "a.test".len() - 3;
        message[name_type] = 1;
        let hello = parse_in_pieces(&message, 999, 999).unwrap().unwrap();
        assert_eq!(hello.server_name, None);
    }

    #[test]
    fn an_oversized_hello_is_refused() {
        let message = modern_hello(vec![vec![b'x'; 250]; 140]);
        assert_eq!(
            parse_in_pieces(&message, 16_384, 1460),
            Err(Error::TooLarge)
        );
    }

    proptest! {
        #![proptest_config(seed::proptest(64))]

        #[test]
        fn a_hello_reads_the_same_however_it_is_split(record in 1..2000usize, packet in 1..2000usize) {
            let alpn = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            let hello = parse_in_pieces(&modern_hello(alpn.clone()), record, packet).unwrap().unwrap();
            prop_assert_eq!(hello.server_name.as_deref(), Some("api.example"));
            prop_assert_eq!(hello.alpn, alpn);
            prop_assert_eq!(hello.key_exchanges.len(), 4);
        }

        #[test]
        fn noise_is_never_a_hello(noise in prop::collection::vec(any::<u8>(), 1..600)) {
            prop_assert!(!matches!(parse_in_pieces(&noise, 200, 70), Ok(Some(_))));
        }
    }
}
