//! Shares a route's connections among its groups, by weight.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use super::balance::{self, Candidate};
use super::members::Group;
use crate::config::args::Balance;

pub(crate) struct Split {
    /// At least one has a weight above 0.
    pub(crate) groups: Vec<(Arc<Group>, u32)>,
    current_weights: Mutex<Vec<f64>>,
}

impl Split {
    pub(crate) fn new(groups: Vec<(Arc<Group>, u32)>) -> Self {
        Self {
            current_weights: vec![0.0; groups.len()].into(),
            groups,
        }
    }

    /// A group with no healthy target gives its share to the others, if any of them has one.
    /// Where every group keeps a client on one target, the client also stays in one group.
    pub(crate) fn choose(&self, client: IpAddr) -> &Arc<Group> {
        if let [(only, _)] = &self.groups[..] {
            return only;
        }
        let balance_of = |group: &Group| group.config.load().args.balance;
        let balance =
            match (self.groups.iter()).all(|it| balance_of(&it.0) == Balance::SourceAddress) {
                true => Balance::SourceAddress,
                false => Balance::RoundRobin,
            };
        let mut current_weights =
            (self.current_weights.lock()).unwrap_or_else(PoisonError::into_inner);
        let weighted = (self.groups.iter().zip(&mut *current_weights)).filter(|(it, _)| it.1 > 0);
        let ranked: Vec<_> = weighted.map(|it| (it.0.0.availability(), it)).collect();
        let best = ranked.iter().map(|(availability, _)| *availability).min();
        let usable = ranked.into_iter().filter(|it| Some(it.0) == best);
        let (groups, mut candidates): (Vec<_>, Vec<_>) = usable
            .map(|(_, ((group, weight), current_weight))| {
                let candidate = Candidate {
                    key: balance::key(&group.name),
                    weight: f64::from(*weight),
                    open: 0,
                    current_weight,
                };
                (group, candidate)
            })
            .unzip();
        groups[balance::choose(balance, &mut candidates, client).expect("a group has weight")]
    }
}
