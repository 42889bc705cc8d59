//! One result of one rule, and the verdict that a set of them gives.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::rule::Rule;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fact {
    pub rule: Rule,
    pub check: String,
    pub outcome: Outcome,
    pub source: Source,
    /// The evidence.
    pub text: String,
    /// For a finding: a fact that fails or is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiver: Option<Box<Waived>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Waived {
    /// The outcome without the waiver.
    pub outcome: Outcome,
    pub reason: String,
    pub until: String,
}

/// In the order that reports show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Fail,
    Unknown,
    /// A finding that the policy accepts until a date.
    Waived,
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
    /// It is in a capture of real traffic.
    Observed,
    Unknown,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
            Outcome::Pass | Outcome::Waived => Some(Self::Pass),
            Outcome::Note => None,
            Outcome::Unknown => Some(Self::Unknown),
            Outcome::Fail => Some(Self::Fail),
        }))
    }
}

impl Rule {
    pub(crate) fn probed(self, outcome: Outcome, text: impl Into<String>) -> Fact {
        self.fact(outcome, Source::Probed, text)
    }

    pub(crate) fn reported(self, outcome: Outcome, text: impl Into<String>) -> Fact {
        self.fact(outcome, Source::Reported, text)
    }

    pub(crate) fn observed(self, outcome: Outcome, text: impl Into<String>) -> Fact {
        self.fact(outcome, Source::Observed, text)
    }

    /// Missing evidence, which makes the hop UNKNOWN. No other fact has this source.
    pub(crate) fn unknown(self, text: impl Into<String>) -> Fact {
        self.fact(Outcome::Unknown, Source::Unknown, text)
    }

    pub(crate) fn fact(self, outcome: Outcome, source: Source, text: impl Into<String>) -> Fact {
        Fact {
            rule: self,
            check: self.check(),
            outcome,
            source,
            text: text.into(),
            fix: match outcome {
                Outcome::Fail => Some(self.fix()),
                Outcome::Unknown => Some(self.fix_if_unknown()),
                _ => None,
            },
            waiver: None,
        }
    }
}

impl Fact {
    pub fn is_finding(&self) -> bool {
        matches!(self.outcome, Outcome::Fail | Outcome::Unknown)
    }

    pub(crate) fn with_fix(mut self, fix: &'static str) -> Self {
        self.fix = self.fix.and(Some(fix));
        self
    }
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "ok",
            Self::Note => "note",
            Self::Waived => "waived",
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
            Self::Observed => "observed",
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
