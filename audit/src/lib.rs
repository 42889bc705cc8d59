//! Evidence of TLS on every hop of a stack.
//!
//! An audit reads any captures, finds the hops from a policy, admin endpoints and the command line,
//! and probes each. `checks` then judges what was observed, probed and reported.

mod admin;
mod baseline;
/// Public for its fuzz target.
pub mod capture;
mod checks;
mod credentials;
mod crypto_inventory;
mod discovery;
mod endpoint;
mod fact;
mod impostor;
mod options;
mod policy;
mod probe;
mod prose;
mod report;
mod rule;
mod run;
mod starttls;
mod tls;
mod untrusted_cert;
mod view;

pub use fact::Verdict;
pub use options::Audit;
pub use report::Report;
