//! The count that was last set, kept on disk so that a restart can tell up from down.

use std::hash::Hasher;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    copies: u32,
}

pub struct StateFile(PathBuf);

impl StateFile {
    pub fn at(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path)?))
    }

    /// One file for each command and working folder, since together they say what is scaled.
    pub fn for_command(command: &[String]) -> Result<Self> {
        let folder = env::var_os("XDG_STATE_HOME")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".local/state")))
            .context("there is no home folder to keep the count in; set --state FILE")?;
        let key = format!("{}\0{}", env::current_dir()?.display(), command.join("\0"));
        // Unlike the standard hasher, FNV is the same in every release.
        let mut hash = fnv::FnvHasher::default();
        hash.write(key.as_bytes());
        Self::at(&folder.join(format!("everyhop/scale-{:016x}.json", hash.finish())))
    }

    pub fn load(&self) -> Result<Option<u32>> {
        let path = self.0.display();
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read the state file {path}"))?,
        };
        let State { format, copies } = serde_json::from_slice(&bytes).with_context(|| {
            format!("{path} is not a state file of `everyhop scale`; set --state to another file")
        })?;
        ensure!(
            format == FORMAT,
            "{path} is in format {format}, and this release reads format {FORMAT}; upgrade everyhop"
        );
        Ok(Some(copies))
    }

    pub fn check_writable(&self) -> Result<()> {
        self.temp_file()
            .map(drop)
            .with_context(|| self.unwritable())
    }

    pub fn save(&self, copies: u32) -> Result<()> {
        let format = FORMAT;
        let write = || {
            let mut temp_file = self.temp_file()?;
            serde_json::to_writer(&mut temp_file, &State { format, copies })?;
            writeln!(temp_file)?;
            temp_file.as_file().sync_all()?;
            temp_file.persist(&self.0)?;
            anyhow::Ok(())
        };
        write().with_context(|| self.unwritable())
    }

    fn temp_file(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().context("it names no file")?;
        fs::create_dir_all(folder)?;
        Ok(NamedTempFile::new_in(folder)?)
    }

    fn unwritable(&self) -> String {
        let path = self.0.display();
        format!("cannot write the state file {path}; set --state to a place that is writable")
    }
}
