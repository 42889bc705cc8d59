//! Reads one server's report: where each hop can be reached from here, and by which name.

use rustls::pki_types::ServerName;
use service::hops::{self, Direction, Transport};

use super::hop::{Ends, Leg, TO_REDIS};
use crate::probe::{Protocol, Server};
use crate::{admin::Admin, endpoint::Address, options::Audit};

/// One admin endpoint's report, read in the light of the reviewer's options.
pub struct Reporter<'a> {
    pub audit: &'a Audit,
    pub admin: &'a Admin,
    pub report: hops::Report,
}

impl Reporter<'_> {
    pub fn hops(&self, direction: Direction) -> impl Iterator<Item = &hops::Hop> {
        self.report
            .hops
            .iter()
            .filter(move |hop| hop.direction == direction)
    }

    /// `route` is how clients come in. It gives the name where the hop has none of its own.
    pub fn leg(&self, ends: Ends, hop: &hops::Hop, route: Option<&hops::Hop>) -> Leg {
        let mut leg = match self.address(hop) {
            Err(why) => Leg::new(ends, hop.address.clone(), Err(why)),
            Ok(address) => {
                let own_name = hop
                    .server_name
                    .clone()
                    .and_then(|name| name.try_into().ok());
                let name = own_name.or_else(|| self.dialled_name(route?));
                let is_name_guess = name.is_none();
                let front = route.and_then(|route| self.address(route).ok());
                let name = name.unwrap_or_else(|| front.unwrap_or(address.clone()).host);
                let server = self.reach(&address).map(|address| Server {
                    address,
                    name,
                    protocol: if ends == TO_REDIS {
                        Protocol::Redis
                    } else {
                        Protocol::Other
                    },
                    send_proxy_header: hop.proxy_protocol,
                    timeout: self.audit.timeout,
                });
                let shown = match hop.server_names.first() {
                    Some(name) => format!("{address} ({name})"),
                    None => address.to_string(),
                };
                Leg {
                    is_name_guess,
                    ..Leg::new(ends, shown, server)
                }
            }
        };
        match hop.direction {
            Direction::Inbound => {
                leg.listener = Some(hop.clone());
                leg.owner = Some(self.admin.address.clone());
            }
            Direction::Outbound => leg.dialers.push(hop.clone()),
        }
        leg
    }

    /// A listener on every interface is taken to be where its admin endpoint is.
    fn address(&self, hop: &hops::Hop) -> Result<Address, String> {
        if hop.transport == Transport::Unix {
            return Err("a Unix socket is not probed".to_owned());
        }
        let mut address: Address = hop
            .address
            .parse()
            .map_err(|why| format!("cannot be dialled: {why}"))?;
        if hop.direction == Direction::Inbound && address.ip().is_some_and(|ip| ip.is_unspecified())
        {
            address.host = self.admin.address.host.clone();
        }
        Ok(address)
    }

    /// Another machine's loopback is not ours, and a probe of ours would describe a stranger.
    fn reach(&self, address: &Address) -> Result<String, String> {
        match self.audit.redirect(address) {
            Some(other) => Ok(other.to_string()),
            None if address.is_loopback() && !self.admin.address.is_loopback() => Err(format!(
                "on the loopback of {}; run the audit there, or tunnel with --connect-to",
                self.admin.address.host.to_str()
            )),
            None => Ok(address.to_string()),
        }
    }

    /// A name that selects `route`: the reviewer's if it does, or else one of the route's own.
    fn dialled_name(&self, route: &hops::Hop) -> Option<ServerName<'static>> {
        let given = self.audit.server_name.as_ref().filter(|name| {
            let name = name.to_str();
            let siblings = || {
                self.hops(Direction::Inbound)
                    .filter(|other| other.address == route.address)
            };
            let exact = siblings().find(|other| other.server_names.iter().any(|own| *own == name));
            let wildcard = name
                .split_once('.')
                .map(|(_, parent)| format!("*.{parent}"));
            let chosen = exact.or_else(|| {
                siblings().find(|other| {
                    other
                        .server_names
                        .iter()
                        .any(|own| Some(own) == wildcard.as_ref())
                })
            });
            chosen.map_or(&[][..], |chosen| &chosen.server_names) == route.server_names
        });
        let own = || {
            route
                .server_names
                .first()?
                .replace('*', "everyhop-audit")
                .try_into()
                .ok()
        };
        given.cloned().or_else(own)
    }
}

#[cfg(test)]
mod tests {
    use service::hops::Tally;

    use super::*;
    use crate::discovery::hop::TO_BACKEND;

    /// Where a hop that a server reports would be probed.
    fn probed(audit: &Audit, admin: &str, direction: Direction, address: &str) -> Option<String> {
        let hop = hops::Hop::new(direction, address, Transport::Tls, &Tally::new(direction));
        let report = hops::Report {
            format: 1,
            role: "proxy".into(),
            version: "0".into(),
            hops: Vec::new(),
        };
        let reporter = Reporter {
            audit,
            admin: &admin.parse().unwrap(),
            report,
        };
        Some(reporter.leg(TO_BACKEND, &hop, None).server.ok()?.address)
    }

    #[test]
    fn a_listener_on_every_interface_is_where_its_admin_endpoint_is() {
        for any in ["0.0.0.0:443", "[::]:443"] {
            let found = probed(
                &Audit::default(),
                "proxy.test:9901",
                Direction::Inbound,
                any,
            );
            assert_eq!(found.unwrap(), "proxy.test:443");
        }
    }

    #[test]
    fn another_machines_loopback_is_reached_only_through_a_tunnel() {
        let mut audit = Audit::default();
        for local in [
            "127.0.0.1:6379",
            "localhost:6379",
            "[::ffff:127.0.0.1]:1",
            "0.0.0.0:1",
        ] {
            assert_eq!(
                probed(&audit, "proxy.test:9901", Direction::Outbound, local),
                None
            );
            assert!(probed(&audit, "localhost:9901", Direction::Outbound, local).is_some());
        }
        audit.connect_to = vec![(
            "localhost:6379".parse().unwrap(),
            "[::1]:7000".parse().unwrap(),
        )];
        let found = probed(
            &audit,
            "proxy.test:9901",
            Direction::Outbound,
            "localhost:6379",
        );
        assert_eq!(found.unwrap(), "[::1]:7000");
    }
}
