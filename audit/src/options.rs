//! The options of an audit, and the CAs and client certificates that they name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use certs::{Files, Identity, Trust};
use rustls::pki_types::ServerName;

use crate::admin::Admin;
use crate::endpoint::{Address, Endpoint};

/// What to audit, and with what.
#[derive(Clone, Debug)]
pub struct Audit {
    pub proxy_admins: Vec<Admin>,
    pub backend_admins: Vec<Admin>,
    pub endpoints: Vec<Endpoint>,
    /// Empty means the system's roots.
    pub cas: Vec<PathBuf>,
    pub crls: Vec<PathBuf>,
    /// Client certificates with their keys. Each is tried on every hop that asks for one.
    pub identities: Vec<(PathBuf, PathBuf)>,
    /// The name that API clients dial.
    pub server_name: Option<ServerName<'static>>,
    /// Addresses, each with another at which the audit can reach it.
    pub connect_to: Vec<(Address, Address)>,
    /// Whether the endpoints expect a PROXY header.
    pub send_proxy_protocol: bool,
    /// For each connection.
    pub timeout: Duration,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            proxy_admins: Vec::new(),
            backend_admins: Vec::new(),
            endpoints: Vec::new(),
            cas: Vec::new(),
            crls: Vec::new(),
            identities: Vec::new(),
            server_name: None,
            connect_to: Vec::new(),
            send_proxy_protocol: false,
            timeout: Duration::from_secs(5),
        }
    }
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
    pub(crate) fn load_credentials(&self) -> Result<Credentials> {
        let files = &mut Files::default();
        let identities = self
            .identities
            .iter()
            .map(|(cert, key)| Identity::read(files, cert, key));
        Ok(Credentials {
            identities: identities.collect::<Result<_>>()?,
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
