//! A listener and its routes, as one load configured them.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use prometheus::IntCounter;
use service::hops::{Direction, Hop, Tally, Transport};
use service::{Endpoint, ServerTls};

use crate::config::{Handling, ListenerConfig, Names, RouteConfig};
use crate::group::Group;
use crate::metrics::ListenerMetrics;

pub(crate) struct Listener {
    pub(crate) endpoint: Endpoint,
    pub(crate) believed: Vec<IpNet>,
    pub(crate) handshake_timeout: Duration,
    pub(crate) has_access_log: bool,
    pub(crate) metrics: ListenerMetrics,
    pub(crate) routes: Vec<Arc<Route>>,
    names: Names,
}

pub(crate) struct Route {
    server_names: Vec<String>,
    pub(crate) handling: Handling,
    pub(crate) idle_timeout: Duration,
    pub(crate) group: Arc<Group>,
    pub(crate) tally: Arc<Tally>,
    /// The listener's counts of bytes from the client, and from the target.
    pub(crate) bytes: [IntCounter; 2],
}

impl Listener {
    /// Counts carry over from `previous`, the same listener before a reload.
    pub(crate) fn new(
        config: ListenerConfig,
        groups: &[Arc<Group>],
        has_access_log: bool,
        previous: Option<&Self>,
    ) -> Self {
        let metrics = ListenerMetrics::new(&config.endpoint.name);
        let route = |RouteConfig {
                         server_names,
                         handling,
                         idle_timeout,
                         group,
                     }| {
            let is_same = |old: &&Arc<Route>| {
                old.server_names == server_names && old.handling.mode() == handling.mode()
            };
            let tally = previous
                .and_then(|old| old.routes.iter().find(is_same))
                .map(|old| old.tally.clone());
            let tally = tally.unwrap_or_else(|| Arc::new(Tally::new(Direction::Inbound)));
            let group = groups
                .iter()
                .find(|known| known.name == group)
                .expect("the load checked each route's group");
            Arc::new(Route {
                server_names,
                handling,
                idle_timeout,
                group: group.clone(),
                tally,
                bytes: metrics.bytes.clone(),
            })
        };
        let ListenerConfig {
            endpoint,
            believed,
            handshake_timeout,
            routes,
            names,
        } = config;
        let routes = routes.into_iter().map(route).collect();
        Self {
            endpoint,
            believed,
            handshake_timeout,
            has_access_log,
            metrics,
            routes,
            names,
        }
    }

    pub(crate) fn route(&self, server_name: Option<&str>) -> Option<&Arc<Route>> {
        self.names.find(server_name).map(|at| &self.routes[at])
    }

    /// Whether a stream that is not TLS has somewhere to go.
    pub(crate) fn relays_any_tcp(&self) -> bool {
        self.route(None).is_some_and(|route| route.relays_any_tcp())
    }

    /// Where the hello decides nothing, a target may speak before the client does.
    pub(crate) fn needs_hello(&self) -> bool {
        !(self.relays_any_tcp() && self.names.has_only_default())
    }

    pub(crate) fn hops(&self) -> impl Iterator<Item = Hop> {
        self.routes.iter().map(|route| {
            let transport = match route.handling.tls() {
                Some(_) => Transport::Tls,
                None if route.relays_any_tcp() => Transport::Plaintext,
                None => Transport::Passthrough,
            };
            Hop {
                listener: Some(self.endpoint.name.clone()),
                group: Some(route.group.name.clone()),
                mode: Some(route.handling.mode().name().into()),
                server_names: route.server_names.clone(),
                proxy_protocol: !self.believed.is_empty(),
                policy: route.handling.tls().map(ServerTls::report),
                ..Hop::new(
                    Direction::Inbound,
                    self.endpoint.address,
                    transport,
                    &route.tally,
                )
            }
        })
    }
}

impl Route {
    pub(crate) fn relays_any_tcp(&self) -> bool {
        matches!(
            self.handling,
            Handling::Passthrough {
                allows_plaintext: true
            }
        )
    }
}
