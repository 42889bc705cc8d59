//! Where a Redis node is, and what a `--redis` URL says.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use redis::{ConnectionAddr, IntoConnectionInfo};

use crate::login::Login;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

/// A seed node: one `--redis` URL.
pub struct Seed {
    pub address: Address,
    pub is_tls: bool,
    pub login: Login,
}

impl Address {
    /// The address of a node that this one announces. An empty host means its own.
    pub fn announced(&self, host: &str, port: u16) -> Self {
        let host = match (host, self) {
            ("", Self::Tcp { host, .. }) => host,
            ("", Self::Unix(_)) => "localhost",
            _ => host,
        };
        Self::Tcp {
            host: host.to_owned(),
            port,
        }
    }

    /// Whether it can be reached without crossing a network.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Unix(_) => true,
            Self::Tcp { host, .. } => transport::net::is_loopback(host),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

impl Seed {
    /// No error repeats the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let mut url = redis::parse_redis_url(text.trim()).context(
            "--redis is not a Redis URL; write rediss://HOST:PORT, redis://HOST:PORT or \
             unix:///PATH, and put a password in --redis-password-file",
        )?;
        match url.fragment() {
            None => {}
            Some("insecure") => bail!(
                "--redis ends in #insecure, but verification cannot be turned off; \
                 name the CA with --redis-ca, and the certificate's name with --redis-name"
            ),
            Some(_) => bail!("--redis holds a #; write it as %23 in a password"),
        }
        // The `redis` crate is built without TLS, so it is given the plain scheme. `Dialer` adds TLS.
        let is_tls = matches!(url.scheme(), "rediss" | "valkeys");
        ensure!(
            !is_tls || url.set_scheme("redis").is_ok(),
            "--redis has no host"
        );
        let info = url
            .into_connection_info()
            .context("--redis is not a valid URL")?;
        let address = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => Address::Tcp { host, port },
            ConnectionAddr::Unix(path) => Address::Unix(path),
            _ => bail!("--redis names neither a host nor a socket"),
        };
        let settings = info.redis_settings();
        Ok(Self {
            address,
            is_tls,
            login: Login {
                username: settings.username().map(str::to_owned),
                password: settings.password().map(str::to_owned),
                database: settings.db(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_give_address_transport_and_login() {
        let seed = Seed::parse("rediss://app:p%40ss@[::1]:7000/2").unwrap();
        assert_eq!(seed.address.to_string(), "[::1]:7000");
        assert!(seed.is_tls && seed.address.is_local());
        assert_eq!(seed.login.username.as_deref(), Some("app"));
        assert_eq!(seed.login.password.as_deref(), Some("p@ss"));
        assert_eq!(seed.login.database, 2);

        let seed = Seed::parse("unix:///run/redis.sock").unwrap();
        assert_eq!(seed.address, Address::Unix("/run/redis.sock".into()));
        assert!(
            !Seed::parse("redis://localhost.example")
                .unwrap()
                .address
                .is_local()
        );
    }

    #[test]
    fn a_refused_url_does_not_leak_its_password() {
        for url in [
            "rediss://:secret@a/#insecure",
            "http://:secret@a",
            "redis://:secret@a/x",
            "redis://:1#secret@a",
        ] {
            let error = format!("{:#}", Seed::parse(url).err().unwrap());
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
