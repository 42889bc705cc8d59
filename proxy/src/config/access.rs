//! Finds routes whose rules for clients another route lets a client go around.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use certs::TrustStore;

use super::args::TargetSpec;
use super::route::RouteSettings;

const LOOKUP_THREADS: usize = 16;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// A route, and the trust that it requires of clients, if that has been loaded.
pub(super) type Route<'a> = (&'a RouteSettings, Option<&'a Arc<TrustStore>>);

/// A client chooses its listener and its server name, so it meets the weakest route to a target.
pub(super) fn refuse_bypasses(routes: &[Route]) -> Result<()> {
    let addresses = resolve(contested_hosts(routes));
    let mut by_target: HashMap<(String, u16), Vec<Route>> = HashMap::new();
    let mut seen = HashSet::new();
    for route @ (settings, _) in routes.iter().copied() {
        let rules = (settings.client_files(), settings.allow_weaker_access);
        let aliases = settings.group.args.target.iter().flat_map(|target| {
            let resolved = addresses.get(&host(target)).into_iter().flatten();
            let hosts = resolved.map(IpAddr::to_string).chain([host(target)]);
            hosts.map(move |host| (target, (host, target.port)))
        });
        for (target, alias) in aliases.filter(|(_, alias)| seen.insert((alias.clone(), rules))) {
            let others = by_target.entry(alias).or_default();
            let pairs = others
                .iter()
                .flat_map(|other| [(route, *other), (*other, route)]);
            for (weak, strict) in pairs {
                if let Some(how) = weakness(weak, strict) {
                    bail!(
                        "the target {target} requires a client certificate through {}, but {} \
                         leads to it too, {how}; give both the same client-ca and client-crl, or \
                         separate targets, or set allow-weaker-access = true on the second if \
                         that is meant",
                        strict.0.location,
                        weak.0.location
                    );
                }
            }
            others.push(route);
        }
    }
    Ok(())
}

/// How `route` admits clients that `other` refuses, unless its settings say that this is meant.
fn weakness((route, trust): Route, (other, other_trust): Route) -> Option<&'static str> {
    if route.allow_weaker_access || other.client_files().is_none() {
        return None;
    } else if route.client_files().is_none() {
        return Some("with no client-ca");
    }
    let is_as_strict = trust?.current().is_as_strict_as(&other_trust?.current());
    (!is_as_strict).then_some("with other CAs, or without the same CRLs")
}

fn host(target: &TargetSpec) -> String {
    target.host.to_str().trim_end_matches('.').to_owned()
}

/// The hosts whose port is reached under more than one set of rules. Two may be the same server.
fn contested_hosts(routes: &[Route]) -> HashSet<String> {
    let targets = routes.iter().flat_map(|(route, _)| {
        let targets = route.group.args.target.iter();
        targets.map(|target| (target, route.client_files()))
    });
    let mut rules_by_port: HashMap<u16, HashSet<_>> = HashMap::new();
    for (target, rules) in targets.clone() {
        rules_by_port.entry(target.port).or_default().insert(rules);
    }
    let contested = targets.filter(|(target, _)| rules_by_port[&target.port].len() > 1);
    contested.map(|(target, _)| host(target)).collect()
}

/// Leaves out the hosts that do not resolve in time, since a slow DNS must not hold up a reload.
fn resolve(hosts: HashSet<String>) -> HashMap<String, Vec<IpAddr>> {
    let (sender, answers) = mpsc::channel();
    let threads = hosts.len().min(LOOKUP_THREADS);
    let queue = Arc::new(Mutex::new(hosts.into_iter()));
    for (queue, sender) in std::iter::repeat_n((queue, sender), threads) {
        std::thread::spawn(move || {
            let mut hosts = std::iter::from_fn(|| queue.lock().ok()?.next());
            hosts.try_for_each(|host| {
                let found = (host.as_str(), 0).to_socket_addrs().into_iter().flatten();
                let addresses = found.map(|address| dialled(address.ip())).collect();
                sender.send((host, addresses))
            })
        });
    }
    let deadline = Instant::now() + LOOKUP_TIMEOUT;
    let next = || answers.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    std::iter::from_fn(|| next().ok()).collect()
}

/// The kernel takes `0.0.0.0` and `::` to mean loopback.
fn dialled(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}
