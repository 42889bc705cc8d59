//! What a policy requires of a hop, beyond what every audit does.

use std::time::Duration;

use anyhow::Result;
use service::units;

use super::keys::Keys;
use crate::tls::Version;

pub const KEYS: [&str; 5] = [
    "min-tls",
    "max-lifetime",
    "post-quantum",
    "mutual-tls",
    "allow-local-plaintext",
];

#[derive(Clone, Debug)]
pub struct Rules {
    pub min_tls: Version,
    pub max_lifetime: Option<Duration>,
    pub post_quantum: bool,
    /// When it is not set, a server need not ask for a certificate, but must verify one that it asks for.
    pub mutual_tls: Option<bool>,
    pub allow_local_plaintext: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            min_tls: Version::TLS12,
            max_lifetime: None,
            post_quantum: false,
            mutual_tls: None,
            allow_local_plaintext: false,
        }
    }
}

impl Rules {
    pub(super) fn overridden_by(&self, keys: Keys) -> Result<Self> {
        Ok(Self {
            min_tls: keys.one("min-tls", version)?.unwrap_or(self.min_tls),
            max_lifetime: keys.one("max-lifetime", lifetime)?.or(self.max_lifetime),
            post_quantum: keys.flag("post-quantum")?.unwrap_or(self.post_quantum),
            mutual_tls: keys.flag("mutual-tls")?.or(self.mutual_tls),
            allow_local_plaintext: keys
                .flag("allow-local-plaintext")?
                .unwrap_or(self.allow_local_plaintext),
        })
    }

    /// Those that differ from the defaults.
    pub fn describe(&self) -> Vec<String> {
        let set = [
            (self.min_tls == Version::TLS13).then(|| "1.3".to_owned()),
            self.max_lifetime.map(days),
            self.post_quantum.then(|| true.to_string()),
            self.mutual_tls.map(|flag| flag.to_string()),
            self.allow_local_plaintext.then(|| true.to_string()),
        ];
        let lines = KEYS
            .iter()
            .zip(set)
            .filter_map(|(key, value)| Some(format!("{key} = {}", value?)));
        lines.collect()
    }

    /// Reads `200d` or `47d 1h`.
    pub fn describe_lifetime(lifetime: Duration) -> String {
        days(lifetime)
    }
}

fn days(duration: Duration) -> String {
    const DAY: u64 = 24 * 60 * 60;
    let seconds = duration.as_secs();
    let rest = humantime::format_duration(Duration::from_secs(seconds % DAY));
    match (seconds / DAY, seconds % DAY) {
        (0, _) => rest.to_string(),
        (days, 0) => format!("{days}d"),
        (days, _) => format!("{days}d {rest}"),
    }
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    units::positive_duration(text)
        .map_err(|_| "expected a duration of up to 10 years, with its unit, such as \"200d\"")
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text
        .to_ascii_lowercase()
        .trim_start_matches("tls")
        .trim_start_matches([' ', 'v'])
    {
        "1.2" => Ok(Version::TLS12),
        "1.3" => Ok(Version::TLS13),
        _ => Err("expected \"1.2\" or \"1.3\"; an older version needs a waiver"),
    }
}
