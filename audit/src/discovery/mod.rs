//! Discovers which hops there are, how to reach each, and what its two ends report.

mod admin_report;
mod hop;

use std::net::SocketAddr;

use anyhow::Result;
use futures_util::future::join_all;
use service::hops::{Direction, Hop};

use crate::endpoint::Endpoint;
use crate::options::{Audit, Credentials};
use crate::probe::{Protocol, Server};
use crate::report::abridged;
use admin_report::AdminReport;
pub use hop::DiscoveredHop;
use hop::{CLIENT_TO_BACKEND, TO_BACKEND, TO_PROXY, TO_REDIS};

#[derive(Debug, Default)]
pub struct Discovery {
    pub hops: Vec<DiscoveredHop>,
    pub unchecked: Vec<String>,
}

impl Discovery {
    pub async fn run(
        audit: &Audit,
        endpoints: &[Endpoint],
        credentials: &Credentials,
    ) -> Result<Self> {
        let Credentials {
            cas, identities, ..
        } = credentials;
        let proxies = audit.proxy_admins.iter().map(|admin| (admin, TO_PROXY));
        let admins: Vec<_> = proxies
            .chain(audit.backend_admins.iter().map(|a| (a, TO_REDIS)))
            .collect();
        let fetches = admins
            .iter()
            .map(|(a, _)| a.report(cas, identities, audit.timeout()));

        let mut discovery = Self::default();
        let mut reports = Vec::new();
        for (&(admin, roles), report) in admins.iter().zip(join_all(fetches).await) {
            match report {
                Ok(report) => reports.push(AdminReport {
                    audit,
                    admin,
                    report,
                }),
                Err(error) => discovery.add(DiscoveredHop::new(
                    roles,
                    format!("(admin {})", admin.address),
                    Err(format!("the path is unknown from here on: {error:#}")),
                )),
            }
            if admin.is_remote_plaintext() {
                let address = &admin.address;
                discovery.unchecked.push(format!(
                    "that the report from {address} arrived unchanged: it came in plaintext"
                ));
            }
        }
        let (proxies, backends): (Vec<_>, Vec<_>) = reports
            .iter()
            .partition(|report| report.report.role == "proxy");
        proxies.iter().for_each(|proxy| discovery.add_proxy(proxy));
        let targets = join_all(discovery.hops.iter().map(DiscoveredHop::resolve_target)).await;
        for backend in backends {
            discovery.add_backend(backend, &targets).await;
        }
        discovery.note_unreported_targets();
        discovery.add_endpoints(audit, endpoints);
        discovery
            .hops
            .sort_by_key(|hop| hop.id.number.unwrap_or(u8::MAX));
        Ok(discovery)
    }

    /// Takes newer reports for the hops that are already known.
    pub fn refresh(&mut self, newer: Self) {
        for new in newer.hops {
            if let Some(hop) = self.hops.iter_mut().find(|hop| hop.is_same(&new)) {
                if new.dialers.len() >= hop.dialers.len() {
                    hop.dialers = new.dialers;
                }
                hop.listener = new.listener.or(hop.listener.take());
            }
        }
    }

    /// A server that several processes dial is one hop.
    fn add(&mut self, new: DiscoveredHop) {
        match self.hops.iter_mut().find(|hop| hop.is_same(&new)) {
            Some(hop) => hop.dialers.extend(new.dialers),
            None => self.hops.push(new),
        }
    }

    fn add_proxy(&mut self, proxy: &AdminReport) {
        for route in proxy.hops(Direction::Inbound) {
            self.add(proxy.discovered(TO_PROXY, route, Some(route)));
            let is_target = |hop: &&Hop| hop.group == route.group && hop.mode == route.mode;
            let mut targets = proxy.hops(Direction::Outbound).filter(is_target).peekable();
            if targets.peek().is_none() {
                let group = format!("(group {})", route.group.as_deref().unwrap_or("default"));
                let server = Err("the proxy knows no target".to_owned());
                self.add(DiscoveredHop::new(TO_BACKEND, group, server));
            }
            targets.for_each(|target| self.add(proxy.discovered(TO_BACKEND, target, Some(route))));
        }
    }

    /// `targets` holds the socket addresses of each hop so far.
    async fn add_backend(&mut self, backend: &AdminReport<'_>, targets: &[Vec<SocketAddr>]) {
        let roles = match backend.audit.proxy_admins[..] {
            [] => CLIENT_TO_BACKEND,
            _ => TO_BACKEND,
        };
        for listener in backend.hops(Direction::Inbound) {
            let own = backend.discovered(roles, listener, Some(listener));
            let sockets = own.resolve_target().await;
            let mut is_known = false;
            for (hop, target) in self.hops.iter_mut().zip(targets) {
                if hop.listener.is_none() && target.iter().any(|socket| sockets.contains(socket)) {
                    hop.listener = Some(listener.clone());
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
        nodes.for_each(|node| self.add(backend.discovered(TO_REDIS, node, None)));
    }

    fn note_unreported_targets(&mut self) {
        let is_unreported = |hop: &&DiscoveredHop| {
            hop.id.number == Some(2) && hop.listener.is_none() && !hop.dialers.is_empty()
        };
        let unreported = self.hops.iter().filter(is_unreported);
        let addresses: Vec<_> = unreported.map(|hop| &*hop.id.address).collect();
        if !addresses.is_empty() {
            let addresses = abridged(&addresses);
            self.unchecked.push(format!(
                "what lies behind {addresses}: no --backend-admin listens there"
            ));
        }
    }

    fn add_endpoints(&mut self, audit: &Audit, endpoints: &[Endpoint]) {
        for endpoint in endpoints {
            let name = audit.server_name.as_ref().unwrap_or(&endpoint.address.host);
            let redirected = audit.redirect(&endpoint.address);
            let server = Server {
                address: redirected.unwrap_or(&endpoint.address).to_string(),
                name: name.clone(),
                protocol: endpoint.protocol,
                send_proxy_header: audit.send_proxy_protocol,
                timeout: audit.timeout(),
            };
            let to = match endpoint.protocol {
                Protocol::Redis => "Redis",
                Protocol::Other => "server",
            };
            let address = endpoint.address.to_string();
            self.add(DiscoveredHop::new((None, "audit", to), address, Ok(server)));
        }
        if !endpoints.is_empty() {
            self.unchecked.push(
                "what lies behind each endpoint, and whether its own clients verify it: offload and \
                 re-encryption look alike from outside (see --impostor)".to_owned(),
            );
        }
    }
}
