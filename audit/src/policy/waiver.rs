//! A finding that the policy accepts, for a reason and until a date.

use std::fmt;
use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use service::Table;

use super::keys::Keys;
use super::network::Servers;
use crate::prose::{abridged, joined};
use crate::rule::Rule;

#[derive(Debug)]
pub struct Waiver {
    pub rules: Vec<Rule>,
    pub reason: String,
    /// The last day on which it holds, in UTC.
    pub until: String,
    /// Seconds since 1970.
    last_second: i64,
    scope: Scope,
}

#[derive(Debug)]
enum Scope {
    Hop(String),
    Servers(Vec<Servers>),
    /// For `unread-packets`, which belong to no hop.
    Capture,
}

impl Waiver {
    /// `hops` are the names that the policy declares.
    pub(super) fn read(table: &Table, hops: &[&str]) -> Result<Self> {
        let keys = Keys::checked(table, &[&["hop", "server", "rule", "reason", "until"]])?;
        let place = keys.location();
        let rules = keys.list("rule", rule)?;
        ensure!(!rules.is_empty(), "{place} needs a rule");
        ensure!(
            !rules.contains(&Rule::Capture),
            "{place} waives `capture`, but a capture that is empty or damaged must be taken again"
        );
        let servers = keys.list("server", str::parse)?;
        let scope = match (keys.text("hop")?, servers.is_empty()) {
            (Some(_), false) => bail!("{place} has both a hop and a server; give one"),
            (Some(hop), _) if hops.contains(&&*hop) => Scope::Hop(hop),
            (Some(hop), _) => bail!(
                "{place} names the hop {hop:?}, which the policy does not declare; it has [{}], \
                 and others are waived by `server`",
                abridged(hops)
            ),
            (None, false) => Scope::Servers(servers),
            (None, _) if rules == [Rule::UnreadPackets] => Scope::Capture,
            (None, _) => bail!("{place} needs a hop or a server"),
        };
        let until = keys.one("until", date)?;
        let (until, last_second) = until
            .with_context(|| format!("{place} needs its last day, such as until = 2027-06-30"))?;
        Ok(Self {
            rules,
            reason: keys.required_text("reason")?,
            until,
            last_second,
            scope,
        })
    }

    /// `servers` are all the addresses of the finding's hop.
    pub fn covers(&self, rule: Rule, hop: Option<&str>, servers: &[SocketAddr]) -> bool {
        self.rules.contains(&rule)
            && match &self.scope {
                Scope::Hop(name) => hop == Some(name),
                Scope::Servers(waived) => {
                    let is_waived =
                        |server: &SocketAddr| waived.iter().any(|it| it.contains(*server));
                    !servers.is_empty() && servers.iter().all(is_waived)
                }
                Scope::Capture => true,
            }
    }

    pub fn has_expired(&self, now: i64) -> bool {
        now > self.last_second
    }
}

/// Reads `the waiver of max-lifetime for "app to database"`.
impl fmt::Display for Waiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the waiver of {}", joined(&self.rules))?;
        match &self.scope {
            Scope::Hop(name) => write!(f, " for \"{name}\""),
            Scope::Servers(servers) => write!(f, " for {}", abridged(servers)),
            Scope::Capture => Ok(()),
        }
    }
}

fn rule(text: &str) -> Result<Rule, String> {
    let ignore_case = true;
    Rule::from_str(&text.replace('_', "-"), ignore_case).map_err(|_| {
        format!(
            "there is no rule {text:?}; the rules are {}",
            joined(Rule::value_variants())
        )
    })
}

fn date(text: &str) -> Result<(String, i64), &'static str> {
    let end = humantime::parse_rfc3339(&format!("{text}T23:59:59Z")).ok();
    let seconds = end.and_then(|end| end.duration_since(UNIX_EPOCH).ok());
    let seconds = seconds.ok_or("expected a date as year-month-day, such as 2027-06-30")?;
    Ok((text.to_owned(), seconds.as_secs() as i64))
}
