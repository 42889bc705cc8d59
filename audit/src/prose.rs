//! Lists and counts, for the sentences of a report.

use std::fmt::Display;

/// A list that is short enough for a sentence.
pub fn abridged(items: impl IntoIterator<Item = impl Display>) -> String {
    const MAX_ITEMS: usize = 8;
    let mut items = items.into_iter();
    let first = joined(items.by_ref().take(MAX_ITEMS));
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Reads `a, b and c`.
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    match &strings(items)[..] {
        [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        one => one.concat(),
    }
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    strings(items).join(", ")
}

pub fn strings(items: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// Reads `1 connection` or `2 connections`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
