//! The targets of a group, with their health, and the choice of one for a new connection.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use arc_swap::ArcSwap;
use tracing::{info, warn};
use transport::ServerName;

use super::alpn::AlpnCache;
use super::balance::{self, Candidate};
use super::health::Health;
use super::target::{Target, TargetGuard};
use crate::config::GroupConfig;
use crate::metrics::{EJECTIONS, FAIL_OPEN, TARGETS};

const STATE_NAMES: [&str; 4] = ["initial", "healthy", "unhealthy", "draining"];

pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) config: ArcSwap<GroupConfig>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) members: Vec<Member>,
    /// The last good DNS answer for each name.
    pub(super) resolved: HashMap<ServerName<'static>, Vec<IpAddr>>,
    pub(super) alpn_cache: AlpnCache,
    pub(super) is_removed: bool,
}

#[derive(Clone)]
pub(super) struct Member {
    pub(super) target: Arc<Target>,
    weight: u32,
    /// For smooth weighted round robin.
    current_weight: f64,
    health: Health,
    /// Why the last check or connection failed, until a check passes.
    pub(super) last_error: Option<String>,
    pub(super) removed_at: Option<Instant>,
}

impl Group {
    pub(super) fn new(config: Arc<GroupConfig>) -> Self {
        for counter in [&EJECTIONS, &FAIL_OPEN] {
            counter.with_label_values(&[&config.name]);
        }
        Self {
            name: config.name.clone(),
            config: config.into(),
            state: Mutex::default(),
        }
    }

    /// Makes the members match the configuration and the resolved names. Returns the new targets.
    pub(super) fn reconcile(&self) -> Vec<Arc<Target>> {
        let config = self.config.load();
        let mut state = self.state();
        let mut wanted = Vec::new();
        for spec in config.args.target.iter().filter(|_| !state.is_removed) {
            let addresses = match &spec.host {
                ServerName::IpAddress(address) => &[IpAddr::from(*address)][..],
                name => state.resolved.get(name).map_or(&[][..], Vec::as_slice),
            };
            wanted.extend(
                addresses
                    .iter()
                    .map(|ip| (spec, SocketAddr::new(*ip, spec.port))),
            );
        }
        let is_presumed_healthy = state.members.is_empty();
        let mut has_removed = false;
        for member in &mut state.members {
            let target = &member.target;
            let found = (wanted.iter())
                .position(|(spec, at)| spec.host == target.host && *at == target.address);
            if let Some((spec, _)) = found.map(|at| wanted.remove(at)) {
                member.weight = spec.weight;
                member.removed_at = None;
                target.is_drained.store(false, SeqCst);
            } else if member.removed_at.is_none() {
                member.removed_at = Some(Instant::now());
                has_removed = true;
                info!(group = self.name, target = %target.address, "target removed, and draining");
            }
            target.is_removed.store(member.removed_at.is_some(), SeqCst);
            target.configure(&config);
        }
        let mut added = Vec::new();
        for (spec, address) in wanted {
            let target = Arc::new(Target::new(spec.host.clone(), address));
            target.configure(&config);
            added.push(target.clone());
            state.members.push(Member {
                target,
                weight: spec.weight,
                current_weight: 0.0,
                health: Health::Initial {
                    is_presumed_healthy,
                },
                last_error: None,
                removed_at: None,
            });
        }
        self.update_metrics(&state);
        drop(state);
        if has_removed {
            service::change::announce();
        }
        added
    }

    /// Picks a target that is not in `tried`: a healthy one, or failing that any that is not draining.
    pub(super) fn pick(
        &self,
        config: &GroupConfig,
        client: IpAddr,
        tried: &[Arc<Target>],
    ) -> Option<TargetGuard> {
        let mut state = self.state();
        let now = Instant::now();
        let is_untried = |it: &Member| {
            it.removed_at.is_none() && !tried.iter().any(|t| Arc::ptr_eq(t, &it.target))
        };
        let has_healthy = (state.members.iter()).any(|it| is_untried(it) && it.health.is_usable());
        let mut targets = Vec::new();
        let mut candidates = Vec::new();
        for member in &mut state.members {
            if is_untried(member) && member.health.is_usable() == has_healthy {
                let ramp = member.health.slow_start_factor(config.args.slow_start, now);
                targets.push(&member.target);
                candidates.push(Candidate {
                    address: member.target.address,
                    weight: f64::from(member.weight) * ramp,
                    open: member.target.open.load(Relaxed),
                    current_weight: &mut member.current_weight,
                });
            }
        }
        let chosen = balance::choose(config.args.balance, &mut candidates, client)?;
        if !has_healthy {
            FAIL_OPEN.with_label_values(&[&self.name]).inc();
        }
        Some(TargetGuard::new(targets[chosen]))
    }

    /// Records a check or a failed connection, and logs it if the target's state changes.
    pub(super) fn update_health(
        &self,
        target: &Arc<Target>,
        error: Option<String>,
        next: impl FnOnce(Health) -> Health,
    ) {
        let mut state = self.state();
        let Some(member) = state.member_mut(target) else {
            return;
        };
        let before = member.health;
        member.health = next(before);
        member.last_error = error;
        if member.health.name() == before.name() {
            return;
        }
        let target = target.address;
        match &member.last_error {
            Some(error) => {
                warn!(group = self.name, %target, error = format!("target {target} {error}"), "target unhealthy")
            }
            None => info!(group = self.name, %target, "target healthy"),
        }
        self.update_metrics(&state);
    }

    pub(super) fn update_metrics(&self, state: &State) {
        for name in STATE_NAMES {
            let labels = [self.name.as_str(), name];
            let count = state
                .members
                .iter()
                .filter(|it| it.state_name() == name)
                .count();
            // A group that is gone must not look like one with no healthy target.
            match state.is_removed {
                true => _ = TARGETS.remove_label_values(&labels),
                false => TARGETS.with_label_values(&labels).set(count as i64),
            }
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    pub(super) fn member_mut(&mut self, target: &Arc<Target>) -> Option<&mut Member> {
        (self.members.iter_mut()).find(|member| Arc::ptr_eq(&member.target, target))
    }
}

impl Member {
    pub(super) fn state_name(&self) -> &'static str {
        match self.removed_at {
            Some(_) => "draining",
            None => self.health.name(),
        }
    }
}
