//! The CAs, CRLs and client certificates with which a hop is probed.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use certs::{Files, Identity, Trust};

#[derive(Clone, Debug, Default)]
pub struct CredentialFiles {
    pub cas: Vec<PathBuf>,
    pub crls: Vec<PathBuf>,
    pub certs: Vec<PathBuf>,
    pub keys: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Credentials {
    pub cas: Trust,
    /// The same CAs, with the CRLs, if any were given.
    pub with_crls: Option<Trust>,
    pub identities: Vec<Identity>,
}

impl CredentialFiles {
    pub fn load(&self) -> Result<Credentials> {
        let certs = self.certs.len();
        let keys = self.keys.len();
        ensure!(
            certs == keys,
            "each --cert needs one --key, and there are {certs} and {keys}"
        );
        let read =
            |(cert, key): (&PathBuf, &PathBuf)| Identity::read(&mut Files::default(), cert, key);
        Ok(Credentials {
            identities: self
                .certs
                .iter()
                .zip(&self.keys)
                .map(read)
                .collect::<Result<_>>()?,
            cas: Trust::load(&self.cas, &[])?,
            with_crls: match &self.crls[..] {
                [] => None,
                crls => Some(Trust::load(&self.cas, crls)?),
            },
        })
    }
}
