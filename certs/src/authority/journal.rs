//! Changes several files as one, through a crash or a full disk. The caller holds the lock.
//!
//! The journal lists the files. It is written as a draft, each new file is staged beside its
//! place, and renaming the draft commits the change. Recovery undoes a draft, and finishes a
//! committed journal.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::folder::Folder;

const DRAFT: &str = "journal.draft";
const COMMITTED: &str = "journal.json";

/// Who may read a new file.
#[derive(Clone, Copy)]
pub enum Access {
    Owner = 0o600,
    Everyone = 0o644,
}

/// The files to write, in order, and then those to delete.
#[derive(Default)]
pub struct Batch {
    writes: Vec<(PathBuf, Vec<u8>, Access)>,
    pub deletions: Vec<PathBuf>,
}

/// Paths are relative to the folder, which may be moved or mounted elsewhere before recovery.
#[derive(Default, Serialize, Deserialize)]
struct Journal {
    command: String,
    writes: Vec<PathBuf>,
    deletions: Vec<PathBuf>,
}

/// What became of an interrupted command, named as [`Batch::commit`] was told.
#[derive(Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recovery {
    Finished(String),
    Undone(String),
}

impl Batch {
    pub fn write(&mut self, path: PathBuf, text: impl Into<Vec<u8>>, access: Access) {
        self.writes.push((path, text.into(), access));
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty() && self.deletions.is_empty()
    }

    /// `command` is empty if this change alone does not complete one.
    pub fn commit(self, folder: &Folder, command: &str) -> Result<()> {
        let relative = |path: &PathBuf| path.strip_prefix(folder.dir()).map(Path::to_owned);
        let writes = self.writes.iter().map(|(path, ..)| relative(path));
        let deletions = self.deletions.iter().map(relative);
        let journal = Journal {
            command: command.to_owned(),
            writes: writes.collect::<Result<_, _>>()?,
            deletions: deletions.collect::<Result<_, _>>()?,
        };
        if let Err(error) = self.prepare(folder, &journal) {
            // If this fails too, the next command undoes the rest.
            journal.roll_back(folder).ok();
            return Err(error);
        }
        journal.roll_forward(folder)
    }

    fn prepare(&self, folder: &Folder, journal: &Journal) -> Result<()> {
        let draft = folder.private().join(DRAFT);
        let text = serde_json::to_vec(journal)?;
        create(&draft, &draft, &text, Access::Everyone).with_context(cannot("write", &draft))?;
        sync(&folder.private())?;
        for (path, text, access) in &self.writes {
            let (staged, target) = staged_and_target(path);
            remove(&staged)?;
            create(&staged, &target, text, *access).with_context(cannot("write", &target))?;
        }
        journal.sync_folders(folder)?;
        let committed = folder.private().join(COMMITTED);
        fs::rename(&draft, &committed).with_context(cannot("write", &committed))
    }
}

pub fn recover(folder: &Folder) -> Result<Option<Recovery>> {
    let is_named = |command: &String| !command.is_empty();
    if let Some(draft) = read(folder, DRAFT)? {
        // A draft that was cut short has staged nothing.
        let journal: Journal = serde_json::from_slice(&draft).unwrap_or_default();
        journal.roll_back(folder)?;
        return Ok(Some(journal.command).filter(is_named).map(Recovery::Undone));
    }
    let Some(committed) = read(folder, COMMITTED)? else {
        return Ok(None);
    };
    let journal: Journal = serde_json::from_slice(&committed)
        .with_context(cannot("read", &folder.private().join(COMMITTED)))?;
    journal.roll_forward(folder)?;
    Ok(Some(journal.command)
        .filter(is_named)
        .map(Recovery::Finished))
}

/// The command whose change awaits [`recover`]. It is empty if the journal names none.
pub fn interrupted(folder: &Folder) -> Result<Option<String>> {
    let bytes = read(folder, COMMITTED)?.or(read(folder, DRAFT)?);
    let journal = bytes.map(|bytes| serde_json::from_slice::<Journal>(&bytes));
    Ok(journal.map(|journal| journal.unwrap_or_default().command))
}

impl Journal {
    fn roll_back(&self, folder: &Folder) -> Result<()> {
        self.files(folder)
            .try_for_each(|(staged, _)| remove(&staged))?;
        remove(&folder.private().join(DRAFT))
    }

    fn roll_forward(&self, folder: &Folder) -> Result<()> {
        let apply = || {
            sync(&folder.private())?;
            for (staged, target) in self.files(folder) {
                // A staged file that is gone was renamed before the interruption.
                unless_missing(fs::rename(staged, &target))
                    .with_context(cannot("replace", &target))?;
            }
            for path in &self.deletions {
                remove(&folder.dir().join(path))?;
            }
            self.sync_folders(folder)?;
            remove(&folder.private().join(COMMITTED))
        };
        apply().context("the change is unfinished; remove the cause, and run the command again")
    }

    fn files(&self, folder: &Folder) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let paths = self.writes.iter();
        paths.map(|path| staged_and_target(&folder.dir().join(path)))
    }

    fn sync_folders(&self, folder: &Folder) -> Result<()> {
        let files = self.files(folder);
        let parents = files.filter_map(|(staged, _)| staged.parent().map(Path::to_owned));
        let folders: BTreeSet<_> = parents.chain([folder.private()]).collect();
        folders.iter().try_for_each(|path| sync(path))
    }
}

fn staged_and_target(path: &Path) -> (PathBuf, PathBuf) {
    // A link keeps pointing at the file, wherever the deployer has put it.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let name = target.file_name().unwrap_or_default().display();
    (target.with_file_name(format!(".{name}.staged")), target)
}

fn create(path: &Path, replaces: &Path, text: &[u8], access: Access) -> io::Result<()> {
    let old = fs::metadata(replaces);
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(Access::Owner as u32)
        .open(path)?;
    match old {
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        // The server that could read the old file must be able to read the new one.
        Ok(old) => {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        Err(_) => file.set_permissions(Permissions::from_mode(access as u32))?,
    }
    file.write_all(text)?;
    file.sync_all()
}

fn read(folder: &Folder, name: &str) -> Result<Option<Vec<u8>>> {
    let path = folder.private().join(name);
    unless_missing(fs::read(&path)).with_context(cannot("read", &path))
}

pub fn remove(path: &Path) -> Result<()> {
    unless_missing(fs::remove_file(path)).with_context(cannot("delete", path))?;
    Ok(())
}

fn sync(folder: &Path) -> Result<()> {
    let synced = File::open(folder).and_then(|folder| folder.sync_all());
    synced.with_context(cannot("flush", folder))
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn cannot(verb: &str, path: &Path) -> impl FnOnce() -> String {
    move || format!("cannot {verb} {}", path.display())
}
