//! All that is known of one hop: what its ends report, and what the probes saw.

use certs::Summary;

use crate::discovery::Leg;
use crate::probe::Evidence;

pub struct Case {
    pub leg: Leg,
    /// What the probes saw, or why there were none.
    pub evidence: Result<Evidence, String>,
    /// The chain that they saw.
    pub chain: Vec<Summary>,
}

impl Case {
    pub fn new(leg: Leg, evidence: Result<Evidence, String>) -> Self {
        let chain = evidence
            .as_ref()
            .map_or(&[][..], |seen| &seen.handshake.chain);
        // An issuer must never move up into the place of a leaf that cannot be read.
        let chain = chain
            .iter()
            .map_while(|der| Summary::of(der).ok())
            .collect();
        Self {
            leg,
            evidence,
            chain,
        }
    }
}
