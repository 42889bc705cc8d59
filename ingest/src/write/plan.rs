//! Decides what to send for one SKU, from what the file wants and what Redis holds. No I/O.

use std::ops::AddAssign;

use inventory::format::View;
use inventory::{Record, Sku};
use redis::{Cmd, Pipeline, Value};
use serde::Serialize;

/// Records, by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Changes {
    pub added: u64,
    pub changed: u64,
    pub unchanged: u64,
    pub removed: u64,
}

/// What one SKU should become.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub name: &'a [u8],
    /// What the file says about it, if anything.
    pub sku: Option<Sku<'a>>,
    pub mode: Mode,
}

/// What happens to the locations of a SKU that the file does not name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// They stay.
    Merge,
    /// They are removed.
    Replace,
}

/// One view of a SKU as Redis holds it: locations and their JSON, ordered by location.
pub type Stored<'a> = Vec<(&'a [u8], &'a [u8])>;

pub struct Plan<'a> {
    name: &'a [u8],
    set: Vec<Record<'a>>,
    remove: Vec<&'a [u8]>,
    pub changes: Changes,
}

impl<'a> Update<'a> {
    fn records_and_removals(self) -> impl Iterator<Item = Record<'a>> {
        self.sku.into_iter().flat_map(Sku::records_and_removals)
    }

    /// Roughly the bytes that reading or writing it moves.
    pub fn estimated_bytes(self) -> usize {
        let records = self
            .records_and_removals()
            .map(|record| 64 + record.json(View::Full).len());
        128 + records.sum::<usize>()
    }

    pub fn needs_read(self) -> bool {
        self.mode == Mode::Replace || self.records_and_removals().next().is_some()
    }

    /// On a node that seemed empty, a write needs no read: it is redirected if the SKU has moved
    /// away. A removal does, because with nothing to remove no command would be sent.
    pub fn needs_read_of_empty_node(self) -> bool {
        match self.records_and_removals().next() {
            None => self.mode == Mode::Replace,
            Some(_) => self.records_and_removals().any(Record::is_removal),
        }
    }

    /// The command that reads as much of a view as matters.
    pub fn read_command(self, view: View) -> Cmd {
        let mut read = Cmd::with_capacity(4, 96);
        read.arg(if self.mode == Mode::Replace {
            "HGETALL"
        } else {
            "HMGET"
        });
        read.arg(view.key(self.name).as_slice());
        for record in self
            .records_and_removals()
            .filter(|_| self.mode == Mode::Merge)
        {
            read.arg(record.location());
        }
        read
    }

    /// Parses the reply to [`Self::read_command`].
    pub fn parse_reply(self, reply: &'a Value) -> Stored<'a> {
        let values = reply.as_sequence().unwrap_or_default();
        if self.mode == Mode::Merge {
            let pairs = self.records_and_removals().zip(values);
            return pairs
                .filter_map(|(record, json)| Some((record.location().as_bytes(), bytes(json)?)))
                .collect();
        }
        let mut stored: Stored = (values.chunks_exact(2))
            .filter_map(|pair| bytes(&pair[0]).zip(bytes(&pair[1])))
            .collect();
        stored.sort_unstable_by_key(|&(location, _)| location);
        stored
    }

    /// A record that differs in either view is written to both. Another writer may write after
    /// the read, and the views then still agree, whoever is last.
    pub fn plan(self, stored: [Stored<'a>; 2]) -> Plan<'a> {
        let mut changes = Changes::default();
        let mut set = Vec::new();
        for record in self.sku.into_iter().flat_map(Sku::records) {
            let current = stored.each_ref().map(|view| {
                let found =
                    view.binary_search_by_key(&record.location().as_bytes(), |current| current.0);
                found.ok().map(|index| view[index].1)
            });
            if current == View::ALL.map(|view| Some(record.json(view))) {
                changes.unchanged += 1;
                continue;
            }
            match current {
                [None, None] => changes.added += 1,
                _ => changes.changed += 1,
            }
            set.push(record);
        }

        let mut remove: Vec<&[u8]> = (stored.iter().flatten())
            .map(|&(location, _)| location)
            .filter(|location| self.sku.and_then(|sku| sku.at(location)).is_none())
            .collect();
        remove.sort_unstable();
        remove.dedup();
        changes.removed = remove.len() as u64;
        Plan {
            name: self.name,
            set,
            remove,
            changes,
        }
    }
}

impl Plan<'_> {
    pub fn is_empty(&self) -> bool {
        self.set.is_empty() && self.remove.is_empty()
    }

    /// One transaction, so that readers see all of the change or none.
    pub fn write(&self, pipeline: &mut Pipeline) {
        pipeline.cmd("MULTI");
        for view in View::ALL {
            let key = view.key(self.name);
            if !self.set.is_empty() {
                let len = |record: &Record| record.location().len() + record.json(view).len();
                let len = 4 + key.len() + self.set.iter().map(len).sum::<usize>();
                let mut set = Cmd::with_capacity(2 + 2 * self.set.len(), len);
                set.arg("HSET").arg(key.as_slice());
                for record in &self.set {
                    set.arg(record.location()).arg(record.json(view));
                }
                pipeline.add_command(set);
            }
            if !self.remove.is_empty() {
                pipeline.cmd("HDEL").arg(key.as_slice()).arg(&self.remove);
            }
        }
        pipeline.cmd("EXEC");
    }
}

impl AddAssign for Changes {
    fn add_assign(&mut self, other: Self) {
        self.added += other.added;
        self.changed += other.changed;
        self.unchanged += other.unchanged;
        self.removed += other.removed;
    }
}

fn bytes(value: &Value) -> Option<&[u8]> {
    match value {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}
