//! Turns flags and the file's tables into validated settings. No other file is read here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use service::access::Access;
use service::{ListenerSpec, Loader, Table};
use tracing::warn;

use super::args::{GroupArgs, ListenerArgs, Mode, TableArgs};
use super::group::GroupSettings;
use super::mode::mode_config;
use super::names::ServerNames;
use super::route::{RouteSettings, by_group, group_use};
use super::target::parse_weight;

/// The name of the listener, and of the target group, that flags describe.
const DEFAULT: &str = "default";
/// What a route cannot change, since it applies before the route is known.
const LISTENER_ONLY: [&str; 6] = [
    "name",
    "listen",
    "socket-mode",
    "receive-buffer",
    "accept-proxy-protocol",
    "handshake-timeout",
];
const MAX_GROUPS_OF_ROUTE: usize = 64;

pub(super) struct Settings {
    pub(super) listeners: Vec<ListenerSettings>,
    pub(super) groups: BTreeMap<String, Arc<GroupSettings>>,
}

pub(super) struct ListenerSettings {
    pub(super) spec: ListenerSpec,
    pub(super) handshake_timeout: Duration,
    /// Each with its server names, of which the default route has none.
    pub(super) routes: Vec<(Vec<String>, Arc<RouteSettings>)>,
    pub(super) names: ServerNames,
}

struct Parser<'a> {
    loader: &'a Loader<'a>,
    groups: BTreeMap<String, Arc<GroupSettings>>,
}

#[derive(clap::Args)]
struct TableKeys {
    #[command(flatten)]
    flags: ListenerArgs,
    #[command(flatten)]
    own: TableArgs,
}

impl Settings {
    pub(super) fn parse(loader: &Loader) -> Result<Self> {
        let tables = loader.file().list("listener")?;
        let outside: ListenerArgs = loader.parse(&[])?;
        let mut groups = BTreeMap::new();
        for (name, table) in loader.file().named("group")? {
            table.check_keys::<GroupArgs>(&[])?;
            let args = loader.parse(&[&table])?;
            groups.insert(name.clone(), Arc::new(GroupSettings { name, args }));
        }
        ensure!(
            tables.is_empty()
                || (outside.listen.listen.is_none() && outside.targets.target.is_empty()),
            "the file has [[listener]] tables, so listen and target belong in its tables, \
             and not in flags, the environment or its top level"
        );

        let mut parser = Parser { loader, groups };
        let mut listeners = Vec::new();
        if tables.is_empty() {
            listeners.push(parser.listener(&Table::default(), Some(DEFAULT))?);
        }
        for table in &tables {
            let listener = parser.listener(table, None);
            listeners.push(listener.map_err(|error| within(table.location(), error))?);
        }

        let routes = listeners.iter().flat_map(|listener| &listener.routes);
        let used = by_group(routes.map(|(_, route)| &**route));
        for (name, group) in &parser.groups {
            let Some(routes) = used.get(name.as_str()) else {
                warn!("no route leads to the group {name:?}");
                continue;
            };
            let validated = group.validate(&group_use(routes));
            match tables.is_empty() {
                true => validated?,
                false => validated.with_context(|| format!("group {name:?}"))?,
            }
        }
        Ok(Self {
            listeners,
            groups: parser.groups,
        })
    }
}

impl Parser<'_> {
    fn listener(&mut self, table: &Table, name: Option<&str>) -> Result<ListenerSettings> {
        table.check_keys::<TableKeys>(&["route"])?;
        let args: ListenerArgs = self.loader.parse(&[table])?;
        let own: TableArgs = self.loader.parse_table(table)?;
        ensure!(
            own.server_name.is_empty(),
            "server-name belongs in a [[listener.route]] table"
        );
        let address = args
            .listen
            .listen
            .as_ref()
            .map(|address| address.to_string())
            .unwrap_or_default();
        let spec = args
            .listen
            .spec(name.or(own.name.as_deref()).unwrap_or(&address))?;

        let mut routes = Vec::new();
        let groups_before = self.groups.len();
        for route in table.list("route")? {
            routes.push(
                self.named_route(&route, table, &spec)
                    .map_err(|e| within(route.location(), e))?,
            );
        }
        if routes.is_empty() || !own.group.is_empty() || !args.targets.target.is_empty() {
            routes.push(self.route(&[table], &spec, Vec::new())?);
        }
        let originates = |route: &RouteSettings| route.mode_config.mode() == Mode::Originate;
        ensure!(
            !table.has("route") || !routes.iter().any(|(_, route)| originates(route)),
            "the clients of originate send no server name to route by; \
             give each target a listener of its own, with no [[listener.route]]"
        );
        if let Some(key) = table.first_key_of::<GroupArgs>()
            && self.groups.len() == groups_before
        {
            bail!("{key} has no effect, since each route names a group; set it under [group.NAME]");
        }
        Ok(ListenerSettings {
            names: ServerNames::new(routes.iter().map(|(names, _)| names.as_slice()))?,
            spec,
            handshake_timeout: args.listen.handshake_timeout,
            routes,
        })
    }

    fn named_route(
        &mut self,
        table: &Table,
        listener: &Table,
        spec: &ListenerSpec,
    ) -> Result<(Vec<String>, Arc<RouteSettings>)> {
        table.check_keys::<TableKeys>(&[])?;
        if let Some(key) = LISTENER_ONLY.iter().find(|key| table.has(key)) {
            bail!("{key} belongs to the listener; move it above the first [[listener.route]]");
        }
        let names = self.loader.parse_table::<TableArgs>(table)?.server_name;
        ensure!(
            !names.is_empty(),
            "server-name is missing; the listener's own target or group is the default"
        );
        self.route(&[table, listener], spec, names)
    }

    fn route(
        &mut self,
        tables: &[&Table],
        spec: &ListenerSpec,
        server_names: Vec<String>,
    ) -> Result<(Vec<String>, Arc<RouteSettings>)> {
        let args: ListenerArgs = self.loader.parse(tables)?;
        let listener = &spec.name;
        let owner = format!(
            "{listener}/{}",
            server_names.first().map_or("", String::as_str)
        );
        let mode_config = mode_config(&args, spec, &owner)?;
        // A route cannot help inheriting the certificate that its listener's other routes use.
        let is_own = tables.len() == 1 || tables[0].has("cert");
        match args.mode {
            _ if args.listen.cert.is_empty() || !is_own => {}
            Mode::Passthrough => warn!(
                "passthrough on {listener:?} shows clients the target's certificate, not --cert"
            ),
            Mode::Originate => warn!(
                "originate on {listener:?} does not use --cert; --target-cert is what it presents"
            ),
            Mode::Reencrypt | Mode::Offload => {}
        }
        // Routes that inherit their limits share one count for each client.
        let limits = ["max-connections-per-client", "max-rate-per-client"];
        let has_own_limit = tables.len() > 1 && limits.iter().any(|key| tables[0].has(key));
        let scope = if has_own_limit { &owner } else { listener };
        let verifies_clients = mode_config.tls().is_some_and(|tls| tls.clients.is_some());
        let own_group = (server_names.first()).map_or(listener, |_| &owner);
        let own: TableArgs = self.loader.parse_table(tables[0])?;
        let route = RouteSettings {
            location: tables[0].location().to_owned(),
            access: Access::new(&args.access, spec, verifies_clients, scope)?,
            groups: self.groups_of(tables, own_group, args.targets)?,
            mode_config,
            idle_timeout: args.idle_timeout,
            allow_plaintext: args.listen.allow_plaintext,
            allow_weaker_access: own.allow_weaker_access,
            is_fallback: false,
        };
        if args.mode == Mode::Offload
            && !route.allow_plaintext
            && let Some(remote) = route.targets().find(|target| !target.is_local())
        {
            bail!(
                "offload would send plaintext to {remote}, which is neither loopback nor a Unix \
                 socket; run the proxy on that host, use --mode reencrypt, or add --allow-plaintext"
            );
        }
        Ok((server_names, route.into()))
    }

    /// The groups that a route names, or else a new one, called `own_name`, of its own targets.
    fn groups_of(
        &mut self,
        tables: &[&Table],
        own_name: &str,
        args: GroupArgs,
    ) -> Result<Vec<(Arc<GroupSettings>, u32)>> {
        // The innermost table that says where connections go decides.
        let decides = (tables.iter()).find(|table| table.has("group") || table.has("target"));
        let Some(table) = decides.filter(|table| table.has("group")) else {
            let name = own_name.to_owned();
            ensure!(
                !self.groups.contains_key(&name),
                "{name:?} is used twice; each listener needs an address and a name of its own, \
                 each route its own server-name, and no group may share their names"
            );
            let group = Arc::new(GroupSettings { name, args });
            self.groups.insert(group.name.clone(), group.clone());
            return Ok(vec![(group, 1)]);
        };
        let written = self.loader.parse_table::<TableArgs>(table)?.group;
        let groups = (written.iter().map(|it| self.named_group(it))).collect::<Result<Vec<_>>>()?;
        ensure!(
            groups.len() <= MAX_GROUPS_OF_ROUTE && groups.iter().any(|(_, weight)| *weight > 0),
            "group needs a name, or up to {MAX_GROUPS_OF_ROUTE} with weights that are not all 0, \
             such as {{ stable = 90, canary = 10 }}"
        );
        let stray = tables[0].first_key_of::<GroupArgs>();
        if let Some(key) = stray.or(table.has("target").then_some("target")) {
            let name = &groups[0].0.name;
            bail!("{key} has no effect beside group; set it under [group.{name}]");
        }
        Ok(groups)
    }

    /// `written` is `NAME` or `NAME=WEIGHT`.
    fn named_group(&self, written: &str) -> Result<(Arc<GroupSettings>, u32)> {
        let pair = (written.rsplit_once('=')).filter(|_| !self.groups.contains_key(written));
        let (name, weight) = pair.unwrap_or((written, "1"));
        let group = self.groups.get(name).with_context(|| {
            let known: Vec<_> = self.groups.keys().collect();
            format!("there is no [group.{name}]; the groups are {known:?}")
        })?;
        let weight = parse_weight(weight).with_context(|| {
            format!(
                "the weight of the group {name:?} is a whole number from 0 to 1000, not {weight}"
            )
        })?;
        Ok((group.clone(), weight))
    }
}

/// Says where in the file an error is, unless it says so already or there is no file.
pub(super) fn within(location: &str, error: anyhow::Error) -> anyhow::Error {
    match error.to_string().contains(location) {
        true => error,
        false => error.context(location.to_owned()),
    }
}
