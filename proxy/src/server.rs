//! Fits the proxy into the shared life cycle: load, start, reload and report.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use arc_swap::ArcSwap;
use futures_util::future::join_all;
use service::hops::Hop;
use service::{Client, ListenerSpec, Loader, Server, memory};

use crate::config::Config;
use crate::config::args::Args;
use crate::group::{Group, WarmPools};
use crate::listener::Listener;
use crate::metrics;
use crate::routing::Routing;
use crate::serve::{Worker, serve};

#[derive(Default)]
pub struct Proxy {
    routing: Arc<Routing>,
    groups: ArcSwap<BTreeMap<String, Arc<Group>>>,
    /// Groups that a reload took out. Each lasts until its targets have drained.
    removed_groups: Mutex<Vec<Weak<Group>>>,
}

impl Server for Proxy {
    const ROLE: &'static str = "proxy";
    const TABLES: &'static [&'static str] = &["listener", "group"];
    const DESCRIPTORS_PER_CLIENT: u64 = 2;

    type Args = Args;
    type Config = Config;
    type Worker = Worker;

    fn load(args: Args, loader: &mut Loader, running: Option<&Self>) -> Result<Config> {
        let routes = running.map(|proxy| proxy.routing.route_settings());
        Config::load(&args, loader, &routes.unwrap_or_default())
    }

    fn listeners(config: &Config) -> Vec<ListenerSpec> {
        config.listeners.iter().map(|it| it.spec.clone()).collect()
    }

    async fn start(config: Config) -> Self {
        metrics::start();
        let proxy = Self::default();
        proxy.reload(config).await;
        proxy.apply_drained();
        proxy
    }

    async fn reload(&self, config: Config) {
        memory::set_limit(config.buffer_size);
        let old_groups = self.groups.load_full();
        let resolved = config.groups.into_iter().map(Arc::new).map(async |config| {
            let known = old_groups.get(&config.name).cloned();
            let group = known.unwrap_or_else(|| Group::start(config.clone()));
            group.resolve_new_names(&config).await;
            (group, config)
        });
        let mut groups = BTreeMap::new();
        for (group, config) in join_all(resolved).await {
            group.configure(config);
            groups.insert(group.name.clone(), group);
        }
        let old_listeners = self.routing.listeners();
        let listeners = config.listeners.into_iter().map(|listener| {
            let previous = old_listeners
                .iter()
                .find(|old| old.spec.name == listener.spec.name);
            Listener::new(listener, &groups, previous.map(Arc::as_ref)).into()
        });
        self.routing.replace(listeners.collect());
        let removed = old_groups
            .values()
            .filter(|old| !groups.contains_key(&old.name));
        for group in removed {
            group.remove();
            self.removed_groups().push(Arc::downgrade(group));
        }
        self.removed_groups().retain(|it| it.strong_count() > 0);
        self.groups.store(groups.into());
    }

    fn worker(self: Arc<Self>) -> Worker {
        Worker {
            routing: self.routing.clone(),
            warm_pools: WarmPools::default(),
        }
    }

    fn serve(worker: &Worker, client: &mut Client) -> impl Future<Output = ()> {
        serve(worker, client)
    }

    /// Targets do not count: if they did, an outage behind the proxies would take all of them out.
    fn is_ready(&self) -> bool {
        true
    }

    fn apply_drained(&self) {
        let groups = self.groups.load();
        groups
            .values()
            .for_each(|it| it.publish_drained_addresses());
        groups.values().for_each(Group::update_members);
    }

    fn hops(&self) -> Vec<Hop> {
        let listeners = self.routing.listeners();
        let groups = self.groups.load();
        let inbound = listeners.iter().flat_map(|listener| listener.hops());
        let removed = Vec::from_iter(self.removed_groups().iter().flat_map(Weak::upgrade));
        let outbound = groups
            .values()
            .chain(&removed)
            .flat_map(|group| group.hops());
        inbound.chain(outbound).collect()
    }
}

impl Proxy {
    fn removed_groups(&self) -> MutexGuard<'_, Vec<Weak<Group>>> {
        (self.removed_groups.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}
