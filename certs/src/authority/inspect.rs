//! Says what a certificate folder holds, and what is wrong with it.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::folder::Folder;
use super::ledger::{Leaf, Ledger, Rotation};
use super::role::Ca;
use super::{journal, leftovers};
use crate::date;
use crate::inspect::{Checks, Inspection};

impl Inspection {
    /// Inspects the trust files of a folder, and each certificate against its key, CA and CRL.
    pub fn of_folder(folder: &Folder, within: Duration) -> Result<Vec<Self>> {
        // A change that is under way is not an interrupted one. A read-only copy may have no lock.
        let _lock = File::open(folder.lock()).and_then(|file| file.lock_shared().map(|()| file));
        if let Some(command) = journal::interrupted(folder)? {
            let command = format!("certs {command}");
            let fault = format!("`{}` was interrupted; run it again", command.trim_end());
            return Ok(vec![Self::faulty(folder.dir(), fault)]);
        }
        let ledger = Ledger::read(folder)?;
        let dates = Checks {
            within,
            ..Checks::default()
        };
        let mut all = Vec::new();
        for ca in Ca::ALL {
            let mut found = Self::or_fault(&folder.trust(ca), &dates);
            found.notes.extend(ledger.rotation.map(|at| match at {
                Rotation::Begun => "rotating; the next step is `switch`".to_owned(),
                Rotation::Switched => "rotating; the next step is `finish`".to_owned(),
            }));
            all.push(found);
        }
        for leaf in ledger.latest() {
            all.push(Self::of_leaf(folder, leaf, within));
        }
        for path in leftovers::temporary_files(folder)? {
            let fault = "an interrupted command left this file; run that command again";
            all.push(Self::faulty(&path, fault.to_owned()));
        }
        Ok(all)
    }

    fn of_leaf(folder: &Folder, leaf: &Leaf, within: Duration) -> Self {
        let name = &leaf.request.name;
        let path = folder.cert(name);
        let mut found = Self::named(&path);
        if let Some(at) = leaf.revoked {
            found.notes.push(format!("revoked at {}", date(at)));
            if leaf.request.role.is_admitted_by_redis() {
                let note = "Redis reads no CRL, and admits it until it expires or the CAs rotate";
                found.notes.push(note.to_owned());
            }
            return found;
        }
        if path.exists() {
            let ca = leaf.request.role.ca();
            let checks = Checks {
                key: Some(folder.key(name)).filter(|key| key.exists()),
                cas: vec![folder.trust(ca)],
                crls: vec![folder.crl(ca)],
                within,
                ..Checks::default()
            };
            found = Self::or_fault(&path, &checks);
        } else {
            let note = format!("not in the folder; expires at {}", date(leaf.not_after));
            found.notes.push(note);
            found.check_expiry(name, leaf.not_after, within);
        }
        if let Some(fault) = leftovers::pair_fault(folder, leaf) {
            let cure = format!("everyhop certs renew {} {name}", folder.quoted());
            found.faults.push(format!("{fault}; run `{cure}`"));
        }
        found
    }

    fn or_fault(path: &Path, checks: &Checks) -> Self {
        Self::of_file(path, checks).unwrap_or_else(|error| Self::faulty(path, format!("{error:#}")))
    }

    fn faulty(path: &Path, fault: String) -> Self {
        let mut found = Self::named(path);
        found.faults.push(fault);
        found
    }
}
