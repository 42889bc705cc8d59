//! Applies a policy's waivers to findings.

use std::net::SocketAddr;

use crate::fact::{Fact, Outcome, Waived};
use crate::policy::Waiver;

pub struct Waivers<'a> {
    all: &'a [Waiver],
    is_used: Vec<bool>,
    now: i64,
}

impl<'a> Waivers<'a> {
    pub fn new(all: &'a [Waiver], now: i64) -> Self {
        Self {
            all,
            is_used: vec![false; all.len()],
            now,
        }
    }

    /// `hop` is the name of the facts' hop in the policy, and `servers` are all its addresses.
    pub fn apply(&mut self, facts: &mut [Fact], hop: Option<&str>, servers: &[SocketAddr]) {
        for fact in facts.iter_mut().filter(|fact| fact.is_finding()) {
            let covering = self
                .all
                .iter()
                .enumerate()
                .filter(|(_, waiver)| waiver.covers(fact.rule, hop, servers));
            let Some((at, waiver)) = covering.max_by_key(|(_, waiver)| &waiver.until) else {
                continue;
            };
            self.is_used[at] = true;
            if waiver.has_expired(self.now) {
                fact.text += &format!("; its waiver ended on {}", waiver.until);
                continue;
            }
            fact.waiver = Some(Box::new(Waived {
                outcome: fact.outcome,
                reason: waiver.reason.clone(),
                until: waiver.until.clone(),
            }));
            fact.outcome = Outcome::Waived;
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.all
            .iter()
            .zip(&self.is_used)
            .filter_map(|(waiver, is_used)| match is_used {
                _ if waiver.has_expired(self.now) => Some(format!(
                    "{waiver} ended on {}; renew it or remove it",
                    waiver.until
                )),
                false => Some(format!("{waiver} covers no finding; remove it")),
                true => None,
            })
    }
}
