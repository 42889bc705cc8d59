//! What a request asks for, parsed from its URL and form body with no allocation per name.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::LazyLock;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use inventory::format::{MAX_LOCATIONS, MAX_NAME_BYTES, MAX_SKUS, View};
use percent_encoding::percent_decode;

/// The place of a SKU in its query.
pub type SkuIndex = u16;

/// No SKU or location appears twice.
#[derive(Debug, Default)]
pub struct Query {
    /// The decoded names, which the lists point into.
    text: Vec<u8>,
    skus: Vec<Range<u32>>,
    locations: Vec<Range<u32>>,
    /// One for each location.
    tags: Vec<u32>,
    view: Option<View>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("no SKU is named; add skus=A,B")]
    NoSku,
    #[error("the list of locations is empty; name one, or leave the parameter out to get all")]
    NoLocation,
    #[error("the path already names a SKU; ask for several with /v1/inventory?skus=A,B")]
    SkuTwice,
    #[error("more than {limit} {kind}s are named; split the request")]
    TooMany { kind: &'static str, limit: usize },
    #[error("a {kind} is {length} bytes long, and the limit is {MAX_NAME_BYTES}")]
    TooLong { kind: &'static str, length: usize },
    #[error("a SKU or location is not UTF-8 once its percent escapes are decoded")]
    NotText,
    #[error("there is no view {0:?}; choose full or availability")]
    UnknownView(String),
    #[error("two different views are named; choose one")]
    TwoViews,
    #[error(
        "there is no parameter {0:?}; the parameters are skus, sku, locations, location and view"
    )]
    UnknownParameter(String),
}

impl Query {
    /// Reads form-encoded parameters, and the SKU of `/v1/inventory/{sku}` if there is one.
    pub fn parse(path_sku: Option<&str>, forms: &[&[u8]]) -> Result<Self, Invalid> {
        let mut query = Self::default();
        query.text.reserve(
            path_sku.map_or(0, str::len) + forms.iter().map(|form| form.len()).sum::<usize>(),
        );
        let mut names_locations = false;
        for pair in forms
            .iter()
            .flat_map(|form| split(form, b'&'))
            .filter(|pair| !pair.is_empty())
        {
            let (name, value) = match pair.iter().position(|&byte| byte == b'=') {
                Some(at) => (&pair[..at], &pair[at + 1..]),
                None => (pair, &[][..]),
            };
            match name {
                b"skus" | b"sku" if path_sku.is_some() => return Err(Invalid::SkuTwice),
                b"skus" | b"sku" => {
                    SKUS.add(&mut query.text, &mut query.skus, value, name == b"skus")?
                }
                b"locations" | b"location" => {
                    names_locations = true;
                    LOCATIONS.add(
                        &mut query.text,
                        &mut query.locations,
                        value,
                        name == b"locations",
                    )?;
                }
                b"view" => query.set_view(value)?,
                // Cache busters, such as jQuery's.
                [b'_', ..] => {}
                // Ignoring a misspelt filter would give a wrong answer that looks right.
                _ => return Err(Invalid::UnknownParameter(excerpt(name))),
            }
        }
        if let Some(sku) = path_sku {
            let start = query.text.len();
            query.text.extend(percent_decode(sku.as_bytes()));
            str::from_utf8(&query.text[start..]).map_err(|_| Invalid::NotText)?;
            SKUS.push(&mut query.skus, start..query.text.len())?;
        }
        if query.skus.is_empty() {
            return Err(Invalid::NoSku);
        }
        if names_locations && query.locations.is_empty() {
            return Err(Invalid::NoLocation);
        }
        drop_repeats(&query.text, &mut query.skus);
        drop_repeats(&query.text, &mut query.locations);
        query.tags = query.locations().map(tag).collect();
        Ok(query)
    }

    pub fn sku_count(&self) -> SkuIndex {
        self.skus.len() as SkuIndex
    }

    #[inline]
    pub fn sku(&self, index: SkuIndex) -> &[u8] {
        slice(&self.text, &self.skus[usize::from(index)])
    }

    /// None means all.
    pub fn locations(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.locations.iter().map(|range| slice(&self.text, range))
    }

    pub fn tagged_locations(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.tags.iter().copied().zip(self.locations())
    }

    pub fn is_filtered(&self) -> bool {
        !self.locations.is_empty()
    }

    pub fn view(&self) -> View {
        self.view.unwrap_or_default()
    }

    /// The memory that it holds, in bytes.
    pub fn weight(&self) -> usize {
        self.text.capacity()
            + (self.skus.capacity() + self.locations.capacity()) * size_of::<Range<u32>>()
            + size_of_val(&*self.tags)
    }

    fn set_view(&mut self, name: &[u8]) -> Result<(), Invalid> {
        let view = View::named(name).ok_or_else(|| Invalid::UnknownView(excerpt(name)))?;
        match self.view.replace(view) {
            Some(earlier) if earlier != view => Err(Invalid::TwoViews),
            _ => Ok(()),
        }
    }
}

struct Names {
    kind: &'static str,
    limit: usize,
}

const SKUS: Names = Names {
    kind: "SKU",
    limit: MAX_SKUS,
};
const LOCATIONS: Names = Names {
    kind: "location",
    limit: MAX_LOCATIONS,
};

impl Names {
    fn add(
        &self,
        text: &mut Vec<u8>,
        list: &mut Vec<Range<u32>>,
        value: &[u8],
        is_list: bool,
    ) -> Result<(), Invalid> {
        let mut start = text.len();
        decode(value, text);
        let decoded = &text[start..];
        str::from_utf8(decoded).map_err(|_| Invalid::NotText)?;
        if !is_list {
            return self.push(list, start..text.len());
        }
        list.reserve((memchr::memchr_iter(b',', decoded).count() + 1).min(self.limit));
        for name in decoded.split(|&byte| byte == b',') {
            // A list that was read from a file brings its line breaks along.
            let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
            let first = name.iter().take_while(is_break).count();
            let end = name.len() - name[first..].iter().rev().take_while(is_break).count();
            self.push(list, start + first..start + end)?;
            start += name.len() + 1;
        }
        Ok(())
    }

    fn push(&self, list: &mut Vec<Range<u32>>, name: Range<usize>) -> Result<(), Invalid> {
        let Self { kind, limit } = *self;
        match name.len() {
            0 => {}
            length if length > MAX_NAME_BYTES => return Err(Invalid::TooLong { kind, length }),
            _ if list.len() == limit => return Err(Invalid::TooMany { kind, limit }),
            _ => list.push(name.start as u32..name.end as u32),
        }
        Ok(())
    }
}

fn split(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(separator, text).chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

fn decode(value: &[u8], text: &mut Vec<u8>) {
    if memchr::memchr2(b'%', b'+', value).is_none() {
        return text.extend_from_slice(value);
    }
    for word in split(value, b'+') {
        text.extend(percent_decode(word));
        text.push(b' ');
    }
    text.pop();
}

fn drop_repeats(text: &[u8], list: &mut Vec<Range<u32>>) {
    if list.len() < 2 {
        return;
    }
    let hasher = RandomState::default();
    let mut seen = HashTable::<&[u8]>::with_capacity(list.len());
    list.retain(|range| {
        let name = slice(text, range);
        match seen.entry(
            hasher.hash_one(name),
            |other| *other == name,
            |other| hasher.hash_one(other),
        ) {
            Entry::Vacant(vacant) => {
                vacant.insert(name);
                true
            }
            Entry::Occupied(_) => false,
        }
    });
}

/// Stands in for a location in a search, where comparing names would be most of the work.
pub fn tag(location: &[u8]) -> u32 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    HASHER.hash_one(location) as u32
}

#[inline]
pub fn slice<'a>(bytes: &'a [u8], range: &Range<u32>) -> &'a [u8] {
    &bytes[range.start as usize..range.end as usize]
}

fn excerpt(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(64)]).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(form: &str) -> Result<Query, Invalid> {
        Query::parse(None, &[form.as_bytes()])
    }

    fn skus(query: &Query) -> Vec<&str> {
        (0..query.sku_count())
            .map(|index| str::from_utf8(query.sku(index)).unwrap())
            .collect()
    }

    #[test]
    fn lists_split_after_decoding_and_single_values_never() {
        let query = parse("skus=A%2CB%0D%0A,%0A,%0AC+D,&sku=E,F&sku=A&sku=1%2B1&_=17").unwrap();
        assert_eq!(skus(&query), ["A", "B", "C D", "E,F", "1+1"]);
    }

    #[test]
    fn a_plus_in_the_path_is_a_plus() {
        assert_eq!(
            skus(&Query::parse(Some("a+b%2Fc,d"), &[b""]).unwrap()),
            ["a+b/c,d"]
        );
    }

    #[test]
    fn limits_are_inclusive() {
        let list = |count: usize| {
            (0..count)
                .map(|n| n.to_string())
                .collect::<Vec<_>>()
                .join(",")
        };
        assert!(
            parse(&format!(
                "skus={}&locations={}",
                list(MAX_SKUS),
                list(MAX_LOCATIONS)
            ))
            .is_ok()
        );
        assert!(parse(&format!("sku={}", "x".repeat(256))).is_ok());
        assert!(matches!(
            parse(&format!("skus={}", list(MAX_SKUS + 1))),
            Err(Invalid::TooMany { .. })
        ));
        assert!(matches!(
            parse(&format!("sku={}", "x".repeat(257))),
            Err(Invalid::TooLong { .. })
        ));
    }

    #[test]
    fn mistakes_are_named() {
        for (form, invalid) in [
            ("skus=,", Invalid::NoSku),
            ("skus=A&locations=", Invalid::NoLocation),
            ("skus=%FF", Invalid::NotText),
            ("skus=A&view=ful", Invalid::UnknownView("ful".into())),
            ("skus=A&view=full&view=availability", Invalid::TwoViews),
            (
                "skus=A&locatoins=X",
                Invalid::UnknownParameter("locatoins".into()),
            ),
        ] {
            assert_eq!(parse(form).unwrap_err(), invalid);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_encoded_names_come_back_once_each(names in prop::collection::vec("[ab,+%&= é{}]{1,4}", 1..30)) {
            let pairs = names.iter().map(|name| ("sku", name));
            let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
            let mut seen = std::collections::HashSet::new();
            let expected: Vec<&str> = names.iter().map(String::as_str).filter(|name| seen.insert(*name)).collect();
            let query = parse(&form).unwrap();
            prop_assert_eq!(skus(&query), expected);
        }

        #[test]
        fn any_form_gives_usable_names_or_an_error(form in "(skus?=|locations?=|view=|[&,%+=A-F0-9é]){0,24}") {
            if let Ok(query) = parse(&form) {
                prop_assert!(skus(&query).iter().all(|sku| !sku.is_empty()));
            }
        }
    }
}
