//! Every certificate, CA, cipher suite and group on the path, and where each is used.

use std::collections::{BTreeMap, BTreeSet};

use certs::Summary;
use serde::Serialize;

use crate::fact::Source;
use crate::tls::Strength;

#[derive(Debug, Default, Serialize)]
pub struct CryptoInventory {
    pub certificates: Vec<Certificate>,
    pub authorities: Vec<Certificate>,
    pub suites: Vec<Algorithm>,
    pub groups: Vec<Algorithm>,
}

#[derive(Debug, Serialize)]
pub struct Certificate {
    #[serde(flatten)]
    pub summary: Summary,
    pub used: Vec<Use>,
}

/// A cipher suite, by its IANA name, or a group.
#[derive(Debug, Serialize)]
pub struct Algorithm {
    pub name: String,
    pub strength: Strength,
    pub versions: BTreeSet<String>,
    pub used: Vec<Use>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Use {
    /// Such as `hop 2: presented by backend 10.0.1.7:8443`.
    pub place: String,
    pub source: Source,
}

/// Collects a [`CryptoInventory`], with one entry for each certificate and algorithm.
#[derive(Default)]
pub(crate) struct Collector {
    certificates: BTreeMap<String, Certificate>,
    suites: BTreeMap<String, Algorithm>,
    groups: BTreeMap<String, Algorithm>,
}

impl Collector {
    pub fn certificates(&mut self, summaries: &[Summary], place: &str, source: Source) {
        for summary in summaries {
            let entry = self.certificates.entry(summary.sha256.clone());
            let new = || Certificate {
                summary: summary.clone(),
                used: Vec::new(),
            };
            add_use(&mut entry.or_insert_with(new).used, place, source);
        }
    }

    pub fn suite(&mut self, name: &str, version: &str, place: &str, source: Source) {
        Algorithm::entry(&mut self.suites, name, Strength::of(name)).add(version, place, source);
    }

    pub fn group(
        &mut self,
        name: &str,
        strength: Strength,
        version: &str,
        place: &str,
        source: Source,
    ) {
        Algorithm::entry(&mut self.groups, name, strength).add(version, place, source);
    }

    pub fn finish(self) -> CryptoInventory {
        let mut all: Vec<_> = self.certificates.into_values().collect();
        all.sort_by(|a, b| a.used[0].place.cmp(&b.used[0].place));
        let (authorities, certificates) = all.into_iter().partition(|found| found.summary.is_ca);
        let [suites, groups] = [self.suites, self.groups].map(|by_name| {
            let mut all: Vec<_> = by_name.into_values().collect();
            all.sort_by_key(|algorithm| algorithm.strength);
            all
        });
        CryptoInventory {
            certificates,
            authorities,
            suites,
            groups,
        }
    }
}

impl Algorithm {
    fn entry<'a>(
        all: &'a mut BTreeMap<String, Self>,
        name: &str,
        strength: Strength,
    ) -> &'a mut Self {
        all.entry(name.to_owned()).or_insert_with(|| Self {
            name: name.to_owned(),
            strength,
            versions: BTreeSet::new(),
            used: Vec::new(),
        })
    }

    fn add(&mut self, version: &str, place: &str, source: Source) {
        self.versions.insert(version.to_owned());
        add_use(&mut self.used, place, source);
    }
}

/// Keeps the first source for each place, so callers add probed uses before reported ones.
fn add_use(used: &mut Vec<Use>, place: &str, source: Source) {
    // The uses of one hop are added together.
    if used.iter().rev().take(64).all(|known| known.place != place) {
        used.push(Use {
            place: place.to_owned(),
            source,
        });
    }
}
