//! Turns evidence and reports into facts and verdicts. No I/O happens here.

mod chain;
mod evidence;
mod inventory;
mod protocol;
mod reported;

use std::collections::HashSet;

use certs::Summary;
use service::hops::Transport;

use crate::fact::Check::{Chain, ClientCertificate, Passthrough, Reachability, Revocation};
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source, Verdict};
use crate::options::Reviewer;
use crate::probe::{Admission, Clients, Evidence};
use crate::report::{Accepted, Hop, Report};
use chain::Presented;
pub use evidence::Case;

pub fn report(cases: &[Case], reviewer: &Reviewer, mut unchecked: Vec<String>) -> Report {
    let now = certs::now();
    let hops: Vec<Hop> = cases
        .iter()
        .map(|case| case.judge(cases, reviewer, now))
        .collect();
    if hops.iter().any(|hop| hop.place.to == "Redis") {
        unchecked.push("the writers' connections to Redis, and those between Redis nodes".into());
    }
    unchecked.push("each server's other ports, and all but one address of a name".into());
    unchecked.push(
        "whether API clients verify the server, and any TLS in front of the first hop".into(),
    );
    unchecked.push(
        "OCSP, certificate transparency, telemetry, data at rest and the care of keys".into(),
    );
    Report {
        format: 1,
        tool: concat!("everyhop ", env!("CARGO_PKG_VERSION")).to_owned(),
        time: certs::date(now),
        verdict: Verdict::worst(hops.iter().map(|hop| hop.verdict)),
        inventory: inventory::collect(cases, reviewer),
        hops,
        unchecked,
    }
}

impl Case {
    fn judge(&self, all: &[Self], reviewer: &Reviewer, now: i64) -> Hop {
        let mut facts = reported::facts(self);
        match &self.evidence {
            Err(why) => facts.push(Reachability.unknown(why)),
            Ok(seen) if !seen.speaks_tls() => facts.push(protocol::without_tls(seen)),
            Ok(seen) => {
                facts.extend(protocol::encryption(seen));
                facts.push(protocol::plaintext(&seen.plaintext));
                facts.extend(protocol::versions(&seen.scans));
                facts.extend(protocol::suites(&seen.scans));
                facts.extend(self.certificate_facts(seen, reviewer, now));
                facts.extend(self.client_facts(seen, all, reviewer));
                facts.extend(self.passthrough(all));
            }
        }
        if let (None, Some(leaf)) = (self.chain.first(), self.reported_leaf()) {
            facts.extend(chain::leaf(leaf, Source::Reported, now));
        }
        // Processes that dial the same server mostly report the same.
        let mut said = HashSet::new();
        facts.retain(|fact| said.insert(fact.text.clone()));
        facts.sort_by_key(|fact| (fact.outcome, fact.source, fact.check));

        let seen = self.evidence.as_ref().ok();
        let negotiated = seen.and_then(|seen| seen.handshake.negotiated.clone());
        let scans = seen
            .iter()
            .flat_map(|seen| &seen.scans)
            .filter(|scan| !scan.suites.is_empty());
        let accepted = scans.map(|scan| Accepted {
            version: scan.version.name(),
            suites: scan.suites.clone(),
        });
        Hop {
            place: self.leg.place.clone(),
            verdict: Verdict::of(&facts),
            post_quantum: negotiated.as_ref().map(certs::Negotiated::is_post_quantum),
            negotiated,
            chain: self.chain.clone(),
            accepted: accepted.collect(),
            facts,
        }
    }

    fn certificate_facts(&self, seen: &Evidence, reviewer: &Reviewer, now: i64) -> Vec<Fact> {
        let (Some(leaf), Ok(server)) = (self.chain.first(), &self.leg.server) else {
            return vec![Chain.unknown("no certificate could be read")];
        };
        let presented = Presented {
            chain: &seen.handshake.chain,
            leaf,
            name: &server.name,
        };
        let mut facts = Vec::from(chain::leaf(leaf, Source::Probed, now));
        facts.push(presented.name(self.leg.is_name_guess));
        match presented.chain(&reviewer.cas) {
            Ok(fact) => {
                let with_crls = reviewer.with_crls.as_ref().filter(|_| fact.outcome == Pass);
                facts.extend(with_crls.map(|trust| presented.revocation(trust)));
                facts.push(fact);
            }
            // The reviewer named no CA, so the word of the dialers is all there is.
            Err(untrusted) if reviewer.cas.authorities().is_empty() => {
                facts.push(reported::vouch(self, leaf).unwrap_or(untrusted));
                if reviewer.with_crls.is_some() {
                    facts.push(Revocation.unknown(
                        "--crl cannot be checked without the CA that signed it; name that with --ca",
                    ));
                }
            }
            Err(untrusted) => facts.push(untrusted),
        }
        let policies = self
            .leg
            .dialers
            .iter()
            .filter_map(|dialer| dialer.policy.as_ref());
        if policies.count() == 0 && !facts.iter().any(|fact| fact.check == Revocation) {
            facts.push(Revocation.unchecked("revocation not checked; see --crl"));
        }
        facts
    }

    fn client_facts(&self, seen: &Evidence, all: &[Self], reviewer: &Reviewer) -> Vec<Fact> {
        if seen.handshake.negotiated.is_none() {
            return Vec::new();
        }
        let policy = self
            .leg
            .listener
            .as_ref()
            .and_then(|listener| listener.policy.as_ref());
        let is_promised = policy.is_some_and(|policy| policy.verifies_peer);
        let labels: Vec<_> = reviewer
            .identities
            .iter()
            .map(|own| own.leaf().label())
            .collect();
        let mut facts = protocol::clients(seen.clients.as_ref(), is_promised, &labels);
        let is_shut = |seen: &Clients| {
            !seen.given.is_empty() && !seen.given.iter().any(Admission::is_admitted)
        };
        if self.leg.dialers.is_empty() && seen.clients.as_ref().is_some_and(is_shut) {
            facts.push(ClientCertificate.probed(Note, "admits none of the given certificates"));
        }
        // In passthrough the first two hops are one session, which one certificate opens.
        let is_earlier = |other: &&Self| {
            let (theirs, ours) = (other.leg.place.number, self.leg.place.number);
            theirs.is_some() && theirs < ours && !self.leg.is_passthrough()
        };
        for (at, label) in labels
            .iter()
            .enumerate()
            .filter(|(at, _)| self.is_opened_by(*at))
        {
            let other = all
                .iter()
                .filter(is_earlier)
                .find(|other| other.is_opened_by(at));
            if let Some(number) = other.and_then(|other| other.leg.place.number) {
                let text = format!("{label} opens both hop {number} and this hop");
                facts.push(ClientCertificate.probed(Note, text));
            }
        }
        facts
    }

    fn is_opened_by(&self, identity: usize) -> bool {
        let clients = self
            .evidence
            .as_ref()
            .ok()
            .and_then(|seen| seen.clients.as_ref());
        clients.is_some_and(|clients| {
            !clients.anonymous.is_admitted()
                && clients
                    .given
                    .get(identity)
                    .is_some_and(Admission::is_admitted)
        })
    }

    /// In passthrough, what a client sees must be a target's own certificate.
    fn passthrough(&self, all: &[Self]) -> Option<Fact> {
        let route = self
            .leg
            .listener
            .as_ref()
            .filter(|route| route.transport == Transport::Passthrough)?;
        let leaf = self.chain.first()?;
        let is_target = |case: &&Self| {
            case.leg.place.number == Some(2)
                && case
                    .leg
                    .dialers
                    .iter()
                    .any(|dialer| dialer.group == route.group)
        };
        let targets = || all.iter().filter(is_target);
        let own = "the certificate is the backend's own";
        Some(
            if targets().any(|target| target.chain.first() == Some(leaf)) {
                Passthrough.probed(Pass, own)
            } else if targets().any(|target| target.reported_leaf() == Some(leaf)) {
                Passthrough.reported(Pass, own)
            } else if targets().count() > 0 && targets().all(|target| !target.chain.is_empty()) {
                Passthrough.probed(
                    Fail,
                    "the certificate is no backend's own, so TLS ends on the way",
                )
            } else {
                Passthrough
                    .unknown("the backends' own certificates could not all be compared with it")
            },
        )
    }

    fn reported_leaf(&self) -> Option<&Summary> {
        let own = self
            .leg
            .listener
            .as_ref()
            .and_then(|listener| listener.policy.as_ref()?.certificates.first());
        own.or_else(|| {
            self.leg
                .dialers
                .iter()
                .find_map(|dialer| dialer.peer_certificates.first())
        })
    }
}
