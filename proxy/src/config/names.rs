//! Chooses a route by server name.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use transport::DnsName;

/// An exact name wins, then the longest wildcard, then the default. `*.example.com` stands for any
/// number of labels before `.example.com`, and not for `example.com` itself.
pub(crate) struct ServerNames {
    /// A wildcard is kept as its suffix, with the dot.
    routes: HashMap<String, usize>,
    default: Option<usize>,
}

impl ServerNames {
    /// Takes each route's names. The route with none is the default.
    pub(super) fn new<'a>(routes: impl Iterator<Item = &'a [String]>) -> Result<Self> {
        let mut names = Self {
            routes: HashMap::new(),
            default: None,
        };
        for (route, patterns) in routes.enumerate() {
            if patterns.is_empty() {
                names.default = Some(route);
            }
            for pattern in patterns {
                let name = pattern.trim().trim_end_matches('.').to_ascii_lowercase();
                ensure!(
                    DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_ok(),
                    "the server-name {pattern:?} is neither a DNS name in ASCII nor a wildcard such as *.example.com"
                );
                let is_new = names
                    .routes
                    .insert(name.trim_start_matches('*').to_owned(), route)
                    .is_none();
                ensure!(is_new, "the server-name {pattern:?} is listed twice");
            }
        }
        Ok(names)
    }

    /// `name` is in lower case.
    pub(crate) fn find(&self, name: Option<&str>) -> Option<usize> {
        let name = name.unwrap_or_default().trim_end_matches('.');
        let suffixes = name.match_indices('.').map(|(at, _)| &name[at..]);
        std::iter::once(name)
            .chain(suffixes)
            .find_map(|key| self.routes.get(key).copied())
            .or(self.default)
    }

    pub(crate) fn has_only_default(&self) -> bool {
        self.routes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(routes: &[&[&str]]) -> Result<ServerNames> {
        let routes: Vec<Vec<String>> = routes
            .iter()
            .map(|r| r.iter().map(|n| n.to_string()).collect())
            .collect();
        ServerNames::new(routes.iter().map(Vec::as_slice))
    }

    #[test]
    fn the_most_specific_name_wins() {
        let names = names(&[
            &["*.example.com"],
            &["*.eu.example.com"],
            &["API.eu.example.com."],
            &[],
        ])
        .unwrap();
        for (name, route) in [
            ("a.b.example.com", 0),
            ("eu.example.com", 0),
            ("shop.eu.example.com", 1),
            ("api.eu.example.com", 2),
            ("example.com", 3),
            ("notexample.com", 3),
        ] {
            assert_eq!(names.find(Some(name)), Some(route), "{name}");
        }
        assert_eq!(names.find(None), Some(3));
    }

    #[test]
    fn without_a_default_other_names_have_no_route() {
        assert_eq!(
            names(&[&["a.example"]]).unwrap().find(Some("b.example")),
            None
        );
    }

    #[test]
    fn bad_and_repeated_names_are_refused() {
        for routes in [
            &[&["a.*.example"][..]][..],
            &[&["*"]],
            &[&[".example"]],
            &[&["a.example"], &["A.example"]],
        ] {
            assert!(names(routes).is_err(), "{routes:?}");
        }
    }
}
