//! The impostor: a server with faulty certificates, which shows whether its clients verify them.

mod certificates;
mod series;
mod session;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use certs::Identity;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustls::pki_types::ServerName;
use service::units;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};

use crate::endpoint::Protocol;
use crate::fact::Fact;
use crate::report::Decision;
use crate::rule::Rule;
use certificates::{Certificates, Issuer};
use series::Series;
use session::Session;

const MAX_CONNECTIONS: usize = 512;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);
/// A STARTTLS client that rejects the certificate may come straight back without TLS.
const FALLBACK_WAIT: Duration = Duration::from_secs(1);

/// `ADDRESS:PORT`, after a scheme if the server must speak first.
#[derive(Clone, Copy, Debug)]
pub struct Listen {
    pub(crate) address: SocketAddr,
    pub(crate) protocol: Protocol,
}

pub struct Impostor {
    listen: Listen,
    certificates: Certificates,
}

/// What the impostor presents.
pub enum Presents<'a> {
    Untrusted,
    Given(Identity),
    /// An untrusted certificate, and then faulty ones from this CA.
    Series {
        cert: &'a Path,
        key: &'a Path,
        crls: &'a [PathBuf],
    },
}

pub struct Finding {
    pub address: SocketAddr,
    pub decision: Decision,
    pub facts: Vec<Fact>,
}

impl Impostor {
    /// `name` is one that clients may dial without sending it.
    pub fn new(listen: Listen, presents: Presents, name: Option<&ServerName>) -> Result<Self> {
        let mut certificates = Certificates {
            name: name.map(|name| name.to_str().into_owned()),
            given: None,
            issuer: None,
        };
        match presents {
            Presents::Untrusted => {}
            Presents::Given(identity) => certificates.given = Some(identity),
            Presents::Series { cert, key, crls } => {
                certificates.issuer = Some(Issuer::load(cert, key, crls)?)
            }
        }
        // It listens only once any capture has ended, which is too late to learn that it cannot.
        let address = listen.address;
        std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self {
            listen,
            certificates,
        })
    }

    /// Serves until every certificate has its verdict, or until the timeout.
    pub async fn run(&self, timeout: Duration) -> Finding {
        let mut address = self.listen.address;
        let (decision, facts) = match TcpListener::bind(address).await {
            Ok(listener) => {
                address = listener.local_addr().unwrap_or(address);
                tracing::info!(listener = "impostor", %address, "listening");
                self.serve(listener, timeout).await.conclude(timeout)
            }
            Err(error) => {
                let reason = format!("the impostor cannot listen on {address}: {error}");
                (
                    Decision {
                        peer: None,
                        reason: reason.clone(),
                    },
                    vec![Rule::Verification.unknown(reason)],
                )
            }
        };
        Finding {
            address,
            decision,
            facts,
        }
    }

    async fn serve(&self, listener: TcpListener, timeout: Duration) -> Series {
        let series = RefCell::new(Series::new(self.certificates.cases()));
        let mut open = FuturesUnordered::new();
        let mut deadline = pin!(sleep(timeout));
        let mut has_starttls = false;
        let mut is_lingering = false;
        loop {
            tokio::select! {
                () = &mut deadline => break,
                accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, peer)) => {
                        series.borrow_mut().count_connection();
                        let mut session = Session::new(self.listen.protocol, &self.certificates, &series);
                        open.push(async move { (peer, session.run(stream).await, session) });
                    }
                    Err(_) => sleep(ACCEPT_RETRY).await,
                },
                Some((peer, end, session)) = open.next() => {
                    has_starttls |= session.protocol.uses_starttls();
                    let mut series = series.borrow_mut();
                    series.record(peer, session.case, end);
                    if series.has_failed_outright() || series.is_settled() && !has_starttls {
                        break;
                    } else if series.is_settled() && !is_lingering {
                        is_lingering = true;
                        deadline.as_mut().reset(Instant::now() + FALLBACK_WAIT);
                    }
                }
            }
        }
        drop(open);
        series.into_inner()
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, address) = text.split_once("://").unwrap_or(("tls", text));
        let (protocol, _) = Protocol::of_scheme(scheme).map_err(|error| error.to_string())?;
        Ok(Self {
            address: units::address(address.trim_end_matches('/'))?,
            protocol,
        })
    }
}
