//! Loads the files that the settings name.
//!
//! A fault in one route's files harms that route alone. On a reload it falls back to the settings
//! that it had, and a route that had none refuses its clients.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use service::{ListenerSpec, Loader};
use transport::ServerTls;

use super::args::Args;
use super::group::{GroupConfig, GroupSettings};
use super::names::ServerNames;
use super::route::{ModeConfig, RouteConfig, RouteSettings, by_group, group_use};
use super::settings::{self, ListenerSettings, Settings};
use super::{access, coalescing, fallback};

pub struct Config {
    pub(crate) listeners: Vec<ListenerConfig>,
    pub(crate) groups: Vec<GroupConfig>,
    pub(crate) buffer_size: usize,
}

pub(crate) struct ListenerConfig {
    pub(crate) spec: ListenerSpec,
    pub(crate) handshake_timeout: Duration,
    pub(crate) has_access_log: bool,
    pub(crate) routes: Vec<RouteConfig>,
    /// Finds the index of a route.
    pub(crate) names: ServerNames,
}

/// The settings in force for each route that serves, by its listener's name and a server name.
pub(crate) type RunningRoutes = HashMap<(String, Option<String>), Arc<RouteSettings>>;

impl Config {
    pub(crate) fn load(args: &Args, loader: &mut Loader, running: &RunningRoutes) -> Result<Self> {
        let settings = Settings::parse(loader)?;
        let mut replaced = Vec::new();
        let listeners = settings.listeners.into_iter();
        let listeners: Vec<_> = listeners
            .map(|listener| load_listener(listener, args, loader, running, &mut replaced))
            .collect();
        let routes: Vec<_> = listeners.iter().flat_map(|it| &it.routes).collect();
        // A route that had settings and now refuses its clients does so by its new rules.
        if replaced.is_empty()
            && routes.iter().all(|route| route.mode_config.is_err())
            && let Some(Err(fault)) = routes.first().map(|route| &route.mode_config)
        {
            bail!("{fault}");
        }
        let rules = routes.iter().copied().map(access::with_trust);
        let rules = rules.chain(replaced.iter().map(|written| (&**written, None)));
        access::refuse_bypasses(&Vec::from_iter(rules))?;
        for listener in &listeners {
            coalescing::check(&listener.routes, &listener.names)?;
        }
        let groups = load_groups(&routes, &settings.groups, args, loader)?;
        Ok(Self {
            listeners,
            groups,
            buffer_size: args.buffer_size,
        })
    }
}

/// `replaced` gets the written settings of each running route that cannot take them.
fn load_listener(
    listener: ListenerSettings,
    args: &Args,
    loader: &mut Loader,
    running: &RunningRoutes,
    replaced: &mut Vec<Arc<RouteSettings>>,
) -> ListenerConfig {
    let name = &listener.spec.name;
    let load = |(server_names, mut settings): (Vec<String>, Arc<RouteSettings>)| {
        let mut mode_config = load_route(&settings, name, loader);
        if let Err(fault) = &mode_config {
            loader.certs.faults.insert(fault.clone());
            let mut names = server_names.iter().cloned().map(Some);
            let previous = match server_names.is_empty() {
                true => running.get(&(name.clone(), None)),
                false => names.find_map(|found| running.get(&(name.clone(), found))),
            };
            if let Some(previous) = previous {
                replaced.push(settings.clone());
                if let Some(fallback) = fallback::settings(previous, &settings, loader) {
                    mode_config = load_route(&fallback, name, loader);
                    settings = fallback.into();
                }
            }
        }
        RouteConfig {
            server_names,
            settings,
            mode_config,
        }
    };
    ListenerConfig {
        routes: listener.routes.into_iter().map(load).collect(),
        spec: listener.spec,
        handshake_timeout: listener.handshake_timeout,
        has_access_log: args.access_log,
        names: listener.names,
    }
}

/// Loads every file that the route needs, its group's too.
fn load_route(
    route: &RouteSettings,
    listener: &str,
    loader: &mut Loader,
) -> Result<ModeConfig<ServerTls>, String> {
    let mut load = || {
        let mode_config = route.mode_config.load(listener, loader)?;
        for (group, _) in &route.groups {
            group.load_tls(&group_use(&[route]), loader)?;
        }
        anyhow::Ok(mode_config)
    };
    load().map_err(|fault| format!("{:#}", settings::within(&route.location, fault)))
}

/// Loads each group that a serving route leads to.
fn load_groups(
    routes: &[&RouteConfig],
    written: &BTreeMap<String, Arc<GroupSettings>>,
    args: &Args,
    loader: &mut Loader,
) -> Result<Vec<GroupConfig>> {
    let serving = routes.iter().filter(|route| route.mode_config.is_ok());
    let used = by_group(serving.map(|route| &*route.settings));
    let load = |(name, routes): (&str, Vec<&RouteSettings>)| {
        let usage = group_use(&routes);
        let mut load =
            |group: &GroupSettings| group.load(&usage, args.process.drain_timeout, loader);
        // A route that has kept its settings has the group's as they were.
        let is_written =
            |group: &&Arc<_>| written.get(name).is_some_and(|it| Arc::ptr_eq(it, group));
        let all = routes.iter().flat_map(|route| &route.groups);
        let versions: Vec<_> = (all.map(|(group, _)| group).filter(|it| it.name == name)).collect();
        let groups = || versions.iter().copied();
        let current = groups().find(is_written).unwrap_or(versions[0]);
        load(current).or_else(|fault| match groups().find(|group| !is_written(group)) {
            Some(previous) => load(previous),
            None => Err(fault),
        })
    };
    used.into_iter().map(load).collect()
}
