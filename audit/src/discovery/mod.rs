//! Learns the path: which hops there are, how to reach each, and what its two ends report.

mod admin_report;
mod hop;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use certs::Policy;
use futures_util::future::join_all;
use service::hops::Direction;

use crate::options::{Audit, Reviewer};
use crate::probe::{Protocol, Server};
use crate::report::abridged;
use admin_report::Reporter;
pub use hop::Leg;
use hop::{TO_BACKEND, TO_BACKEND_ALONE, TO_PROXY, TO_REDIS};

#[derive(Debug, Default)]
pub struct Path {
    pub legs: Vec<Leg>,
    pub unchecked: Vec<String>,
}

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
