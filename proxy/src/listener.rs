//! A listener and its routes, as one load configured them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use prometheus::IntCounter;
use service::ListenerId;
use service::hops::{self, Direction, HandshakeCounter, Hop, Transport};
use transport::ServerTls;

use crate::config::args::Mode;
use crate::config::{ListenerConfig, ModeConfig, RouteConfig, RouteSettings, ServerNames};
use crate::group::Group;
use crate::metrics::ListenerMetrics;

pub(crate) struct Listener {
    pub(crate) id: ListenerId,
    pub(crate) trusted_proxies: Vec<IpNet>,
    pub(crate) handshake_timeout: Duration,
    pub(crate) has_access_log: bool,
    pub(crate) metrics: ListenerMetrics,
    pub(crate) routes: Vec<Result<Arc<Route>, UnavailableRoute>>,
    names: ServerNames,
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
    pub(crate) mode_config: ModeConfig<ServerTls>,
    pub(crate) group: Arc<Group>,
    pub(crate) handshakes: Arc<HandshakeCounter>,
    /// The listener's counts of bytes from the client, and from the target.
    pub(crate) bytes: [IntCounter; 2],
}

impl Listener {
    /// Counts carry over from `previous`, the same listener before a reload.
    pub(crate) fn new(
        config: ListenerConfig,
        groups: &BTreeMap<String, Arc<Group>>,
        previous: Option<&Self>,
    ) -> Self {
        let metrics = ListenerMetrics::new(&config.id.name);
        let counters: HashMap<_, _> = (previous.iter().flat_map(|old| old.routes.iter().flatten()))
            .map(|old| {
                (
                    (old.server_names.clone(), old.mode_config.mode().name()),
                    &old.handshakes,
                )
            })
            .collect();
        let route = |config: RouteConfig| {
            let RouteConfig {
                server_names,
                settings,
                mode_config,
            } = config;
            let mode = settings.mode_config.mode();
            let mode_config = mode_config.map_err(|fault| UnavailableRoute {
                server_names: server_names.clone(),
                mode,
                fault,
            })?;
            let handshakes = counters.get(&(server_names.clone(), mode.name()));
            Ok(Arc::new(Route {
                group: groups[&settings.group.name].clone(),
                handshakes: handshakes.map_or_else(
                    || HandshakeCounter::new(Direction::Inbound).into(),
                    |&old| old.clone(),
                ),
                bytes: metrics.bytes.clone(),
                server_names,
                settings,
                mode_config,
            }))
        };
        let ListenerConfig {
            id,
            trusted_proxies,
            handshake_timeout,
            has_access_log,
            routes,
            names,
        } = config;
        let routes = routes.into_iter().map(route).collect();
        Self {
            id,
            trusted_proxies,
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
        matches!(self.route(None), Some(Ok(route)) if route.mode_config.relays_any_tcp())
    }

    /// If the hello cannot change the route, it is not waited for, so a target may speak first.
    pub(crate) fn needs_hello(&self) -> bool {
        !(self.relays_any_tcp() && self.names.has_only_default())
    }

    pub(crate) fn hops(&self) -> impl Iterator<Item = Hop> {
        let hop = |transport, handshakes: &HandshakeCounter| Hop {
            listener: Some(self.id.name.clone()),
            proxy_protocol: !self.trusted_proxies.is_empty(),
            ..Hop::new(Direction::Inbound, self.id.address, transport, handshakes)
        };
        self.routes.iter().map(move |route| match route {
            Ok(route) => Hop {
                group: Some(route.group.name.clone()),
                mode: Some(route.mode_config.mode().name().into()),
                server_names: route.server_names.clone(),
                policy: route.mode_config.tls().map(hops::Policy::of_server),
                ..hop(route.transport(), &route.handshakes)
            },
            Err(route) => Hop {
                mode: Some(route.mode.name().into()),
                server_names: route.server_names.clone(),
                error: Some(route.fault.clone()),
                ..hop(Transport::Tls, &HandshakeCounter::new(Direction::Inbound))
            },
        })
    }
}

impl Route {
    fn transport(&self) -> Transport {
        match self.mode_config.tls() {
            Some(_) => Transport::Tls,
            None if self.mode_config.relays_any_tcp() => Transport::Plaintext,
            None => Transport::Passthrough,
        }
    }
}
