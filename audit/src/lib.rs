//! Evidence of TLS on every hop of a stack.
//!
//! An audit learns the path from admin endpoints, probes each hop, and judges what it saw
//! together with what the servers report.

mod admin;
mod checks;
mod crypto_inventory;
mod discovery;
mod endpoint;
mod fact;
pub mod impostor;
mod options;
mod probe;
mod report;
mod untrusted_cert;
mod view;

use anyhow::{Result, ensure};
use certs::Identity;
use futures_util::stream::{self, StreamExt};

pub use admin::Admin;
use checks::Case;
use discovery::{Leg, Path};
pub use endpoint::{Address, Endpoint};
pub use fact::Verdict;
pub use options::Audit;
use probe::Evidence;
pub use report::Report;

/// Each takes up to seven connections at a time.
const HOPS_AT_ONCE: usize = 16;

impl Audit {
    /// An error is a fault in the options or their files. Whatever the servers do is in the report.
    pub async fn run(&self) -> Result<Report> {
        ensure!(
            self.proxy_admins.len() + self.backend_admins.len() + self.endpoints.len() > 0,
            "nothing to audit; give --proxy-admin URL, --backend-admin URL or an endpoint"
        );
        let reviewer = self.reviewer()?;
        let mut path = Path::learn(self, &reviewer).await?;
        let probes = path.legs.iter().map(|leg| probe(leg, &reviewer.identities));
        let probes: Vec<_> = probes.collect();
        let evidence: Vec<_> = stream::iter(probes).buffered(HOPS_AT_ONCE).collect().await;
        // The probes made the proxy dial its targets, so it has more to report now.
        path.refresh(Path::learn(self, &reviewer).await?);
        let cases = path.legs.into_iter().zip(evidence);
        let cases: Vec<_> = cases
            .map(|(leg, evidence)| Case::new(leg, evidence))
            .collect();
        Ok(checks::report(&cases, &reviewer, path.unchecked))
    }
}

async fn probe(leg: &Leg, identities: &[Identity]) -> Result<Evidence, String> {
    let mut server = leg.server.clone()?;
    let mut evidence = server.probe(identities).await;
    // A listener takes PROXY headers from some networks only, and the audit may be in none.
    if server.send_proxy_header && evidence.as_ref().is_ok_and(|seen| !seen.speaks_tls()) {
        server.send_proxy_header = false;
        evidence = match server.probe(identities).await {
            Ok(second) if second.speaks_tls() => Ok(second),
            _ => evidence,
        };
    }
    evidence.map_err(|why| format!("unreachable from here: {why}"))
}
