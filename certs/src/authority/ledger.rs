//! The record of a folder's CAs and of all that they issued, and the rules for changing it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::command::{Revocation, Step};
use super::folder::Folder;
use super::journal::cannot;
use super::request::{KeyType, Request};

const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    pub ca_key_type: KeyType,
    /// The set of CAs that signs. A rotation moves on to the next.
    pub generation: u32,
    pub rotation: Option<Rotation>,
    /// The number of the latest revocation lists.
    pub crl_number: u64,
    /// In the order of issue.
    pub leaves: Vec<Leaf>,
}

/// How far a CA rotation has come. Two sets of CAs are trusted throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rotation {
    /// The old CAs still sign.
    Begun,
    /// The new CAs sign.
    Switched,
}

/// A certificate that was issued.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leaf {
    #[serde(flatten)]
    pub request: Request,
    /// In hex.
    pub serial: String,
    pub generation: u32,
    /// Seconds since 1970, as is `revoked`.
    pub not_after: i64,
    pub revoked: Option<i64>,
}

impl Ledger {
    pub fn new(ca_key_type: KeyType) -> Self {
        Self {
            format: FORMAT,
            ca_key_type,
            generation: 1,
            rotation: None,
            crl_number: 1,
            leaves: Vec::new(),
        }
    }

    pub fn read(folder: &Folder) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        folder.ensure_initialized()?;
        let path = &folder.ledger();
        let damaged = || format!("{} is damaged; restore it from a backup", path.display());
        let bytes = std::fs::read(path).with_context(cannot("read", path))?;
        let Header { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            format == FORMAT,
            "{} has format {format}, and this release reads format {FORMAT}; upgrade everyhop",
            path.display()
        );
        let ledger: Self = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(ledger.generation > 0, damaged());
        Ok(ledger)
    }

    /// The generations in the trust files, oldest first.
    pub fn trusted(&self) -> Vec<u32> {
        match self.rotation {
            None => vec![self.generation],
            Some(Rotation::Begun) => vec![self.generation, self.generation + 1],
            Some(Rotation::Switched) => vec![self.generation - 1, self.generation],
        }
    }

    /// The latest certificate of each name.
    pub fn latest(&self) -> impl Iterator<Item = &Leaf> {
        let by_name = self.leaves.iter().map(|leaf| (&leaf.request.name, leaf));
        by_name.collect::<BTreeMap<_, _>>().into_values()
    }

    /// The latest certificate of each name, unless it is revoked.
    pub fn unrevoked(&self) -> impl Iterator<Item = &Leaf> {
        self.latest().filter(|leaf| leaf.revoked.is_none())
    }

    pub fn issued_for(&self, request: &Request) -> Option<&Leaf> {
        self.unrevoked().find(|leaf| leaf.request == *request)
    }

    pub fn latest_named(&self, name: &str) -> Result<&Leaf> {
        let mut newest_first = self.leaves.iter().rev();
        let found = newest_first.find(|leaf| leaf.request.name == name);
        found.with_context(|| {
            format!(
                "no certificate is named {name:?}; `everyhop certs inspect DIR` lists the names"
            )
        })
    }

    /// Returns the certificates that were not revoked before.
    pub fn revoke(&mut self, revocation: &Revocation, now: OffsetDateTime) -> Result<Vec<Leaf>> {
        let selected = self.select(revocation)?.into_iter();
        let serials = BTreeSet::from_iter(selected.map(|leaf| leaf.serial.clone()));
        let mut revoked = Vec::new();
        for leaf in &mut self.leaves {
            if leaf.revoked.is_none() && serials.contains(&leaf.serial) {
                leaf.revoked = Some(now.unix_timestamp());
                revoked.push(leaf.clone());
            }
        }
        Ok(revoked)
    }

    pub fn select(&self, revocation: &Revocation) -> Result<Vec<&Leaf>> {
        let leaves = self.leaves.iter();
        match revocation {
            Revocation::Name(name) | Revocation::Superseded(name) => {
                self.latest_named(name)?;
                let mut named = Vec::from_iter(leaves.filter(|leaf| leaf.request.name == *name));
                if matches!(revocation, Revocation::Superseded(_)) {
                    named.pop();
                }
                Ok(named)
            }
            Revocation::Serial(typed) => {
                let serial = typed.trim().to_ascii_lowercase().replace(':', "");
                let serial = serial
                    .trim_start_matches("serial=")
                    .trim_start_matches("0x");
                let found = Vec::from_iter(leaves.filter(|leaf| leaf.serial == serial));
                ensure!(
                    !found.is_empty(),
                    "this folder issued no certificate with the serial number {typed:?}"
                );
                Ok(found)
            }
        }
    }

    /// Moves a rotation on. The latest step may be repeated.
    pub fn advance(&mut self, step: Step) -> Result<()> {
        match (self.rotation, step) {
            (None | Some(Rotation::Begun), Step::Begin) => self.rotation = Some(Rotation::Begun),
            (Some(Rotation::Begun), Step::Switch) => {
                self.rotation = Some(Rotation::Switched);
                self.generation += 1;
            }
            (Some(Rotation::Switched), Step::Switch) => {}
            (Some(Rotation::Switched), Step::Finish) => {
                self.rotation = None;
                self.leaves
                    .retain(|leaf| leaf.generation == self.generation);
            }
            (None, Step::Finish) if self.generation > 1 => {}
            (None, _) => bail!("no rotation is under way; the first step is `begin`"),
            (Some(Rotation::Begun), _) => {
                bail!("a rotation has begun and the old CAs still sign; the next step is `switch`")
            }
            (Some(Rotation::Switched), _) => {
                bail!("a rotation is under way and the new CAs sign; the next step is `finish`")
            }
        }
        Ok(())
    }
}
