//! Parsers for the values that flags take.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use transport::net::Address;

/// Adding anything longer to a clock could overflow it.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("the longest duration is 10 years".into()),
        Err(_) => Err("expected a duration with its unit, such as 500ms, 60s or 5m".into()),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|found| !found.is_zero())
        .ok_or("it must be longer than zero".into())
}

/// Zero means no timeout, and becomes the longest duration.
pub fn timeout(text: &str) -> Result<Duration, String> {
    duration(text).map(|found| if found.is_zero() { MAX_DURATION } else { found })
}

/// Zero means no limit, so that a table can undo one that it inherits.
pub fn limit(text: &str) -> Result<u32, &'static str> {
    (text.trim().parse()).map_err(|_| "expected a whole number such as 100, or 0 for no limit")
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().ok();
    bytes
        .and_then(|bytes| bytes.as_u64().try_into().ok())
        .ok_or("expected a size such as 64MiB".into())
}

pub fn buffer_size(text: &str) -> Result<usize, String> {
    (Some(size(text)?).filter(|&size| size >= 16 << 20))
        .ok_or("the minimum is 16MiB, which one client may need".into())
}

pub fn receive_buffer(text: &str) -> Result<usize, String> {
    let size = Some(size(text)?).filter(|size| (8 << 10..=1 << 30).contains(size));
    size.ok_or("expected a size from 8KiB to 1GiB".into())
}

/// An address to bind. `localhost` means 127.0.0.1.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
    numeric.map_err(|_| "expected an IP address and a port, such as 0.0.0.0:443 or [::]:443".into())
}

pub(crate) fn listen_address(text: &str) -> Result<Address, String> {
    match Address::parse_unix(text) {
        Some(path) => Ok(Address::Unix(path?)),
        None => (address(text).map(Address::Tcp)).map_err(|fault| fault + ", or unix:PATH"),
    }
}

pub(crate) fn socket_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text.trim(), 8).ok();
    (mode.filter(|mode| (0o600..=0o777).contains(mode)))
        .ok_or("expected octal permissions from 600 to 777, such as \"660\"")
}

pub(crate) fn network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    let parsed = (text.parse()).or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.map_err(|_| "expected a network such as 10.0.0.0/16, or one address")
}
