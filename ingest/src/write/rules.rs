//! Which of a new record and a stored one stays. No I/O.
//!
//! A versioned `--replace` is a *snapshot*: it says that what it lacks did not exist at its newest
//! version. That version is stored once, and stands for the removal of every record that has no
//! version of its own, so a late event cannot bring one back.

use anyhow::{Result, ensure};
use foldhash::HashMap;
use inventory::{Catalogue, Change, FileArgs, Version};

use super::stored::{Key, Stored};
use crate::state::{FED, State, VERSIONED};

/// Ends the stored version of a removal.
pub const REMOVED: &str = " removed";
/// Ends the mark of a feed that has versions.
const VERSIONED_MARK: &str = " versioned";

/// The locations at which records that the file lacks are removed.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Nowhere,
    LocationsOf(&'a Catalogue),
    Everywhere,
}

pub struct Rules<'a> {
    pub is_feed: bool,
    /// The id of the load that is running, which for a load is its own.
    pub load: Option<&'a str>,
    pub scope: Scope<'a>,
    pub has_versions: bool,
    /// The newest version of the file, if it is a snapshot.
    pub snapshot: Option<Version<'a>>,
    pub reading: &'a FileArgs,
    /// The keys of `--keep` that no line of a feed has had so far.
    pub unmatched_keep: &'a [String],
    /// The hashes that a SKU may have.
    pub keys: &'static [Key],
    pub stored_snapshots: HashMap<&'a [u8], Version<'a>>,
}

impl Scope<'_> {
    pub fn covers(self, location: &[u8]) -> bool {
        match self {
            Self::Nowhere => false,
            Self::LocationsOf(catalogue) => catalogue.names_location(location),
            Self::Everywhere => true,
        }
    }

    pub fn replaces(self) -> bool {
        !matches!(self, Self::Nowhere)
    }
}

impl<'a> Rules<'a> {
    /// Those of a load that only adds and updates.
    pub fn new(state: &'a State, reading: &'a FileArgs) -> Self {
        let has_versions = reading.has_versions();
        let is_versioned = has_versions || state.get(VERSIONED).is_some();
        Self {
            is_feed: false,
            load: state.running_load(),
            scope: Scope::Nowhere,
            has_versions,
            snapshot: None,
            reading,
            unmatched_keep: &[],
            keys: match (state.get(FED).is_some(), is_versioned) {
                (false, false) => &[Key::Full, Key::Availability],
                (true, false) => &[Key::Full, Key::Availability, Key::Marks],
                (false, true) => &[Key::Full, Key::Availability, Key::Versions],
                (true, true) => &Key::ALL,
            },
            stored_snapshots: state.snapshots(),
        }
    }

    /// What a feed marks its records with, while a load is running.
    pub fn mark(&self) -> Option<String> {
        let suffix = if self.has_versions {
            VERSIONED_MARK
        } else {
            ""
        };
        let load = self.load.filter(|_| self.is_feed)?;
        Some(format!("{load}{suffix}"))
    }

    /// Whether a load must leave a record alone. Where both sides have versions, those decide.
    pub fn is_left_to_feed(&self, stored: &Stored, location: &[u8]) -> bool {
        let mark = stored.get(Key::Marks, location).zip(self.load);
        match mark.and_then(|(mark, load)| mark.strip_prefix(load.as_bytes())) {
            Some(_) if self.is_feed => false,
            Some(suffix) => suffix.is_empty() || !self.has_versions,
            None => false,
        }
    }

    /// Whether Redis knows of something that replaces `new`.
    pub fn is_outdated(&self, new: Change, stored: &Stored, location: &[u8]) -> Result<bool> {
        let full = stored.get(Key::Full, location);
        let own = stored_version(stored, location);
        let snapshot = self.stored_snapshot(location);
        for other in own.map(|(version, _)| version).into_iter().chain(snapshot) {
            check_comparable(new.version, other)?;
        }
        if let Some((version, is_removal)) = own
            && (is_removal || full.is_some())
        {
            let full = full.unwrap_or_default();
            return Ok(Change { version, full }.replaces(new));
        }
        // A version that is left without its record is that of a record that a snapshot lacked.
        let is_older = own.is_some_and(|(version, _)| new.version < version);
        Ok(is_older || !self.sweeps(location) && Some(new.version) <= snapshot)
    }

    /// Whether records that the file lacks are removed at a location. A snapshot that is older
    /// than the last one has nothing to add to what that one removed.
    pub fn sweeps(&self, location: &[u8]) -> bool {
        self.scope.covers(location)
            && (self.snapshot.is_none() || self.snapshot >= self.stored_snapshot(location))
    }

    pub fn stored_snapshot(&self, location: &[u8]) -> Option<Version<'a>> {
        let at = |location: &[u8]| self.stored_snapshots.get(location).copied();
        at(b"").max(at(location))
    }
}

/// A record's version, and whether that of a removal.
pub fn stored_version<'a>(stored: &Stored<'a>, location: &[u8]) -> Option<(Version<'a>, bool)> {
    let text = str::from_utf8(stored.get(Key::Versions, location)?).ok()?;
    let removal = text.strip_suffix(REMOVED);
    Some((Version::new(removal.unwrap_or(text)), removal.is_some()))
}

pub fn check_comparable(new: Version, stored: Version) -> Result<()> {
    let kind = |version: Version| {
        if version.is_time() {
            "times"
        } else {
            "numbers"
        }
    };
    ensure!(
        new.is_time() == stored.is_time(),
        "the versions in Redis are {}, and these are {}; use the same --version-column for every \
         load and feed, or clear the old versions by a --replace without that flag",
        kind(stored),
        kind(new)
    );
    Ok(())
}
