//! Turns flags and the file's tables into validated settings. No other file is read here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use certs::Version;
use ipnet::IpNet;
use service::{ListenerId, Loader, Table};
use tracing::warn;
use transport::ServerTlsSettings;

use super::args::{GroupArgs, ListenerArgs, Mode, TableArgs};
use super::group::GroupSettings;
use super::names::ServerNames;
use super::route::{ModeConfig, RouteSettings, by_group, group_use};

/// The name of the listener, and of the target group, that flags describe.
const DEFAULT: &str = "default";
/// What a route cannot change, since it applies before the route is known.
const LISTENER_ONLY: [&str; 4] = [
    "name",
    "listen",
    "accept-proxy-protocol",
    "handshake-timeout",
];

pub(super) struct Settings {
    pub(super) listeners: Vec<ListenerSettings>,
    pub(super) groups: BTreeMap<String, Arc<GroupSettings>>,
}

pub(super) struct ListenerSettings {
    pub(super) id: ListenerId,
    pub(super) trusted_proxies: Vec<IpNet>,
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
            .map(|address| address.to_string())
            .unwrap_or_default();
        let id = args
            .listen
            .id(name.or(own.name.as_deref()).unwrap_or(&address))?;

        let mut routes = Vec::new();
        let groups_before = self.groups.len();
        for route in table.list("route")? {
            routes.push(
                self.named_route(&route, table, &id.name)
                    .map_err(|e| within(route.location(), e))?,
            );
        }
        if routes.is_empty() || own.group.is_some() || !args.targets.target.is_empty() {
            routes.push(self.route(&[table], &id.name, Vec::new())?);
        }
        if let Some(key) = table.first_key_of::<GroupArgs>()
            && self.groups.len() == groups_before
        {
            bail!("{key} has no effect, since each route names a group; set it under [group.NAME]");
        }
        Ok(ListenerSettings {
            names: ServerNames::new(routes.iter().map(|(names, _)| names.as_slice()))?,
            id,
            trusted_proxies: args.listen.accept_proxy_protocol,
            handshake_timeout: args.listen.handshake_timeout,
            routes,
        })
    }

    fn named_route(
        &mut self,
        table: &Table,
        listener: &Table,
        name: &str,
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
        self.route(&[table, listener], name, names)
    }

    fn route(
        &mut self,
        tables: &[&Table],
        listener: &str,
        server_names: Vec<String>,
    ) -> Result<(Vec<String>, Arc<RouteSettings>)> {
        let args: ListenerArgs = self.loader.parse(tables)?;
        let owner = format!(
            "{listener}/{}",
            server_names.first().map_or("", String::as_str)
        );
        let mode_config = mode_config(&args, &owner)?;
        // A route cannot help inheriting the certificate that its listener's other routes use.
        let is_own = tables.len() == 1 || tables[0].has("cert");
        if args.mode == Mode::Passthrough && args.listen.cert.is_some() && is_own {
            warn!("passthrough on {listener:?} shows clients the target's certificate, not --cert");
        }

        // The innermost table that says where connections go decides.
        let decides = tables
            .iter()
            .find(|table| table.has("group") || table.has("target"));
        let named = decides
            .map(|table| self.loader.parse_table::<TableArgs>(table))
            .transpose()?;
        let group = match (decides, named.and_then(|own| own.group)) {
            (Some(table), Some(name)) => {
                if let Some(key) = tables[0]
                    .first_key_of::<GroupArgs>()
                    .or(table.has("target").then_some("target"))
                {
                    bail!("{key} has no effect beside group; set it under [group.{name}]");
                }
                name
            }
            _ => {
                let name = server_names
                    .first()
                    .map_or(listener.to_owned(), |first| format!("{listener}/{first}"));
                ensure!(
                    !self.groups.contains_key(&name),
                    "{name:?} is used twice; each listener needs an address and a name of its own, \
                     each route its own server-name, and no group may share their names"
                );
                let group = GroupSettings {
                    name: name.clone(),
                    args: args.targets,
                };
                self.groups.insert(name.clone(), group.into());
                name
            }
        };
        let group = self.groups.get(&group).with_context(|| {
            let known: Vec<_> = self.groups.keys().collect();
            format!("there is no [group.{group}]; the groups are {known:?}")
        })?;
        let route = RouteSettings {
            location: tables[0].location().to_owned(),
            mode_config,
            idle_timeout: args.idle_timeout,
            group: group.clone(),
            allow_plaintext: args.listen.allow_plaintext,
            allow_weaker_access: (self.loader.parse_table::<TableArgs>(tables[0])?)
                .allow_weaker_access,
        };
        Ok((server_names, route.into()))
    }
}

fn mode_config(args: &ListenerArgs, owner: &str) -> Result<ModeConfig<ServerTlsSettings>> {
    let listen = &args.listen;
    let mode = args.mode.name();
    ensure!(
        args.alpn.is_empty() || args.mode == Mode::Offload,
        "--alpn is for offload; in {mode} the target chooses the protocol, so remove it"
    );
    if args.mode == Mode::Passthrough {
        // A rule that is silently not enforced is worse than an error.
        let rules = [
            ("--client-ca", !listen.client_ca.is_empty()),
            ("--client-crl", !listen.client_crl.is_empty()),
            ("--min-tls", listen.min_tls != Version::default()),
            ("--key-exchange", !listen.key_exchange.is_empty()),
        ];
        if let Some((flag, _)) = rules.iter().find(|(_, is_set)| *is_set) {
            bail!(
                "passthrough does not end TLS, so it cannot enforce {flag}; set that on the target, or use --mode reencrypt"
            );
        }
        return Ok(ModeConfig::Passthrough {
            allows_plaintext: listen.allow_plaintext,
        });
    }
    ensure!(
        args.mode != Mode::Offload || listen.allow_plaintext,
        "offload sends plaintext to the targets; use --mode reencrypt, or add --allow-plaintext"
    );
    let tls = listen.tls(owner)?.with_context(|| {
        format!("{mode} needs --cert and --key; `everyhop certs init DIR` makes a pair")
    })?;
    Ok(match args.mode {
        Mode::Offload => ModeConfig::Offload {
            tls,
            alpn: args.alpn.iter().map(|p| p.clone().into()).collect(),
        },
        _ => ModeConfig::Reencrypt { tls },
    })
}

/// Says where in the file an error is, unless it says so already or there is no file.
pub(super) fn within(location: &str, error: anyhow::Error) -> anyhow::Error {
    match error.to_string().contains(location) {
        true => error,
        false => error.context(location.to_owned()),
    }
}
