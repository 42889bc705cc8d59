//! Lists the certificates, suites and groups that were probed, observed or reported.

use service::hops::Hop;

use super::evidence::HopEvidence;
use crate::capture::Flow;
use crate::crypto_inventory::{Collector, CryptoInventory};
use crate::fact::Source::{Observed, Probed, Reported};
use crate::prose::joined;
use crate::tls::Strength;

/// `others` are the flows that belong to no hop of `evidence`.
pub fn collect(evidence: &[HopEvidence], others: &[&Flow]) -> CryptoInventory {
    let mut found = Collector::default();
    for evidence in evidence {
        let id = &evidence.hop.id;
        let hop = id
            .number
            .map_or_else(|| id.label().to_owned(), |number| format!("hop {number}"));
        let server = match id.number {
            Some(_) => format!("{} {}", id.to, id.address),
            None => "the server".to_owned(),
        };
        let client = format!("the {}", id.from);
        let by = |verb: &str, who: &str| format!("{hop}: {verb} by {who}");

        let elsewhere = evidence
            .by_address
            .iter()
            .flat_map(|(_, there)| &there.chains);
        for chain in evidence.chains.iter().chain(elsewhere) {
            found.certificates(chain, &by("presented", &server), Probed);
        }
        for ca in &evidence.credentials.cas.authorities() {
            if evidence
                .chains
                .iter()
                .flatten()
                .any(|link| link.issuer == ca.subject)
            {
                let place = format!("{hop}: issuer for {server}");
                found.certificates(std::slice::from_ref(ca), &place, Probed);
            }
        }
        for scan in evidence.probe.iter().flat_map(|probed| &probed.scans) {
            let version = scan.version.to_string();
            let place = by("accepted", &server);
            for suite in &scan.suites {
                found.suite(&suite.to_string(), &version, &place, Probed);
            }
            for group in &scan.groups {
                found.group(
                    &group.to_string(),
                    group.strength(),
                    &version,
                    &place,
                    Probed,
                );
            }
        }
        for flow in &evidence.flows {
            observed(&mut found, flow, &hop);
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
                if kind.negotiated.key_exchange != "none" {
                    found.group(
                        &kind.negotiated.key_exchange,
                        Strength::Strong,
                        &version,
                        &place,
                        Reported,
                    );
                }
            }
        };
        // Its later report counts the probes too.
        if let Some(listener) = evidence
            .hop
            .listener_before
            .as_ref()
            .or(evidence.hop.listener.as_ref())
        {
            reported(listener, &server, &client);
        }
        for dialer in &evidence.hop.dialers {
            reported(dialer, &client, &server);
        }
    }
    for flow in others {
        observed(&mut found, flow, &flow.server.to_string());
    }
    found.finish()
}

fn observed(found: &mut Collector, flow: &Flow, hop: &str) {
    let place = format!("{hop}: negotiated");
    // A flow does not keep which version went with which suite.
    let versions = joined(&flow.versions).replace(", ", " or ");
    for suite in &flow.ciphers {
        found.suite(&suite.to_string(), &versions, &place, Observed);
    }
    for group in &flow.groups {
        found.group(
            &group.to_string(),
            group.strength(),
            &versions,
            &place,
            Observed,
        );
    }
}
