//! Fits the proxy into the shared life cycle: load, start, reload and report.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use certs::TrustStore;
use futures_util::future::join_all;
use service::hops::Hop;
use service::{Client, Endpoint, Loader, Server};

use crate::Args;
use crate::config::{Config, RunningRoutes};
use crate::group::Group;
use crate::listener::{Listener, Route};
use crate::warm::Warm;

#[derive(Default)]
pub struct Proxy {
    listeners: ArcSwap<Vec<Arc<Listener>>>,
    groups: ArcSwap<HashMap<String, Arc<Group>>>,
    /// For each group, one route that leads to it.
    route_to_group: ArcSwap<HashMap<String, Arc<Route>>>,
}

pub struct Worker {
    proxy: Arc<Proxy>,
    pub(crate) warm: Warm,
}

impl Server for Proxy {
    const ROLE: &'static str = "proxy";
    const TABLES: &'static [&'static str] = &["listener", "group"];
    const DESCRIPTORS_PER_CLIENT: u64 = 2;

    type Args = Args;
    type Config = Config;
    type Worker = Worker;

    fn load(args: Args, loader: &mut Loader, running: Option<&Self>) -> Result<Config> {
        Config::load(
            &args,
            loader,
            &running.map(Self::routes).unwrap_or_default(),
        )
    }

    fn endpoints(config: &Config) -> Vec<Endpoint> {
        config
            .listeners
            .iter()
            .map(|listener| listener.endpoint.clone())
            .collect()
    }

    async fn start(config: Config) -> Result<Self> {
        let proxy = Self::default();
        proxy.reload(config).await?;
        Ok(proxy)
    }

    async fn reload(&self, config: Config) -> Result<()> {
        let (old_groups, old_listeners) = (self.groups.load_full(), self.listeners.load_full());
        let prepared = config.groups.into_iter().map(Arc::new).map(async |config| {
            let known = old_groups.get(&config.name).cloned();
            let group = known.unwrap_or_else(|| Group::new(config.clone()));
            group.prepare(&config).await;
            (group, config)
        });
        let mut groups = HashMap::new();
        for (group, config) in join_all(prepared).await {
            group.configure(config);
            groups.insert(group.name.clone(), group);
        }
        let listeners = config.listeners.into_iter().map(|listener| {
            let previous = old_listeners
                .iter()
                .find(|old| old.endpoint == listener.endpoint);
            Arc::new(Listener::new(
                listener,
                &groups,
                config.access_log,
                previous.map(Arc::as_ref),
            ))
        });
        let listeners: Vec<_> = listeners.collect();
        let routes = listeners.iter().flat_map(|it| it.routes.iter().flatten());
        let by_group = routes
            .rev()
            .map(|route| (route.group.name.clone(), route.clone()));
        self.route_to_group.store(Arc::new(by_group.collect()));
        self.listeners.store(listeners.into());
        old_groups
            .values()
            .filter(|old| !groups.contains_key(&old.name))
            .for_each(Group::retire);
        self.groups.store(Arc::new(groups));
        Ok(())
    }

    fn worker(self: Arc<Self>) -> Worker {
        Worker {
            proxy: self,
            warm: Warm::default(),
        }
    }

    fn serve(worker: Rc<Worker>, client: Client) -> impl Future<Output = ()> {
        crate::connection::serve(worker, client)
    }

    /// Targets do not count: if they did, an outage behind the proxies would take all of them out.
    fn is_ready(&self) -> bool {
        true
    }

    fn hops(&self) -> Vec<Hop> {
        let (listeners, groups) = (self.listeners.load(), self.groups.load());
        let inbound = listeners.iter().flat_map(|listener| listener.hops());
        let mut groups: Vec<_> = groups.values().collect();
        groups.sort_by_key(|group| &group.name);
        inbound
            .chain(groups.iter().flat_map(|group| group.hops()))
            .collect()
    }
}

impl Proxy {
    fn routes(&self) -> RunningRoutes {
        let mut running = RunningRoutes::new();
        for listener in self.listeners.load().iter() {
            for route in listener.routes.iter().flatten() {
                let names = route.server_names.iter().cloned().map(Some);
                for name in names.chain(route.server_names.is_empty().then_some(None)) {
                    running.insert(
                        (listener.endpoint.name.clone(), name),
                        route.settings.clone(),
                    );
                }
            }
        }
        running
    }
}

impl Worker {
    /// What a client would now be verified with, on its way to the group that `route` took it to.
    pub(crate) fn client_trust(
        &self,
        endpoint: &Endpoint,
        server_name: Option<&str>,
        route: &Route,
    ) -> Option<Arc<TrustStore>> {
        let listener = self.listener(endpoint);
        let by_name = listener
            .as_ref()
            .and_then(|it| it.route(server_name)?.as_ref().ok());
        let by_group = self.proxy.route_to_group.load();
        let current = match by_name {
            Some(same) if same.group.name == route.group.name => same,
            _ => by_group.get(&route.group.name).or(by_name)?,
        };
        current.handling.tls()?.clients().cloned()
    }

    /// The listener on that socket, as it is configured now.
    pub(crate) fn listener(&self, endpoint: &Endpoint) -> Option<Arc<Listener>> {
        self.proxy
            .listeners
            .load()
            .iter()
            .find(|listener| listener.endpoint.is_same_socket(endpoint))
            .cloned()
    }
}
