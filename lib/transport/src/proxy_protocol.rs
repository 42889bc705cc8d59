//! The PROXY protocol: reads version 1 and 2 headers, and writes version 2.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use certs::{Negotiated, Summary};
use crc::{CRC_32_ISCSI, Crc};
use proxy_header::{ParseConfig, ProxiedAddress, ProxyHeader, SslInfo, Tlv};

use crate::stream::Stream;

/// Far above X.509's limit of 64 characters for a common name, and far below the header's own.
const MAX_IDENTITY: usize = 2048;
const MAX_V1_LENGTH: usize = 107;
const MAX_LOGGED_TLVS: usize = 8;
const MAX_LOGGED_VALUE: usize = 128;

static CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
const TLV_CRC32C: u8 = 0x03;
const TLV_NOOP: u8 = 0x04;
const TLV_SSL: u8 = 0x20;
const SSL_COMMON_NAME: u8 = 0x22;
/// The client presented a certificate, on this connection or earlier in its session.
const SSL_HAS_CERTIFICATE: u8 = 0b110;
/// In the range that the protocol leaves to applications.
const TLV_SPIFFE_ID: u8 = 0xE1;
const TLV_AWS: u8 = 0xEA;
const AWS_VPC_ENDPOINT_ID: u8 = 0x01;

#[derive(Debug, Default, PartialEq)]
pub struct Header {
    /// The bytes that it takes.
    pub length: usize,
    /// Absent for `LOCAL` and `UNKNOWN`.
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// The PrivateLink endpoint, from an AWS Network Load Balancer.
    pub vpc_endpoint_id: Option<String>,
    /// The SPIFFE ID, or else `CN=NAME`, of a client that the sender says it has verified.
    pub identity: Option<String>,
    /// The other TLVs, for the log: `0x05=ID 0xee=01020304`, as text where they are, or else in hex.
    pub tlvs: Option<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("no valid PROXY header")]
    Invalid,
    #[error("a PROXY header whose CRC32C checksum is wrong")]
    Checksum,
}

/// Whether a stream opens with a PROXY header of either version.
pub fn is_header(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PROXY ") || bytes.starts_with(b"\r\n\r\n\0")
}

/// `bytes` is all that the peer has sent so far. `None` asks for more.
pub fn parse(bytes: &[u8]) -> Result<Option<Header>, Error> {
    let config = ParseConfig {
        include_tlvs: false,
        ..ParseConfig::default()
    };
    let (parsed, length) = match ProxyHeader::parse(bytes, config) {
        Ok(found) => found,
        Err(proxy_header::Error::BufferTooShort) => return Ok(None),
        Err(_) => return Err(Error::Invalid),
    };
    // The library skips the space after "PROXY", and limits the length of incomplete lines only.
    let is_v1 = bytes.starts_with(b"PROXY");
    if is_v1 && (!is_header(bytes) || length > MAX_V1_LENGTH) {
        return Err(Error::Invalid);
    }
    let addresses = parsed.proxied_address();
    let mut header = Header {
        length,
        source: addresses.map(|found| found.source),
        destination: addresses.map(|found| found.destination),
        ..Header::default()
    };
    if let Some(addresses) = addresses.filter(|_| !is_v1) {
        let tlvs_start = 16 + if addresses.source.is_ipv4() { 12 } else { 36 };
        header.read_tlvs(&bytes[..length], tlvs_start)?;
    }
    Ok(Some(header))
}

impl Header {
    fn read_tlvs(&mut self, whole: &[u8], start: usize) -> Result<(), Error> {
        let mut rest = whole.get(start..).ok_or(Error::Invalid)?;
        let mut logged = 0;
        let mut has_checksum = false;
        while let Some((&[kind, high, low], after)) = rest.split_first_chunk() {
            let value_start = whole.len() - after.len();
            let length = u16::from_be_bytes([high, low]).into();
            let value;
            (value, rest) = after.split_at_checked(length).ok_or(Error::Invalid)?;
            match (kind, value) {
                (TLV_SPIFFE_ID, _) if value.starts_with(b"spiffe://") => {
                    self.identity = Some(identity_text(value))
                }
                (TLV_SSL, _) if self.identity.is_none() => self.identity = common_name(value),
                _ => {}
            }
            match (kind, value) {
                (TLV_CRC32C, _) if has_checksum => return Err(Error::Invalid),
                (TLV_CRC32C, _) => {
                    let zeroed = [&whole[..value_start], &[0; 4], rest].concat();
                    if value != CRC32C.checksum(&zeroed).to_be_bytes() {
                        return Err(Error::Checksum);
                    }
                    has_checksum = true;
                }
                (TLV_AWS, [AWS_VPC_ENDPOINT_ID, id @ ..]) => {
                    self.vpc_endpoint_id = Some(printable(id))
                }
                (TLV_NOOP, _) | (_, []) => {}
                _ if logged == MAX_LOGGED_TLVS => {}
                _ => {
                    let text = self.tlvs.get_or_insert_default();
                    let separator = if logged == 0 { "" } else { " " };
                    let _ = write!(text, "{separator}{kind:#04x}={}", printable(value));
                    logged += 1;
                }
            }
        }
        rest.is_empty().then_some(()).ok_or(Error::Invalid)
    }
}

fn common_name(ssl: &[u8]) -> Option<String> {
    // Four zeros say that the certificate was verified.
    let (&[flags, 0, 0, 0, 0], mut rest) = ssl.split_first_chunk()? else {
        return None;
    };
    if flags & SSL_HAS_CERTIFICATE == 0 {
        return None;
    }
    loop {
        let (&[kind, high, low], after) = rest.split_first_chunk()?;
        let value;
        (value, rest) = after.split_at_checked(u16::from_be_bytes([high, low]).into())?;
        if kind == SSL_COMMON_NAME {
            return Some(format!("CN={}", identity_text(value)));
        }
    }
}

fn identity_text(value: &[u8]) -> String {
    String::from_utf8_lossy(&value[..value.len().min(MAX_IDENTITY)]).into_owned()
}

fn printable(value: &[u8]) -> String {
    let value = &value[..value.len().min(MAX_LOGGED_VALUE)];
    match value.iter().all(u8::is_ascii_graphic) {
        true => String::from_utf8_lossy(value).into_owned(),
        false => hex::encode(value),
    }
}

/// The header for the proxy's own connections, such as health checks.
pub fn local() -> Vec<u8> {
    encode(&ProxyHeader::with_local())
}

/// The header that tells a target about a client. If `client` has finished a TLS handshake, it
/// tells of that too.
pub fn for_client(
    source: SocketAddr,
    destination: SocketAddr,
    server_name: Option<&str>,
    client: &Stream,
) -> Vec<u8> {
    let in_one_family = |address: SocketAddr| match address.ip() {
        IpAddr::V4(v4) if source.is_ipv4() != destination.is_ipv4() => {
            (v4.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    };
    let addresses = ProxiedAddress::stream(in_one_family(source), in_one_family(destination));
    let leaf = (client.peer_chain().first()).and_then(|der| Summary::of(der).ok());
    let spiffe_id = leaf.as_ref().and_then(Summary::spiffe_id);
    let spiffe_id = spiffe_id.filter(|id| id.len() <= MAX_IDENTITY);
    let tlvs = [
        client.alpn().map(|name| Tlv::Alpn(name.into())),
        server_name.map(|name| Tlv::Authority(name.into())),
        (client.negotiated()).map(|negotiated| ssl_tlv(negotiated, leaf.as_ref())),
        spiffe_id.map(|id| Tlv::Custom(TLV_SPIFFE_ID, id.as_bytes().into())),
    ];
    encode(&ProxyHeader::with_tlvs(
        Some(addresses),
        tlvs.into_iter().flatten(),
    ))
}

fn ssl_tlv(negotiated: Negotiated, leaf: Option<&Summary>) -> Tlv<'static> {
    let is_tls = true;
    let in_session = leaf.is_some();
    let on_connection = in_session && !negotiated.resumed;
    // Zero says that a certificate was presented and verified.
    let verify_result = u32::from(!in_session);
    let mut info = SslInfo::new(is_tls, on_connection, in_session, verify_result);
    info.append_tlv(Tlv::SslVersion(
        format!("TLSv{}", negotiated.version).into(),
    ));
    info.append_tlv(Tlv::SslCipher(negotiated.suite));
    let name = leaf.and_then(|leaf| leaf.common_name.as_deref().or(leaf.spiffe_id()));
    if let Some(name) = name.filter(|name| name.len() <= MAX_IDENTITY) {
        info.append_tlv(Tlv::SslCn(name.into()));
    }
    Tlv::Ssl(info)
}

fn encode(header: &ProxyHeader) -> Vec<u8> {
    let mut bytes = Vec::new();
    header
        .encode_v2(&mut bytes)
        .expect("both addresses are of one family, and every field is short");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_header_needs_its_space_and_is_at_most_107_bytes() {
        let padded = |length: usize| format!("{:1$}\r\n", "PROXY UNKNOWN", length - 2);
        assert_eq!(parse(padded(107).as_bytes()).unwrap().unwrap().length, 107);
        assert_eq!(parse(padded(108).as_bytes()), Err(Error::Invalid));
        assert_eq!(parse(b"PROXY_UNKNOWN\r\n"), Err(Error::Invalid));
    }
}
