//! Every certificate, CA and cipher suite on the path, and where each is used.

use std::collections::{BTreeMap, BTreeSet};

use certs::Summary;
use serde::Serialize;

use crate::fact::Source;

#[derive(Debug, Default, Serialize)]
pub struct CryptoInventory {
    pub certificates: Vec<Certificate>,
    pub authorities: Vec<Certificate>,
    pub suites: Vec<Suite>,
}

#[derive(Debug, Serialize)]
pub struct Certificate {
    #[serde(flatten)]
    pub summary: Summary,
    pub used: Vec<Use>,
}

#[derive(Debug, Serialize)]
pub struct Suite {
    /// The IANA name.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Strength {
    /// Forward secrecy and authenticated encryption.
    Strong,
    /// CBC, a short tag, or no forward secrecy.
    Dated,
    /// No encryption, no authentication, or a cipher or hash that has been broken.
    Broken,
}

/// Collects an [`CryptoInventory`], with one entry for each certificate and suite.
#[derive(Default)]
pub(crate) struct Collector {
    certificates: BTreeMap<String, Certificate>,
    suites: BTreeMap<String, Suite>,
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
        let suite = self.suites.entry(name.to_owned()).or_insert_with(|| Suite {
            name: name.to_owned(),
            strength: Strength::of(name),
            versions: BTreeSet::new(),
            used: Vec::new(),
        });
        suite.versions.insert(version.to_owned());
        add_use(&mut suite.used, place, source);
    }

    pub fn finish(self) -> CryptoInventory {
        let mut all: Vec<_> = self.certificates.into_values().collect();
        all.sort_by(|a, b| a.used[0].place.cmp(&b.used[0].place));
        let (authorities, certificates) = all.into_iter().partition(|found| found.summary.is_ca);
        let mut suites: Vec<_> = self.suites.into_values().collect();
        suites.sort_by_key(|suite| suite.strength);
        CryptoInventory {
            certificates,
            authorities,
            suites,
        }
    }
}

/// Keeps the first source for each place, so callers add probed uses before reported ones.
fn add_use(used: &mut Vec<Use>, place: &str, source: Source) {
    if used.iter().all(|known| known.place != place) {
        used.push(Use {
            place: place.to_owned(),
            source,
        });
    }
}

impl Strength {
    /// Rates a suite by its IANA name.
    pub fn of(suite: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| suite.contains(part));
        let is_forward_secret = !has(&["_WITH_"]) || has(&["DHE_"]);
        if has(&["NULL", "anon", "EXPORT", "RC2", "RC4", "DES", "IDEA", "MD5"]) {
            Self::Broken
        } else if is_forward_secret && has(&["GCM", "POLY1305", "CCM"]) && !has(&["CCM_8"]) {
            Self::Strong
        } else {
            Self::Dated
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Strong => "strong",
            Self::Dated => "dated",
            Self::Broken => "broken",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Strength::{self, Broken, Dated, Strong};

    #[test]
    fn suites_are_rated_by_key_exchange_and_cipher() {
        for (suite, strength) in [
            ("TLS_AES_128_GCM_SHA256", Strong),
            ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", Strong),
            ("TLS_DHE_RSA_WITH_AES_256_CCM", Strong),
            ("TLS_AES_128_CCM_8_SHA256", Dated),
            ("TLS_RSA_WITH_AES_128_GCM_SHA256", Dated),
            ("TLS_ECDH_ECDSA_WITH_AES_128_GCM_SHA256", Dated),
            ("TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA", Dated),
            ("TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA", Broken),
            ("TLS_DH_anon_WITH_AES_128_GCM_SHA256", Broken),
            ("TLS_ECDHE_ECDSA_WITH_NULL_SHA", Broken),
        ] {
            assert_eq!(Strength::of(suite), strength, "{suite}");
        }
    }
}
