//! Addresses and endpoints, as a user types them and as servers report them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use rustls::pki_types::ServerName;
use url::Url;

use crate::probe::Protocol;

/// `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(crate) host: ServerName<'static>,
    pub(crate) port: u16,
}

/// `https://HOST`, `rediss://HOST`, their plaintext forms, or `HOST:PORT`. Any password in it is
/// dropped: no probe signs in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(crate) address: Address,
    pub(crate) protocol: Protocol,
}

impl Address {
    pub(crate) fn of(url: &Url, default_port: Option<u16>) -> Result<Self> {
        let host = url
            .host_str()
            .context("it names no host")?
            .trim_matches(['[', ']']);
        Ok(Self {
            host: ServerName::try_from(host.to_ascii_lowercase())
                .context("its host is no DNS name or IP address")?,
            port: url
                .port_or_known_default()
                .or(default_port)
                .context("it names no port")?,
        })
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match self.host {
            ServerName::IpAddress(ip) => Some(IpAddr::from(ip).to_canonical()),
            _ => None,
        }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        transport::net::is_loopback(&self.host.to_str())
    }

    /// Whether a connection to it stays on the machine that dials, as one to 0.0.0.0 does too.
    pub(crate) fn is_local(&self) -> bool {
        self.is_loopback() || self.ip().is_some_and(|ip| ip.is_unspecified())
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::of(&Url::parse(&format!("tcp://{}", text.trim()))?, None)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip() {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, "{}:{}", self.host.to_str(), self.port),
        }
    }
}

/// No error repeats the text, which may hold a password.
impl FromStr for Endpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const REDIS_PORT: u16 = 6379;
        if !text.contains("://") {
            return Ok(Self {
                address: text.parse()?,
                protocol: Protocol::Other,
            });
        }
        let url = Url::parse(text)?;
        let protocol = match url.scheme() {
            "https" | "http" => Protocol::Other,
            "rediss" | "redis" | "valkeys" | "valkey" => Protocol::Redis,
            _ => bail!("its scheme is none of https, http, rediss and redis"),
        };
        Ok(Self {
            address: Address::of(&url, Some(REDIS_PORT))?,
            protocol,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_its_address() {
        for (typed, address) in [
            (
                "https://API.example.com/v1/inventory?skus=A",
                "api.example.com:443",
            ),
            (
                "rediss://user:secret@cache.internal/0",
                "cache.internal:6379",
            ),
            ("redis://[::1]:7000", "[::1]:7000"),
            (" Backend.internal:80", "backend.internal:80"),
            ("10.0.1.7:8443", "10.0.1.7:8443"),
        ] {
            assert_eq!(
                typed.parse::<Endpoint>().unwrap().address.to_string(),
                address
            );
        }
    }

    #[test]
    fn a_refusal_names_the_cause_and_no_password() {
        for (typed, cause) in [
            ("api.example.com", "no port"),
            ("ftp://:secret@a.test", "scheme"),
            ("redis://:secret@a.test:99999", "port"),
        ] {
            let error = format!("{:#}", typed.parse::<Endpoint>().unwrap_err());
            assert!(
                error.contains(cause) && !error.contains("secret"),
                "{error}"
            );
        }
    }
}
