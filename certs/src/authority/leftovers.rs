//! Finds what a folder should not hold: other people's files, and the damage that version 0.1.0,
//! which kept no journal, left when it was interrupted.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rcgen::{KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::folder::Folder;
use super::journal::{cannot, unless_missing};
use super::ledger::Leaf;
use super::role::Ca;
use crate::{Files, pem};

/// What file systems and tools put in a folder that their user takes for empty.
const PLACEHOLDERS: [&str; 6] = [
    "lost+found",
    ".snapshot",
    ".DS_Store",
    ".gitignore",
    ".gitkeep",
    ".keep",
];

/// A file that is neither a placeholder nor from an `init` that stopped before its ledger.
pub fn foreign_file(folder: &Folder) -> Result<Option<PathBuf>> {
    let mut expected = Ca::ALL.map(|ca| folder.ca_files(ca, 1)).concat();
    expected.extend([folder.private(), folder.lock()]);
    expected.extend(PLACEHOLDERS.map(|name| folder.dir().join(name)));
    expected.extend(temporary_files(folder)?);
    let mut found = entries(folder)?.into_iter();
    Ok(found.find(|path| !expected.contains(path)))
}

/// The files that version 0.1.0 staged and never renamed.
pub fn temporary_files(folder: &Folder) -> Result<Vec<PathBuf>> {
    let has_our_name = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(".tmp") && name.len() == ".tmpXXXXXX".len()
    };
    let has_our_text = |text: String| {
        let starts = ["-----BEGIN ", "# CA generations ", "{\n  \"format\": 1,"];
        text.is_empty() || starts.iter().any(|start| text.starts_with(start))
    };
    let mut found = entries(folder)?;
    found.retain(|path| {
        has_our_name(path) && path.is_file() && fs::read_to_string(path).is_ok_and(has_our_text)
    });
    Ok(found)
}

/// Why the files of a name's latest certificate must be replaced. A key, or a whole pair, that
/// was moved to its holder is no fault.
pub fn pair_fault(folder: &Folder, leaf: &Leaf) -> Option<&'static str> {
    let cert = folder.cert(&leaf.request.name);
    let key = folder.key(&leaf.request.name);
    let has_key = leaf.request.generates_key() && File::open(&key).is_ok();
    if File::open(&cert).is_err() {
        return (has_key && !cert.exists()).then_some("its key is here, but it is not");
    }
    let files = &mut Files::default();
    let chain = pem::read::<CertificateDer>(files, &cert, "certificate").unwrap_or_default();
    let parsed = chain.first().and_then(|der| {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        (hex::encode(parsed.raw_serial()) == leaf.serial).then_some(parsed)
    });
    let Some(parsed) = parsed else {
        return Some("it is not the latest certificate of its name");
    };
    let keys = pem::read::<PrivateKeyDer>(files, &key, "private key").unwrap_or_default();
    let mut pairs = keys.iter().flat_map(KeyPair::try_from);
    let is_match = pairs.any(|pair| pair.subject_public_key_info() == parsed.public_key().raw);
    (has_key && !is_match).then_some("its key is another certificate's")
}

fn entries(folder: &Folder) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for dir in [folder.dir(), &folder.private()] {
        let listing = unless_missing(fs::read_dir(dir)).with_context(cannot("read", dir))?;
        for entry in listing.into_iter().flatten() {
            paths.push(entry.with_context(cannot("read", dir))?.path());
        }
    }
    paths.sort();
    Ok(paths)
}
