//! Learns the path: which hops there are, how to reach each, and what its two ends report.

mod reporter;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use certs::Policy;
use futures_util::future::join_all;
use service::hops::{self, Direction, Transport};

use crate::judge::Reviewer;
use crate::probe::{Protocol, Server};
use crate::report::abridged;
use crate::{Address, Audit, Place};
use reporter::Reporter;

#[derive(Debug, Default)]
pub struct Path {
    pub legs: Vec<Leg>,
    pub unchecked: Vec<String>,
}

/// A hop before it is probed.
#[derive(Debug)]
pub struct Leg {
    pub place: Place,
    /// What to probe, or why there is nothing.
    pub server: Result<Server, String>,
    /// Clients may well dial another name than the one that is probed.
    pub is_name_guess: bool,
    /// What is reported by each process that dials this hop.
    pub dialers: Vec<hops::Hop>,
    /// What is reported by the process that listens.
    pub listener: Option<hops::Hop>,
    /// That process's admin endpoint, if the hop was learnt there. Through tunnels, listeners on
    /// different machines can seem to have one address.
    owner: Option<Address>,
}

/// The number of a hop and its two ends.
type Ends = (Option<u8>, &'static str, &'static str);
const TO_PROXY: Ends = (Some(1), "client", "proxy");
const TO_BACKEND: Ends = (Some(2), "proxy", "backend");
const TO_BACKEND_ALONE: Ends = (Some(2), "client", "backend");
const TO_REDIS: Ends = (Some(3), "backend", "Redis");

impl Path {
    pub async fn learn(audit: &Audit, reviewer: &Reviewer) -> Result<Self> {
        let client = |identity| {
            Policy::default()
                .client(certs::Verifier::new(&reviewer.cas), identity)
                .map(Arc::new)
        };
        let identities = [None]
            .into_iter()
            .chain(reviewer.identities.iter().map(Some));
        let tls = identities.map(client).collect::<Result<Vec<_>>>()?;
        let proxies = audit.proxy_admins.iter().map(|admin| (admin, TO_PROXY));
        let admins: Vec<_> = proxies
            .chain(audit.backend_admins.iter().map(|a| (a, TO_REDIS)))
            .collect();
        let reports = join_all(
            admins
                .iter()
                .map(|(admin, _)| admin.report(&tls, audit.timeout)),
        );

        let mut path = Self::default();
        let mut reporters = Vec::new();
        for (&(admin, ends), report) in admins.iter().zip(reports.await) {
            match report {
                Ok(report) => reporters.push(Reporter {
                    audit,
                    admin,
                    report,
                }),
                Err(error) => path.add(Leg::new(
                    ends,
                    format!("(admin {})", admin.address),
                    Err(format!("the path is unknown from here on: {error:#}")),
                )),
            }
            if admin.is_exposed() {
                let address = &admin.address;
                path.unchecked.push(format!(
                    "that the report from {address} arrived unchanged: it came in plaintext"
                ));
            }
        }
        let (proxies, backends): (Vec<_>, Vec<_>) = reporters
            .iter()
            .partition(|reporter| reporter.report.role == "proxy");
        proxies.iter().for_each(|proxy| path.add_proxy(proxy));
        let targets = join_all(path.legs.iter().map(Leg::resolve_target)).await;
        for backend in backends {
            path.add_backend(backend, &targets).await;
        }
        path.note_unreported_targets();
        path.add_endpoints(audit);
        path.legs
            .sort_by_key(|leg| leg.place.number.unwrap_or(u8::MAX));
        Ok(path)
    }

    /// Takes newer reports for the hops that are already known.
    pub fn refresh(&mut self, newer: Self) {
        for new in newer.legs {
            if let Some(leg) = self.legs.iter_mut().find(|leg| leg.is_same(&new)) {
                if new.dialers.len() >= leg.dialers.len() {
                    leg.dialers = new.dialers;
                }
                leg.listener = new.listener.or(leg.listener.take());
            }
        }
    }

    /// A server that several processes dial is one hop.
    fn add(&mut self, new: Leg) {
        match self.legs.iter_mut().find(|leg| leg.is_same(&new)) {
            Some(leg) => leg.dialers.extend(new.dialers),
            None => self.legs.push(new),
        }
    }

    fn add_proxy(&mut self, proxy: &Reporter) {
        for route in proxy.hops(Direction::Inbound) {
            self.add(proxy.leg(TO_PROXY, route, Some(route)));
            let targets = proxy
                .hops(Direction::Outbound)
                .filter(|target| target.group == route.group && target.mode == route.mode);
            let legs: Vec<_> = targets
                .map(|target| proxy.leg(TO_BACKEND, target, Some(route)))
                .collect();
            if legs.is_empty() {
                let group = format!("(group {})", route.group.as_deref().unwrap_or("default"));
                self.add(Leg::new(
                    TO_BACKEND,
                    group,
                    Err("the proxy knows no target".to_owned()),
                ));
            }
            legs.into_iter().for_each(|leg| self.add(leg));
        }
    }

    /// `targets` holds the socket addresses of each leg so far.
    async fn add_backend(&mut self, backend: &Reporter<'_>, targets: &[Vec<SocketAddr>]) {
        let ends = if backend.audit.proxy_admins.is_empty() {
            TO_BACKEND_ALONE
        } else {
            TO_BACKEND
        };
        for listener in backend.hops(Direction::Inbound) {
            let own = backend.leg(ends, listener, Some(listener));
            let sockets = own.resolve_target().await;
            let mut is_known = false;
            for (leg, target) in self.legs.iter_mut().zip(targets) {
                if leg.listener.is_none() && target.iter().any(|socket| sockets.contains(socket)) {
                    leg.listener = Some(listener.clone());
                    is_known = true;
                }
            }
            if !is_known {
                self.add(own);
            }
        }
        let mut nodes = backend.hops(Direction::Outbound).peekable();
        if nodes.peek().is_none() {
            let address = &backend.admin.address;
            self.unchecked.push(format!("hop 3 of the backend with the admin endpoint {address}: its embedded store has none"));
        }
        nodes.for_each(|node| self.add(backend.leg(TO_REDIS, node, None)));
    }

    fn note_unreported_targets(&mut self) {
        let is_unreported = |leg: &&Leg| {
            leg.place.number == Some(2) && leg.listener.is_none() && !leg.dialers.is_empty()
        };
        let addresses: Vec<_> = self
            .legs
            .iter()
            .filter(is_unreported)
            .map(|leg| &*leg.place.address)
            .collect();
        if !addresses.is_empty() {
            let addresses = abridged(&addresses);
            self.unchecked.push(format!(
                "what lies behind {addresses}: no --backend-admin listens there"
            ));
        }
    }

    fn add_endpoints(&mut self, audit: &Audit) {
        for endpoint in &audit.endpoints {
            let name = audit.server_name.as_ref().unwrap_or(&endpoint.address.host);
            let server = Server {
                address: audit
                    .redirect(&endpoint.address)
                    .unwrap_or(&endpoint.address)
                    .to_string(),
                name: name.clone(),
                protocol: endpoint.protocol,
                send_proxy_header: audit.send_proxy_protocol,
                timeout: audit.timeout,
            };
            let to = if endpoint.protocol == Protocol::Redis {
                "Redis"
            } else {
                "server"
            };
            self.add(Leg::new(
                (None, "audit", to),
                endpoint.address.to_string(),
                Ok(server),
            ));
        }
        if !audit.endpoints.is_empty() {
            self.unchecked.push(
                "what lies behind each endpoint, and whether its own clients verify it: offload and \
                 re-encryption look alike from outside (see --impostor)".to_owned(),
            );
        }
    }
}

impl Leg {
    fn new((number, from, to): Ends, address: String, server: Result<Server, String>) -> Self {
        let place = Place {
            number,
            from,
            to,
            address,
        };
        Self {
            place,
            server,
            is_name_guess: false,
            dialers: Vec::new(),
            listener: None,
            owner: None,
        }
    }

    pub fn reports(&self) -> impl Iterator<Item = &hops::Hop> {
        self.dialers.iter().chain(&self.listener)
    }

    pub fn is_passthrough(&self) -> bool {
        self.reports()
            .any(|hop| hop.transport == Transport::Passthrough)
    }

    fn is_same(&self, other: &Self) -> bool {
        let name = |leg: &Self| leg.server.as_ref().ok().map(|server| server.name.clone());
        self.place == other.place && self.owner == other.owner && name(self) == name(other)
    }

    async fn resolve_target(&self) -> Vec<SocketAddr> {
        let (Some(2), Ok(server)) = (self.place.number, &self.server) else {
            return Vec::new();
        };
        let lookup = tokio::time::timeout(server.timeout, tokio::net::lookup_host(&server.address));
        lookup.await.into_iter().flatten().flatten().collect()
    }
}

impl Audit {
    fn redirect(&self, address: &Address) -> Option<&Address> {
        self.connect_to
            .iter()
            .find(|(from, _)| from == address)
            .map(|(_, to)| to)
    }
}
