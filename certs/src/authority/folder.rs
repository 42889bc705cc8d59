//! Where each file of a certificate folder is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::role::Ca;

/// A folder of certificates, with the CAs that issue them in its `authority` subfolder.
#[derive(Clone, Debug)]
pub struct Folder {
    dir: PathBuf,
}

impl Folder {
    /// Names a folder, without reading it.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The file that verifies the servers.
    pub fn ca(&self) -> PathBuf {
        self.trust(Ca::Server)
    }

    /// The file that verifies what `ca` issued.
    pub fn trust(&self, ca: Ca) -> PathBuf {
        self.cert(ca.stem())
    }

    /// The revocation lists that go with [`Folder::trust`].
    pub fn crl(&self, ca: Ca) -> PathBuf {
        self.dir.join(format!("{}.crl", ca.stem()))
    }

    pub fn cert(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.pem"))
    }

    pub fn key(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.key"))
    }

    /// The subfolder with the CAs' keys, which no server needs.
    pub(super) fn private(&self) -> PathBuf {
        self.dir.join("authority")
    }

    /// A CA's certificate and key.
    pub(super) fn ca_files(&self, ca: Ca, generation: u32) -> [PathBuf; 2] {
        let stem = self.private().join(format!("{}-{generation}", ca.stem()));
        ["pem", "key"].map(|extension| stem.with_extension(extension))
    }

    pub(super) fn ledger(&self) -> PathBuf {
        self.private().join("ledger.json")
    }

    pub(super) fn lock(&self) -> PathBuf {
        self.private().join("lock")
    }

    /// Holds a command's result from its commit until it is printed, for a rerun to print.
    pub(super) fn unreported(&self, command: &str) -> PathBuf {
        let command = command.replace(' ', "-");
        self.private().join(format!("unreported-{command}"))
    }

    pub(super) fn ensure_initialized(&self) -> Result<()> {
        let ledger = self.ledger();
        let exists = ledger.try_exists();
        ensure!(
            exists.with_context(|| format!("cannot read {}", ledger.display()))?,
            "{} is not a certificate folder: it has no authority/ledger.json; make one with \
             `everyhop certs init`",
            self.dir.display()
        );
        Ok(())
    }

    /// The folder as one word of a shell command.
    pub(super) fn quoted(&self) -> String {
        let text = self.dir.to_string_lossy();
        shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
    }
}
