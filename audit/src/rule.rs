//! The rules, whose names are stable: policies waive them, and baselines compare them.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

/// In the order that reports show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Reachability,
    Coverage,
    Capture,
    UnreadPackets,
    Undeclared,
    Traffic,
    Encryption,
    Plaintext,
    MinTls,
    Suites,
    KeyExchange,
    PostQuantum,
    Chain,
    Name,
    Expiry,
    MaxLifetime,
    Revocation,
    Key,
    Passthrough,
    Verification,
    MutualTls,
    ClientCertificate,
}

impl Rule {
    /// The `check` field of the JSON, which is older than the rules and groups some of them.
    pub fn check(self) -> String {
        match self {
            Self::MinTls => "versions".to_owned(),
            Self::PostQuantum => Self::KeyExchange.check(),
            Self::MutualTls => Self::ClientCertificate.check(),
            other => other.to_string().replace('-', "_"),
        }
    }

    /// What to do when it fails, unless the finding knows better.
    pub fn fix(self) -> &'static str {
        match self {
            Self::Undeclared => {
                "Declare it as a [[hop]] in the policy, add its address to a hop's `from` or `seen-as`, or stop the traffic."
            }
            Self::Encryption | Self::Plaintext => {
                "Turn on TLS at both ends and close the plaintext port. For programs that have no TLS, put `proxy --mode originate` and `--mode offload` between them."
            }
            Self::MinTls => {
                "Raise the server's lowest TLS version, after upgrading any client that still needs it."
            }
            Self::Suites => "Limit the server to ECDHE suites with AES-GCM or ChaCha20-Poly1305.",
            Self::KeyExchange => {
                "Remove that group from the server. Diffie-Hellman parameters need 2,048 bits."
            }
            Self::PostQuantum => {
                "Enable X25519MLKEM768 at both ends. It needs TLS 1.3, and a library such as OpenSSL 3.5."
            }
            Self::Chain => {
                "Serve the whole chain, from a CA that the clients trust. If that CA is private, name it with --ca or the hop's `ca`."
            }
            Self::Name => {
                "Issue a certificate for the name that clients dial, or give that name with --server-name or the hop's `server-name`."
            }
            Self::Expiry => "Renew the certificate, or remove it from the server.",
            Self::MaxLifetime => "Issue the certificate again with a shorter lifetime.",
            Self::Revocation => "Replace the revoked certificate, with a new key.",
            Self::Key => {
                "Issue the certificate again with P-256 or RSA-2048, signed with SHA-256, or remove it from the server."
            }
            Self::Passthrough => {
                "Find what ends TLS between the proxy and its targets, and audit it as a hop."
            }
            Self::Verification => {
                "Make the client verify the server's chain and name, against the server's CA."
            }
            Self::MutualTls => {
                "Make the server require a client certificate, and verify it against your CA."
            }
            Self::ClientCertificate => {
                "Give the hop's client a current certificate from a CA that the server trusts."
            }
            Self::Reachability
            | Self::Coverage
            | Self::Capture
            | Self::UnreadPackets
            | Self::Traffic => self.fix_if_unknown(),
        }
    }

    /// How to get the evidence that it lacks, unless the finding knows better.
    pub fn fix_if_unknown(self) -> &'static str {
        match self {
            Self::Reachability => {
                "Bring the server up, or run the audit where it can be reached. --connect-to goes through a tunnel."
            }
            Self::Coverage => "Give each backend's admin endpoint with --backend-admin.",
            Self::Capture => {
                "Capture again with `tcpdump -i any -w FILE`, while the system is in use."
            }
            Self::UnreadPackets => {
                "Capture whole packets, where they are plain IP. Waive the rule if that traffic is covered by other means."
            }
            Self::Traffic => {
                "Capture where and while the hop is in use. If NAT changes its addresses, give those in `from` and `seen-as`."
            }
            Self::Plaintext => {
                "Name the server's protocol with a scheme such as rediss://, and give a client certificate that it admits. Waive the rule if a capture shows that only TLS is used."
            }
            Self::Chain | Self::Name => self.fix(),
            Self::Revocation => {
                "Give the CA and its current CRL, with --ca and --crl or the hop's `ca` and `crl`."
            }
            Self::PostQuantum => {
                "Give --capture, with the handshakes of the hop's real clients in it."
            }
            Self::MutualTls => {
                "Declare the hop so that it is probed, and give a certificate that it admits, with --cert and --key or the hop's `cert` and `key`."
            }
            Self::ClientCertificate => {
                "Give that client's certificate with --cert and --key, so that the audit can try it."
            }
            Self::MaxLifetime => {
                "Declare the hop where the audit can probe it, so that its certificates are seen."
            }
            Self::Verification => {
                "Point the client at the impostor, and send requests through it until the audit ends."
            }
            _ => {
                "Check that the server finishes TLS from here, and run the audit again with a longer --timeout."
            }
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
