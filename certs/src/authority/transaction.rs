//! One change to a folder: made under its lock, prepared in memory, then committed as a whole.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use time::OffsetDateTime;

use super::folder::Folder;
use super::journal::{self, Access, Batch, Recovery, cannot, unless_missing};
use super::ledger::{Leaf, Ledger};
use super::leftovers;
use super::request::{KeyType, Request};
use super::role::Ca;
use super::sign::{Signed, Signer};

const GITIGNORE_HEADING: &str = "# everyhop certs: keeps private keys out of git.";
/// A folder that an earlier release made may hold its owner's files too, so `*` would be too much.
const OWN_FILES: &str = "/.gitignore\n/authority/\n/*.key\n/*.pem\n/*.crl\n/.*.staged";

/// The right to change a folder, which holds no interrupted change any more.
pub struct Lock {
    pub recovered: Option<Recovery>,
    _file: File,
}

pub struct Transaction<'a> {
    pub folder: &'a Folder,
    pub ledger: Ledger,
    pub now: OffsetDateTime,
    signers: Vec<Signer>,
    issued: Vec<Signed>,
    batch: Batch,
}

impl Lock {
    pub fn acquire(folder: &Folder) -> Result<Self> {
        let private = folder.private();
        fs::create_dir_all(folder.dir()).with_context(cannot("create", folder.dir()))?;
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&private);
        created.with_context(cannot("create", &private))?;
        let file = File::create(folder.lock())
            .and_then(|file| file.lock().map(|()| file))
            .with_context(cannot("lock", &folder.lock()))?;
        Ok(Self {
            recovered: journal::recover(folder)?,
            _file: file,
        })
    }
}

impl<'a> Transaction<'a> {
    pub fn create(folder: &'a Folder, key_type: KeyType, now: OffsetDateTime) -> Result<Self> {
        let mut transaction = Self::new(folder, Ledger::new(key_type), now);
        transaction.add_cas(1)?;
        Ok(transaction)
    }

    pub fn open(folder: &'a Folder, now: OffsetDateTime) -> Result<Self> {
        let mut transaction = Self::new(folder, Ledger::read(folder)?, now);
        let read = |path: &Path| fs::read_to_string(path).with_context(cannot("read", path));
        for generation in transaction.ledger.trusted() {
            for ca in Ca::ALL {
                let [cert, key] = folder.ca_files(ca, generation);
                let signer = Signer::from_pem(ca, generation, read(&cert)?, &read(&key)?)
                    .with_context(cannot("use the CA in", &cert))?;
                transaction.signers.push(signer);
            }
        }
        Ok(transaction)
    }

    fn new(folder: &'a Folder, ledger: Ledger, now: OffsetDateTime) -> Self {
        Self {
            folder,
            ledger,
            now,
            signers: Vec::new(),
            issued: Vec::new(),
            batch: Batch::default(),
        }
    }

    pub fn add_cas(&mut self, generation: u32) -> Result<()> {
        for ca in Ca::ALL {
            let signer = Signer::generate(ca, generation, self.ledger.ca_key_type, self.now)?;
            let [cert, key] = self.folder.ca_files(ca, generation);
            self.batch.write(key, signer.key_pem(), Access::Owner);
            self.batch.write(cert, signer.pem.clone(), Access::Everyone);
            self.signers.push(signer);
        }
        Ok(())
    }

    pub fn issue(&mut self, request: &Request) -> Result<Leaf> {
        request.validate()?;
        let wanted = (request.role.ca(), self.ledger.generation);
        let mut signers = self.signers.iter();
        let signer = signers.find(|signer| (signer.ca, signer.generation) == wanted);
        let signed = signer
            .context("the CA is missing")?
            .sign(request, self.now)?;
        let leaf = signed.leaf.clone();
        self.ledger.leaves.push(leaf.clone());
        self.issued.push(signed);
        Ok(leaf)
    }

    /// Whether a trust file in the folder lacks one of its CAs.
    pub fn has_outdated_trust(&self) -> bool {
        Ca::ALL.into_iter().any(|ca| {
            let mut signers = self.signers.iter().filter(|signer| ca.includes(signer.ca));
            fs::read_to_string(self.folder.trust(ca))
                .is_ok_and(|text| signers.any(|signer| !text.contains(&signer.pem)))
        })
    }

    /// Writes whatever differs from the folder, and records `result` for a rerun of `command`.
    pub fn commit(&mut self, command: &str, result: &[Leaf]) -> Result<()> {
        let folder = self.folder;
        let trusted = self.ledger.trusted();
        self.signers
            .retain(|signer| trusted.contains(&signer.generation));
        let mut batch = std::mem::take(&mut self.batch);
        self.write_trust(&mut batch, result)?;
        for signed in self.issued.drain(..) {
            let name = &signed.leaf.request.name;
            if let Some(key) = signed.key_pem {
                batch.write(folder.key(name), key, Access::Owner);
            }
            batch.write(folder.cert(name), signed.cert_pem, Access::Everyone);
        }
        let ledger = serde_json::to_string_pretty(&self.ledger)? + "\n";
        if !holds(&folder.ledger(), &ledger) {
            batch.write(folder.ledger(), ledger, Access::Owner);
        }
        let retired = (1..trusted[0]).flat_map(|old| Ca::ALL.map(|ca| folder.ca_files(ca, old)));
        batch.deletions = retired.flatten().filter(|path| path.exists()).collect();
        batch.deletions.extend(leftovers::temporary_files(folder)?);

        write_gitignore(folder)?;
        if batch.is_empty() {
            return Ok(());
        }
        let serials = result.iter().map(|leaf| format!("{}\n", leaf.serial));
        let unreported = folder.unreported(command);
        batch.write(unreported, serials.collect::<String>(), Access::Everyone);
        batch.commit(folder, command)
    }

    /// Rewrites a trust file and its lists only when they say something new, because servers
    /// discard their sessions when trust changes.
    fn write_trust(&mut self, batch: &mut Batch, result: &[Leaf]) -> Result<()> {
        // With the clock as its floor, the number rises even after a ledger is restored.
        let number = (self.ledger.crl_number + 1).max(self.now.unix_timestamp().try_into()?);
        let mut lists = Vec::new();
        for signer in &self.signers {
            lists.push((signer, signer.crl(&self.ledger.leaves, number, self.now)?));
        }
        for ca in Ca::ALL {
            let mut included = Vec::from_iter(lists.iter().filter(|(s, _)| ca.includes(s.ca)));
            included.sort_by_key(|(signer, _)| (signer.ca != ca, signer.generation));

            // A comment line, which PEM readers skip, tells what the lists were made from.
            let is_listed =
                |leaf: &&Leaf| leaf.revoked.is_some() && ca.includes(leaf.request.role.ca());
            let heading = format!(
                "# CA generations {:?}, {} revoked\n",
                self.ledger.trusted(),
                self.ledger.leaves.iter().filter(is_listed).count()
            );
            let path = self.folder.crl(ca);
            let is_current = fs::read_to_string(&path).is_ok_and(|old| old.starts_with(&heading));
            if !is_current || result.iter().any(|leaf| is_listed(&leaf)) {
                let text = included.iter().fold(heading, |text, (_, crl)| text + crl);
                batch.write(path, text, Access::Everyone);
                self.ledger.crl_number = number;
            }

            let bundle: String = included.iter().map(|(s, _)| s.pem.as_str()).collect();
            if !holds(&self.folder.trust(ca), &bundle) {
                batch.write(self.folder.trust(ca), bundle, Access::Everyone);
            }
        }
        Ok(())
    }
}

/// A commit of its own, so that it is in place before any key is staged.
fn write_gitignore(folder: &Folder) -> Result<()> {
    let path = folder.dir().join(".gitignore");
    let old = unless_missing(fs::read(&path)).with_context(cannot("read", &path))?;
    let mut text = old.unwrap_or_default();
    if String::from_utf8_lossy(&text).contains(GITIGNORE_HEADING) {
        return Ok(());
    }
    let is_new_folder = !folder.ledger().exists();
    let patterns = if is_new_folder { "*" } else { OWN_FILES };
    let separator = if text.is_empty() { "" } else { "\n" };
    text.extend(format!("{separator}{GITIGNORE_HEADING}\n{patterns}\n").bytes());
    let mut batch = Batch::default();
    batch.write(path, text, Access::Everyone);
    batch.commit(folder, "")
}

fn holds(path: &Path, text: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|old| old == text)
}
