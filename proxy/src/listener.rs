//! A listener and its routes, as one load configured them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntCounter;
use service::ListenerSpec;
use service::access::NetworkSet;
use service::hops::{self, Direction, HandshakeCounter, Hop, Transport};
use transport::ServerTls;

use crate::config::args::Mode;
use crate::config::{ListenerConfig, ModeConfig, RouteConfig, RouteSettings, ServerNames};
use crate::group::{Group, Split};
use crate::metrics::ListenerMetrics;

pub(crate) struct Listener {
    pub(crate) spec: ListenerSpec,
    pub(crate) handshake_timeout: Duration,
    pub(crate) has_access_log: bool,
    pub(crate) metrics: ListenerMetrics,
    pub(crate) routes: Vec<Result<Arc<Route>, UnavailableRoute>>,
    names: ServerNames,
    /// All that any route admits, if each has `allow-cidr`.
    networks: Option<NetworkSet>,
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
    pub(crate) split: Split,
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
        let metrics = ListenerMetrics::new(&config.spec.name);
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
            let weighted = settings.groups.iter();
            let weighted = weighted.map(|(group, weight)| (groups[&group.name].clone(), *weight));
            Ok(Arc::new(Route {
                split: Split::new(weighted.collect()),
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
            spec,
            handshake_timeout,
            has_access_log,
            routes,
            names,
        } = config;
        let allowed = routes
            .iter()
            .map(|it| &it.settings.access.args().allow_cidr);
        let networks =
            (allowed.clone().all(|it| !it.is_empty())).then(|| NetworkSet::new(allowed.flatten()));
        let routes = routes.into_iter().map(route).collect();
        Self {
            spec,
            handshake_timeout,
            has_access_log,
            metrics,
            routes,
            names,
            networks,
        }
    }

    pub(crate) fn route(
        &self,
        server_name: Option<&str>,
    ) -> Option<&Result<Arc<Route>, UnavailableRoute>> {
        self.names.find(server_name).map(|at| &self.routes[at])
    }

    /// False if no route would admit it, so that its hello need not be read.
    pub(crate) fn may_admit(&self, address: IpAddr) -> bool {
        (self.networks.as_ref()).is_none_or(|networks| networks.contains(address))
    }

    /// Whether a stream that is not TLS has somewhere to go.
    pub(crate) fn relays_any_tcp(&self) -> bool {
        matches!(self.route(None), Some(Ok(route)) if route.mode_config.relays_any_tcp())
    }

    /// If the hello cannot change the route, it is not waited for, so a target may speak first.
    pub(crate) fn needs_hello(&self) -> bool {
        !(self.relays_any_tcp() && self.names.has_only_default())
    }

    /// One for each group of each route.
    pub(crate) fn hops(&self) -> Vec<Hop> {
        let hop = |transport, handshakes: &HandshakeCounter| Hop {
            listener: Some(self.spec.name.clone()),
            proxy_protocol: !self.spec.trusted_proxies.is_empty(),
            open_connections: self.metrics.open.get().try_into().ok(),
            ..Hop::new(
                Direction::Inbound,
                &self.spec.address,
                transport,
                handshakes,
            )
        };
        let mut hops = Vec::new();
        for route in &self.routes {
            match route {
                Ok(route) => hops.extend(route.split.groups.iter().map(|(group, weight)| Hop {
                    group: Some(group.name.clone()),
                    weight: (route.split.groups.len() > 1).then_some(*weight),
                    mode: Some(route.mode_config.mode().name().into()),
                    server_names: route.server_names.clone(),
                    policy: route.mode_config.tls().map(hops::Policy::of_server),
                    access: Some(route.settings.access.args().clone()),
                    ..hop(self.transport(route), &route.handshakes)
                })),
                Err(route) => hops.push(Hop {
                    mode: Some(route.mode.name().into()),
                    server_names: route.server_names.clone(),
                    error: Some(route.fault.clone()),
                    ..hop(Transport::Tls, &HandshakeCounter::new(Direction::Inbound))
                }),
            }
        }
        hops
    }

    fn transport(&self, route: &Route) -> Transport {
        match route.mode_config.tls() {
            Some(_) => Transport::Tls,
            None if route.mode_config.relays_any_tcp() => Transport::plain_to(&self.spec.address),
            None => Transport::Passthrough,
        }
    }
}

impl Route {
    pub(crate) fn groups(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.split.groups.iter().map(|(group, _)| group)
    }
}
