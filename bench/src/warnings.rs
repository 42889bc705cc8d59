//! Warns of conditions that make a run's figures unreliable.

use std::collections::{BTreeMap, BTreeSet};

use crate::plan::Scenario;
use crate::report::{Limit, Measurement, PROXY, Report, SATURATED};
use crate::wording::{number, parameters};
use crate::workload::Handshake;

/// A round stalled if its p99 is this many times the usual round's, and `MIN_STALL_MS` above it.
const STALL_FACTOR: f64 = 5.0;
const MIN_STALL_MS: f64 = 10.0;
const BUSY_MACHINE: f64 = 0.2;
/// Mean sizes that are further apart than this are not the same answers.
const MAX_ANSWER_RATIO: f64 = 1.25;

pub fn about(report: &Report, scenarios: &[Scenario]) -> Vec<String> {
    let mut warnings = Vec::new();
    if cfg!(debug_assertions) {
        warnings.push(
            "This is a debug build, many times slower than a release. Build with --release.".into(),
        );
    }
    warnings.extend(report.machine_busy.and_then(machine));
    if report.settings.rounds == 1 && !report.results.is_empty() {
        warnings.push("One round cannot tell a difference from noise. Raise --rounds.".into());
    }
    for scenario in scenarios {
        let name = &scenario.name;
        let results = report.results_of(name);
        let mut found = [
            errors(&report.measurements(name)),
            stalls(&results),
            reconnects(&results),
            answer_sizes(&results),
            generator(&results, scenario.rate),
            negotiation(&results, scenario.config.workload.handshake),
        ]
        .concat();
        let control = report.comparisons_of(name).into_iter().find(|c| c.control);
        if control.is_some_and(|c| c.differences.values().any(|d| d.distinguishable)) {
            found.push(
                "two identical copies of one candidate (the control) measured differently, so this machine is noisier than the intervals say.".into(),
            );
        }
        for capacity in report.capacities.iter().filter(|c| c.workload == *name) {
            let flag = match capacity.limit {
                Limit::LoadGenerator => "--load-threads",
                Limit::Connections => "--connections",
                Limit::Latency | Limit::Errors => continue,
            };
            found.push(format!(
                "the load generator was the bottleneck for {}, whose capacity may be higher. Raise {flag}.",
                capacity.label
            ));
        }
        warnings.extend(found.into_iter().map(|text| format!("{name}: {text}")));
    }
    warnings
}

fn machine(busy: f64) -> Option<String> {
    (busy > BUSY_MACHINE).then(|| {
        format!(
            "The machine is busy: other work used {:.0}% of its CPU between rounds.",
            busy * 100.0
        )
    })
}

fn errors(results: &[&Measurement]) -> Vec<String> {
    let each = results.iter().flat_map(|result| {
        let all = number((result.stats.requests + result.stats.errors) as f64);
        result.error_causes.iter().map(move |(cause, count)| {
            format!(
                "for {} of {all} requests, {} {cause}.",
                number(*count as f64),
                result.label
            )
        })
    });
    each.collect()
}

fn stalls(results: &[&Measurement]) -> Vec<String> {
    let each = results.iter().filter_map(|result| {
        let mut rounds: Vec<f64> = result.rounds.iter().filter_map(|round| round.p99_ms).collect();
        rounds.sort_by(f64::total_cmp);
        let usual = *rounds.get(rounds.len().checked_sub(1)? / 2)?;
        let limit = (usual * STALL_FACTOR).max(usual + MIN_STALL_MS);
        let overall = result.stats.p99_ms.filter(|p99| *p99 > limit)?;
        Some(format!(
            "{} stalled in {} of {} rounds, which raised its p99 from {} to {} ms. A longer --duration shows whether that recurs.",
            result.label,
            rounds.iter().filter(|p99| **p99 > limit).count(),
            rounds.len(),
            number(usual),
            number(overall)
        ))
    });
    each.collect()
}

fn reconnects(results: &[&Measurement]) -> Vec<String> {
    let closed = labels(results, |result| {
        result.stats.excess_reconnect_percent().is_some()
    });
    Vec::from_iter(closed.map(|labels| {
        format!("{labels} closed connections that were to be kept alive, so new connections are in the figures. Check the server's keep-alive limits.")
    }))
}

fn answer_sizes(results: &[&Measurement]) -> Vec<String> {
    let mut sizes: Vec<_> = results
        .iter()
        .filter_map(|result| Some((result.stats.answer_bytes?, &result.label)))
        .collect();
    sizes.sort_by(|a, b| a.0.total_cmp(&b.0));
    match sizes[..] {
        [(least, first), .., (most, last)] if most > least * MAX_ANSWER_RATIO => vec![format!(
            "the answers differ in size, which is part of the difference: {least:.0} bytes for {first}, and {most:.0} for {last}."
        )],
        _ => Vec::new(),
    }
}

fn generator(results: &[&Measurement], rate: Option<f64>) -> Vec<String> {
    let saturated = labels(results, |result| result.stats.load_generator_busy > SATURATED).map(|labels| {
        format!("the load generator was the bottleneck for {labels}, so the rate is its own limit. Raise --load-threads, if CPUs are free.")
    });
    let behind = labels(results, |result| rate.is_some_and(|rate| result.stats.fell_behind(rate)))
        .map(|labels| format!("{labels} fell behind the rate, so latency includes a queue. Lower it, or raise --connections."));
    let has_room = |result: &Measurement| {
        let times = result.stats.cpu_us.get(PROXY).zip(result.stats.core_us);
        times.is_some_and(|(busy, all)| busy / all < SATURATED)
    };
    let idle = labels(results, has_room).map(|labels| {
        format!(
            "the proxy's CPU was not full for {labels}, so its capacity is higher. Raise --chain."
        )
    });
    [saturated, behind, idle].into_iter().flatten().collect()
}

/// Hop 3 is left out, because it is the same for every candidate.
fn negotiation(results: &[&Measurement], handshake: Handshake) -> Vec<String> {
    let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let mut groups = BTreeSet::new();
    for result in results {
        for hop in result.hops.iter().filter(|hop| hop.hop < 3) {
            let sessions = hop.sessions.iter().map(|session| &session.negotiated);
            groups.extend(
                sessions
                    .map(|tls| &tls.key_exchange)
                    .filter(|group| **group != "none"),
            );
            for kind in parameters(hop) {
                let user = format!("{} hop {}", result.label, hop.hop);
                users.entry(kind).or_default().push(user);
            }
        }
    }
    let mismatch = (users.len() > 1).then(|| {
        let kinds = users
            .iter()
            .map(|(kind, users)| format!("{kind} ({})", users.join(", ")));
        let advice = if groups.len() > 1 {
            " --key-exchange gives them all one key exchange."
        } else {
            ""
        };
        format!(
            "the candidates negotiated differently, which is part of their difference: {}.{advice}",
            Vec::from_iter(kinds).join("; ")
        )
    });
    let seldom_resumed = |result: &Measurement| {
        let share = result.hops.first().and_then(|hop| hop.resumed_share);
        handshake == Handshake::Resumed && share.is_some_and(|share| share < 0.95)
    };
    let unresumed = labels(results, seldom_resumed).map(|labels| {
        format!(
            "{labels} resumed under 95% of the sessions, so full handshakes are in the figures."
        )
    });
    mismatch.into_iter().chain(unresumed).collect()
}

fn labels(results: &[&Measurement], chosen: impl Fn(&Measurement) -> bool) -> Option<String> {
    let labels: Vec<&str> = results
        .iter()
        .filter(|result| chosen(result))
        .map(|result| result.label.as_str())
        .collect();
    (!labels.is_empty()).then(|| labels.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Stats;

    fn result(label: &str, requests_per_second: f64, load_generator_busy: f64) -> Measurement {
        Measurement {
            label: label.into(),
            stats: Stats {
                requests: 100,
                requests_per_second,
                load_generator_busy,
                ..Stats::default()
            },
            ..Measurement::default()
        }
    }

    #[test]
    fn a_saturated_generator_and_a_missed_rate_are_named_with_their_candidate() {
        let results = [&result("quick", 1000.0, 0.97), &result("slow", 700.0, 0.3)];
        let [saturated, behind] = &generator(&results, Some(1000.0))[..] else {
            panic!("two warnings were expected");
        };
        assert!(saturated.contains("bottleneck for quick,"), "{saturated}");
        assert!(behind.starts_with("slow fell behind"), "{behind}");
        assert!(generator(&results[1..], None).is_empty());
    }

    #[test]
    fn only_a_busy_machine_is_worth_a_warning() {
        assert_eq!(machine(0.05), None);
        assert!(machine(0.5).unwrap().contains("50%"));
    }
}
