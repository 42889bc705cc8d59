//! Lists the certificates and suites that were seen or reported.

use service::hops::Hop;

use super::evidence::HopEvidence;
use crate::crypto_inventory::{Collector, CryptoInventory};
use crate::fact::Source::{Probed, Reported};
use crate::options::Credentials;

pub fn collect(evidence: &[HopEvidence], credentials: &Credentials) -> CryptoInventory {
    let mut found = Collector::default();
    for evidence in evidence {
        let id = &evidence.hop.id;
        let hop = id
            .number
            .map_or_else(|| id.address.clone(), |number| format!("hop {number}"));
        let server = match id.number {
            Some(_) => format!("{} {}", id.to, id.address),
            None => "the server".to_owned(),
        };
        let client = format!("the {}", id.from);
        let by = |verb: &str, who: &str| format!("{hop}: {verb} by {who}");

        found.certificates(&evidence.chain, &by("presented", &server), Probed);
        for ca in &credentials.cas.authorities() {
            if evidence.chain.iter().any(|link| link.issuer == ca.subject) {
                let place = format!("{hop}: issuer for {server}");
                found.certificates(std::slice::from_ref(ca), &place, Probed);
            }
        }
        for scan in evidence.probe.iter().flat_map(|probed| &probed.scans) {
            for suite in &scan.suites {
                found.suite(suite, scan.version.name(), &by("accepted", &server), Probed);
            }
        }

        let mut reported = |end: &Hop, own: &str, peer: &str| {
            if let Some(policy) = &end.policy {
                found.certificates(&policy.certificates, &by("presented", own), Reported);
                found.certificates(&policy.authorities, &by("trusted", own), Reported);
            }
            found.certificates(&end.peer_certificates, &by("presented", peer), Reported);
            for kind in &end.negotiated {
                let version = format!("TLS {}", kind.negotiated.version);
                let place = format!("{hop}: negotiated");
                found.suite(&kind.negotiated.suite, &version, &place, Reported);
            }
        };
        if let Some(listener) = &evidence.hop.listener {
            reported(listener, &server, &client);
        }
        for dialer in &evidence.hop.dialers {
            reported(dialer, &client, &server);
        }
    }
    found.finish()
}
