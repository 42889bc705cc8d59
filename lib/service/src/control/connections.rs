//! Turns the workers' answers into `ctl`'s list of connections, and selects among them.

use std::collections::HashMap;
use std::net::SocketAddr;

use certs::{PeerName, Summary};

use super::protocol::{Connection, Selector};
use crate::live::{ConnectionId, Description};
use crate::units;

/// A certificate's identity as it is logged, and every name that selects it.
#[derive(Default)]
struct Names {
    identity: Option<String>,
    all: Vec<String>,
}

/// The selected connections with their serial numbers, oldest first.
pub(super) fn select(
    described: &[(u64, Description)],
    selector: &Selector,
) -> Vec<(u64, Connection)> {
    let (network, socket) = match selector {
        Selector::Client(text) => (units::network(text).ok(), text.parse::<SocketAddr>().ok()),
        _ => (None, None),
    };
    // One client often has many connections.
    let mut parsed = HashMap::new();
    let mut selected = Vec::new();
    for (serial, it) in described {
        let certificate = it.certificate.as_deref();
        let names = parsed
            .entry(certificate)
            .or_insert_with(|| Names::of(certificate));
        let id = ConnectionId(*serial).to_string();
        let is_selected = match selector {
            Selector::All => true,
            Selector::Id(wanted) => *wanted == id,
            Selector::Client(wanted) => {
                network.is_some_and(|network| network.contains(&it.client.ip().to_canonical()))
                    || socket == Some(it.client)
                    || names.all.contains(wanted)
            }
        };
        if is_selected {
            let connection = Connection {
                id,
                listener: it.listener.name.clone(),
                client: it.client,
                identity: names.identity.clone(),
                server_name: it.server_name.clone(),
                target: it.target.clone(),
                age_seconds: it.accepted.elapsed().as_millis() as f64 / 1e3,
                bytes_from_client: it.bytes[0],
                bytes_to_client: it.bytes[1],
            };
            selected.push((*serial, connection));
        }
    }
    selected.sort_unstable_by_key(|(serial, _)| *serial);
    selected
}

impl Names {
    fn of(certificate: Option<&[u8]>) -> Self {
        let Some((der, Ok(summary))) = certificate.map(|der| (der, Summary::of(der))) else {
            return Self::default();
        };
        let identity = summary.identity().to_owned();
        let mut all = Vec::from_iter(PeerName::all_of(der).iter().map(|it| it.as_str().into()));
        all.extend(summary.common_name.into_iter().chain([identity.clone()]));
        Self {
            identity: Some(identity),
            all,
        }
    }
}
