//! The command line, as a report shows it.

use std::ffi::OsString;

use crate::report::Report;

impl Report {
    pub fn record_command(&mut self, arguments: impl Iterator<Item = OsString>) {
        let words = arguments
            .skip(1)
            .map(|word| without_secrets(&word.to_string_lossy()));
        let quoted = words.map(|word| {
            match word
                .chars()
                .all(|c| c.is_alphanumeric() || "-_=+/.,:@".contains(c))
            {
                true if !word.is_empty() => word,
                _ => shlex::try_quote(&word).unwrap_or_default().into_owned(),
            }
        });
        self.command = Some(format!("everyhop {}", Vec::from_iter(quoted).join(" ")));
    }
}

/// A URL may hold a password before its host, or in its query.
fn without_secrets(word: &str) -> String {
    let (start, rest) = match word.split_once("://") {
        Some((scheme, rest)) => (format!("{scheme}://"), rest),
        None if word
            .rsplit_once('@')
            .is_some_and(|(login, _)| login.contains(':')) =>
        {
            (String::new(), word)
        }
        None => return word.to_owned(),
    };
    let (user, address) = match rest.rsplit_once('@') {
        Some((login, address)) => (
            login.split([':', '?', '/']).next().unwrap_or_default(),
            address,
        ),
        None => ("", rest),
    };
    // With an @ in the query, there is no telling where the password ends.
    let is_ambiguous = rest
        .split_once('?')
        .is_some_and(|(_, query)| query.contains('@'));
    let address = address
        .split(['?', '#'])
        .next()
        .filter(|_| !is_ambiguous)
        .unwrap_or("…");
    format!(
        "{start}{user}{}{address}",
        if user.is_empty() { "" } else { "@" }
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_password_is_kept() {
        for (typed, kept) in [
            ("redis://:secret@a.test:6379", "redis://a.test:6379"),
            (
                "postgres://app:se@cret@db/stock?password=secret",
                "postgres://app@db/stock",
            ),
            ("postgres://db?password=se@cret", "postgres://db@…"),
            ("app:secret@db:5432", "app@db:5432"),
            ("--ca=me@home.pem", "--ca=me@home.pem"),
        ] {
            assert_eq!(super::without_secrets(typed), kept);
        }
    }
}
