//! Takes stock of the certificates and suites that were seen or reported.

use service::hops::Hop;

use super::evidence::Case;
use crate::crypto_inventory::{Collector, Inventory};
use crate::fact::Source::{Probed, Reported};
use crate::options::Reviewer;

pub fn collect(cases: &[Case], reviewer: &Reviewer) -> Inventory {
    let mut stock = Collector::default();
    for case in cases {
        let place = &case.leg.place;
        let hop = place
            .number
            .map_or_else(|| place.address.clone(), |number| format!("hop {number}"));
        let server = match place.number {
            Some(_) => format!("{} {}", place.to, place.address),
            None => "the server".to_owned(),
        };
        let client = format!("the {}", place.from);
        let by = |verb: &str, who: &str| format!("{hop}: {verb} by {who}");

        stock.certificates(&case.chain, &by("presented", &server), Probed);
        for ca in &reviewer.cas.authorities() {
            if case.chain.iter().any(|link| link.issuer == ca.subject) {
                stock.certificates(
                    std::slice::from_ref(ca),
                    &format!("{hop}: issuer for {server}"),
                    Probed,
                );
            }
        }
        for scan in case.evidence.iter().flat_map(|seen| &seen.scans) {
            for suite in &scan.suites {
                stock.suite(suite, scan.version.name(), &by("accepted", &server), Probed);
            }
        }

        let mut reported = |end: &Hop, own: &str, peer: &str| {
            if let Some(policy) = &end.policy {
                stock.certificates(&policy.certificates, &by("presented", own), Reported);
                stock.certificates(&policy.authorities, &by("trusted", own), Reported);
            }
            stock.certificates(&end.peer_certificates, &by("presented", peer), Reported);
            for kind in &end.negotiated {
                let version = format!("TLS {}", kind.negotiated.version);
                stock.suite(
                    &kind.negotiated.suite,
                    &version,
                    &format!("{hop}: negotiated"),
                    Reported,
                );
            }
        };
        case.leg
            .listener
            .iter()
            .for_each(|listener| reported(listener, &server, &client));
        case.leg
            .dialers
            .iter()
            .for_each(|dialer| reported(dialer, &client, &server));
    }
    stock.finish()
}
