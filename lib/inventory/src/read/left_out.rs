//! The columns of a file that are not published.

use std::fmt;

use serde::Serialize;

use super::cell::quoted;

/// JSON can bring new keys without end.
const MAX_NAMES: usize = 200;

#[derive(Clone, Debug, Default, Serialize)]
pub struct LeftOut(Vec<String>);

impl LeftOut {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the names of `other`, and returns whether any is new.
    pub fn merge(&mut self, other: &Self) -> bool {
        let before = self.0.len();
        other.0.iter().for_each(|name| self.insert(name));
        self.0.len() > before
    }

    pub(super) fn insert(&mut self, name: &str) {
        if self.0.len() < MAX_NAMES && !self.0.iter().any(|known| known == name) {
            self.0.push(name.to_owned());
        }
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|name| quoted(name)).collect();
        f.write_str(&names.join(", "))
    }
}
