//! Gathers evidence about one server by connecting to it. `checks` evaluates it.

mod clients;
mod handshake;
mod plaintext;
mod request;
mod scan;
mod server;

use std::time::Duration;

use certs::Identity;
use futures_util::future::{OptionFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::endpoint::Protocol;
use crate::tls::Version;
pub use clients::Clients;
pub use handshake::{Chain, Handshake, alert};
pub use request::{Answer, Speaker};
pub use scan::Scan;
use server::Opening;
pub use server::Server;

/// Lets a server notice that one connection has ended before the next arrives.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct ProbeResult {
    /// With the protocol that it turned out to speak.
    pub server: Server,
    pub handshake: Handshake,
    /// Its answer to a request in the clear.
    pub plaintext: Answer,
    /// The protocol that it greets in, if no probe speaks that.
    pub greeting: Option<&'static str>,
    /// One for each of [`Version::ALL`].
    pub scans: Vec<Scan>,
    /// Every chain that it presented, that of the handshake first.
    pub chains: Vec<Chain>,
    /// Why they may be incomplete.
    pub chains_interrupted: Option<String>,
    /// Present if a handshake completed.
    pub clients: Option<Clients>,
}

impl Server {
    /// The error says why no connection could be opened.
    pub async fn probe(&self, identities: &[Identity]) -> Result<ProbeResult, String> {
        match timeout(self.timeout, self.open()).await {
            Ok(connected) => drop(connected.map_err(|error| error.to_string())?),
            Err(_) => return Err(format!("no connection within {:?}", self.timeout)),
        }
        let opening =
            OptionFuture::from((self.protocol == Protocol::Unknown).then(|| self.opening()));
        let (opening, mut result) = tokio::join!(opening, self.first_round());
        match opening.flatten() {
            Some(Opening::Starttls(protocol)) => {
                result = self.speaking(protocol).first_round().await
            }
            Some(Opening::Greeting(protocol)) => result.greeting = Some(protocol),
            None => {}
        }
        if self.protocol == Protocol::Postgres
            && !result.speaks_tls()
            && !result.handshake.declined_tls
        {
            let direct = self.speaking(Protocol::PostgresInTls).first_round().await;
            if direct.speaks_tls() && !result.plaintext.is_reply() {
                result = direct;
            }
        }
        // The rest runs one step at a time, so that a limit on connections hides nothing.
        if result.speaks_tls() {
            result.try_clients(identities).await;
            result.confirm_refusals().await;
            result.find_groups_and_chains().await;
        }
        Ok(result)
    }

    async fn first_round(&self) -> ProbeResult {
        let scans = join_all(Version::ALL.map(|version| self.scan(version, Duration::ZERO)));
        let (plaintext, handshake, scans) = tokio::join!(self.plaintext(), self.handshake(), scans);
        ProbeResult {
            server: self.clone(),
            chains: Vec::new(),
            handshake,
            plaintext,
            greeting: None,
            scans,
            chains_interrupted: None,
            clients: None,
        }
    }

    fn speaking(&self, protocol: Protocol) -> Self {
        Self {
            protocol,
            ..self.clone()
        }
    }
}

impl ProbeResult {
    pub fn speaks_tls(&self) -> bool {
        !self.handshake.chain.is_empty() || self.accepted().next().is_some()
    }

    /// The scans of the versions that it accepts.
    pub fn accepted(&self) -> impl Iterator<Item = &Scan> {
        self.scans.iter().filter(|scan| !scan.suites.is_empty())
    }

    /// The answers also show what a server of unknown protocol speaks.
    async fn try_clients(&mut self, identities: &[Identity]) {
        if self.handshake.chain.is_empty() {
            sleep(PAUSE).await;
            self.handshake = self.server.handshake().await;
        }
        let Some(negotiated) = &self.handshake.negotiated else {
            return;
        };
        let is_unknown = |server: &Server| server.protocol == Protocol::Unknown;
        if is_unknown(&self.server) && negotiated.alpn.is_some() {
            self.server.protocol = Protocol::Http;
        }
        let mut clients = self.server.clients(&self.handshake, identities).await;
        let has_http_error = clients
            .all()
            .any(|answer| answer.is_reply() && !answer.is_admitted());
        if is_unknown(&self.server) && (has_http_error || clients.speaker() == Some(Speaker::Http))
        {
            self.server.protocol = Protocol::Http;
            clients = self.server.clients(&self.handshake, identities).await;
        } else if is_unknown(&self.server) && clients.speaker() == Some(Speaker::Redis) {
            self.server.protocol = Protocol::Redis;
        } else if is_unknown(&self.server)
            && clients.speaker().is_none()
            && clients.all().any(|answer| *answer == Answer::Closed)
        {
            let postgres = self.server.speaking(Protocol::PostgresInTls);
            let again = postgres.clients(&self.handshake, identities).await;
            if again.speaker().is_some() {
                self.server = postgres;
                clients = again;
            }
        }
        self.clients = Some(clients);
    }

    /// A server at its connection limit closes every new connection. So a close counts as a
    /// refusal only if it recurs with no other probe under way, and a valid hello is then answered.
    async fn confirm_refusals(&mut self) {
        let server = &self.server;
        for scan in self.scans.iter_mut().filter(|scan| scan.was_dropped) {
            let again = server.scan(scan.version, PAUSE).await;
            if again.suites.len() >= scan.suites.len() {
                *scan = again;
            }
        }
        // This request is in the server's own protocol, which the first may not have been.
        if !matches!(
            self.plaintext,
            Answer::Served(_) | Answer::NeedsTls(_) | Answer::Silent
        ) {
            if self.plaintext == Answer::Closed {
                sleep(PAUSE).await;
            }
            self.plaintext = server.plaintext().await;
        }
        let is_plaintext_dropped = self.plaintext == Answer::Closed;
        if !is_plaintext_dropped && !self.scans.iter().any(|scan| scan.was_dropped) {
            return;
        }
        sleep(PAUSE).await;
        if server.handshake().await.chain.is_empty() {
            for scan in self.scans.iter_mut().filter(|scan| scan.was_dropped) {
                scan.interrupted = Some("it drops valid hellos too".to_owned());
            }
            if is_plaintext_dropped {
                self.plaintext = Answer::Silent;
            }
        }
    }

    async fn find_groups_and_chains(&mut self) {
        // Older versions fail whatever their groups.
        for scan in self
            .scans
            .iter_mut()
            .filter(|scan| scan.version >= Version::TLS12)
        {
            if let Err(why) = self.server.scan_groups(scan).await {
                scan.groups_interrupted = Some(why);
            }
        }
        let in_the_clear = self.scans.iter().flat_map(|scan| &scan.chains);
        for chain in [&self.handshake.chain].into_iter().chain(in_the_clear) {
            if !chain.is_empty() && !self.chains.contains(chain) {
                self.chains.push(chain.clone());
            }
        }
        self.chains_interrupted = self.server.certificates(&mut self.chains).await.err();
    }
}
