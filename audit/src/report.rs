//! The result of an audit, as plain data. The terminal, JSON and HTML are views of it.

use std::borrow::Borrow;
use std::fmt;

use certs::{Negotiated, Summary};
use serde::Serialize;

use crate::crypto_inventory::CryptoInventory;
use crate::fact::{Fact, Verdict};

/// Text in a report may come from a peer: escape it wherever it is shown.
#[derive(Debug, Serialize)]
pub struct Report {
    pub format: u32,
    pub tool: String,
    /// RFC 3339.
    pub time: String,
    pub verdict: Verdict,
    pub hops: Vec<Hop>,
    pub inventory: CryptoInventory,
    /// What the verdict says nothing about.
    pub unchecked: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Hop {
    #[serde(flatten)]
    pub id: HopId,
    pub verdict: Verdict,
    /// What the audit's own handshake negotiated.
    pub negotiated: Option<Negotiated>,
    pub post_quantum: Option<bool>,
    /// What the server presented, leaf first.
    pub chain: Vec<Summary>,
    pub accepted: Vec<Accepted>,
    pub facts: Vec<Fact>,
}

/// Which hop it is: its number, the roles of its ends, and its address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HopId {
    /// 1 to 3. An endpoint that was given by itself has no number.
    #[serde(rename = "hop")]
    pub number: Option<u8>,
    pub from: &'static str,
    pub to: &'static str,
    pub address: String,
}

/// A protocol version that a server accepts, with its cipher suites in the order it chose them.
#[derive(Clone, Debug, Serialize)]
pub struct Accepted {
    pub version: &'static str,
    pub suites: Vec<String>,
}

/// Reads `hop 2  proxy → backend 10.0.1.7:8443`.
impl fmt::Display for HopId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(number) = self.number {
            write!(f, "hop {number}  ")?;
        }
        write!(f, "{} → {} {}", self.from, self.to, self.address)
    }
}

/// A list that is short enough for a sentence.
pub(crate) fn abridged(items: &[impl Borrow<str>]) -> String {
    const MAX_ITEMS: usize = 8;
    match items.split_at_checked(MAX_ITEMS) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
