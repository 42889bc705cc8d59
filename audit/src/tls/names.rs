//! Versions, cipher suites and groups: their codes, names and strength.

use std::fmt;

use rustls::CipherSuite;
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suite(pub u16);

/// What a key exchange takes place in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Named(u16),
    /// Diffie-Hellman parameters of the server's own, with the bits of their prime.
    Prime(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Strength {
    /// Forward secrecy and authenticated encryption.
    Strong,
    /// CBC, a short tag, or no forward secrecy.
    Dated,
    /// A code that this release has no name for.
    Unrated,
    /// No encryption, no authentication, or a cipher, hash or group that has been broken.
    Broken,
}

/// IANA's codes 1 to 22: binary curves, and prime curves of up to 256 bits.
const OLD_CURVES: [&str; 22] = [
    "sect163k1",
    "sect163r1",
    "sect163r2",
    "sect193r1",
    "sect193r2",
    "sect233k1",
    "sect233r1",
    "sect239k1",
    "sect283k1",
    "sect283r1",
    "sect409k1",
    "sect409r1",
    "sect571k1",
    "sect571r1",
    "secp160k1",
    "secp160r1",
    "secp160r2",
    "secp192k1",
    "secp192r1",
    "secp224k1",
    "secp224r1",
    "secp256k1",
];

const GROUPS: [(u16, &str); 24] = [
    (29, "X25519"),
    (23, "P-256"),
    (24, "P-384"),
    (25, "P-521"),
    (30, "X448"),
    (26, "brainpoolP256r1"),
    (27, "brainpoolP384r1"),
    (28, "brainpoolP512r1"),
    (31, "brainpoolP256r1tls13"),
    (32, "brainpoolP384r1tls13"),
    (33, "brainpoolP512r1tls13"),
    (41, "curveSM2"),
    (0x0100, "ffdhe2048"),
    (0x0101, "ffdhe3072"),
    (0x0102, "ffdhe4096"),
    (0x0103, "ffdhe6144"),
    (0x0104, "ffdhe8192"),
    (0x0200, "MLKEM512"),
    (0x0201, "MLKEM768"),
    (0x0202, "MLKEM1024"),
    (0x11eb, "SecP256r1MLKEM768"),
    (0x11ec, "X25519MLKEM768"),
    (0x11ed, "SecP384r1MLKEM1024"),
    (0x6399, "X25519Kyber768Draft00"),
];

/// The last code of a curve that TLS 1.2 can use.
const LAST_TLS12_CURVE: u16 = 30;

/// RFC 9150's suites for TLS 1.3, which authenticate and do not encrypt.
const INTEGRITY_ONLY: [(u16, &str); 2] =
    [(0xc0b4, "TLS_SHA256_SHA256"), (0xc0b5, "TLS_SHA384_SHA384")];

impl Version {
    pub const SSL3: Self = Self(0x0300);
    pub const TLS10: Self = Self(0x0301);
    pub const TLS11: Self = Self(0x0302);
    pub const TLS12: Self = Self(0x0303);
    pub const TLS13: Self = Self(0x0304);
    pub const ALL: [Self; 5] = [
        Self::TLS13,
        Self::TLS12,
        Self::TLS11,
        Self::TLS10,
        Self::SSL3,
    ];

    pub fn is_known(self) -> bool {
        Self::ALL.contains(&self)
    }

    /// Every suite that has a name, for this version.
    pub fn suites(self) -> Vec<Suite> {
        let codes: Vec<u16> = match self {
            Self::TLS13 => (0x1301..=0x1305)
                .chain(INTEGRITY_ONLY.map(|(code, _)| code))
                .collect(),
            // Modern ones come first, because some servers read only the start of a long list.
            _ => (0xcca8..=0xccae)
                .chain(0xc001..=0xc0af)
                .chain(1..0xff)
                .collect(),
        };
        let suites = codes.into_iter().map(Suite);
        suites.filter(|suite| suite.name().is_some()).collect()
    }

    /// The codes of every group that has a name, for this version.
    pub fn groups(self) -> Vec<u16> {
        let all = GROUPS
            .iter()
            .map(|(code, _)| *code)
            .chain(1..=OLD_CURVES.len() as u16);
        all.filter(|code| self == Self::TLS13 || *code <= LAST_TLS12_CURVE)
            .collect()
    }
}

impl Suite {
    /// As rustls spells it, which is IANA's name except for the prefix `TLS13_`.
    fn name(self) -> Option<&'static str> {
        let own = INTEGRITY_ONLY.iter().find(|(code, _)| *code == self.0);
        own.map(|(_, name)| *name)
            .or_else(|| CipherSuite::from(self.0).as_str())
    }

    /// Before TLS 1.3: whether the server sends a curve of its choice.
    pub fn uses_curve(self) -> bool {
        self.has(&["_ECDHE_", "_ECDH_anon_"])
    }

    /// Before TLS 1.3: whether the server sends a prime of its choice.
    pub fn uses_prime(self) -> bool {
        self.has(&["_DHE_", "_DH_anon_"])
    }

    pub fn uses_psk(self) -> bool {
        self.has(&["_PSK_"])
    }

    pub fn strength(self) -> Strength {
        Strength::of(&self.to_string())
    }

    fn has(self, parts: &[&str]) -> bool {
        self.name()
            .is_some_and(|name| parts.iter().any(|part| name.contains(part)))
    }
}

impl Group {
    fn name(self) -> Option<&'static str> {
        let Self::Named(code) = self else { return None };
        let current = GROUPS.iter().find(|(known, _)| *known == code);
        let old = || OLD_CURVES.get(usize::from(code).checked_sub(1)?).copied();
        current.map(|(_, name)| *name).or_else(old)
    }

    pub fn is_post_quantum(self) -> bool {
        self.name()
            .is_some_and(|name| name.contains("MLKEM") || name.contains("Kyber"))
    }

    /// A prime needs 2,048 bits and a curve 256, as for a certificate's key.
    pub fn strength(self) -> Strength {
        let curve_bits = |name: &str| name.strip_prefix("sec")?.get(1..4)?.parse::<u16>().ok();
        match (self, self.name()) {
            (Self::Prime(..2048), _) => Strength::Broken,
            (Self::Named(_), None) => Strength::Unrated,
            (_, Some(name)) if curve_bits(name).is_some_and(|bits| bits < 256) => Strength::Broken,
            _ => Strength::Strong,
        }
    }
}

impl Strength {
    /// Rates a suite by its IANA name.
    pub fn of(suite: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| suite.contains(part));
        let is_forward_secret = !has(&["_WITH_"]) || has(&["DHE_"]);
        if has(&[
            "NULL", "anon", "EXPORT", "RC2", "RC4", "DES", "IDEA", "MD5", "TLS_SHA",
        ]) {
            Self::Broken
        } else if !has(&["_"]) {
            Self::Unrated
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
            Self::Unrated => "unrated",
            Self::Broken => "broken",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SSL3 => f.write_str("SSL 3.0"),
            Self(code) if self.is_known() => write!(f, "TLS 1.{}", code - Self::TLS10.0),
            Self(code) => write!(f, "0x{code:04X}"),
        }
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(&name.replace("TLS13_", "TLS_")),
            None => write!(f, "0x{:04X}", self.0),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (*self, self.name()) {
            (_, Some(name)) => f.write_str(name),
            (Self::Named(code), None) => write!(f, "0x{code:04X}"),
            (Self::Prime(bits), None) => write!(f, "DH-{bits}"),
        }
    }
}

macro_rules! serialize_by_name {
    ($($kind:ty),*) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
serialize_by_name!(Version, Suite, Group);

#[cfg(test)]
mod tests {
    use super::Strength::{Broken, Dated, Strong, Unrated};
    use super::*;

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
            ("TLS_SHA256_SHA256", Broken),
            ("0xDE5A", Unrated),
        ] {
            assert_eq!(Strength::of(suite), strength, "{suite}");
        }
    }

    #[test]
    fn groups_are_named_and_rated() {
        for (group, name, strength, is_post_quantum) in [
            (Group::Named(29), "X25519", Strong, false),
            (Group::Named(0x11ed), "SecP384r1MLKEM1024", Strong, true),
            (Group::Named(21), "secp224r1", Broken, false),
            (Group::Named(22), "secp256k1", Strong, false),
            (Group::Named(0), "0x0000", Unrated, false),
            (Group::Prime(1024), "DH-1024", Broken, false),
            (Group::Prime(2048), "DH-2048", Strong, false),
        ] {
            let found = (group.to_string(), group.strength(), group.is_post_quantum());
            assert_eq!(found, (name.to_owned(), strength, is_post_quantum));
        }
    }
}
