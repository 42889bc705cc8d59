//! The two settings that name a certificate and its key.

use std::path::PathBuf;

use anyhow::{Result, bail};
use certs::{CertLoader, Identity, Purpose};

#[derive(Clone, Debug)]
pub struct KeyPairFiles {
    cert: PathBuf,
    key: PathBuf,
    /// Who presents it, such as one route.
    owner: String,
}

impl KeyPairFiles {
    /// The flags are `{prefix}cert` and `{prefix}key`. Both are given, or neither.
    pub fn new(
        cert: &Option<PathBuf>,
        key: &Option<PathBuf>,
        prefix: &str,
        owner: &str,
    ) -> Result<Option<Self>> {
        match (cert.clone(), key.clone()) {
            (Some(cert), Some(key)) => Ok(Some(Self {
                cert,
                key,
                owner: format!("{prefix}cert of {owner}"),
            })),
            (Some(_), None) => bail!("{prefix}cert needs {prefix}key, its private key"),
            (None, Some(_)) => bail!("{prefix}key needs {prefix}cert, its certificate"),
            (None, None) => Ok(None),
        }
    }

    /// For `--cert` and `--key`, which pair up in their order.
    pub fn all(certs: &[PathBuf], keys: &[PathBuf], owner: &str) -> Result<Vec<Self>> {
        let pair = |at: usize| {
            let owner = format!("{owner}, number {at}");
            Self::new(
                &certs.get(at).cloned(),
                &keys.get(at).cloned(),
                "--",
                &owner,
            )
            .transpose()
        };
        (0..).map_while(pair).collect()
    }

    pub(super) fn load(&self, certs: &mut CertLoader, purpose: Purpose) -> Result<Identity> {
        certs.identity(&self.owner, &self.cert, &self.key, purpose)
    }
}
