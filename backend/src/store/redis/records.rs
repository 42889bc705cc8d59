//! One view of one SKU in memory, laid out so that an answer is a copy.

use std::hint::black_box;
use std::ops::Range;

use crate::query::{Query, slice, tag};

#[derive(Debug)]
pub struct Records {
    /// Every record behind a comma, and then the locations.
    bytes: Box<[u8]>,
    records_end: u32,
    /// Sorted by tag.
    fields: Box<[Field]>,
}

#[derive(Debug)]
struct Field {
    tag: u32,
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
            let location_end = location_start + location.len() as u32;
            fields.push(Field {
                tag: tag(location),
                location: location_start..location_end,
                record: start..bytes.len() as u32,
            });
            location_start = location_end;
        }
        pairs.for_each(|(location, _)| bytes.extend_from_slice(location));
        fields.sort_unstable_by_key(|field| field.tag);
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

    /// Gives `take` the records that the query wants, each behind a comma.
    #[inline]
    pub fn select<'a>(&'a self, query: &Query, mut take: impl FnMut(&'a [u8])) {
        if !query.is_filtered() {
            return take(&self.bytes[..self.records_end as usize]);
        }
        for (tag, location) in query.tagged_locations() {
            let first = self.fields.partition_point(|field| field.tag < tag);
            let mut alike = self.fields[first..]
                .iter()
                .take_while(|field| field.tag == tag);
            if let Some(field) = alike.find(|field| slice(&self.bytes, &field.location) == location)
            {
                take(slice(&self.bytes, &field.record));
            }
        }
    }

    /// Loads what a filter searches in a small SKU into the CPU's cache. A search's reads each wait
    /// for the last, whereas these overlap, and those of the next SKU with them.
    #[inline]
    pub fn prefetch(&self) {
        let tags = self.fields.iter().step_by(3).take(6).map(|field| field.tag);
        black_box(tags.fold(0, u32::max));
        black_box(self.fields.last().map(|field| field.record.end));
        black_box(self.bytes.get(self.records_end as usize).copied());
        black_box(self.bytes.last().copied());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_with_the_same_tag_are_told_apart() {
        let mut seen = std::collections::HashMap::new();
        let mut names = (0..).map(|number: u64| number.to_string());
        let twins = names
            .find_map(|name| Some([seen.insert(tag(name.as_bytes()), name.clone())?, name]))
            .unwrap();
        let records =
            Records::new(twins.iter().map(|name| (name.as_bytes(), name.as_bytes()))).unwrap();
        for name in twins {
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
