//! Parsers for the values that flags take.

use std::net::SocketAddr;
use std::time::Duration;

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

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().ok();
    bytes
        .and_then(|bytes| bytes.as_u64().try_into().ok())
        .ok_or("expected a size such as 64MiB".into())
}

/// An address to bind. `localhost` means 127.0.0.1.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
    numeric.map_err(|_| "expected an IP address and a port, such as 0.0.0.0:443 or [::]:443".into())
}
