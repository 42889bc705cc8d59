//! The listeners and routes that are in force.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use certs::TrustStore;
use service::access::Denial;
use service::{Client, ListenerSpec};

use crate::config::RunningRoutes;
use crate::group::Group;
use crate::listener::{Listener, Route};

#[derive(Default)]
pub(crate) struct Routing(ArcSwap<Snapshot>);

/// Where one connection was sent, as far as that was decided.
#[derive(Default)]
pub(crate) struct Routed {
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) route: Option<Arc<Route>>,
    pub(crate) group: Option<Arc<Group>>,
}

#[derive(Default)]
struct Snapshot {
    listeners: Vec<Arc<Listener>>,
    /// For each group, the routes that lead to it.
    routes_to_group: HashMap<String, Vec<Arc<Route>>>,
}

impl Routed {
    pub(crate) fn open_group(&self) -> &Group {
        self.group.as_ref().expect("an open connection has a group")
    }
}

impl Routing {
    pub(crate) fn replace(&self, listeners: Vec<Arc<Listener>>) {
        let routes = listeners.iter().flat_map(|it| it.routes.iter().flatten());
        let mut routes_to_group = HashMap::<_, Vec<_>>::new();
        for route in routes {
            for group in route.groups() {
                routes_to_group
                    .entry(group.name.clone())
                    .or_default()
                    .push(route.clone());
            }
        }
        self.0.store(Arc::new(Snapshot {
            routes_to_group,
            listeners,
        }));
    }

    pub(crate) fn listeners(&self) -> Vec<Arc<Listener>> {
        self.0.load().listeners.clone()
    }

    /// The listener on that socket, as it is configured now.
    pub(crate) fn listener(&self, spec: &ListenerSpec) -> Option<Arc<Listener>> {
        let listeners = &self.0.load().listeners;
        listeners
            .iter()
            .find(|it| it.spec.is_same_socket(spec))
            .cloned()
    }

    /// The route that a client which is already open would get now.
    pub(crate) fn route(
        &self,
        spec: &ListenerSpec,
        server_name: Option<&str>,
    ) -> Option<Arc<Route>> {
        self.listener(spec)?
            .route(server_name)?
            .as_ref()
            .ok()
            .cloned()
    }

    /// For a client whose own route is gone. Fails if each route to `group` refuses it.
    pub(crate) fn check_any_route_admits(
        &self,
        group: &str,
        client: &Client,
    ) -> Result<(), Denial> {
        let address = client.address.ip();
        let chain = client.stream.peer_chain();
        let snapshot = self.0.load();
        let routes = snapshot.routes_to_group.get(group).into_iter().flatten();
        let verdicts = routes.map(|route| route.settings.access.check_rules(address, chain));
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }

    /// The CAs and CRLs that now guard `group`, for a client whose route is now `by_name`.
    pub(crate) fn client_trust(
        &self,
        by_name: Option<&Arc<Route>>,
        group: &str,
    ) -> Option<Arc<TrustStore>> {
        let by_group = &self.0.load().routes_to_group;
        let current = match by_name {
            Some(same) if same.groups().any(|it| it.name == group) => same,
            _ => by_group.get(group).and_then(|it| it.first()).or(by_name)?,
        };
        current.mode_config.tls()?.clients().cloned()
    }

    pub(crate) fn route_settings(&self) -> RunningRoutes {
        let mut running = RunningRoutes::new();
        for listener in self.listeners() {
            for route in listener.routes.iter().flatten() {
                let names = route.server_names.iter().cloned().map(Some);
                for name in names.chain(route.server_names.is_empty().then_some(None)) {
                    running.insert((listener.spec.name.clone(), name), route.settings.clone());
                }
            }
        }
        running
    }
}
