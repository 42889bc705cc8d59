//! A listener's settings, and the acceptor of the backend's and the admin endpoint's clients.

use std::future::pending;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use certs::{KeyExchange, Policy, Purpose, TrustFiles, Version};
use ipnet::IpNet;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};
use transport::net::Address;
use transport::{Action, CertificateDer, KeyPairFiles, ServerTls, ServerTlsSettings, TrustWatch};

use crate::admission::{Admission, Refusal};
use crate::client::{Client, ListenerId};
use crate::phase::{Phase, phase};
use crate::settings::Loader;
use crate::telemetry::hops::{self, Direction, HandshakeCounter, Hop, Transport};
use crate::{change, units};

/// The settings of one listener.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Listener")]
pub struct ListenArgs {
    /// Address to listen on, such as 0.0.0.0:443, [::]:443 or unix:PATH; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = units::listen_address)]
    pub listen: Option<Address>,

    /// Permissions of a Unix socket to listen on
    #[arg(long, value_name = "MODE", default_value = "600", value_parser = units::socket_mode)]
    pub socket_mode: u32,

    /// Certificate chain to present to clients (PEM); repeat it for an ECDSA and an RSA one
    #[arg(long, value_name = "FILE")]
    pub cert: Vec<PathBuf>,

    /// Private key of each --cert (PEM)
    #[arg(long, value_name = "FILE")]
    pub key: Vec<PathBuf>,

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

    /// Require and trust a PROXY header (v1 or v2) from this network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = units::network)]
    pub accept_proxy_protocol: Vec<IpNet>,

    /// Time from accepting a client to the end of its handshake
    #[arg(long, value_name = "D", default_value = "10s", value_parser = units::positive_duration)]
    pub handshake_timeout: Duration,

    /// Let traffic cross the network unencrypted
    #[arg(long)]
    pub allow_plaintext: bool,
}

/// Admits the clients of a listener that has one certificate, or none.
#[derive(Debug)]
pub struct Acceptor {
    pub id: ListenerId,
    pub(crate) tls: Option<ServerTls>,
    pub(crate) handshake_timeout: Duration,
}

impl Acceptor {
    pub fn load(args: &ListenArgs, name: &str, loader: &mut Loader) -> Result<Self> {
        let id = args.id(name)?;
        let tls = args.tls(name)?.map(|tls| loader.server_tls(&tls, name));
        ensure!(
            tls.is_some() || args.allow_plaintext,
            "--cert and --key are missing; `everyhop certs init DIR` makes a pair, \
             and --allow-plaintext serves without TLS"
        );
        Ok(Self {
            id,
            tls: tls.transpose()?,
            handshake_timeout: args.handshake_timeout,
        })
    }

    /// Agrees on the first of `alpn` that the client offers.
    pub async fn admit(
        &self,
        client: &mut Client,
        alpn: &[&str],
        counter: &HandshakeCounter,
    ) -> Result<TrustWatch, Refusal> {
        let mut admission = Admission::new(client, self.handshake_timeout);
        admission.read_proxy_header(client).await?;
        let Some(tls) = &self.tls else {
            return admission.finish().map(|()| TrustWatch::default());
        };
        let hello = admission.read_hello(client).await?;
        admission.wait_for_limiter(client).await?;
        let alpn = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        admission
            .handshake(client, tls, &hello, alpn, counter)
            .await
    }

    /// Follows reloads and the shutdown for an admitted client. `current` gives the acceptor and
    /// the drain timeout that are in force.
    ///
    /// It sets `drain` when the process drains or the client is no longer trusted. It returns when
    /// the connection must be reset: on revocation, or when its time to drain is up.
    pub async fn watch_client(
        mut trust: TrustWatch,
        address: SocketAddr,
        chain: &[CertificateDer<'_>],
        drain: &SetOnce<()>,
        current: impl Fn() -> (Option<Arc<Self>>, Duration),
    ) {
        let mut deadline = None;
        loop {
            let changed = change::next();
            if phase() == Phase::Stopping {
                return;
            }
            let (acceptor, drain_timeout) = current();
            let required = acceptor.and_then(|it| it.tls.as_ref()?.clients().cloned());
            match Box::pin(trust.reverify(chain, Purpose::Client, required, address)).await {
                Action::Keep => deadline = None,
                Action::Drain => _ = deadline.get_or_insert(Instant::now() + drain_timeout),
                Action::Reset => {
                    return tracing::warn!(client = %address, "closed the connection of a revoked client");
                }
            }
            if deadline.is_some() || phase() >= Phase::Draining {
                let _ = drain.set(());
            }
            let timed_out = async {
                match deadline {
                    Some(deadline) => Box::pin(sleep_until(deadline)).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = changed => {}
                () = timed_out => return,
            }
        }
    }

    pub fn hop(&self, counter: &HandshakeCounter) -> Hop {
        let transport = match self.tls {
            Some(_) => Transport::Tls,
            None => Transport::plain_to(&self.id.address),
        };
        Hop {
            listener: Some(self.id.name.clone()),
            policy: self.tls.as_ref().map(hops::Policy::of_server),
            proxy_protocol: !self.id.trusted_proxies.is_empty(),
            ..Hop::new(Direction::Inbound, &self.id.address, transport, counter)
        }
    }
}

impl ListenArgs {
    /// `None` when there is no certificate. `owner` names the listener or route.
    pub fn tls(&self, owner: &str) -> Result<Option<ServerTlsSettings>> {
        ensure!(
            self.client_crl.is_empty() || !self.client_ca.is_empty(),
            "--client-crl needs --client-ca, the CA whose certificates it revokes"
        );
        let key_pairs = KeyPairFiles::all(&self.cert, &self.key, owner)?;
        ensure!(
            !key_pairs.is_empty() || self.client_ca.is_empty(),
            "--client-ca needs TLS here: add --cert and --key"
        );
        Ok((!key_pairs.is_empty()).then(|| ServerTlsSettings {
            policy: Policy {
                min_version: self.min_tls,
                key_exchange: self.key_exchange.clone(),
            },
            key_pairs,
            clients: (!self.client_ca.is_empty()).then(|| TrustFiles {
                cas: self.client_ca.clone(),
                crls: self.client_crl.clone(),
                ca_flag: "--client-ca",
                are_pins: false,
            }),
        }))
    }

    pub fn id(&self, name: &str) -> Result<ListenerId> {
        let Some(address) = self.listen.clone() else {
            bail!("--listen is missing; give the address to listen on, such as 0.0.0.0:443");
        };
        Ok(ListenerId {
            socket_mode: self.socket_mode,
            trusted_proxies: self.accept_proxy_protocol.clone(),
            ..ListenerId::new(name, address)
        })
    }
}
