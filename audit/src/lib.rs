//! Evidence of TLS on every hop of a stack.
//!
//! An audit discovers the hops from admin endpoints, probes each, and checks what it saw together
//! with what the servers report.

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

use checks::HopEvidence;
use discovery::{DiscoveredHop, Discovery};
pub use fact::Verdict;
pub use options::Audit;
use probe::ProbeResult;
pub use report::Report;

/// Each hop takes up to seven connections at a time.
const MAX_CONCURRENT_HOPS: usize = 16;

impl Audit {
    /// Fails only for bad options or files. A fault of a server goes into the report.
    pub async fn run(&self) -> Result<Report> {
        let endpoints = self.parse_endpoints()?;
        self.check_key_count()?;
        ensure!(
            self.proxy_admins.len() + self.backend_admins.len() + endpoints.len() > 0,
            "nothing to audit; give --proxy-admin URL, --backend-admin URL or an endpoint"
        );
        let credentials = self.load_credentials()?;
        let mut discovery = Discovery::run(self, &endpoints, &credentials).await?;
        let identities = &credentials.identities;
        let probes = discovery.hops.iter().map(|hop| probe(hop, identities));
        let probes = stream::iter(Vec::from_iter(probes));
        let results: Vec<_> = probes.buffered(MAX_CONCURRENT_HOPS).collect().await;
        // The probes made the proxy dial its targets, so it has more to report now.
        discovery.refresh(Discovery::run(self, &endpoints, &credentials).await?);
        let hops = discovery.hops.into_iter().zip(results);
        let evidence: Vec<_> = hops
            .map(|(hop, probe)| HopEvidence::new(hop, probe))
            .collect();
        Ok(checks::report(&evidence, &credentials, discovery.unchecked))
    }
}

async fn probe(hop: &DiscoveredHop, identities: &[Identity]) -> Result<ProbeResult, String> {
    let mut server = hop.server.clone()?;
    let mut result = server.probe(identities).await;
    // A listener accepts PROXY headers from some networks only, and the audit may be in none.
    if server.send_proxy_header && result.as_ref().is_ok_and(|probed| !probed.speaks_tls()) {
        server.send_proxy_header = false;
        result = match server.probe(identities).await {
            Ok(second) if second.speaks_tls() => Ok(second),
            _ => result,
        };
    }
    result.map_err(|why| format!("unreachable from here: {why}"))
}
