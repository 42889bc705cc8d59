//! Writes a ClientHello, for versions, suites and groups that rustls will not speak.

use super::codec::{CLIENT_HELLO, KEY_SHARE, SUPPORTED_VERSIONS, records, u16s, vector};
use super::names::{Suite, Version};

const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const POINT_FORMATS: u16 = 11;
const SIGNATURE_ALGORITHMS: u16 = 13;
const EXTENDED_MASTER_SECRET: u16 = 23;

/// TLS_EMPTY_RENEGOTIATION_INFO_SCSV (RFC 5746): listed among the suites, but not one.
const RENEGOTIATION_SCSV: u16 = 0x00ff;

#[derive(Clone, Debug)]
pub struct Offer {
    pub version: Version,
    pub suites: Vec<Suite>,
    pub groups: Vec<u16>,
}

impl Offer {
    pub fn everything(version: Version) -> Self {
        Self {
            version,
            suites: version.suites(),
            groups: version.groups(),
        }
    }

    pub fn hello(&self, name: Option<&str>, random: [u8; 32]) -> Vec<u8> {
        let suites = self.suites.iter().map(|suite| suite.0);
        let suites = Vec::from_iter(suites.chain([RENEGOTIATION_SCSV]));
        let mut body = u16s(&[self.version.min(Version::TLS12).0]);
        body.extend(random);
        body.extend(vector(1, &[]));
        body.extend(vector(2, &u16s(&suites)));
        body.extend(vector(1, &[0]));
        body.extend(vector(2, &self.extensions(name)));
        let message = [vec![CLIENT_HELLO], vector(3, &body)].concat();
        records(self.version.min(Version::TLS10).0, &message)
    }

    fn extensions(&self, name: Option<&str>) -> Vec<u8> {
        let mut all = Vec::new();
        let mut add =
            |kind: u16, body: &[u8]| all.extend([u16s(&[kind]), vector(2, body)].concat());
        if let Some(name) = name {
            let entry = [vec![0], vector(2, name.as_bytes())].concat();
            add(SERVER_NAME, &vector(2, &entry));
        }
        add(EXTENDED_MASTER_SECRET, &[]);
        add(POINT_FORMATS, &vector(1, &[0]));
        if self.version == Version::TLS13 {
            add(SUPPORTED_VERSIONS, &vector(1, &u16s(&[self.version.0])));
            // With no share the server asks for a retry, which costs it no cryptography.
            add(KEY_SHARE, &vector(2, &[]));
        }
        add(SUPPORTED_GROUPS, &vector(2, &u16s(&self.groups)));
        if self.version >= Version::TLS12 {
            // RSA-PSS, EdDSA, Brainpool and ML-DSA, then RSA, DSA and ECDSA with each hash from
            // SHA-512 down to SHA-1.
            let modern = (0x0804..=0x080b)
                .chain(0x081a..=0x081c)
                .chain(0x0904..=0x0906);
            let classic = (2..=6)
                .rev()
                .flat_map(|hash| (1..=3).map(move |key| hash << 8 | key));
            let schemes: Vec<u16> = modern.chain(classic).collect();
            add(SIGNATURE_ALGORITHMS, &vector(2, &u16s(&schemes)));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rustls_reads_our_hello() {
        let hello = Offer::everything(Version::TLS13).hello(Some("a.test"), [0; 32]);
        let mut acceptor = rustls::server::Acceptor::default();
        acceptor.read_tls(&mut &hello[..]).unwrap();
        let accepted = acceptor
            .accept()
            .map_err(|(error, _)| error)
            .unwrap()
            .unwrap();
        assert_eq!(accepted.client_hello().server_name(), Some("a.test"));
    }
}
