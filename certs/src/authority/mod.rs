//! A certificate folder and its life cycle: init, issue, renew, revoke and CA rotation.
//!
//! Servers share one CA, and each hop has a CA of its own for its clients, so a certificate that
//! opens one hop opens no other.

mod batch;
mod inspect;
mod ledger;
mod receipt;
mod request;
mod role;
mod session;
mod sign;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

pub use ledger::{Leaf, Moment, Rotation};
pub use receipt::{Change, Receipt};
pub use request::{Host, KeySource, KeyType, Request};
pub use role::{Ca, Role};
use session::Session;

/// The identities that `init` makes.
pub const STANDARD: [(&str, Role); 6] = [
    ("proxy", Role::Server),
    ("backend", Role::Server),
    ("redis", Role::Redis),
    ("client", Role::Client),
    ("proxy-client", Role::ProxyClient),
    ("redis-client", Role::RedisClient),
];

/// A folder of certificates, with the CAs that issue them in its `authority` subfolder.
#[derive(Clone, Debug)]
pub struct Folder {
    dir: PathBuf,
}

/// Which certificates to renew, and how.
#[derive(Clone, Debug, Default)]
pub struct Renewal {
    /// None means every certificate that is not revoked.
    pub names: Vec<String>,
    /// Leaves alone those with more time left than this.
    pub within: Option<Duration>,
    /// Replaces the lifetime that each was issued with.
    pub lifetime: Option<Duration>,
}

/// Which certificates to revoke.
#[derive(Clone, Debug)]
pub enum Revocation {
    /// Every certificate issued under a name.
    Name(String),
    /// Every certificate issued under a name, but the latest.
    Superseded(String),
    /// One certificate, by its serial number in hex.
    Serial(String),
}

/// The steps of a CA rotation. The files of each must be in use everywhere before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Step {
    /// Make new CAs, and trust them beside the old ones
    Begin,
    /// Reissue every certificate from the new CAs
    Switch,
    /// Stop trusting the old CAs, and delete their keys
    Finish,
}

impl Folder {
    /// Names a folder, without reading it.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    /// Makes the CAs and the [`STANDARD`] identities, valid for loopback and for `hosts`.
    pub fn init(dir: impl Into<PathBuf>, hosts: &[Host], key_type: KeyType) -> Result<Self> {
        let folder = Self::at(dir);
        let leaves = STANDARD.map(|(name, _)| [folder.cert(name), folder.key(name)]);
        let cas = Ca::ALL.map(|ca| [folder.trust(ca), folder.crl(ca)]);
        let mut paths = cas.into_iter().chain(leaves).flatten();
        if let Some(taken) = paths.find(|path| path.symlink_metadata().is_ok()) {
            bail!(
                "{} already exists, and init overwrites nothing; name another folder, or use \
                 `everyhop certs renew` or `everyhop certs issue` on this one",
                taken.display()
            );
        }
        let private = folder.private();
        std::fs::create_dir_all(&folder.dir)
            .with_context(|| format!("cannot create {}", folder.dir.display()))?;
        DirBuilder::new()
            .mode(0o700)
            .create(&private)
            .with_context(|| format!("cannot create {}", private.display()))?;

        let hosts: Vec<Host> = Host::loopback().chain(hosts.iter().cloned()).collect();
        let mut session = Session::create(&folder, key_type, SystemTime::now())?;
        for (name, role) in STANDARD {
            let mut request = Request::new(name, role, hosts.clone());
            request.key = KeySource::Generate(key_type);
            session.issue(&request)?;
        }
        session.commit()?;
        Ok(folder)
    }

    /// Issues one more certificate. Nothing is overwritten.
    pub fn issue(&self, request: &Request, now: SystemTime) -> Result<Leaf> {
        request.validate()?;
        let mut session = Session::open(self, now)?;
        let mut outputs = vec![self.cert(&request.name)];
        if matches!(request.key, KeySource::Generate(_)) {
            outputs.push(self.key(&request.name));
        }
        if let Some(taken) = outputs.iter().find(|path| path.symlink_metadata().is_ok()) {
            bail!(
                "{} already exists; choose another name, delete it, or replace it with `everyhop certs renew`",
                taken.display()
            );
        }
        let leaf = session.issue(request)?;
        session.commit()?;
        Ok(leaf)
    }

    /// Replaces certificates with fresh ones. Keys are new too, except those that came in a CSR.
    pub fn renew(&self, renewal: &Renewal, now: SystemTime) -> Result<Vec<Leaf>> {
        let mut session = Session::open(self, now)?;
        let renewed = session.renew(renewal)?;
        session.commit()?;
        Ok(renewed)
    }

    /// Adds certificates to their CAs' revocation lists, and returns them.
    pub fn revoke(&self, revocation: &Revocation, now: SystemTime) -> Result<Vec<Leaf>> {
        let mut session = Session::open(self, now)?;
        let revoked = session.ledger.revoke(revocation, now.into())?;
        session.commit()?;
        Ok(revoked)
    }

    /// Takes one step of a CA rotation, and returns the certificates that it reissued.
    pub fn rotate(&self, step: Step, now: SystemTime) -> Result<Vec<Leaf>> {
        let mut session = Session::open(self, now)?;
        session.ledger.advance(step)?;
        let mut reissued = Vec::new();
        match step {
            Step::Begin => session.add_cas()?,
            Step::Switch => reissued = session.renew(&Renewal::default())?,
            Step::Finish => session.drop_old_cas(),
        }
        session.commit()?;
        Ok(reissued)
    }

    /// The latest certificate of each name, and how far a rotation has come.
    pub fn list(&self) -> Result<(Vec<Leaf>, Option<Rotation>)> {
        let ledger = ledger::Ledger::read(&self.ledger()?)?;
        Ok((ledger.latest().cloned().collect(), ledger.rotation))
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
    pub fn private(&self) -> PathBuf {
        self.dir.join("authority")
    }

    fn ledger(&self) -> Result<PathBuf> {
        let path = self.private().join(ledger::FILE);
        let exists = path
            .try_exists()
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            exists,
            "{} is not a certificate folder: it has no authority/{}; make one with `everyhop certs init`",
            self.dir.display(),
            ledger::FILE
        );
        Ok(path)
    }
}
