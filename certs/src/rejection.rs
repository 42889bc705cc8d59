//! Why a certificate chain is refused: the certificate at fault, the cause and the fix.

use std::fmt;

use crate::summary::date;

/// What a certificate is presented for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Purpose {
    Server,
    Client,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// Such as `the CA "CN=root"`.
    pub(crate) certificate: String,
    pub reason: Reason,
}

/// Times are seconds since the Unix epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Expired(i64),
    NotYetValid(i64),
    Revoked {
        serial: String,
    },
    NoCrl {
        issuer: String,
    },
    CrlLapsed {
        issuer: String,
        at: i64,
    },
    UnknownIssuer {
        issuer: String,
    },
    SelfSigned,
    NotPinned,
    IssuerMismatch {
        issuer: String,
    },
    BadSignature,
    WrongName {
        expected: String,
        names: Vec<String>,
    },
    WrongPurpose(Purpose),
    NoDigitalSignature,
    NotCa,
    NoKeyCertSign,
    NoCrlSign,
    /// Of a CA, when others have CRLs.
    HasNoCrl,
    CaAsLeaf,
    PathLength,
    NameConstraints,
    Version1,
    CriticalExtension {
        oid: String,
    },
    SignatureAlgorithm {
        name: String,
    },
    Key {
        name: String,
    },
    ChainTooLong,
    Malformed,
}

impl Rejection {
    /// Of the faults of two paths, the one to report. An expired copy of a CA that has been
    /// renewed is seldom the cause.
    pub(crate) fn or_earlier(self, earlier: Option<Self>) -> Self {
        earlier
            .filter(|it| !matches!(it.reason, Reason::Expired(_)))
            .unwrap_or(self)
    }

    /// `ca_flag` and `name_flag` are the settings that would change the verdict.
    pub fn describe(&self, ca_flag: &str, name_flag: Option<&str>) -> String {
        let clause = self.reason.describe(ca_flag, name_flag);
        format!("{} {clause}", self.certificate)
    }
}

impl Reason {
    /// Completes a sentence that starts with the certificate.
    fn describe(&self, ca_flag: &str, name_flag: Option<&str>) -> String {
        match self {
            Self::Expired(at) => format!("expired at {}; renew it", date(*at)),
            Self::NotYetValid(at) => format!(
                "is not valid until {}; check the clocks, or use it then",
                date(*at)
            ),
            Self::Revoked { serial } => {
                format!("is revoked (serial {serial}); have a new one issued, for a new key")
            }
            Self::NoCrl { issuer } => format!(
                "is covered by none of the CRLs; add a current CRL from its issuer, {issuer:?}, to {}",
                ca_flag.replace("-ca", "-crl")
            ),
            Self::HasNoCrl => format!(
                "has no CRL, so what it issued is covered by none of the CRLs and is refused; \
                 add its current CRL to {}",
                ca_flag.replace("-ca", "-crl")
            ),
            Self::CrlLapsed { issuer, at } => format!(
                "cannot be checked, because the CRL has lapsed; get one from {issuer:?} that is newer than {}",
                date(*at)
            ),
            Self::UnknownIssuer { issuer } => format!(
                "was issued by {issuer:?}, which is a missing intermediate or an untrusted CA; \
                 append an intermediate to the peer's own certificate file \
                 (`cat cert.pem intermediate.pem > chain.pem`), or name a CA of yours with {ca_flag}"
            ),
            Self::SelfSigned => format!(
                "is self-signed, and so from an untrusted CA; if it is yours, name it with {ca_flag}"
            ),
            Self::NotPinned => "has a public key that is not pinned; if the key was replaced on \
                 purpose, add the new certificate to --target-pin"
                .into(),
            Self::IssuerMismatch { issuer } => format!(
                "was issued by an untrusted CA with the name of a trusted one, {issuer:?}; \
                 if that CA was renewed, add the certificate that issued this one to {ca_flag}"
            ),
            Self::BadSignature => format!(
                "has a signature that its issuer's key does not verify, as from an untrusted CA; \
                 have it issued again, or check that {ca_flag} holds the right CA"
            ),
            Self::WrongName { expected, names } => match (names.first(), name_flag) {
                (None, _) => format!(
                    "has no subject alternative name, and a common name does not count; issue it \
                     again for {expected:?}, with `-addext subjectAltName=DNS:NAME` or `IP:ADDRESS`"
                ),
                (Some(name), Some(flag)) => format!(
                    "is for the names {names:?}, not {expected:?}; set {flag} {}",
                    name.escape_debug()
                ),
                (Some(_), None) => format!(
                    "is for the names {names:?}, not {expected:?}; \
                     use a name that it holds, or issue it again with this one"
                ),
            },
            Self::WrongPurpose(Purpose::Server) => "was not issued for a server; \
                 use one whose extended key usage has serverAuth"
                .into(),
            Self::WrongPurpose(Purpose::Client) => "was not issued for a client; \
                 use one whose extended key usage has clientAuth, which public CAs leave out; \
                 `everyhop certs issue` makes one"
                .into(),
            Self::NoDigitalSignature => {
                "has a key usage without digitalSignature; issue it again with that usage".into()
            }
            Self::NotCa => "is not a CA (its basic constraints lack CA:TRUE), so nothing that it \
                 signs is trusted; use the CA that issued it"
                .into(),
            Self::NoKeyCertSign => "has a key usage without keyCertSign, so nothing that it signs \
                 is trusted; issue it again with `keyUsage = keyCertSign, cRLSign`"
                .into(),
            Self::NoCrlSign => "has a key usage without cRLSign, so its CRLs do not count; \
                 issue it again with `keyUsage = keyCertSign, cRLSign`"
                .into(),
            Self::CaAsLeaf => "is a CA's own certificate (CA:TRUE); issue one for this peer with \
                 `basicConstraints = CA:FALSE`"
                .into(),
            Self::PathLength => "has a path length that forbids this many CAs below it; \
                 issue the certificate from a CA higher up"
                .into(),
            Self::NameConstraints => {
                "has a name that a CA's name constraints forbid, or of a kind \
                 for which constraints are not supported (directory, URI or email); issue it for \
                 permitted DNS names or addresses"
                    .into()
            }
            Self::Version1 => "is X.509 version 1; issue it again with an extension, which makes \
                 it version 3: `openssl x509 -req … -extfile <(echo subjectAltName=DNS:NAME)`"
                .into(),
            Self::CriticalExtension { oid } => format!(
                "has a critical extension, {oid}, that is not supported; issue it again \
                 without `critical` on that extension"
            ),
            Self::SignatureAlgorithm { name } if name.contains("pss") => "is signed with RSA-PSS \
                 parameters that are not supported; have it signed again with \
                 `-sha256 -sigopt rsa_pss_saltlen:digest`"
                .into(),
            Self::SignatureAlgorithm { name } => format!(
                "is signed with {name}, which is too weak or not supported; have it signed again \
                 with SHA-256 (`openssl x509 -req … -sha256`)"
            ),
            Self::Key { name } => format!(
                "has a {name} key, which is too weak or not supported; use P-256, P-384, P-521, \
                 Ed25519, or RSA of 2,048 to 8,192 bits"
            ),
            Self::ChainTooLong => "has a chain that is too long; send at most 16 certificates, \
                 with at most 6 intermediates on the path to the CA"
                .into(),
            Self::Malformed => "is not well-formed X.509; look at it with \
                 `openssl x509 -text`, and have it issued again"
                .into(),
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.describe("--ca", None))
    }
}

impl std::error::Error for Rejection {}
