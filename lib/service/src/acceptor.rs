//! A listener's settings, and the acceptor of the backend's and the admin endpoint's clients.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use certs::{KeyExchange, Policy, TrustFiles, Version};
use ipnet::IpNet;
use transport::net::Address;
use transport::{KeyPairFiles, ServerTls, ServerTlsSettings, TrustWatch};

use crate::access::{Access, AccessArgs, ClientPermit};
use crate::admission::{Admission, Refusal};
use crate::client::{Client, ListenerSpec};
use crate::settings::Loader;
use crate::telemetry::hops::{self, Direction, HandshakeCounter, Hop, Transport};
use crate::{fallback, units};

/// The settings of one listener.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Listener")]
pub struct ListenArgs {
    /// Address to listen on, such as 0.0.0.0:443, [::]:443 or unix:PATH; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = units::listen_address)]
    pub listen: Option<Address>,

    /// File permissions, in octal, of the socket that --listen unix:PATH creates
    #[arg(long, value_name = "MODE", default_value = "600", value_parser = units::socket_mode)]
    pub socket_mode: u32,

    /// Size of the kernel's receive buffer for each client connection, such as 256KiB [default: the
    /// kernel tunes it]
    #[arg(long, value_name = "SIZE", value_parser = units::receive_buffer)]
    pub receive_buffer: Option<usize>,

    /// Certificate chain to present to clients (PEM); repeat it to offer both an ECDSA and an RSA
    /// certificate
    #[arg(long, value_name = "FILE")]
    pub cert: Vec<PathBuf>,

    /// Private key of each --cert, in the same order (PEM)
    #[arg(long, value_name = "FILE")]
    pub key: Vec<PathBuf>,

    /// Require each client to present a certificate issued by this CA (mutual TLS); repeatable
    #[arg(long, value_name = "FILE")]
    pub client_ca: Vec<PathBuf>,

    /// Refuse client certificates that this revocation list names; repeatable
    #[arg(long, value_name = "FILE")]
    pub client_crl: Vec<PathBuf>,

    /// Oldest TLS version that clients may use
    #[arg(long, value_name = "VERSION", default_value = "1.2")]
    pub min_tls: Version,

    /// TLS key exchange groups that clients may use [default: all]
    #[arg(long, value_name = "GROUP,…", value_delimiter = ',')]
    pub key_exchange: Vec<KeyExchange>,

    /// Require a PROXY protocol header (v1 or v2) from peers in this network, and trust the client
    /// address in it; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = units::network)]
    pub accept_proxy_protocol: Vec<IpNet>,

    /// Time that a client has to finish its TLS handshake
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::positive_duration)]
    pub handshake_timeout: Duration,

    /// Permit settings that send traffic across the network unencrypted, which are otherwise
    /// refused
    #[arg(long)]
    pub allow_plaintext: bool,
}

/// Admits the clients of a listener that has one certificate, or none.
#[derive(Debug)]
pub struct Acceptor {
    pub spec: ListenerSpec,
    pub(crate) tls: Option<ServerTls>,
    /// The application protocols, best first.
    pub(crate) alpn: Vec<Vec<u8>>,
    pub(crate) access: Access,
    pub(crate) handshake_timeout: Duration,
    /// What `tls` was loaded from.
    pub(crate) tls_settings: Option<ServerTlsSettings>,
    /// Whether it stands in for settings that name a file with a fault.
    pub is_fallback: bool,
}

impl Acceptor {
    /// If a file has a fault, it admits only those whom both `running` and the new settings admit.
    pub fn load(
        args: &ListenArgs,
        access: &AccessArgs,
        alpn: &[String],
        name: &str,
        loader: &mut Loader,
        running: Option<&Self>,
    ) -> Result<Self> {
        let spec = args.spec(name)?;
        let tls_settings = args.tls(name)?;
        let tls = load_tls(&tls_settings, name, loader);
        ensure!(
            tls_settings.is_some() || args.allow_plaintext,
            "--cert and --key are missing; `everyhop certs init DIR` makes a pair, \
             and --allow-plaintext serves without TLS"
        );
        let written = Self {
            access: Access::new(access, &spec, !args.client_ca.is_empty(), name)?,
            alpn: alpn.iter().map(|name| name.clone().into()).collect(),
            spec,
            tls: None,
            handshake_timeout: args.handshake_timeout,
            tls_settings,
            is_fallback: false,
        };
        match (tls, running) {
            (Ok(tls), _) => Ok(Self { tls, ..written }),
            (Err(fault), None) => Err(fault),
            (Err(fault), Some(running)) => {
                loader.certs.faults.insert(format!("{fault:#}"));
                Ok(written.fall_back_to(running, loader))
            }
        }
    }

    /// It stays on `previous`'s socket, since a new address may rely on the new rules.
    fn fall_back_to(self, previous: &Self, loader: &mut Loader) -> Self {
        let mut tls_settings = previous.tls_settings.clone();
        let mut narrow = || {
            fallback::narrow_tls(tls_settings.as_mut(), self.tls_settings.as_ref(), loader)?;
            let tls = load_tls(&tls_settings, &self.spec.name, loader).ok()?;
            Some((tls, self.access.intersection(&previous.access)?))
        };
        let (tls, access) = narrow().unwrap_or_else(|| (previous.tls.clone(), Access::nobody()));
        Self {
            spec: previous.spec.clone(),
            tls,
            access,
            tls_settings,
            is_fallback: true,
            ..self
        }
    }

    pub(crate) async fn admit(
        &self,
        client: &mut Client,
        counter: &HandshakeCounter,
    ) -> Result<(TrustWatch, ClientPermit), Refusal> {
        let mut admission = Admission::new(client, self.handshake_timeout);
        admission.read_proxy_header(client).await?;
        let address = client.address.ip();
        let Some(tls) = &self.tls else {
            admission.finish()?;
            return Ok((
                TrustWatch::default(),
                self.access.before_handshake(address)?,
            ));
        };
        self.access.check_address(address)?;
        let hello = admission.read_hello(client).await?;
        let mut permit = self.access.before_handshake(address)?;
        admission.wait_for_limiter(client).await?;
        let trust = (admission.handshake(client, tls, &hello, self.alpn.clone(), counter)).await?;
        (self.access).after_handshake(address, client.stream.peer_chain(), &mut permit)?;
        Ok((trust, permit))
    }

    pub fn hop(&self, counter: &HandshakeCounter) -> Hop {
        let transport = match self.tls {
            Some(_) => Transport::Tls,
            None => Transport::plain_to(&self.spec.address),
        };
        Hop {
            listener: Some(self.spec.name.clone()),
            access: Some(self.access.args().clone()),
            policy: self.tls.as_ref().map(hops::Policy::of_server),
            proxy_protocol: !self.spec.trusted_proxies.is_empty(),
            ..Hop::new(Direction::Inbound, &self.spec.address, transport, counter)
        }
    }
}

fn load_tls(
    settings: &Option<ServerTlsSettings>,
    listener: &str,
    loader: &mut Loader,
) -> Result<Option<ServerTls>> {
    (settings.as_ref().map(|it| loader.server_tls(it, listener))).transpose()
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

    pub fn spec(&self, name: &str) -> Result<ListenerSpec> {
        let Some(address) = self.listen.clone() else {
            bail!("--listen is missing; give the address to listen on, such as 0.0.0.0:443");
        };
        Ok(ListenerSpec {
            socket_mode: self.socket_mode,
            receive_buffer: self.receive_buffer,
            trusted_proxies: self.accept_proxy_protocol.clone(),
            ..ListenerSpec::new(name, address)
        })
    }
}
