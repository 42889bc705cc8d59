//! A listener and its routes, as one load configured them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use prometheus::IntCounter;
use service::hops::{Direction, Hop, Tally, Transport};
use service::{Endpoint, ServerTls};

use crate::config::args::Mode;
use crate::config::{Handling, ListenerConfig, Names, RouteConfig, RouteSettings};
use crate::group::Group;
use crate::metrics::ListenerMetrics;

pub(crate) struct Listener {
    pub(crate) endpoint: Endpoint,
    pub(crate) believed: Vec<IpNet>,
    pub(crate) handshake_timeout: Duration,
    pub(crate) has_access_log: bool,
    pub(crate) metrics: ListenerMetrics,
    pub(crate) routes: Vec<Result<Arc<Route>, UnavailableRoute>>,
    names: Names,
}

/// A route that refuses its clients, because its files have a fault.
pub(crate) struct UnavailableRoute {
    server_names: Vec<String>,
    mode: Mode,
    pub(crate) fault: String,
}

pub(crate) struct Route {
    pub(crate) server_names: Vec<String>,
    pub(crate) settings: Arc<RouteSettings>,
    pub(crate) handling: Handling<ServerTls>,
    pub(crate) group: Arc<Group>,
    pub(crate) tally: Arc<Tally>,
    /// The listener's counts of bytes from the client, and from the target.
    pub(crate) bytes: [IntCounter; 2],
}

impl Listener {
    /// Counts carry over from `previous`, the same listener before a reload.
    pub(crate) fn new(
        config: ListenerConfig,
        groups: &HashMap<String, Arc<Group>>,
        has_access_log: bool,
        previous: Option<&Self>,
    ) -> Self {
        let metrics = ListenerMetrics::new(&config.endpoint.name);
        let tallies: HashMap<_, _> = (previous.iter().flat_map(|old| old.routes.iter().flatten()))
            .map(|old| {
                (
                    (old.server_names.clone(), old.handling.mode().name()),
                    &old.tally,
                )
            })
            .collect();
        let route = |config: RouteConfig| {
            let RouteConfig {
                server_names,
                settings,
                handling,
            } = config;
            let mode = settings.handling.mode();
            let handling = handling.map_err(|fault| UnavailableRoute {
                server_names: server_names.clone(),
                mode,
                fault,
            })?;
            let tally = tallies.get(&(server_names.clone(), mode.name()));
            Ok(Arc::new(Route {
                group: groups[&settings.group.name].clone(),
                tally: tally
                    .map_or_else(|| Tally::new(Direction::Inbound).into(), |&old| old.clone()),
                bytes: metrics.bytes.clone(),
                server_names,
                settings,
                handling,
            }))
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

    pub(crate) fn route(
        &self,
        server_name: Option<&str>,
    ) -> Option<&Result<Arc<Route>, UnavailableRoute>> {
        self.names.find(server_name).map(|at| &self.routes[at])
    }

    /// Whether a stream that is not TLS has somewhere to go.
    pub(crate) fn relays_any_tcp(&self) -> bool {
        matches!(self.route(None), Some(Ok(route)) if route.handling.relays_any_tcp())
    }

    /// Where the hello decides nothing, a target may speak before the client does.
    pub(crate) fn needs_hello(&self) -> bool {
        !(self.relays_any_tcp() && self.names.has_only_default())
    }

    pub(crate) fn hops(&self) -> impl Iterator<Item = Hop> {
        let hop = |transport, tally: &Tally| Hop {
            listener: Some(self.endpoint.name.clone()),
            proxy_protocol: !self.believed.is_empty(),
            ..Hop::new(Direction::Inbound, self.endpoint.address, transport, tally)
        };
        self.routes.iter().map(move |route| match route {
            Ok(route) => Hop {
                group: Some(route.group.name.clone()),
                mode: Some(route.handling.mode().name().into()),
                server_names: route.server_names.clone(),
                policy: route.handling.tls().map(ServerTls::report),
                ..hop(route.transport(), &route.tally)
            },
            Err(route) => Hop {
                mode: Some(route.mode.name().into()),
                server_names: route.server_names.clone(),
                error: Some(route.fault.clone()),
                ..hop(Transport::Tls, &Tally::new(Direction::Inbound))
            },
        })
    }
}

impl Route {
    fn transport(&self) -> Transport {
        match self.handling.tls() {
            Some(_) => Transport::Tls,
            None if self.handling.relays_any_tcp() => Transport::Plaintext,
            None => Transport::Passthrough,
        }
    }
}
