//! One result of one check, and the verdict that a set of them gives.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fact {
    pub check: Check,
    pub outcome: Outcome,
    pub source: Source,
    pub text: String,
}

/// In the order that reports show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Reachability,
    Encryption,
    KeyExchange,
    Chain,
    Name,
    Expiry,
    Revocation,
    Key,
    Passthrough,
    Verification,
    Plaintext,
    Versions,
    Suites,
    ClientCertificate,
}

/// In the order that reports show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Fail,
    Unknown,
    Pass,
    /// Shown in the report, and no part of the verdict.
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The audit saw it on a connection of its own.
    Probed,
    /// A server's admin endpoint said so.
    Reported,
    Unknown,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Verdict {
    Pass,
    Unknown,
    Fail,
}

impl Verdict {
    /// The worst of them, or `Unknown` if there are none.
    pub fn worst(verdicts: impl Iterator<Item = Self>) -> Self {
        verdicts.max().unwrap_or(Self::Unknown)
    }

    pub fn of(facts: &[Fact]) -> Self {
        Self::worst(facts.iter().filter_map(|fact| match fact.outcome {
            Outcome::Pass => Some(Self::Pass),
            Outcome::Note => None,
            Outcome::Unknown => Some(Self::Unknown),
            Outcome::Fail => Some(Self::Fail),
        }))
    }
}

impl Check {
    pub(crate) fn probed(self, outcome: Outcome, text: impl Into<String>) -> Fact {
        self.fact(outcome, Source::Probed, text.into())
    }

    pub(crate) fn reported(self, outcome: Outcome, text: impl Into<String>) -> Fact {
        self.fact(outcome, Source::Reported, text.into())
    }

    /// Missing evidence that makes the hop UNKNOWN.
    pub(crate) fn unknown(self, text: impl Into<String>) -> Fact {
        self.fact(Outcome::Unknown, Source::Unknown, text.into())
    }

    /// Missing evidence that does not affect the verdict.
    pub(crate) fn unchecked(self, text: impl Into<String>) -> Fact {
        self.fact(Outcome::Note, Source::Unknown, text.into())
    }

    fn fact(self, outcome: Outcome, source: Source, text: String) -> Fact {
        Fact {
            check: self,
            outcome,
            source,
            text,
        }
    }
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "ok",
            Self::Note => "note",
            Self::Unknown => "UNKNOWN",
            Self::Fail => "FAIL",
        }
    }
}

impl Source {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Probed => "probed",
            Self::Reported => "reported",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "PASS",
            Self::Unknown => "UNKNOWN",
            Self::Fail => "FAIL",
        })
    }
}
