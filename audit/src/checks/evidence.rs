//! All that is known of one hop: what its ends report, and what the probes saw.

use certs::Summary;
use service::hops::Policy;

use crate::discovery::DiscoveredHop;
use crate::probe::{Clients, ProbeResult};

pub struct HopEvidence {
    pub hop: DiscoveredHop,
    /// What the probes saw, or why there were none.
    pub probe: Result<ProbeResult, String>,
    /// The chain that they saw.
    pub chain: Vec<Summary>,
}

impl HopEvidence {
    pub fn new(hop: DiscoveredHop, probe: Result<ProbeResult, String>) -> Self {
        let presented = probe.iter().flat_map(|probed| &probed.handshake.chain);
        // Stops at the first unreadable certificate, so that an issuer is never taken for the leaf.
        let chain = presented.map_while(|der| Summary::of(der).ok()).collect();
        Self { hop, probe, chain }
    }

    pub fn clients(&self) -> Option<&Clients> {
        self.probe.as_ref().ok()?.clients.as_ref()
    }

    pub fn listener_policy(&self) -> Option<&Policy> {
        self.hop.listener.as_ref()?.policy.as_ref()
    }
}
