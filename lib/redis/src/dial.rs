//! The one way to open a connection to Redis.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use certs::CertLoader;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo};
use service::hops::{Direction, HandshakeCounter, Hop, Policy, Transport};
use tokio::net::UnixStream;

use crate::address::{Address, Seed};
use crate::args::RedisArgs;
use crate::call::Socket;
use crate::login::Login;
use crate::tls::{Tls, explain};

/// How long a DNS lookup, a connection, a handshake and a login may take together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Every node, named or discovered, gets the transport and the login of the seeds.
pub struct Dialer {
    seeds: Vec<Address>,
    login: Login,
    tls: Option<Tls>,
    allow_plaintext: bool,
    /// One for each node that has been reached.
    handshakes: Mutex<HashMap<Address, Arc<HandshakeCounter>>>,
    /// Why the last attempt to reach a node failed, until one succeeds.
    last_errors: Mutex<HashMap<Address, String>>,
}

impl Dialer {
    /// Validates the flags and reads their files. It opens no connection.
    pub fn load(args: &RedisArgs, certs: &mut CertLoader, allow_plaintext: bool) -> Result<Self> {
        let seeds: Vec<Seed> = args
            .redis
            .iter()
            .map(|url| Seed::parse(url))
            .collect::<Result<_>>()?;
        let first = seeds
            .first()
            .context("no Redis is named; add --redis URL")?;
        for seed in &seeds {
            ensure!(
                seed.is_tls == first.is_tls && seed.login == first.login,
                "the --redis URLs of {} and {} differ in scheme, user, password or database; \
                 nodes of one deployment share them",
                first.address,
                seed.address
            );
        }
        let tls_flags = !args.redis_ca.is_empty()
            || !args.redis_crl.is_empty()
            || args.redis_cert.is_some()
            || args.redis_name.is_some();
        ensure!(
            first.is_tls || !tls_flags,
            "Redis certificates are set, but the URL of {} does not use TLS; write rediss://",
            first.address
        );
        let mut login = first.login.clone();
        if let Some(path) = &args.redis_password_file {
            login.read_password(path, &mut certs.files)?;
        }
        let dialer = Self {
            login,
            tls: first.is_tls.then(|| Tls::load(args, certs)).transpose()?,
            seeds: seeds.into_iter().map(|seed| seed.address).collect(),
            allow_plaintext,
            handshakes: Mutex::default(),
            last_errors: Mutex::default(),
        };
        dialer
            .seeds
            .iter()
            .try_for_each(|seed| dialer.check_plaintext(seed, seed.is_local()))?;
        Ok(dialer)
    }

    pub fn seeds(&self) -> &[Address] {
        &self.seeds
    }

    pub fn has_settings_of(&self, other: &Self) -> bool {
        self.seeds == other.seeds
            && self.login == other.login
            && self.tls == other.tls
            && self.allow_plaintext == other.allow_plaintext
    }

    /// Whether it verifies the seeds of `other` with other CAs, CRLs or names.
    pub fn changes_trust_of(&self, other: &Self) -> bool {
        let tls = self.tls.as_ref().zip(other.tls.as_ref());
        self.seeds.iter().any(|seed| other.seeds.contains(seed))
            && tls.is_some_and(|(new, old)| !new.trusts_as(old))
    }

    /// A logged-in connection of the `redis` crate, whose commands time out after `timeout`.
    pub async fn connect(
        &self,
        address: &Address,
        timeout: Duration,
    ) -> Result<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(timeout));
        // `dial` logs in, so the crate is left with no set-up commands of its own.
        let no_setup = RedisConnectionInfo::default().set_skip_set_lib_name();
        let connecting = async {
            let socket = self.dial(address).await?;
            MultiplexedConnection::new_with_config(&no_setup, socket, config)
                .await
                .map_err(|error| self.record_failure(address, &error))
        };
        let (connection, driver) = tokio::time::timeout(CONNECT_TIMEOUT, connecting)
            .await
            .map_err(|_| {
                let message =
                    format!("Redis at {address} did not answer within {CONNECT_TIMEOUT:?}");
                std::io::Error::new(std::io::ErrorKind::TimedOut, message)
            })??;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// Connects, verifies the node and logs in. Names are resolved again on each call.
    pub async fn dial(&self, address: &Address) -> Result<Box<dyn Socket>> {
        let mut socket = self.open(address).await.inspect_err(|error| {
            self.last_errors()
                .insert(address.clone(), format!("{error:#}"));
        })?;
        let login = self.login.send(&mut *socket).await;
        login.map_err(|error| self.record_failure(address, &error))?;
        self.last_errors().remove(address);
        Ok(socket)
    }

    async fn open(&self, address: &Address) -> Result<Box<dyn Socket>> {
        let unreachable = || format!("cannot connect to Redis at {address}");
        let (host, port) = match address {
            Address::Unix(path) => {
                return Ok(Box::new(
                    UnixStream::connect(path).await.with_context(unreachable)?,
                ));
            }
            Address::Tcp { host, port } => (host.as_str(), *port),
        };
        self.check_plaintext(address, address.is_local())?;
        let tcp = transport::net::dial((host, port))
            .await
            .with_context(unreachable)?;
        self.check_plaintext(
            address,
            transport::net::is_loopback(&tcp.peer_addr()?.ip().to_string()),
        )?;
        let Some(tls) = &self.tls else {
            self.handshakes_with(address);
            return Ok(Box::new(tcp));
        };
        let connected = tls.connect(tcp, host).await;
        let stream =
            connected.map_err(|error| anyhow!("Redis at {address} {}", explain(&error)))?;
        self.handshakes_with(address).record(&stream.stream);
        Ok(Box::new(stream))
    }

    pub fn has_reached(&self, address: &Address) -> bool {
        self.handshakes().contains_key(address)
    }

    /// What `/hops` says of a node in this `role`.
    pub fn hop(&self, address: &Address, role: &str) -> Hop {
        let (transport, server_name) = match (address, &self.tls) {
            (Address::Unix(_), _) => (Transport::Unix, None),
            (Address::Tcp { .. }, None) => (Transport::Plaintext, None),
            (Address::Tcp { host, .. }, Some(tls)) => {
                (Transport::Tls, Some(tls.name_for(host).to_owned()))
            }
        };
        Hop {
            server_name,
            state: Some(role.to_owned()),
            error: self.last_errors().get(address).cloned(),
            policy: self.tls.as_ref().map(|tls| Policy::of_client(&tls.client)),
            ..Hop::new(
                Direction::Outbound,
                address,
                transport,
                &self.handshakes_with(address),
            )
        }
    }

    /// Records for `/hops` that the first commands on a connection failed. Returns the error with
    /// its likely fix.
    pub fn record_failure(
        &self,
        address: &Address,
        error: &dyn std::fmt::Display,
    ) -> anyhow::Error {
        let error = error.to_string();
        let mentions = |words: &[&str]| words.iter().any(|word| error.contains(word));
        let fix = if mentions(&["NOAUTH", "WRONGPASS", "AUTH"]) {
            "; check the user in the URL and --redis-password-file"
        } else if mentions(&["CertificateRequired", "UnknownCA", "BadCertificate"]) {
            "; check --redis-cert and --redis-key"
        } else if mentions(&["reset by peer", "roken pipe", "closed", "end of file"]) {
            match self.tls {
                Some(_) => "; if it wants a client certificate, set --redis-cert and --redis-key",
                None => "; if it expects TLS, write rediss://",
            }
        } else {
            ""
        };
        let message = format!("Redis at {address} failed: {error}{fix}");
        self.last_errors().insert(address.clone(), message.clone());
        anyhow!(message)
    }

    fn last_errors(&self) -> MutexGuard<'_, HashMap<Address, String>> {
        self.last_errors
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn handshakes_with(&self, address: &Address) -> Arc<HandshakeCounter> {
        self.handshakes()
            .entry(address.clone())
            .or_insert_with(|| HandshakeCounter::new(Direction::Outbound).into())
            .clone()
    }

    fn handshakes(&self) -> MutexGuard<'_, HashMap<Address, Arc<HandshakeCounter>>> {
        self.handshakes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn check_plaintext(&self, address: &Address, is_local: bool) -> Result<()> {
        ensure!(
            is_local || self.tls.is_some() || self.allow_plaintext,
            "Redis at {address} would be reached over a network in the clear; \
             write rediss://, or pass --allow-plaintext"
        );
        Ok(())
    }
}
