//! One view of one SKU in memory, laid out so that an answer is a copy.

use std::hint::black_box;

use crate::query::{Query, location_hash};
use crate::span::{Span, slice};

#[derive(Debug)]
pub struct Records {
    /// The comma-prefixed records, and then the locations.
    bytes: Box<[u8]>,
    records_end: u32,
    /// Sorted by the hash of the location.
    fields: Box<[Field]>,
}

#[derive(Debug)]
struct Field {
    hash: u32,
    location: Span,
    /// With its comma.
    record: Span,
}

impl Records {
    /// Takes each location with its record. Returns `None` if they total 4 GiB or more.
    pub fn new<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Option<Self> {
        let mut count = 0;
        let mut records_end = 0;
        let mut locations = 0;
        for (location, record) in pairs.clone() {
            count += 1;
            records_end += 1 + record.len();
            locations += location.len();
        }
        u32::try_from(records_end + locations).ok()?;
        let mut bytes = Vec::with_capacity(records_end + locations);
        let mut fields = Vec::with_capacity(count);
        let mut location_start = records_end as u32;
        for (location, record) in pairs.clone() {
            let start = bytes.len() as u32;
            bytes.push(b',');
            bytes.extend_from_slice(record);
            let location_end = location_start + location.len() as u32;
            fields.push(Field {
                hash: location_hash(location),
                location: location_start..location_end,
                record: start..bytes.len() as u32,
            });
            location_start = location_end;
        }
        pairs.for_each(|(location, _)| bytes.extend_from_slice(location));
        fields.sort_unstable_by_key(|field| field.hash);
        Some(Self {
            bytes: bytes.into(),
            records_end: records_end as u32,
            fields: fields.into(),
        })
    }

    pub fn count(&self) -> usize {
        self.fields.len()
    }

    /// The memory that it holds, in bytes.
    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.fields)
    }

    /// Gives `take` the comma-prefixed records that the query wants.
    #[inline]
    pub fn select<'a>(&'a self, query: &Query, mut take: impl FnMut(&'a [u8])) {
        if !query.is_filtered() {
            return take(&self.bytes[..self.records_end as usize]);
        }
        for (hash, location) in query.hashed_locations() {
            let first = self.fields.partition_point(|field| field.hash < hash);
            let candidates = self.fields[first..].iter();
            let found = candidates
                .take_while(|field| field.hash == hash)
                .find(|field| slice(&self.bytes, &field.location) == location);
            if let Some(field) = found {
                take(slice(&self.bytes, &field.record));
            }
        }
    }

    /// Loads what [`Self::select`] searches into the CPU's cache. The loads of a binary search wait
    /// for each other, whereas these overlap. See `Cache::prefetch` for the gain.
    #[inline]
    pub fn prefetch(&self) {
        let fields = self.fields.iter().step_by(3).take(6);
        black_box(fields.map(|field| field.hash).max());
        black_box(self.fields.last().map(|field| field.record.end));
        black_box(self.bytes.get(self.records_end as usize).copied());
        black_box(self.bytes.last().copied());
    }
}

/// Values are not parsed. This only keeps an empty or bare one from breaking the JSON array.
#[inline]
pub fn is_record(value: &[u8]) -> bool {
    matches!(value, [b'{', .., b'}']) || matches!(value.trim_ascii(), [b'{', .., b'}'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_with_the_same_hash_are_told_apart() {
        let mut seen = std::collections::HashMap::new();
        let mut names = (0..).map(|number: u64| number.to_string());
        let colliding = names
            .find_map(|name| {
                Some([
                    seen.insert(location_hash(name.as_bytes()), name.clone())?,
                    name,
                ])
            })
            .unwrap();
        let records = Records::new(
            colliding
                .iter()
                .map(|name| (name.as_bytes(), name.as_bytes())),
        )
        .unwrap();
        for name in colliding {
            let query = Query::parse(None, &[format!("sku=A&location={name}").as_bytes()]).unwrap();
            let mut found = Vec::new();
            records.select(&query, |record| found.push(record));
            assert_eq!(found, [format!(",{name}").as_bytes()]);
        }
    }

    #[test]
    fn a_filter_keeps_its_own_order_and_skips_what_is_missing() {
        let pairs = [("z", "{1}"), ("a", "{2}"), ("m", "{3}")];
        let records =
            Records::new(pairs.iter().map(|(l, r)| (l.as_bytes(), r.as_bytes()))).unwrap();
        for (form, expected) in [
            ("sku=A", ",{1},{2},{3}"),
            ("sku=A&locations=m,x,z", ",{3},{1}"),
        ] {
            let mut out = Vec::new();
            records.select(&Query::parse(None, &[form.as_bytes()]).unwrap(), |part| {
                out.extend_from_slice(part)
            });
            assert_eq!(out, expected.as_bytes());
        }
    }
}
