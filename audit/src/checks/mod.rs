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
use crate::options::Credentials;
use crate::probe::{Admission, Clients, ProbeResult};
use crate::report::{Accepted, Hop, Report};
use chain::Presented;
pub use evidence::HopEvidence;
use protocol::ClientAuth;

pub fn report(
    all: &[HopEvidence],
    credentials: &Credentials,
    mut unchecked: Vec<String>,
) -> Report {
    let now = certs::now();
    let hops: Vec<Hop> = all.iter().map(|e| e.check(all, credentials, now)).collect();
    if hops.iter().any(|hop| hop.id.to == "Redis") {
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
        inventory: inventory::collect(all, credentials),
        hops,
        unchecked,
    }
}

impl HopEvidence {
    fn check(&self, all: &[Self], credentials: &Credentials, now: i64) -> Hop {
        let mut facts = reported::facts(self);
        match &self.probe {
            Err(why) => facts.push(Reachability.unknown(why)),
            Ok(probed) if !probed.speaks_tls() => facts.push(protocol::without_tls(probed)),
            Ok(probed) => {
                facts.extend(protocol::encryption(probed));
                facts.push(protocol::plaintext(&probed.plaintext));
                facts.extend(protocol::versions(&probed.scans));
                facts.extend(protocol::suites(&probed.scans));
                facts.extend(self.certificate_facts(probed, credentials, now));
                facts.extend(self.client_facts(probed, all, credentials));
                facts.extend(self.passthrough(all));
            }
        }
        if let (None, Some(leaf)) = (self.chain.first(), self.reported_leaf()) {
            facts.extend(chain::leaf(leaf, Source::Reported, now));
        }
        // Processes that dial the same server mostly report the same.
        let mut texts = HashSet::new();
        facts.retain(|fact| texts.insert(fact.text.clone()));
        facts.sort_by_key(|fact| (fact.outcome, fact.source, fact.check));

        let probed = self.probe.as_ref().ok();
        let negotiated = probed.and_then(|probed| probed.handshake.negotiated.clone());
        let scans = probed.iter().flat_map(|probed| &probed.scans);
        let scans = scans.filter(|scan| !scan.suites.is_empty());
        let accepted = scans.map(|scan| Accepted {
            version: scan.version.name(),
            suites: scan.suites.clone(),
        });
        Hop {
            id: self.hop.id.clone(),
            verdict: Verdict::of(&facts),
            post_quantum: negotiated.as_ref().map(certs::Negotiated::is_post_quantum),
            negotiated,
            chain: self.chain.clone(),
            accepted: accepted.collect(),
            facts,
        }
    }

    fn certificate_facts(
        &self,
        probed: &ProbeResult,
        credentials: &Credentials,
        now: i64,
    ) -> Vec<Fact> {
        let (Some(leaf), Ok(server)) = (self.chain.first(), &self.hop.server) else {
            return vec![Chain.unknown("no certificate could be read")];
        };
        let presented = Presented {
            chain: &probed.handshake.chain,
            leaf,
            name: &server.name,
        };
        let mut facts = Vec::from(chain::leaf(leaf, Source::Probed, now));
        facts.push(presented.name(self.hop.is_name_guess));
        match presented.chain(&credentials.cas) {
            Ok(fact) => {
                if let (Some(trust), Pass) = (&credentials.with_crls, fact.outcome) {
                    facts.push(presented.revocation(trust));
                }
                facts.push(fact);
            }
            // Without --ca, only the dialers' own reports can verify the chain.
            Err(untrusted) if credentials.cas.authorities().is_empty() => {
                facts.push(reported::chain_by_dialers(self, leaf).unwrap_or(untrusted));
                if credentials.with_crls.is_some() {
                    facts.push(Revocation.unknown(
                        "--crl cannot be checked without the CA that signed it; name that with --ca",
                    ));
                }
            }
            Err(untrusted) => facts.push(untrusted),
        }
        let has_tls_dialer = self.hop.dialers.iter().any(|d| d.policy.is_some());
        if !has_tls_dialer && !facts.iter().any(|fact| fact.check == Revocation) {
            facts.push(Revocation.unchecked("revocation not checked; see --crl"));
        }
        facts
    }

    fn client_facts(
        &self,
        probed: &ProbeResult,
        all: &[Self],
        credentials: &Credentials,
    ) -> Vec<Fact> {
        if probed.handshake.negotiated.is_none() {
            return Vec::new();
        }
        let reported = match self.listener_policy() {
            Some(policy) if policy.verifies_peer => ClientAuth::Required,
            _ => ClientAuth::NotRequired,
        };
        let identities = credentials.identities.iter();
        let labels: Vec<_> = identities.map(|own| own.leaf().label()).collect();
        let mut facts = protocol::clients(probed.clients.as_ref(), reported, &labels);
        let admits_none = |clients: &Clients| {
            !clients.given.is_empty() && !clients.given.iter().any(Admission::is_admitted)
        };
        if self.hop.dialers.is_empty() && probed.clients.as_ref().is_some_and(admits_none) {
            facts.push(ClientCertificate.probed(Note, "admits none of the given certificates"));
        }
        // In passthrough the first two hops are one session, so they share a client certificate.
        let is_earlier = |other: &&Self| {
            let theirs = other.hop.id.number;
            let ours = self.hop.id.number;
            theirs.is_some() && theirs < ours && !self.hop.is_passthrough()
        };
        for (at, label) in labels.iter().enumerate().filter(|(at, _)| self.admits(*at)) {
            let other = all.iter().filter(is_earlier).find(|other| other.admits(at));
            if let Some(number) = other.and_then(|other| other.hop.id.number) {
                let text = format!("{label} is admitted on both hop {number} and this hop");
                facts.push(ClientCertificate.probed(Note, text));
            }
        }
        facts
    }

    /// Whether it requires a client certificate, and admits the one at this index of `--cert`.
    fn admits(&self, identity: usize) -> bool {
        self.clients().is_some_and(|clients| {
            let admission = clients.given.get(identity);
            !clients.anonymous.is_admitted() && admission.is_some_and(Admission::is_admitted)
        })
    }

    /// In passthrough, what a client sees must be a target's own certificate.
    fn passthrough(&self, all: &[Self]) -> Option<Fact> {
        let listener = self.hop.listener.as_ref();
        let route = listener.filter(|route| route.transport == Transport::Passthrough)?;
        let leaf = self.chain.first()?;
        let is_target = |Self { hop, .. }: &&Self| {
            hop.id.number == Some(2) && hop.dialers.iter().any(|d| d.group == route.group)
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
        let own = self.listener_policy().and_then(|p| p.certificates.first());
        let mut dialers = self.hop.dialers.iter();
        own.or_else(|| dialers.find_map(|dialer| dialer.peer_certificates.first()))
    }
}
