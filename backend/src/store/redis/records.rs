//! One view of one SKU in memory, laid out so that an answer is a copy.

use std::hint::black_box;
use std::ops::Range;

use crate::query::{Query, slice};

#[derive(Debug)]
pub struct Records {
    /// Every record behind a comma, and then the locations.
    bytes: Box<[u8]>,
    records_end: u32,
    /// Sorted by location.
    fields: Box<[Field]>,
}

#[derive(Debug)]
struct Field {
    location: Range<u32>,
    /// With its comma.
    record: Range<u32>,
}

impl Records {
    /// From each location and its record, unless they total 4 GiB.
    pub fn new<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Option<Self> {
        let (mut count, mut records_end, mut locations) = (0, 0, 0);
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
            let location = location_start..location_start + location.len() as u32;
            location_start = location.end;
            fields.push(Field {
                location,
                record: start..bytes.len() as u32,
            });
        }
        pairs.for_each(|(location, _)| bytes.extend_from_slice(location));
        fields.sort_unstable_by_key(|field| slice(&bytes, &field.location));
        Some(Self {
            bytes: bytes.into(),
            records_end: records_end as u32,
            fields: fields.into(),
        })
    }

    pub fn count(&self) -> usize {
        self.fields.len()
    }

    /// The location and the record that Redis gave first, which it is quickest to find again.
    pub fn first(&self) -> Option<(&[u8], &[u8])> {
        let field = self.fields.iter().find(|field| field.record.start == 0)?;
        let record = &slice(&self.bytes, &field.record)[1..];
        Some((slice(&self.bytes, &field.location), record))
    }

    pub fn locations(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let fields = self.fields.iter();
        fields.map(|field| slice(&self.bytes, &field.location))
    }

    /// The memory that it holds, in bytes.
    pub fn weight(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.fields)
    }

    /// Appends the records that the query wants, each behind a comma.
    pub fn select(&self, query: &Query, out: &mut Vec<u8>) {
        if !query.is_filtered() {
            return out.extend_from_slice(&self.bytes[..self.records_end as usize]);
        }
        for location in query.locations() {
            let found = self
                .fields
                .binary_search_by_key(&location, |field| slice(&self.bytes, &field.location));
            if let Ok(index) = found {
                out.extend_from_slice(slice(&self.bytes, &self.fields[index].record));
            }
        }
    }

    /// Loads a small SKU into the CPU's cache. A filter's reads each wait for the last, whereas
    /// these overlap, and those of the next SKU with them.
    #[inline]
    pub fn prefetch(&self) {
        let fields = [
            self.fields.first(),
            self.fields.get(self.count() / 2),
            self.fields.last(),
        ];
        black_box((
            fields.map(|field| field.map(|field| field.record.start)),
            self.bytes.last().copied(),
        ));
        black_box(
            self.bytes
                .chunks(64)
                .take(32)
                .fold(0, |sum, line| sum ^ line[0]),
        );
    }

    /// About how many bytes [`Self::select`] appends: exactly, when there is no filter.
    pub fn size_for(&self, query: &Query) -> usize {
        let all = self.records_end as usize;
        match query.locations().len() {
            0 => all,
            named => all.min((all / self.count().max(1) + 8) * named),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            records.select(&Query::parse(None, &[form.as_bytes()]).unwrap(), &mut out);
            assert_eq!(out, expected.as_bytes());
        }
    }
}
