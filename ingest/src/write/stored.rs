//! What Redis holds of one SKU, and the commands that read it.

use inventory::format::{self, KEY_PREFIX, View};
use inventory::{Record, Sku};
use redis::{Cmd, Pipeline, Value};

/// The field of the marks and of the versions that changes with each write to them. No location
/// is empty.
pub const REVISION: &str = "";
/// With more, a hash is read whole, so that no command has thousands of arguments.
const MAX_NAMED_LOCATIONS: usize = 1_000;

/// The hashes of a SKU, each by location.
#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    Full,
    Availability,
    /// The load during which a feed was last given each record.
    Marks,
    Versions,
}

/// Which of a SKU's hashes to read, and how much of them.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    name: &'a [u8],
    keys: &'static [Key],
    /// Only its locations, or else all.
    locations_of: Option<Sku<'a>>,
}

/// Each hash's fields and values, ordered by field.
#[derive(Default)]
pub struct Stored<'a> {
    hashes: [Vec<(&'a [u8], &'a [u8])>; 4],
    /// Whether the hashes were read whole.
    pub is_whole: bool,
}

impl Key {
    pub const ALL: [Self; 4] = [Self::Full, Self::Availability, Self::Marks, Self::Versions];
    pub const VIEWS: [(Self, View); 2] = [
        (Self::Full, View::Full),
        (Self::Availability, View::Availability),
    ];

    fn suffix(self) -> &'static str {
        match self {
            Self::Full => View::Full.key_suffix(),
            Self::Availability => View::Availability.key_suffix(),
            Self::Marks => "}:marks",
            Self::Versions => "}:versions",
        }
    }

    pub fn of(self, sku: &[u8]) -> Vec<u8> {
        format::key(sku, self.suffix())
    }

    /// The SKU of a key that is one of these.
    pub fn sku_in(key: &[u8]) -> Option<&[u8]> {
        let rest = key.strip_prefix(KEY_PREFIX.as_bytes())?;
        (Self::ALL.iter()).find_map(|key| rest.strip_suffix(key.suffix().as_bytes()))
    }

    fn has_revision(self) -> bool {
        matches!(self, Self::Marks | Self::Versions)
    }
}

impl<'a> Query<'a> {
    pub fn new(name: &'a [u8], keys: &'static [Key], locations_of: Option<Sku<'a>>) -> Self {
        let is_narrow = |sku: &Sku| sku.records_and_removals().len() <= MAX_NAMED_LOCATIONS;
        Self {
            name,
            keys,
            locations_of: locations_of.filter(is_narrow),
        }
    }

    /// How many replies it gets.
    pub fn commands(self) -> usize {
        self.keys.len()
    }

    pub fn append_to(self, pipeline: &mut Pipeline) {
        for &key in self.keys {
            let mut read = Cmd::with_capacity(4, 96);
            read.arg(self.locations_of.map_or("HGETALL", |_| "HMGET"));
            read.arg(key.of(self.name));
            for field in self.fields(key) {
                read.arg(field);
            }
            pipeline.add_command(read);
        }
    }

    fn fields(self, key: Key) -> impl Iterator<Item = &'a [u8]> {
        let fields = self.locations_of.map(|sku| {
            let locations = sku.records_and_removals().map(Record::location);
            (key.has_revision().then_some(REVISION).into_iter()).chain(locations)
        });
        fields.into_iter().flatten().map(str::as_bytes)
    }

    pub fn parse(self, replies: &'a [Value]) -> Stored<'a> {
        let mut stored = Stored {
            is_whole: self.locations_of.is_none(),
            ..Stored::default()
        };
        for (&key, reply) in self.keys.iter().zip(replies) {
            let values = reply.as_sequence().unwrap_or_default();
            let hash = &mut stored.hashes[key as usize];
            if stored.is_whole {
                let pairs = values.chunks_exact(2);
                hash.extend(pairs.filter_map(|pair| bytes(&pair[0]).zip(bytes(&pair[1]))));
                hash.sort_unstable_by_key(|&(field, _)| field);
            } else {
                let pairs = self.fields(key).zip(values);
                hash.extend(pairs.filter_map(|(field, value)| Some((field, bytes(value)?))));
            }
        }
        stored
    }
}

impl<'a> Stored<'a> {
    pub fn is_empty(&self) -> bool {
        self.hashes.iter().all(Vec::is_empty)
    }

    pub fn get(&self, key: Key, field: &[u8]) -> Option<&'a [u8]> {
        let hash = &self.hashes[key as usize];
        let found = hash.binary_search_by_key(&field, |&(field, _)| field);
        found.ok().map(|index| hash[index].1)
    }

    pub fn revision(&self, key: Key) -> &'a [u8] {
        self.get(key, REVISION.as_bytes()).unwrap_or_default()
    }

    pub fn locations_in(&self, key: Key) -> impl Iterator<Item = &'a [u8]> {
        let fields = self.hashes[key as usize].iter().map(|&(field, _)| field);
        fields.filter(move |field| !key.has_revision() || !field.is_empty())
    }
}

fn bytes(value: &Value) -> Option<&[u8]> {
    match value {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}
