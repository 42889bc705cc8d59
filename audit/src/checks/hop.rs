//! Puts the facts of one hop together.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;

use super::evidence::HopEvidence;
use super::waivers::Waivers;
use super::{certificates, chain, clients, observed, post_quantum, protocol, reported, required};
use crate::capture::{Flow, Transport};
use crate::endpoint::Protocol;
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::fact::{Fact, Source};
use crate::policy::Policy;
use crate::prose::strings;
use crate::report::{Accepted, Edge, Hop, HopId, InUse};
use crate::rule::Rule::{Encryption, Plaintext, Reachability, Traffic, Undeclared};

pub struct Checker<'a> {
    pub policy: &'a Policy,
    pub waivers: Waivers<'a>,
    pub has_capture: bool,
    pub now: i64,
}

impl Checker<'_> {
    /// For a hop of the policy, an admin endpoint or the command line.
    pub fn known(&mut self, evidence: &HopEvidence, all: &[HopEvidence]) -> Hop {
        let HopEvidence {
            hop, rules, flows, ..
        } = evidence;
        let tls = evidence.tls();
        let mut facts = self.probed_and_reported(evidence, all);
        self.add_each_address(&mut facts, evidence, all);
        let unprobed = evidence.unprobed_servers();
        let probe_of_all = tls.filter(|_| unprobed.is_empty());
        facts.extend(observed::facts(flows, rules, self.policy, probe_of_all));
        facts.extend(observed::certificates(flows, self.now));
        facts.extend(self.lack_of_traffic(evidence));
        facts.extend(evidence.impostor.iter().cloned());
        let (post_quantum, fact) = post_quantum::check(flows, Some(hop), probe_of_all, rules);
        facts.extend(fact);
        for (cause, servers) in &unprobed {
            facts.extend(required::at_unprobed(servers, *cause, rules));
        }
        required::add_missing(&mut facts, flows, rules, Some(evidence));

        let mut servers = BTreeSet::from_iter(flows.iter().map(|flow| flow.server));
        servers.extend(&hop.sockets);
        let servers = Vec::from_iter(servers);
        let scans = tls.iter().flat_map(|probed| probed.accepted());
        let accepted = scans.map(|scan| Accepted {
            version: scan.version,
            suites: scan.suites.clone(),
            groups: scan.groups.clone(),
        });
        Hop {
            in_use: observed::in_use(flows).or_else(|| reported_in_use(evidence)),
            post_quantum,
            negotiated: tls.and_then(|probed| probed.handshake.negotiated.clone()),
            chain: evidence.chain().to_vec(),
            other_chains: evidence.chains.iter().skip(1).cloned().collect(),
            accepted: accepted.collect(),
            require: rules.describe(),
            edge: known_edge(evidence, &servers),
            ..self.conclude(hop.id.clone(), facts, &servers)
        }
    }

    /// For flows to one server that no hop accounts for.
    pub fn observed(&mut self, flows: &[&Flow]) -> Hop {
        let Flow {
            server, transport, ..
        } = *flows[0];
        let rules = &self.policy.rules;
        let mut facts = observed::facts(flows, rules, self.policy, None);
        facts.extend(observed::certificates(flows, self.now));
        if !self.policy.hops.is_empty() && !flows.iter().all(|flow| flow.background) {
            let text = format!(
                "no hop of the policy covers {} from {}",
                observed::connections(flows),
                observed::clients(flows)
            );
            facts.push(Undeclared.observed(Fail, text));
        }
        let (post_quantum, fact) = post_quantum::check(flows, None, None, rules);
        facts.extend(fact);
        required::add_missing(&mut facts, flows, rules, None);

        let protocol = flows.iter().find_map(|flow| flow.protocol);
        let clients = BTreeSet::from_iter(flows.iter().map(|flow| flow.client));
        let id = HopId {
            number: None,
            name: None,
            from: match clients.len() {
                1 => flows[0].client.to_string(),
                count => format!("{count} clients"),
            },
            to: protocol.unwrap_or("server").to_owned(),
            address: match transport {
                Transport::Tcp => server.to_string(),
                Transport::Udp => format!("{server}/udp"),
            },
        };
        let scheme = match (transport, protocol) {
            (Transport::Udp, _) => Some("udp"),
            (_, Some("ssh")) => Some("ssh"),
            (_, name) => name.and_then(|name| Protocol::of_scheme(name).ok()?.0.scheme()),
        };
        let edge = Edge {
            clients: strings(&clients),
            servers: nodes(&[server]),
            url: Some(url(scheme, &server)),
            server_name: flows
                .iter()
                .find_map(|flow| flow.server_names.first())
                .map(|name| name.to_string()),
            is_probed: false,
            observed_clients: clients.into_iter().collect(),
        };
        Hop {
            in_use: observed::in_use(flows),
            post_quantum,
            require: rules.describe(),
            edge,
            ..self.conclude(id, facts, &[server])
        }
    }

    pub fn conclude(&mut self, id: HopId, mut facts: Vec<Fact>, servers: &[SocketAddr]) -> Hop {
        // Processes that dial the same server mostly report the same.
        let mut seen = HashSet::new();
        facts.retain(|fact| seen.insert((fact.source as u8, fact.text.clone())));
        self.waivers.apply(&mut facts, id.name.as_deref(), servers);
        facts.sort_by_key(|fact| (fact.outcome, fact.source, fact.rule));
        facts.shrink_to_fit();
        Hop::new(id, facts)
    }

    fn probed_and_reported(&self, evidence: &HopEvidence, all: &[HopEvidence]) -> Vec<Fact> {
        let hop = evidence.hop;
        let mut facts = reported::facts(evidence);
        let is_reported_plaintext = facts.iter().any(|fact| fact.rule == Plaintext);
        let allows_plaintext = evidence.rules.allow_local_plaintext && hop.is_local();
        match &evidence.probe {
            _ if hop.is_declared_unix() => facts.push(
                Encryption
                    .unknown("a Unix socket can be neither probed nor captured")
                    .with_fix("Set allow-local-plaintext for the hop."),
            ),
            Err(_)
                if hop
                    .declared
                    .as_ref()
                    .is_some_and(|declared| !declared.is_probed) => {}
            Err(_) if allows_plaintext && is_reported_plaintext => {}
            Err(why) => facts.push(Reachability.unknown(why).with_fix(hop.fix_if_unreachable)),
            Ok(probed) if !probed.speaks_tls() => facts.push(protocol::without_tls(probed)),
            Ok(probed) => {
                facts.extend(protocol::facts(evidence, probed));
                facts.extend(certificates::facts(evidence, probed, self.now));
                facts.extend(certificates::observed_names(evidence, all));
                facts.extend(certificates::passthrough(evidence, all));
                facts.extend(clients::facts(evidence, all, self.now));
            }
        }
        if let ([], Some(leaf)) = (evidence.chain(), evidence.reported_leaf()) {
            facts.extend(chain::leaf(
                leaf,
                Source::Reported,
                evidence.rules,
                self.now,
            ));
        }
        let is_about_plaintext = |fact: &Fact| {
            fact.rule == Plaintext || fact.rule == Encryption && evidence.tls().is_none()
        };
        let allowed =
            |fact: &Fact| allows_plaintext && fact.is_finding() && is_about_plaintext(fact);
        if let Some(source) = facts
            .iter()
            .filter(|fact| allowed(fact))
            .map(|fact| fact.source)
            .min()
        {
            facts.retain(|fact| !allowed(fact));
            let source = if source == Source::Unknown {
                Source::Reported
            } else {
                source
            };
            facts.push(Plaintext.fact(
                Pass,
                source,
                "it stays on one machine, where the policy allows plaintext",
            ));
        }
        facts
    }

    /// Adds the findings that only some of a name's addresses have.
    fn add_each_address(&self, facts: &mut Vec<Fact>, evidence: &HopEvidence, all: &[HopEvidence]) {
        for (address, there) in &evidence.by_address {
            // The audit's own host may lack IPv6, or IPv4.
            let mut family = evidence
                .by_address
                .iter()
                .filter(|(other, _)| other.is_ipv4() == address.is_ipv4());
            if family.all(|(_, other)| other.probe.is_err()) {
                facts.push(Reachability.probed(
                    Note,
                    format!("its address {address} is out of reach, and was not probed"),
                ));
                continue;
            }
            let mut found = self.probed_and_reported(there, all);
            found.retain(|fact| fact.is_finding() && !facts.contains(fact));
            if found.is_empty() {
                facts.push(Reachability.probed(Pass, format!("probed at {address}")));
            }
            facts.extend(found.into_iter().map(|fact| Fact {
                text: format!("{} (at {address})", fact.text),
                ..fact
            }));
        }
    }

    fn lack_of_traffic(&self, evidence: &HopEvidence) -> Option<Fact> {
        let hop = evidence.hop;
        let is_unprobed = hop
            .declared
            .as_ref()
            .is_some_and(|declared| !declared.is_probed);
        let text = "the capture has no traffic of this hop";
        match self.has_capture {
            _ if !evidence.flows.is_empty() || hop.is_declared_unix() => None,
            true if hop.id.number.is_some() => Some(Traffic.observed(Note, text)),
            true => Some(Traffic.unknown(text)),
            false => {
                is_unprobed.then(|| Traffic.unknown("it is not probed, and no capture was given"))
            }
        }
    }
}

fn reported_in_use(evidence: &HopEvidence) -> Option<InUse> {
    let kinds = || post_quantum::counts(evidence.hop.dialers.iter()).map(|count| &count.negotiated);
    kinds().next()?;
    Some(InUse {
        source: Source::Reported,
        versions: strings(
            BTreeSet::from_iter(kinds().map(|kind| format!("TLS {}", kind.version)))
                .iter()
                .rev(),
        ),
        ciphers: strings(BTreeSet::from_iter(kinds().map(|kind| &kind.suite))),
        groups: strings(BTreeSet::from_iter(kinds().map(|kind| &kind.key_exchange))),
    })
}

fn known_edge(evidence: &HopEvidence, servers: &[SocketAddr]) -> Edge {
    let hop = evidence.hop;
    let observed = BTreeSet::from_iter(evidence.flows.iter().map(|flow| flow.client));
    let process = |admin| format!("admin {admin}");
    let probed = evidence.probe.as_ref().ok().map(|probed| &probed.server);
    let server = probed.or(hop.server.as_ref().ok());
    let name = server
        .map(|server| &server.name)
        .filter(|name| hop.address.as_ref().is_some_and(|it| it.host != **name));
    Edge {
        clients: match &hop.declared {
            _ if !hop.dialer_admins.is_empty() => hop.dialer_admins.iter().map(process).collect(),
            Some(declared) if observed.is_empty() => declared.clients(),
            _ => strings(&observed),
        },
        servers: hop
            .listener_admin
            .iter()
            .map(process)
            .chain(nodes(servers))
            .collect(),
        url: hop.address.as_ref().map(|address| {
            let path = server.and_then(|server| server.path.as_deref());
            url(server.and_then(|server| server.protocol.scheme()), address) + path.unwrap_or("")
        }),
        server_name: name.map(|name| name.to_str().into_owned()),
        is_probed: hop.server.is_ok(),
        observed_clients: observed.into_iter().collect(),
    }
}

/// Loopback says nothing about which program calls which.
fn nodes(servers: &[SocketAddr]) -> Vec<String> {
    strings(
        servers
            .iter()
            .map(SocketAddr::ip)
            .filter(|ip| !ip.is_loopback()),
    )
}

fn url(scheme: Option<&str>, address: &impl std::fmt::Display) -> String {
    scheme.map_or(address.to_string(), |scheme| {
        format!("{scheme}://{address}")
    })
}
