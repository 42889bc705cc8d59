//! A listener's settings, and what happens between accepting a client and its first request.

use std::future::pending;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use certs::{KeyExchange, Policy, Purpose, TrustFiles, Version};
use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};

use super::{KeyPairFiles, ServerTls, ServerTlsSettings, TrustWatch, Verdict};
use crate::hops::{Direction, Hop, Tally, Transport};
use crate::{Client, Endpoint, Loader, Refusal, change, gate, units};

/// The settings of one listener.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Listener")]
pub struct ListenArgs {
    /// Address to listen on, such as 0.0.0.0:443 or [::]:443; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = units::address)]
    pub listen: Option<SocketAddr>,

    /// Certificate chain to present to clients (PEM)
    #[arg(long, value_name = "FILE")]
    pub cert: Option<PathBuf>,

    /// Private key of --cert (PEM)
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,

    /// Require a client certificate from this CA; repeatable
    #[arg(long, value_name = "FILE")]
    pub client_ca: Vec<PathBuf>,

    /// Refuse the client certificates that this CRL revokes; repeatable
    #[arg(long, value_name = "FILE")]
    pub client_crl: Vec<PathBuf>,

    /// Oldest TLS version that clients may use
    #[arg(long, value_name = "VERSION", default_value = "1.2")]
    pub min_tls: Version,

    /// Key exchanges that clients may use [default: all]
    #[arg(long, value_name = "GROUP,…", value_delimiter = ',')]
    pub key_exchange: Vec<KeyExchange>,

    /// Require and believe a PROXY header (v1 or v2) from this network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    pub accept_proxy_protocol: Vec<IpNet>,

    /// Time from accepting a client to the end of its handshake
    #[arg(long, value_name = "D", default_value = "10s", value_parser = units::positive_duration)]
    pub handshake_timeout: Duration,

    /// Let traffic cross the network unencrypted
    #[arg(long)]
    pub allow_plaintext: bool,
}

/// A listener with one certificate or none: everything between accept and the first request.
#[derive(Debug)]
pub struct Door {
    pub endpoint: Endpoint,
    pub tls: Option<ServerTls>,
    pub(crate) believed: Vec<IpNet>,
    pub(crate) timeout: Duration,
}

impl Door {
    pub fn load(args: &ListenArgs, name: &str, loader: &mut Loader) -> Result<Self> {
        let endpoint = args.endpoint(name)?;
        let tls = args.tls()?.map(|tls| tls.load(name, loader)).transpose()?;
        ensure!(
            tls.is_some() || args.allow_plaintext,
            "--cert and --key are missing; `everyhop certs init DIR` makes a pair, \
             and --allow-plaintext serves without TLS"
        );
        let (believed, timeout) = (args.accept_proxy_protocol.clone(), args.handshake_timeout);
        Ok(Self {
            endpoint,
            tls,
            believed,
            timeout,
        })
    }

    /// Box this future, so that its state does not stay with an open connection.
    pub async fn admit(
        &self,
        client: &mut Client,
        protocols: &[&str],
        tally: &Tally,
    ) -> Result<TrustWatch, Refusal> {
        let opening = async {
            client.read_proxy_header(&self.believed).await?;
            let Some(tls) = &self.tls else {
                return Ok(TrustWatch::default());
            };
            let hello = client.read_hello().await?;
            gate::enter().await?;
            let protocols = protocols
                .iter()
                .map(|name| name.as_bytes().to_vec())
                .collect();
            Ok(tls
                .accept(&mut client.stream, &hello.groups, protocols, tally)
                .await?)
        };
        tokio::time::timeout(self.timeout, opening)
            .await
            .unwrap_or(Err(Refusal::Timeout))
    }

    /// Verifies an admitted client again after each change, by the listener that `current` gives.
    /// Sets `drain` once it is no longer trusted, and returns when its connection must be reset:
    /// on revocation, or after the drain timeout that `current` gives.
    pub async fn watch_client(
        mut watch: TrustWatch,
        address: SocketAddr,
        chain: &[CertificateDer<'_>],
        drain: &SetOnce<()>,
        current: impl Fn() -> (Option<Arc<Self>>, Duration),
    ) {
        let mut deadline = None;
        loop {
            let seen = change::count();
            let (listener, drain_timeout) = current();
            let required = listener.and_then(|it| it.tls.as_ref()?.clients().cloned());
            match Box::pin(watch.review(chain, Purpose::Client, required)).await {
                Some(Verdict::Revoked) => {
                    return tracing::warn!(client = %address, "closed the connection of a revoked client");
                }
                Some(Verdict::Untrusted(error)) if deadline.is_none() => {
                    tracing::warn!(client = %address, error, "draining a client that is no longer trusted");
                    deadline = Some(Instant::now() + drain_timeout);
                    let _ = drain.set(());
                }
                Some(Verdict::Trusted) => deadline = None,
                _ => {}
            }
            let drained = async {
                match deadline {
                    Some(deadline) => Box::pin(sleep_until(deadline)).await,
                    None => pending().await,
                }
            };
            if change::unless_after(seen, drained).await.is_some() {
                return;
            }
        }
    }

    pub fn hop(&self, tally: &Tally) -> Hop {
        let transport = if self.tls.is_some() {
            Transport::Tls
        } else {
            Transport::Plaintext
        };
        Hop {
            listener: Some(self.endpoint.name.clone()),
            policy: self.tls.as_ref().map(ServerTls::report),
            proxy_protocol: !self.believed.is_empty(),
            ..Hop::new(Direction::Inbound, self.endpoint.address, transport, tally)
        }
    }
}

impl ListenArgs {
    /// `None` when there is no certificate.
    pub fn tls(&self) -> Result<Option<ServerTlsSettings>> {
        ensure!(
            self.client_crl.is_empty() || !self.client_ca.is_empty(),
            "--client-crl needs --client-ca, the CA whose certificates it revokes"
        );
        let key_pair = KeyPairFiles::new(&self.cert, &self.key, "--")?;
        ensure!(
            key_pair.is_some() || self.client_ca.is_empty(),
            "--client-ca needs TLS here: add --cert and --key"
        );
        Ok(key_pair.map(|key_pair| ServerTlsSettings {
            policy: Policy {
                min_version: self.min_tls,
                key_exchange: self.key_exchange.clone(),
            },
            key_pair,
            clients: (!self.client_ca.is_empty()).then(|| TrustFiles {
                cas: self.client_ca.clone(),
                crls: self.client_crl.clone(),
                ca_flag: "--client-ca",
            }),
        }))
    }

    pub fn endpoint(&self, name: &str) -> Result<Endpoint> {
        let Some(address) = self.listen else {
            bail!("--listen is missing; give the address to listen on, such as 0.0.0.0:443");
        };
        Ok(Endpoint {
            name: name.to_owned(),
            address,
        })
    }
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let parsed = text
        .trim()
        .parse()
        .or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    parsed.map_err(|_| "expected a network such as 10.0.0.0/16, or one address")
}
