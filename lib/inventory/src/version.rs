//! Versions, and the order in which versioned changes to one record replace each other.

use std::cmp::Ordering;

use crate::decimal;
use crate::format::quantity_of;

/// Opens the text of a time, which goes on with the seconds since 1970.
pub(crate) const TIME_PREFIX: char = '@';

/// A number in its shortest form, or a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version<'a>(&'a str);

/// A record or its removal, at a version.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub version: Version<'a>,
    /// The `full` view, which is empty for a removal.
    pub full: &'a [u8],
}

impl<'a> Version<'a> {
    /// From what [`Self::text`] gave.
    pub fn new(text: &'a str) -> Self {
        Self(text)
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn is_time(self) -> bool {
        self.text().starts_with(TIME_PREFIX)
    }
}

impl Ord for Version<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let [a, b] = [self.0, other.0].map(|text| text.trim_start_matches(TIME_PREFIX));
        decimal::compare(a, b)
    }
}

impl PartialOrd for Version<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Change<'_> {
    /// The newer wins. At equal versions a removal does, then the lower quantity, then byte order.
    pub fn replaces(self, other: Self) -> bool {
        let by_quantity = || match (quantity_of(self.full), quantity_of(other.full)) {
            (Some(this), Some(other)) => decimal::compare(other, this),
            (this, other) => other.is_some().cmp(&this.is_some()),
        };
        let order = self.version.cmp(&other.version).then_with(by_quantity);
        order.then_with(|| other.full.cmp(self.full)).is_gt()
    }
}
