//! A target group while it runs: who is in it, how healthy they are, and who is next.
//!
//! A group outlives reloads, so every connection sees its current targets.

mod balance;
mod check;
mod connect;
mod health;
mod resolve;
mod sessions;
mod target;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use arc_swap::ArcSwap;
use rustls::pki_types::ServerName;
use service::hops::{Direction, Hop, Transport};
use tokio::task::spawn_local;
use tracing::{info, warn};

use crate::config::GroupConfig;
use crate::config::args::Mode;
use crate::metrics::{EJECTIONS, FAIL_OPEN, TARGETS};
use balance::Candidate;
pub(crate) use connect::{Connected, Unserved};
use health::Health;
pub(crate) use target::{Connector, Dial, Lease, Link, Target};

const STATES: [&str; 4] = ["initial", "healthy", "unhealthy", "draining"];

pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) config: ArcSwap<GroupConfig>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    /// The last good answer for each name.
    resolved: HashMap<ServerName<'static>, Vec<IpAddr>>,
    choices: Vec<connect::Choice>,
    is_retired: bool,
}

struct Member {
    target: Arc<Target>,
    weight: u32,
    credit: f64,
    health: Health,
    /// Why the last check or connection failed, until a check passes.
    fault: Option<String>,
    removed: Option<Instant>,
}

impl Group {
    /// The group has no target until it is [configured](Self::configure).
    pub(crate) fn new(config: Arc<GroupConfig>) -> Arc<Self> {
        for counter in [&EJECTIONS, &FAIL_OPEN] {
            counter.with_label_values(&[&config.name]);
        }
        let group = Arc::new(Self {
            name: config.name.clone(),
            config: config.into(),
            state: Mutex::default(),
        });
        spawn_local(group.clone().keep_resolving());
        group
    }

    pub(crate) fn configure(self: &Arc<Self>, config: Arc<GroupConfig>) {
        self.config.store(config);
        self.reconcile();
    }

    /// Removes every target, for a group that is no longer configured.
    pub(crate) fn retire(self: &Arc<Self>) {
        self.state().is_retired = true;
        self.reconcile();
    }

    /// Makes the members match the configuration and the resolved names.
    fn reconcile(self: &Arc<Self>) {
        let (config, mut state, now) = (self.config.load(), self.state(), Instant::now());
        let mut wanted = Vec::new();
        for spec in config.args.target.iter().filter(|_| !state.is_retired) {
            let addresses = match &spec.host {
                ServerName::IpAddress(address) => &[IpAddr::from(*address)][..],
                name => state.resolved.get(name).map_or(&[][..], Vec::as_slice),
            };
            wanted.extend(
                addresses
                    .iter()
                    .map(|address| (spec, SocketAddr::new(*address, spec.port))),
            );
        }
        let is_presumed = state.members.is_empty();
        let mut has_removed = false;
        for member in &mut state.members {
            let target = &member.target;
            let found = wanted
                .iter()
                .position(|(spec, at)| (&spec.host, *at) == (&target.host, target.address));
            if let Some((spec, _)) = found.map(|at| wanted.remove(at)) {
                (member.weight, member.removed) = (spec.weight, None);
                target.is_drained.store(false, SeqCst);
            } else if member.removed.is_none() {
                (member.removed, has_removed) = (Some(now), true);
                info!(group = self.name, target = %target.address, "target removed, and draining");
            }
            target.is_removed.store(member.removed.is_some(), SeqCst);
            target.configure(config.tls.as_ref());
        }
        for (spec, address) in wanted {
            let target = Arc::new(Target::new(spec.host.clone(), address));
            target.configure(config.tls.as_ref());
            spawn_local(self.clone().watch(target.clone()));
            let health = Health::Initial { is_presumed };
            state.members.push(Member {
                target,
                weight: spec.weight,
                credit: 0.0,
                health,
                fault: None,
                removed: None,
            });
        }
        self.publish(&state);
        drop(state);
        if has_removed {
            service::change::announce();
        }
    }

    /// Picks a target that is not in `tried`: a healthy one, or failing that any that is not draining.
    fn pick(&self, config: &GroupConfig, client: IpAddr, tried: &[Arc<Target>]) -> Option<Lease> {
        let (mut state, now) = (self.state(), Instant::now());
        let is_left =
            |m: &Member| m.removed.is_none() && !tried.iter().any(|t| Arc::ptr_eq(t, &m.target));
        let has_healthy = state
            .members
            .iter()
            .any(|member| is_left(member) && member.health.is_usable());
        let usable = state
            .members
            .iter_mut()
            .filter(|m| is_left(m) && m.health.is_usable() == has_healthy);
        let (targets, mut candidates): (Vec<_>, Vec<_>) = usable
            .map(
                |Member {
                     target,
                     weight,
                     credit,
                     health,
                     ..
                 }| {
                    let weight = f64::from(*weight) * health.share(config.args.slow_start, now);
                    (
                        &*target,
                        Candidate {
                            address: target.address,
                            weight,
                            open: target.open.load(Relaxed),
                            credit,
                        },
                    )
                },
            )
            .unzip();
        let chosen = balance::choose(config.args.balance, &mut candidates, client)?;
        if !has_healthy {
            FAIL_OPEN.with_label_values(&[&self.name]).inc();
        }
        Some(Lease::new(targets[chosen]))
    }

    /// Moves a target's health on, and says so if the verdict changes.
    fn judge(
        &self,
        target: &Arc<Target>,
        fault: Option<String>,
        next: impl FnOnce(Health) -> Health,
    ) {
        let mut state = self.state();
        let Some(member) = state.member(target) else {
            return;
        };
        let before = member.health;
        (member.health, member.fault) = (next(before), fault);
        if member.health.name() == before.name() {
            return;
        }
        let (group, target) = (&self.name, target.address);
        match &member.fault {
            Some(fault) => {
                warn!(group, %target, error = format!("target {target} {fault}"), "target unhealthy")
            }
            None => info!(group, %target, "target healthy"),
        }
        self.publish(&state);
    }

    fn publish(&self, state: &State) {
        for name in STATES {
            let count = state
                .members
                .iter()
                .filter(|member| member.state() == name)
                .count();
            // A group that is gone must not look like one with no healthy target.
            if state.is_retired {
                let _ = TARGETS.remove_label_values(&[&self.name, name]);
            } else {
                TARGETS
                    .with_label_values(&[&self.name, name])
                    .set(count as i64);
            }
        }
    }

    pub(crate) fn hops(&self) -> Vec<Hop> {
        let config = self.config.load();
        let members: Vec<_> = self
            .state()
            .members
            .iter()
            .map(|m| (m.target.clone(), m.state(), m.fault.clone()))
            .collect();
        let hop = |mode: Mode, (target, state, fault): &(Arc<Target>, &str, Option<String>)| {
            let connector = target.connector().filter(|_| mode == Mode::Reencrypt);
            let transport = match mode {
                Mode::Reencrypt => Transport::Tls,
                Mode::Passthrough if !config.allows_plaintext => Transport::Passthrough,
                Mode::Passthrough | Mode::Offload => Transport::Plaintext,
            };
            let settings = connector.as_ref().map(|connector| &connector.settings);
            Hop {
                group: Some(self.name.clone()),
                mode: Some(mode.name().into()),
                server_name: connector
                    .as_ref()
                    .map(|connector| connector.name.to_str().into_owned()),
                state: Some((*state).into()),
                error: fault.clone(),
                proxy_protocol: config.args.send_proxy_protocol,
                policy: settings.map(|tls| tls.client.report()),
                ..Hop::new(
                    Direction::Outbound,
                    target.address,
                    transport,
                    &target.tally,
                )
            }
        };
        (config.modes.iter())
            .flat_map(|mode| members.iter().map(move |member| hop(*mode, member)))
            .collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn member(&mut self, target: &Arc<Target>) -> Option<&mut Member> {
        self.members
            .iter_mut()
            .find(|member| Arc::ptr_eq(&member.target, target))
    }
}

impl Member {
    fn state(&self) -> &'static str {
        if self.removed.is_some() {
            "draining"
        } else {
            self.health.name()
        }
    }
}
