//! The result of an audit, as plain data. The terminal, JSON, HTML, JUnit and CBOM are views of it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use certs::{Negotiated, Summary};
use serde::Serialize;

use crate::capture::{Coverage, Flow};
use crate::crypto_inventory::CryptoInventory;
use crate::fact::{Fact, Source, Verdict};
use crate::tls::{Group, Suite, Version};

pub const FORMAT: u32 = 1;

/// Text in a report may come from a peer: escape it wherever it is shown.
#[derive(Debug, Serialize)]
pub struct Report {
    pub format: u32,
    pub tool: String,
    /// RFC 3339.
    pub time: String,
    /// Whose system it is, as the policy says.
    pub name: Option<String>,
    /// Without passwords.
    pub command: Option<String>,
    pub policy: Option<PolicyRecord>,
    pub verdict: Verdict,
    /// What settled the impostor of `--impostor`.
    #[serde(flatten)]
    pub impostor: Option<Decision>,
    /// Those that are about no one hop.
    pub facts: Vec<Fact>,
    pub warnings: Vec<String>,
    pub changes: Option<Changes>,
    pub hops: Vec<Hop>,
    /// One for each server in the capture that no hop above accounts for.
    pub observed_hops: Vec<Hop>,
    pub flows: Vec<Flow>,
    pub capture: Option<Coverage>,
    pub inventory: CryptoInventory,
    /// What the verdict says nothing about.
    pub unchecked: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct PolicyRecord {
    pub file: String,
    pub sha256: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Decision {
    /// The peer whose connection decided the verdict.
    pub peer: Option<SocketAddr>,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Changes {
    /// The baseline's file, and when it was made.
    pub baseline: String,
    pub time: Option<String>,
    pub items: Vec<Change>,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub kind: ChangeKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    New,
    Changed,
    Gone,
    Resolved,
}

#[derive(Debug, Serialize)]
pub struct Hop {
    #[serde(flatten)]
    pub id: HopId,
    pub verdict: Verdict,
    /// What its real clients negotiated, if that is known.
    pub in_use: Option<InUse>,
    /// Whether they use a post-quantum key exchange, if that is known.
    pub post_quantum: Option<bool>,
    /// What the audit's own handshake negotiated.
    pub negotiated: Option<Negotiated>,
    /// What the server presented in it, leaf first.
    pub chain: Vec<Summary>,
    /// What the server presents to other clients.
    pub other_chains: Vec<Vec<Summary>>,
    pub accepted: Vec<Accepted>,
    /// The rules that the policy sets for it, as they are written there.
    pub require: Vec<String>,
    pub facts: Vec<Fact>,
    #[serde(skip)]
    pub edge: Edge,
}

/// Which hop it is: its number or name, the roles of its ends, and its address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HopId {
    /// 1 to 3, for a hop that an admin endpoint named.
    #[serde(rename = "hop")]
    pub number: Option<u8>,
    /// For a hop of the policy.
    pub name: Option<String>,
    pub from: String,
    pub to: String,
    pub address: String,
}

/// A hop's place in the graph, and how a policy would declare it.
#[derive(Debug, Default)]
pub struct Edge {
    /// The machines or processes at each end, by address.
    pub clients: Vec<String>,
    pub servers: Vec<String>,
    /// Its `to` in a policy.
    pub url: Option<String>,
    pub server_name: Option<String>,
    pub is_probed: bool,
    /// The client addresses in the capture.
    pub observed_clients: Vec<IpAddr>,
}

#[derive(Debug, Serialize)]
pub struct InUse {
    pub source: Source,
    pub versions: Vec<String>,
    pub ciphers: Vec<String>,
    pub groups: Vec<String>,
}

/// A protocol version that a server accepts, with its suites and groups in the order it chose them.
#[derive(Clone, Debug, Serialize)]
pub struct Accepted {
    pub version: Version,
    pub suites: Vec<Suite>,
    pub groups: Vec<Group>,
}

impl Report {
    pub fn all_hops(&self) -> impl Iterator<Item = &Hop> + Clone {
        self.hops.iter().chain(&self.observed_hops)
    }
}

impl Hop {
    /// A hop of which nothing is known but these facts.
    pub(crate) fn new(id: HopId, facts: Vec<Fact>) -> Self {
        Self {
            id,
            verdict: Verdict::of(&facts),
            in_use: None,
            post_quantum: None,
            negotiated: None,
            chain: Vec::new(),
            other_chains: Vec::new(),
            accepted: Vec::new(),
            require: Vec::new(),
            facts,
            edge: Edge::default(),
        }
    }
}

impl HopId {
    /// The shortest text that tells it from others.
    pub fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.address)
    }
}

/// Reads `hop 2  proxy → backend 10.0.1.7:8443`, or `app to database  db.internal:5432`.
impl fmt::Display for HopId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            return write!(f, "{name}  {}", self.address);
        }
        if let Some(number) = self.number {
            write!(f, "hop {number}  ")?;
        }
        write!(f, "{} → {} {}", self.from, self.to, self.address)
    }
}

impl ChangeKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Changed => "changed",
            Self::Gone => "gone",
            Self::Resolved => "resolved",
        }
    }
}
