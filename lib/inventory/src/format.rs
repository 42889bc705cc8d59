//! Format 1: how inventory is laid out in Redis, and the limits that readers and writers share.
//!
//! Key `{sku:<id>}:<view>` is a hash from location to the JSON that the API emits.

use std::ops::Range;

use memchr::memmem;

/// The longest SKU or location, in bytes.
pub const MAX_NAME_BYTES: usize = 256;
/// The most SKUs in one request.
pub const MAX_SKUS: usize = 10_000;
/// The most locations in one request.
pub const MAX_LOCATIONS: usize = 1_000;

pub const KEY_PREFIX: &str = "{sku:";

/// The hash in which `ingest` keeps what concerns the whole store. No SKU is empty, so no SKU has
/// this key.
pub const STATE_KEY: &str = "{sku:}:state";
/// Its field for when a load or a feed last wrote, in seconds since 1970 on Redis's clock.
pub const WRITTEN_FIELD: &str = "written";

pub(crate) const QUANTITY: &str = ",\"quantity\":";
/// The member that `full` has in a record that is out of stock whatever its quantity.
pub const OUT_OF_STOCK: &str = ",\"in_stock\":false";

/// One rendering of every record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum View {
    #[default]
    Full,
    Availability,
}

impl View {
    /// In the order of `view as usize`.
    pub const ALL: [Self; 2] = [Self::Full, Self::Availability];

    pub fn name(self) -> &'static str {
        &self.key_suffix()[2..]
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|view| view.name().as_bytes() == name)
    }

    pub fn key_suffix(self) -> &'static str {
        match self {
            Self::Full => "}:full",
            Self::Availability => "}:availability",
        }
    }

    pub fn key(self, sku: &[u8]) -> Vec<u8> {
        key(sku, self.key_suffix())
    }
}

/// A key of a SKU. `suffix` starts with the closing brace.
pub fn key(sku: &[u8], suffix: &str) -> Vec<u8> {
    [KEY_PREFIX.as_bytes(), sku, suffix.as_bytes()].concat()
}

/// Where the quantity is in a record that `ingest` rendered. The SKU and location come first, and
/// a quote inside them is escaped, so the first match is it.
pub(crate) fn quantity_span(full: &[u8]) -> Option<Range<usize>> {
    let start = memmem::find(full, QUANTITY.as_bytes())? + QUANTITY.len();
    Some(start..start + memchr::memchr2(b',', b'}', &full[start..])?)
}

pub(crate) fn quantity_of(full: &[u8]) -> Option<&str> {
    str::from_utf8(&full[quantity_span(full)?]).ok()
}

/// Whether a record of either view has `"in_stock":false`.
pub fn is_marked_out_of_stock(json: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Stock {
        in_stock: bool,
    }
    json.ends_with(b",\"in_stock\":false}")
        || !json.ends_with(b",\"in_stock\":true}")
            && serde_json::from_slice(json).is_ok_and(|stock: Stock| !stock.in_stock)
}

/// The SKU and view that a key holds, if it is one of ours.
pub fn split_key(key: &[u8]) -> Option<(&[u8], View)> {
    let rest = key.strip_prefix(KEY_PREFIX.as_bytes())?;
    View::ALL
        .into_iter()
        .find_map(|view| Some((rest.strip_suffix(view.key_suffix().as_bytes())?, view)))
}

/// How many slots a Redis Cluster has.
pub const SLOTS: usize = 16_384;

/// The Cluster slot of all of a SKU's views. Redis hashes a key from its first `{` to the next
/// `}`, which may be one inside the SKU.
pub fn slot(sku: &[u8]) -> u16 {
    let mut crc = crc16::State::<crc16::XMODEM>::new();
    crc.update(&KEY_PREFIX.as_bytes()[1..]);
    crc.update(
        &sku[..sku
            .iter()
            .position(|&byte| byte == b'}')
            .unwrap_or(sku.len())],
    );
    crc.get() % SLOTS as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_splits_into_what_made_it() {
        for sku in ["A", "a}:full", "{x} é", "}"] {
            for view in View::ALL {
                assert_eq!(
                    split_key(&view.key(sku.as_bytes())),
                    Some((sku.as_bytes(), view))
                );
            }
        }
        assert_eq!(split_key(b"{sku:A}:other"), None);
    }

    #[test]
    fn a_slot_ignores_what_follows_a_closing_brace() {
        assert_eq!(slot(b"a}b"), slot(b"a"));
        assert_ne!(slot(b"a{b"), slot(b"a"));
    }
}
