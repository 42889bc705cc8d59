//! Gathers evidence about one server by connecting to it. `checks` evaluates it.

mod handshake;
mod hello;
mod plaintext;
mod scan;
mod server;

use std::time::Duration;

use certs::Identity;

use tokio::time::{sleep, timeout};

pub use handshake::{Admission, Clients, Handshake, alert};
pub use hello::Version;
pub use plaintext::Plaintext;
pub use scan::Scan;
pub use server::{Protocol, Server};

/// Lets a server notice that one connection has ended before the next arrives.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct ProbeResult {
    pub handshake: Handshake,
    pub plaintext: Plaintext,
    /// One for each of [`Version::ALL`].
    pub scans: Vec<Scan>,
    /// Present when the server asked for a client certificate.
    pub clients: Option<Clients>,
}

impl Server {
    /// The error says why no connection could be opened.
    pub async fn probe(&self, identities: &[Identity]) -> Result<ProbeResult, String> {
        let first = match timeout(self.timeout, self.dial()).await {
            Ok(connected) => connected.map_err(|error| error.to_string())?,
            Err(_) => return Err(format!("no connection within {:?}", self.timeout)),
        };
        let scans = Version::ALL.map(|version| self.scan(version, Duration::ZERO));
        let scans = futures_util::future::join_all(scans);
        let (plaintext, handshake, scans) = tokio::join!(
            self.plaintext(first, self.request()),
            self.handshake(),
            scans
        );
        let clients = match handshake.asked_for_certificate {
            true => Some(self.clients(identities).await),
            false => None,
        };
        let mut result = ProbeResult {
            handshake,
            plaintext,
            scans,
            clients,
        };
        if result.speaks_tls() {
            self.confirm_refusals(&mut result).await;
        }
        Ok(result)
    }

    /// A server at its connection limit closes every new connection. So a close counts as a
    /// refusal only if it recurs with no other probe under way, and a valid hello is then answered.
    async fn confirm_refusals(&self, result: &mut ProbeResult) {
        for scan in result.scans.iter_mut().filter(|scan| scan.was_dropped) {
            let again = self.scan(scan.version, PAUSE).await;
            if again.suites.len() >= scan.suites.len() {
                *scan = again;
            }
        }
        if result.plaintext.is_inconclusive() {
            sleep(PAUSE).await;
            result.plaintext = self.plaintext_retry().await;
        }
        let is_plaintext_dropped = result.plaintext == Plaintext::Dropped;
        if !is_plaintext_dropped && !result.scans.iter().any(|scan| scan.was_dropped) {
            return;
        }
        sleep(PAUSE).await;
        if self.handshake().await.chain.is_empty() {
            for scan in result.scans.iter_mut().filter(|scan| scan.was_dropped) {
                scan.interrupted = Some("it drops valid hellos too".to_owned());
            }
            if is_plaintext_dropped {
                result.plaintext = Plaintext::Silent;
            }
        }
    }
}

impl ProbeResult {
    pub fn speaks_tls(&self) -> bool {
        !self.handshake.chain.is_empty() || self.scans.iter().any(|scan| !scan.suites.is_empty())
    }
}
