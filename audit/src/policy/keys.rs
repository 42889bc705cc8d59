//! Reads the values of one table. An error names the key and its place, and repeats no value,
//! since a URL may hold a password.

use std::fmt::Display;

use anyhow::{Context, Result, anyhow, ensure};
use service::Table;

#[derive(Clone, Copy)]
pub struct Keys<'a>(&'a Table);

#[derive(clap::Args)]
struct NoFlags {}

impl<'a> Keys<'a> {
    /// Refuses any key that is in none of these lists, so that a misspelt rule cannot go unchecked.
    pub fn checked(table: &'a Table, known: &[&[&str]]) -> Result<Self> {
        table.check_keys::<NoFlags>(&known.concat())?;
        Ok(Self(table))
    }

    pub fn location(self) -> &'a str {
        self.0.location()
    }

    /// A value or a list of them.
    pub fn list<T, E: Display>(
        self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>> {
        let values = self.0.values(key).transpose()?;
        let place = || format!("{key} in {}", self.location());
        ensure!(
            values.as_ref().is_none_or(|all| !all.is_empty()),
            "{} is an empty list; leave the key out",
            place()
        );
        let parse = |text: &String| match text.trim() {
            "" => Err(anyhow!("{} is empty", place())),
            text => parse(text).map_err(|error| anyhow!("{}: {error:#}", place())),
        };
        values.iter().flatten().map(parse).collect()
    }

    pub fn one<T, E: Display>(
        self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let mut values = self.list(key, parse)?;
        ensure!(
            values.len() <= 1,
            "{key} in {} takes one value, not a list",
            self.location()
        );
        Ok(values.pop())
    }

    pub fn text(self, key: &str) -> Result<Option<String>> {
        self.one(key, str::parse)
    }

    pub fn required_text(self, key: &str) -> Result<String> {
        self.text(key)?
            .with_context(|| format!("{} needs a {key}", self.location()))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.one(key, |text| {
            text.to_ascii_lowercase()
                .parse()
                .map_err(|_| "expected true or false")
        })
    }
}
