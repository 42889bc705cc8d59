//! The addresses that a policy gives for clients and servers on the wire.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

/// `ADDRESS:PORT` or `NETWORK/BITS:PORT`, where the port may be `*`.
#[derive(Clone, Debug)]
pub struct Servers {
    network: IpNet,
    port: Option<u16>,
}

pub fn network(text: &str) -> Result<IpNet, &'static str> {
    parse(text)
        .ok_or("expected an IP address or a network, such as 10.0.1.0/24")
        .and_then(unambiguous)
}

fn parse(text: &str) -> Option<IpNet> {
    let bare = text.replace(['[', ']'], "");
    let parsed = bare
        .parse()
        .or_else(|_| bare.parse::<IpAddr>().map(IpNet::from));
    parsed.ok()
}

/// `ip address` shows one host as 10.0.1.7/24, which here would match all its neighbours.
fn unambiguous(network: IpNet) -> Result<IpNet, &'static str> {
    match network == network.trunc() {
        true => Ok(network),
        false => Err(
            "it has bits set beyond its prefix length; write one host as 10.0.1.7, or its network as 10.0.1.0/24",
        ),
    }
}

impl Servers {
    pub fn has_one_port(&self) -> bool {
        self.port.is_some()
    }

    pub fn contains(&self, server: SocketAddr) -> bool {
        self.network.contains(&server.ip()) && self.port.is_none_or(|port| port == server.port())
    }
}

impl FromStr for Servers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected an address or a network with a port, such as 10.0.2.0/24:5432, [fd00::/64]:5432 or 10.0.2.7:*";
        let (host, port) = text.rsplit_once(':').ok_or(EXPECTED)?;
        // Without brackets or a prefix length, the port may be the last group of an IPv6 address.
        if host.contains(':') && !host.contains([']', '/']) {
            return Err(EXPECTED);
        }
        Ok(Self {
            network: unambiguous(parse(host).ok_or(EXPECTED)?)?,
            port: match port {
                "*" => None,
                number => Some(number.parse().map_err(|_| EXPECTED)?),
            },
        })
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = describe(&self.network);
        let port = self.port.map_or("*".to_owned(), |port| port.to_string());
        match self.network {
            IpNet::V4(_) => write!(f, "{host}:{port}"),
            IpNet::V6(_) => write!(f, "[{host}]:{port}"),
        }
    }
}

/// A single address is shown without its prefix length.
pub fn describe(network: &IpNet) -> String {
    match network.prefix_len() == network.max_prefix_len() {
        true => network.addr().to_string(),
        false => network.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_its_servers_and_no_other() {
        for (pattern, inside, outside) in [
            ("10.0.2.0/24:5432", "10.0.2.9:5432", "10.0.3.9:5432"),
            ("10.0.2.7:5432", "10.0.2.7:5432", "10.0.2.7:5433"),
            ("10.0.2.7:*", "10.0.2.7:1", "10.0.2.8:1"),
            ("[::1]:6379", "[::1]:6379", "127.0.0.1:6379"),
            ("[fd00::/64]:443", "[fd00::9]:443", "[fd01::9]:443"),
            ("[fd00::]/64:443", "[fd00::9]:443", "[fd00::9]:80"),
        ] {
            let servers: Servers = pattern.parse().unwrap();
            assert!(servers.contains(inside.parse().unwrap()), "{pattern}");
            assert!(!servers.contains(outside.parse().unwrap()), "{pattern}");
        }
        for ambiguous in ["10.0.2.0/24", "fd00::1:443", "db.internal:5432"] {
            assert!(ambiguous.parse::<Servers>().is_err(), "{ambiguous}");
        }
    }
}
