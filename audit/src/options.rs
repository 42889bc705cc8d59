//! The options of an audit, and the CAs and client certificates that they name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use certs::{Files, Identity, Trust};
use rustls::pki_types::ServerName;
use service::units;

use crate::admin::Admin;
use crate::endpoint::{Address, Endpoint};

/// What to audit, and with what.
#[derive(Default, clap::Args)]
pub struct Audit {
    /// Any server to probe: https://HOST, rediss://HOST, redis://HOST or HOST:PORT
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    /// A proxy's admin endpoint, which names hops 1 and 2; repeatable
    #[arg(long = "proxy-admin", value_name = "URL")]
    pub proxy_admins: Vec<Admin>,
    /// A backend's admin endpoint, which names hop 3; repeatable
    #[arg(long = "backend-admin", value_name = "URL")]
    pub backend_admins: Vec<Admin>,
    /// Verify servers against this CA; repeatable [default: the system's roots]
    #[arg(long = "ca", value_name = "FILE")]
    pub cas: Vec<PathBuf>,
    /// Check servers against this CRL; repeatable
    #[arg(long = "crl", value_name = "FILE")]
    pub crls: Vec<PathBuf>,
    /// A client certificate to try on each hop; repeatable. With --impostor, the one to present
    #[arg(long = "cert", value_name = "FILE")]
    pub certs: Vec<PathBuf>,
    /// The private key of each --cert, in the same order
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
    /// The name that clients dial, for hop 1 and for each ENDPOINT
    #[arg(long, value_name = "NAME", value_parser = |name: &str| ServerName::try_from(name.to_ascii_lowercase()))]
    pub server_name: Option<ServerName<'static>>,
    /// Reach a hop at another address, such as a tunnel; repeatable
    #[arg(long, value_name = "HOST:PORT=HOST:PORT", value_parser = connect_to)]
    pub connect_to: Vec<(Address, Address)>,
    /// Open connections to each ENDPOINT with a PROXY header
    #[arg(long)]
    pub send_proxy_protocol: bool,
    /// How long to wait on each connection [default: 5s], or for the impostor's verdict [default: 60s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub timeout: Option<Duration>,
}

/// The files of `--ca`, `--crl`, `--cert` and `--key`, loaded.
#[derive(Debug)]
pub struct Credentials {
    pub cas: Trust,
    /// The same CAs, with the CRLs, if any were given.
    pub with_crls: Option<Trust>,
    pub identities: Vec<Identity>,
}

impl Audit {
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(5))
    }

    /// Parsed here because clap would repeat a bad URL, password and all.
    pub(crate) fn parse_endpoints(&self) -> Result<Vec<Endpoint>> {
        let endpoints = self.endpoints.iter().zip(1..).map(|(text, number)| {
            text.parse()
                .with_context(|| format!("endpoint {number} is neither a URL nor HOST:PORT"))
        });
        endpoints.collect()
    }

    pub(crate) fn check_key_count(&self) -> Result<()> {
        let certs = self.certs.len();
        let keys = self.keys.len();
        ensure!(
            certs == keys,
            "each --cert needs one --key, and there are {certs} and {keys}"
        );
        Ok(())
    }

    pub(crate) fn load_identities(&self) -> Result<Vec<Identity>> {
        let read =
            |(cert, key): (&PathBuf, &PathBuf)| Identity::read(&mut Files::default(), cert, key);
        self.certs.iter().zip(&self.keys).map(read).collect()
    }

    pub(crate) fn load_credentials(&self) -> Result<Credentials> {
        Ok(Credentials {
            identities: self.load_identities()?,
            cas: Trust::load(&self.cas, &[])?,
            with_crls: match &self.crls[..] {
                [] => None,
                crls => Some(Trust::load(&self.cas, crls)?),
            },
        })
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
