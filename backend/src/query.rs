//! What a request asks for, parsed from its URL and form body with no allocation per name.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::LazyLock;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use inventory::format::{MAX_LOCATIONS, MAX_NAME_BYTES, MAX_SKUS, View};
use percent_encoding::percent_decode;

use crate::span::{Span, slice};

/// The position of a SKU in its query.
pub type SkuIndex = u16;

/// No SKU or location appears twice.
#[derive(Debug, Default)]
pub struct Query {
    /// The decoded names, which the lists point into.
    text: Vec<u8>,
    skus: Vec<Span>,
    locations: Vec<Span>,
    location_hashes: Vec<u32>,
    view: Option<View>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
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
    pub fn parse(path_sku: Option<&str>, forms: &[&[u8]]) -> Result<Self, QueryError> {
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
            names_locations |= matches!(name, b"locations" | b"location");
            match name {
                b"skus" | b"sku" if path_sku.is_some() => return Err(QueryError::SkuTwice),
                b"skus" => SKUS.add_list(&mut query.text, &mut query.skus, value)?,
                b"sku" => SKUS.add_one(&mut query.text, &mut query.skus, value)?,
                b"locations" => LOCATIONS.add_list(&mut query.text, &mut query.locations, value)?,
                b"location" => LOCATIONS.add_one(&mut query.text, &mut query.locations, value)?,
                b"view" => query.set_view(value)?,
                // Cache busters, such as jQuery's.
                [b'_', ..] => {}
                // Ignoring a misspelt filter would give a wrong answer that looks right.
                _ => return Err(QueryError::UnknownParameter(excerpt(name))),
            }
        }
        if let Some(sku) = path_sku {
            let start = query.text.len();
            query.text.extend(percent_decode(sku.as_bytes()));
            str::from_utf8(&query.text[start..]).map_err(|_| QueryError::NotText)?;
            SKUS.push(&mut query.skus, start..query.text.len())?;
        }
        if query.skus.is_empty() {
            return Err(QueryError::NoSku);
        }
        if names_locations && query.locations.is_empty() {
            return Err(QueryError::NoLocation);
        }
        remove_duplicates(&query.text, &mut query.skus);
        remove_duplicates(&query.text, &mut query.locations);
        query.location_hashes = query.locations().map(location_hash).collect();
        Ok(query)
    }

    pub fn sku_count(&self) -> SkuIndex {
        self.skus.len() as SkuIndex
    }

    #[inline]
    pub fn sku(&self, index: SkuIndex) -> &[u8] {
        slice(&self.text, &self.skus[usize::from(index)])
    }

    /// Empty when the query wants all locations.
    pub fn locations(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.locations.iter().map(|range| slice(&self.text, range))
    }

    pub fn hashed_locations(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.location_hashes.iter().copied().zip(self.locations())
    }

    pub fn is_filtered(&self) -> bool {
        !self.locations.is_empty()
    }

    pub fn view(&self) -> View {
        self.view.unwrap_or_default()
    }

    /// The memory that it holds, in bytes.
    pub fn heap_bytes(&self) -> usize {
        self.text.capacity()
            + (self.skus.capacity() + self.locations.capacity()) * size_of::<Span>()
            + size_of_val(&*self.location_hashes)
    }

    fn set_view(&mut self, name: &[u8]) -> Result<(), QueryError> {
        let view = View::named(name).ok_or_else(|| QueryError::UnknownView(excerpt(name)))?;
        match self.view.replace(view) {
            Some(earlier) if earlier != view => Err(QueryError::TwoViews),
            _ => Ok(()),
        }
    }
}

/// One kind of name, and how many a query may have.
struct NameKind {
    kind: &'static str,
    limit: usize,
}

const SKUS: NameKind = NameKind {
    kind: "SKU",
    limit: MAX_SKUS,
};
const LOCATIONS: NameKind = NameKind {
    kind: "location",
    limit: MAX_LOCATIONS,
};

impl NameKind {
    fn add_one(
        &self,
        text: &mut Vec<u8>,
        list: &mut Vec<Span>,
        value: &[u8],
    ) -> Result<(), QueryError> {
        let start = text.len();
        decode(value, text)?;
        self.push(list, start..text.len())
    }

    fn add_list(
        &self,
        text: &mut Vec<u8>,
        list: &mut Vec<Span>,
        value: &[u8],
    ) -> Result<(), QueryError> {
        let mut start = text.len();
        decode(value, text)?;
        let decoded = &text[start..];
        list.reserve((memchr::memchr_iter(b',', decoded).count() + 1).min(self.limit));
        for name in decoded.split(|&byte| byte == b',') {
            // A list that was read from a file may have line breaks around its items.
            let is_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
            let first = name.iter().take_while(is_break).count();
            let end = name.len() - name[first..].iter().rev().take_while(is_break).count();
            self.push(list, start + first..start + end)?;
            start += name.len() + 1;
        }
        Ok(())
    }

    fn push(&self, list: &mut Vec<Span>, name: Range<usize>) -> Result<(), QueryError> {
        let Self { kind, limit } = *self;
        match name.len() {
            0 => {}
            length if length > MAX_NAME_BYTES => return Err(QueryError::TooLong { kind, length }),
            _ if list.len() == limit => return Err(QueryError::TooMany { kind, limit }),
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

/// Appends a form-encoded value to `text`.
fn decode(value: &[u8], text: &mut Vec<u8>) -> Result<(), QueryError> {
    let start = text.len();
    if memchr::memchr2(b'%', b'+', value).is_none() {
        text.extend_from_slice(value);
    } else {
        for word in split(value, b'+') {
            text.extend(percent_decode(word));
            text.push(b' ');
        }
        text.pop();
    }
    str::from_utf8(&text[start..]).map_err(|_| QueryError::NotText)?;
    Ok(())
}

fn remove_duplicates(text: &[u8], list: &mut Vec<Span>) {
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

/// Cache entries are searched by this hash, since comparing names would be most of the work.
pub fn location_hash(location: &[u8]) -> u32 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    HASHER.hash_one(location) as u32
}

fn excerpt(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(64)]).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(form: &str) -> Result<Query, QueryError> {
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
            Err(QueryError::TooMany { .. })
        ));
        assert!(matches!(
            parse(&format!("sku={}", "x".repeat(257))),
            Err(QueryError::TooLong { .. })
        ));
    }

    #[test]
    fn mistakes_are_named() {
        for (form, error) in [
            ("skus=,", QueryError::NoSku),
            ("skus=A&locations=", QueryError::NoLocation),
            ("skus=%FF", QueryError::NotText),
            ("skus=A&view=ful", QueryError::UnknownView("ful".into())),
            ("skus=A&view=full&view=availability", QueryError::TwoViews),
            (
                "skus=A&locatoins=X",
                QueryError::UnknownParameter("locatoins".into()),
            ),
        ] {
            assert_eq!(parse(form).unwrap_err(), error);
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
