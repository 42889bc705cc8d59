//! Certificates: issuing them, loading them, verifying them, and the one TLS policy that uses them.

pub mod authority;
mod certificate;
mod crl;
mod explain;
mod files;
mod identity;
pub mod inspect;
mod loader;
mod names;
mod negotiated;
mod pem;
mod policy;
mod rejection;
mod signature;
mod summary;
mod tickets;
mod trust;
mod verifier;

pub use explain::{explain, explain_io};
pub use files::{Expiry, Files, Stamp, Stamps, stamp};
pub use identity::{Identities, Identity};
pub use loader::{CertLoader, TrustFiles, TrustStore};
pub use names::PeerName;
pub use negotiated::Negotiated;
pub use policy::{KeyExchange, Policy, Version};
pub use rejection::{Purpose, Reason, Rejection};
pub use summary::{Summary, date, now, printable};
pub use tickets::Tickets;
pub use trust::{Peer, Trust, verify_name};
pub use verifier::Verifier;
