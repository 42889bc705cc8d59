//! Chooses one target, or one group, among those that may be used.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;

use foldhash::quality::FixedState;

use crate::config::args::Balance;

pub(super) struct Candidate<'a> {
    /// From [`key`].
    pub(super) key: u64,
    pub(super) weight: f64,
    pub(super) open: usize,
    /// The state of smooth weighted round robin, which lasts from one choice to the next.
    pub(super) current_weight: &'a mut f64,
}

/// Returns an index into `candidates`.
pub(super) fn choose(
    balance: Balance,
    candidates: &mut [Candidate],
    client: IpAddr,
) -> Option<usize> {
    match balance {
        Balance::RoundRobin => round_robin(candidates, |_| true),
        Balance::LeastConnections => {
            let load = |candidate: &Candidate| candidate.open as f64 / candidate.weight;
            let least = candidates.iter().map(load).min_by(f64::total_cmp)?;
            round_robin(candidates, |candidate| load(candidate) == least)
        }
        Balance::SourceAddress => {
            // Rendezvous hashing: a change of targets moves only the clients that it must.
            let score = |c: &Candidate| c.weight / -uniform((client, c.key)).ln();
            let scores = candidates.iter().map(score).enumerate();
            scores.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at)
        }
    }
}

/// Smooth weighted round robin, as in nginx: each gains its share of the total weight, and the one
/// that then has most is chosen, and loses the total.
fn round_robin(
    candidates: &mut [Candidate],
    is_eligible: impl Fn(&Candidate) -> bool,
) -> Option<usize> {
    let total: f64 = candidates
        .iter()
        .filter(|c| is_eligible(c))
        .map(|c| c.weight)
        .sum();
    let mut best: Option<(usize, f64)> = None;
    for (at, candidate) in candidates
        .iter_mut()
        .enumerate()
        .filter(|(_, c)| is_eligible(c))
    {
        *candidate.current_weight += candidate.weight / total;
        if best.is_none_or(|(_, highest)| *candidate.current_weight > highest) {
            best = Some((at, *candidate.current_weight));
        }
    }
    let (at, _) = best?;
    *candidates[at].current_weight -= 1.0;
    Some(at)
}

/// A hash that every instance of this build derives alike.
pub(super) fn key(name: impl Hash) -> u64 {
    FixedState::default().hash_one(name)
}

/// A number between 0 and 1.
fn uniform(seed: impl Hash) -> f64 {
    ((key(seed) >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Chooses for each client in turn. Connections stay open if `stay`.
    fn run(balance: Balance, weights: &[u32], clients: u32, stay: bool) -> Vec<usize> {
        let (mut current_weights, mut open) = (vec![0.0; weights.len()], vec![0; weights.len()]);
        let choice = |client: u32| {
            let candidate = |(at, current_weight): (usize, _)| Candidate {
                key: key(at),
                weight: weights[at].into(),
                open: open[at],
                current_weight,
            };
            let mut candidates: Vec<_> = current_weights
                .iter_mut()
                .enumerate()
                .map(candidate)
                .collect();
            let at = choose(balance, &mut candidates, client.to_be_bytes().into()).unwrap();
            open[at] += usize::from(stay);
            at
        };
        (0..clients).map(choice).collect()
    }

    fn count(choices: &[usize], target: usize) -> u32 {
        choices.iter().filter(|at| **at == target).count() as u32
    }

    #[test]
    fn sticky_shares_follow_the_weights() {
        let choices = run(Balance::SourceAddress, &[1, 3], 4000, false);
        assert!((900..1100).contains(&count(&choices, 0)));
    }

    proptest! {
        #![proptest_config(seed::proptest(48))]

        #[test]
        fn shares_follow_the_weights(weights in prop::collection::vec(1..20u32, 1..8), stay in any::<bool>()) {
            for balance in [Balance::RoundRobin, Balance::LeastConnections] {
                let choices = run(balance, &weights, 3 * weights.iter().sum::<u32>(), stay);
                for (target, weight) in weights.iter().enumerate() {
                    prop_assert_eq!(count(&choices, target), 3 * weight);
                }
            }
        }

        #[test]
        fn a_new_target_takes_clients_and_moves_no_others(weights in prop::collection::vec(1..5u32, 2..8)) {
            let new = weights.len() - 1;
            let [before, after] = [&weights[..new], &weights].map(|w| run(Balance::SourceAddress, w, 300, false));
            prop_assert!(before.iter().zip(&after).all(|(old, now)| now == old || *now == new));
        }
    }
}
