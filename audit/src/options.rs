//! The options of an audit.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::pki_types::ServerName;
use service::units;

use crate::admin::Admin;
use crate::credentials::CredentialFiles;
use crate::endpoint::{Address, Endpoint};
use crate::impostor::Listen;

/// What to audit, and with what.
#[derive(Default, clap::Args)]
pub struct Audit {
    /// Any server to probe: HOST:PORT, or a URL with https, rediss, postgres, mysql or smtp
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    /// A TOML file that declares hops, rules and waivers
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Judge the traffic in this pcap or pcapng file, or in standard input for `-`; repeatable
    #[arg(long = "capture", value_name = "FILE")]
    pub captures: Vec<PathBuf>,
    /// List the changes since this saved --json report
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// A proxy's admin endpoint, which names hops 1 and 2; repeatable
    #[arg(long = "proxy-admin", value_name = "URL")]
    pub proxy_admins: Vec<Admin>,
    /// A backend's admin endpoint, which names hop 3; repeatable
    #[arg(long = "backend-admin", value_name = "URL")]
    pub backend_admins: Vec<Admin>,
    /// Verify servers against this CA; repeatable [default: the system's roots]
    #[arg(long = "ca", value_name = "FILE")]
    pub cas: Vec<PathBuf>,
    /// Check servers against this CRL, from which the impostor also takes a revoked serial number; repeatable
    #[arg(long = "crl", value_name = "FILE")]
    pub crls: Vec<PathBuf>,
    /// A client certificate to try on each hop; repeatable. With --impostor alone, the one to present
    #[arg(long = "cert", value_name = "FILE")]
    pub certs: Vec<PathBuf>,
    /// The private key of each --cert, in the same order
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
    /// The name that clients dial, for hop 1, each ENDPOINT and the impostor
    #[arg(long, value_name = "NAME", value_parser = |name: &str| ServerName::try_from(name.to_ascii_lowercase()))]
    pub server_name: Option<ServerName<'static>>,
    /// Reach a hop at another address, such as a tunnel; repeatable
    #[arg(long, value_name = "HOST:PORT=HOST:PORT", value_parser = connect_to)]
    pub connect_to: Vec<(Address, Address)>,
    /// Open connections to each ENDPOINT with a PROXY header
    #[arg(long)]
    pub send_proxy_protocol: bool,
    /// How long to wait on each connection [default: 5s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub timeout: Option<Duration>,
    /// Listen here as a server that no client should trust; prefix mysql:// or smtp:// for those
    #[arg(long, value_name = "ADDR")]
    pub impostor: Option<Listen>,
    /// A CA that the impostor's clients trust, to also try a wrong name, an expired and a revoked certificate
    #[arg(long, value_name = "FILE", requires = "issuer_key")]
    pub issuer_cert: Option<PathBuf>,
    /// That CA's private key
    #[arg(long, value_name = "FILE", requires = "issuer_cert")]
    pub issuer_key: Option<PathBuf>,
    /// How long the impostor waits for its verdict [default: --timeout if given, else 60s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub impostor_timeout: Option<Duration>,
}

impl Audit {
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(5))
    }

    pub(crate) fn impostor_timeout(&self) -> Duration {
        self.impostor_timeout
            .or(self.timeout)
            .unwrap_or(Duration::from_secs(60))
    }

    /// Parsed here because clap would repeat a bad URL, password and all.
    pub(crate) fn parse_endpoints(&self) -> Result<Vec<Endpoint>> {
        let endpoints = self.endpoints.iter().zip(1..).map(|(text, number)| {
            text.parse()
                .with_context(|| format!("endpoint {number} is neither a URL nor HOST:PORT"))
        });
        endpoints.collect()
    }

    pub(crate) fn credential_files(&self) -> CredentialFiles {
        CredentialFiles {
            cas: self.cas.clone(),
            crls: self.crls.clone(),
            certs: self.certs.clone(),
            keys: self.keys.clone(),
        }
    }

    pub(crate) fn redirect(&self, address: &Address) -> Option<&Address> {
        self.connect_to
            .iter()
            .find(|(from, _)| from == address)
            .map(|(_, to)| to)
    }
}

fn connect_to(text: &str) -> Result<(Address, Address)> {
    let (from, to) = text
        .split_once('=')
        .context("expected HOST:PORT=HOST:PORT")?;
    Ok((from.parse()?, to.parse()?))
}
