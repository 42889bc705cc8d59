//! Finds the suites that a server accepts: offer all, remove the one it picks, and repeat.

use std::io;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout_at};

use super::hello::{self, Reply, Version};
use super::server::Server;

/// A scan takes one connection per suite, and at most this many timeouts in all.
const TIMEOUTS_PER_SCAN: u32 = 6;
/// Room for two records of the largest size.
const MAX_REPLY_BYTES: usize = 40 << 10;

#[derive(Debug)]
pub struct Scan {
    pub version: Version,
    pub suites: Vec<String>,
    /// Why the list may be incomplete.
    pub interrupted: Option<String>,
    /// It ended in a close without an alert, which is how many servers refuse.
    pub was_dropped: bool,
}

impl Server {
    /// Waits for `pause` before each connection.
    pub(super) async fn scan(&self, version: Version, pause: Duration) -> Scan {
        let end = Instant::now() + self.timeout * TIMEOUTS_PER_SCAN;
        let mut offer = version.suites();
        let mut suites = Vec::new();
        let mut was_dropped = false;
        let interrupted = loop {
            sleep(pause).await;
            let deadline = end.min(Instant::now() + self.timeout);
            match timeout_at(deadline, self.offer(version, &offer)).await {
                Err(_) => break Some("no answer in time".to_owned()),
                Ok(Err(error)) => break Some(error.to_string()),
                Ok(Ok(None)) => {
                    was_dropped = true;
                    break None;
                }
                Ok(Ok(Some(Reply::NotTls))) => break Some("the answer was not TLS".to_owned()),
                Ok(Ok(Some(Reply::Hello {
                    version: chosen,
                    suite,
                }))) if chosen == version as u16 => {
                    let Some(at) = offer.iter().position(|offered| *offered == suite) else {
                        break Some("it chose a suite that was not offered".to_owned());
                    };
                    suites.push(hello::suite_name(offer.remove(at)));
                }
                // An alert, or another version, which that version's own scan finds.
                Ok(Ok(_)) => break None,
            }
        };
        Scan {
            version,
            suites,
            interrupted,
            was_dropped,
        }
    }

    /// `None` means that the server closed.
    async fn offer(&self, version: Version, suites: &[u16]) -> io::Result<Option<Reply>> {
        let name = match &self.name {
            ServerName::DnsName(name) => Some(name.as_ref()),
            _ => None,
        };
        let random = std::array::from_fn(|_| fastrand::u8(..));
        let mut stream = self.dial().await?;
        stream
            .write_all(&hello::client_hello(version, suites, name, random))
            .await?;
        let mut bytes = Vec::with_capacity(4096);
        while bytes.len() < MAX_REPLY_BYTES {
            if let Ok(0) | Err(_) = stream.read_buf(&mut bytes).await {
                return Ok(None);
            }
            if let Some(reply) = hello::parse_reply(&bytes) {
                return Ok(Some(reply));
            }
        }
        Ok(Some(Reply::NotTls))
    }
}
