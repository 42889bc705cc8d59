//! Finds the suites and groups that a server accepts: offer all, remove the one it picks, and repeat.

use std::io;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout_at};

use super::handshake::Chain;
use super::server::Server;
use crate::tls::{Flight, Group, Offer, Reply, Suite, Version};

/// A scan takes one connection per suite or group, and at most this many timeouts in all.
const TIMEOUTS_PER_SCAN: u32 = 6;
/// Room for a long certificate chain.
const MAX_REPLY_BYTES: usize = 128 << 10;
/// Bounds what a server that makes a new certificate for each connection can add to the report.
const MAX_CHAINS: usize = 8;

#[derive(Debug)]
pub struct Scan {
    pub version: Version,
    pub suites: Vec<Suite>,
    pub groups: Vec<Group>,
    /// Those that were sent in the clear, as they are before TLS 1.3.
    pub chains: Vec<Chain>,
    /// Why the suites may be incomplete.
    pub interrupted: Option<String>,
    /// Why the groups may be.
    pub groups_interrupted: Option<String>,
    /// It ended in a close without an alert, which is how many servers refuse.
    pub was_dropped: bool,
}

enum Response {
    Accepted(Flight),
    /// With an alert, or with another version, which that version's own scan finds.
    Refused,
    Dropped,
}

impl Scan {
    pub fn new(version: Version) -> Self {
        Self {
            version,
            suites: Vec::new(),
            groups: Vec::new(),
            chains: Vec::new(),
            interrupted: None,
            groups_interrupted: None,
            was_dropped: false,
        }
    }

    fn record(&mut self, flight: Flight) {
        self.groups.extend(
            flight
                .choice
                .group
                .filter(|group| !self.groups.contains(group)),
        );
        if !flight.chain.is_empty()
            && !self.chains.contains(&flight.chain)
            && self.chains.len() < MAX_CHAINS
        {
            self.chains.push(flight.chain);
        }
    }
}

impl Server {
    /// Waits for `pause` before each connection.
    pub(super) async fn scan(&self, version: Version, pause: Duration) -> Scan {
        let mut scan = Scan::new(version);
        scan.interrupted = self.scan_suites(&mut scan, pause).await.err();
        scan
    }

    async fn scan_suites(&self, scan: &mut Scan, pause: Duration) -> Result<(), String> {
        let end = Instant::now() + self.timeout * TIMEOUTS_PER_SCAN;
        let mut offer = Offer::everything(scan.version);
        loop {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let response = self.offer(&offer, end).await?;
            scan.was_dropped = matches!(response, Response::Dropped);
            let Response::Accepted(flight) = response else {
                return Ok(());
            };
            let suite = flight.choice.suite;
            let at = offer.suites.iter().position(|offered| *offered == suite);
            scan.suites.push(
                offer
                    .suites
                    .remove(at.ok_or("it chose a suite that was not offered")?),
            );
            if suite.uses_prime() && flight.choice.group.is_none() {
                scan.groups_interrupted =
                    Some("its Diffie-Hellman parameters could not be read".to_owned());
            }
            scan.record(flight);
        }
    }

    pub(super) async fn scan_groups(&self, scan: &mut Scan) -> Result<(), String> {
        let end = Instant::now() + self.timeout * TIMEOUTS_PER_SCAN;
        let is_tls13 = scan.version == Version::TLS13;
        let mut offer = Offer::everything(scan.version);
        offer.suites = scan.suites.clone();
        offer.suites.retain(|suite| is_tls13 || suite.uses_curve());
        let mut deferred = Vec::new();
        while !offer.suites.is_empty() && !offer.groups.is_empty() {
            let Response::Accepted(flight) = self.offer(&offer, end).await? else {
                break;
            };
            let is_chosen = |code: &u16| flight.choice.group == Some(Group::Named(*code));
            let at = offer.groups.iter().position(is_chosen);
            let code = offer
                .groups
                .remove(at.ok_or("it named no group that was offered")?);
            // Before TLS 1.3 the list must also hold the curve of the server's certificate. So a
            // curve first moves to the end, and goes only if the server picks it from there too.
            if !is_tls13 && !deferred.contains(&code) {
                deferred.push(code);
                offer.groups.push(code);
            }
            scan.record(flight);
        }
        Ok(())
    }

    /// Makes a proxy dial one of its targets.
    pub async fn draw_connection(&self) {
        let _ = self
            .offer(
                &Offer::everything(Version::TLS13),
                Instant::now() + self.timeout,
            )
            .await;
    }

    /// An error says why there is no telling.
    async fn offer(&self, offer: &Offer, end: Instant) -> Result<Response, String> {
        let deadline = end.min(Instant::now() + self.timeout);
        let reply = timeout_at(deadline, self.send_hello(offer))
            .await
            .map_err(|_| "no answer in time")?;
        match reply.map_err(|error| error.to_string())? {
            Some(Reply::Flight(flight)) if flight.choice.version == offer.version => {
                Ok(Response::Accepted(flight))
            }
            Some(Reply::NotTls) => Err("the answer was not TLS".to_owned()),
            Some(_) => Ok(Response::Refused),
            None => Ok(Response::Dropped),
        }
    }

    /// `None` means that the server closed.
    async fn send_hello(&self, offer: &Offer) -> io::Result<Option<Reply>> {
        let name = match &self.name {
            ServerName::DnsName(name) => Some(name.as_ref()),
            _ => None,
        };
        let random = std::array::from_fn(|_| fastrand::u8(..));
        let mut stream = self.dial().await?;
        stream.write_all(&offer.hello(name, random)).await?;
        let mut bytes = Vec::with_capacity(4096);
        while bytes.len() < MAX_REPLY_BYTES {
            let has_closed = matches!(stream.read_buf(&mut bytes).await, Ok(0) | Err(_));
            match Reply::parse(&bytes) {
                None
                | Some(Reply::Flight(Flight {
                    is_complete: false, ..
                })) if !has_closed => {}
                reply => return Ok(reply),
            }
        }
        Ok(Some(Reply::NotTls))
    }
}
