//! The policy file: the rules, the hops that should exist, and the findings that are accepted.

mod hop;
mod keys;
mod network;
mod rules;
mod waiver;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use certs::Files;
use service::Table;

use crate::credentials::CredentialFiles;
use crate::report::PolicyRecord;
pub use hop::{DeclaredHop, Destination};
use keys::Keys;
pub use rules::Rules;
pub use waiver::Waiver;

const ALLOW_BACKGROUND: &str = "allow-background-plaintext";

/// The default is an audit with no policy file.
#[derive(Debug, Default)]
pub struct Policy {
    pub name: Option<String>,
    pub record: Option<PolicyRecord>,
    pub rules: Rules,
    /// Whether DNS, NTP, DHCP, multicast and broadcast fail.
    pub forbids_background_plaintext: bool,
    pub hops: Vec<Arc<DeclaredHop>>,
    pub waivers: Vec<Waiver>,
}

impl Policy {
    /// A hop that names no CA, CRL or certificate of its own takes that from `defaults`.
    pub fn load(path: &Path, defaults: &CredentialFiles) -> Result<Self> {
        let mut files = Files::default();
        let file = Table::read(&mut files, path)?;
        for key in rules::KEYS.iter().chain([&ALLOW_BACKGROUND]) {
            ensure!(
                !file.has(key),
                "{} sets {key} outside any table; put it under [require]",
                file.location()
            );
        }
        let top = Keys::checked(&file, &[&["name", "require", "hop", "waive"]])?;
        ensure!(
            ["require", "hop", "waive", "name"]
                .iter()
                .any(|key| file.has(key)),
            "{} sets nothing; write a policy there, or leave --policy out",
            file.location()
        );
        let require = file.table("require")?;
        let require = Keys::checked(&require, &[&rules::KEYS, &[ALLOW_BACKGROUND]])?;
        let rules = Rules::default().overridden_by(require)?;
        let folder = path.parent().unwrap_or(Path::new(""));

        let mut hops: Vec<Arc<DeclaredHop>> = Vec::new();
        for table in file.list("hop")? {
            let hop = DeclaredHop::read(&table, &rules, folder, defaults)?;
            ensure!(
                hops.iter().all(|earlier| earlier.name != hop.name),
                "{} is named {:?}, and so is an earlier one; give each its own name",
                table.location(),
                hop.name
            );
            hops.push(hop.into());
        }
        let names: Vec<_> = hops.iter().map(|hop| &*hop.name).collect();
        let waivers = file.list("waive")?;
        let waivers = waivers.iter().map(|table| Waiver::read(table, &names));
        Ok(Self {
            name: top.text("name")?,
            record: Some(PolicyRecord {
                file: path.display().to_string(),
                sha256: hex::encode(digest(&SHA256, &files.read(path)?)),
            }),
            rules,
            forbids_background_plaintext: require.flag(ALLOW_BACKGROUND)? == Some(false),
            waivers: waivers.collect::<Result<_>>()?,
            hops,
        })
    }
}
