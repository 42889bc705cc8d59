//! Runs an audit and asks questions of its JSON.

use std::collections::BTreeSet;

use harness::{Run, everyhop};
use serde_json::Value;

pub struct Findings(pub Value);

impl Findings {
    /// Also checks that only a pass exits 0.
    #[track_caller]
    pub fn of(line: &str) -> Self {
        let timeout = if line.contains("--timeout") {
            ""
        } else {
            "--timeout 20s"
        };
        let output = everyhop(&format!("audit --json {timeout} {line}")).run();
        let report: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        output.exits_with(i32::from(report["verdict"] != "PASS"));
        let findings = Self(report);
        assert!(
            !findings.facts().contains("note unknown"),
            "{}",
            findings.facts()
        );
        findings
    }

    #[track_caller]
    pub fn assert_verdict(&self, expected: &str) -> &Self {
        assert_eq!(self.0["verdict"], expected, "{}", self.facts());
        self
    }

    /// Every fact that fails, is unknown or is waived, as its outcome, its rule and its hop's name or address.
    #[track_caller]
    pub fn assert_findings(&self, expected: &[&str]) -> &Self {
        let mut found = BTreeSet::new();
        for owner in self.hops().chain([&self.0]) {
            let label = owner["name"]
                .as_str()
                .filter(|_| owner != &self.0)
                .or(owner["address"].as_str());
            for fact in items(&owner["facts"])
                .filter(|fact| fact["outcome"] != "pass" && fact["outcome"] != "note")
            {
                assert!(fact["fix"].is_string(), "{fact}");
                let words = [
                    Some(text(&fact["outcome"])),
                    Some(text(&fact["rule"])),
                    label,
                ];
                found.insert(Vec::from_iter(words.into_iter().flatten()).join(" "));
            }
        }
        assert_eq!(
            found,
            expected.iter().map(|line| line.to_string()).collect(),
            "{}",
            self.facts()
        );
        self
    }

    fn hops(&self) -> impl Iterator<Item = &Value> {
        items(&self.0["hops"]).chain(items(&self.0["observed_hops"]))
    }

    /// One verdict for each hop, in order.
    #[track_caller]
    pub fn assert_verdicts(&self, expected: &[&str]) -> &Self {
        let found: Vec<_> = items(&self.0["hops"]).map(|hop| &hop["verdict"]).collect();
        assert_eq!(found, expected, "{}", self.facts());
        self
    }

    /// The hop at this index fails these checks and no other.
    #[track_caller]
    pub fn assert_fails(&self, index: usize, checks: &[&str]) -> &Self {
        let failed =
            items(&self.0["hops"][index]["facts"]).filter(|fact| fact["outcome"] == "fail");
        let mut found: Vec<_> = failed.map(|fact| &fact["check"]).collect();
        found.dedup();
        assert_eq!(found, checks, "{}", self.facts());
        self
    }

    /// `fact` starts a line of [`Self::facts`], such as `0 pass probed: refuses plaintext`.
    #[track_caller]
    pub fn assert_fact(&self, fact: &str) -> &Self {
        let facts = self.facts();
        assert!(
            facts.lines().any(|line| line.starts_with(fact)),
            "no {fact:?} in:\n{facts}"
        );
        self
    }

    #[track_caller]
    pub fn assert_unchecked(&self, part: &str) -> &Self {
        let gaps = self.0["unchecked"].to_string();
        assert!(gaps.contains(part), "no {part:?} in {gaps}");
        self
    }

    fn facts(&self) -> String {
        let mut lines = String::new();
        for (index, hop) in self.hops().chain([&self.0]).enumerate() {
            for fact in items(&hop["facts"]) {
                let [outcome, source, text] =
                    ["outcome", "source", "text"].map(|key| text(&fact[key]));
                lines += &format!("{index} {outcome} {source}: {text}\n");
            }
        }
        lines
    }
}

pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().expect("an array").iter()
}

pub fn text(string: &Value) -> &str {
    string.as_str().expect("a string")
}
