//! Says what a certificate folder holds, and what is wrong with it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::{Ca, Folder, Leaf, Rotation};
use crate::date;
use crate::inspect::{Checks, Inspection};

impl Inspection {
    /// Inspects the trust files of a folder, and each certificate against its key, CA and CRL.
    pub fn of_folder(folder: &Folder, within: Duration) -> Result<Vec<Self>> {
        let (leaves, rotation) = folder.list()?;
        let dates = Checks {
            within,
            ..Checks::default()
        };
        let mut all = Vec::new();
        for ca in Ca::ALL {
            let mut found = Self::or_fault(&folder.trust(ca), &dates);
            found.notes.extend(rotation.map(|rotation| match rotation {
                Rotation::Begun => "rotating; the next step is `switch`".to_owned(),
                Rotation::Switched => "rotating; the next step is `finish`".to_owned(),
            }));
            all.push(found);
        }
        all.extend(
            leaves
                .iter()
                .map(|leaf| Self::of_leaf(folder, leaf, within)),
        );
        Ok(all)
    }

    fn of_leaf(folder: &Folder, leaf: &Leaf, within: Duration) -> Self {
        let (name, ca) = (&leaf.request.name, leaf.request.role.ca());
        let path = folder.cert(name);
        let note = match leaf.revoked {
            Some(at) => format!("revoked at {}", date(at.into())),
            None if !path.exists() => {
                format!(
                    "not in the folder; expires at {}",
                    date(leaf.not_after.into())
                )
            }
            None => {
                let checks = Checks {
                    key: Some(folder.key(name)).filter(|key| key.exists()),
                    cas: vec![folder.trust(ca)],
                    crls: vec![folder.crl(ca)],
                    host: None,
                    within,
                };
                return Self::or_fault(&path, &checks);
            }
        };
        let mut found = Self::named(&path);
        found.notes.push(note);
        if leaf.revoked.is_none() {
            found.check_expiry(name, leaf.not_after.into(), within);
        }
        found
    }

    fn or_fault(path: &Path, checks: &Checks) -> Self {
        Self::of_file(path, checks).unwrap_or_else(|error| Self {
            faults: vec![format!("{error:#}")],
            ..Self::named(path)
        })
    }
}
