//! The result in plain words.

use crate::export::number;
use crate::report::{Comparison, Measure, Report};
use crate::workload::{Mode, name};

pub fn of(report: &Report) -> String {
    let sentences = if report.capacities.is_empty() {
        differences(report)
    } else {
        capacities(report)
    };
    sentences.join(" ")
}

/// About the first workload, which is the typical one unless flags say otherwise.
fn differences(report: &Report) -> Vec<String> {
    let Some(first) = report.results.first() else {
        return Vec::new();
    };
    let mut comparisons = report.comparisons_of(&first.workload);
    comparisons.retain(|c| !c.control && !c.differences.is_empty());
    let is_double_against_single = |comparison: &Comparison| {
        report.settings.stack.is_some()
            && comparison.label == name(&Mode::Reencrypt)
            && [name(&Mode::Passthrough), name(&Mode::Offload)].contains(&comparison.against)
    };
    let cores_at = report.settings.cores_at;
    let mut sentences: Vec<_> = comparisons
        .iter()
        .filter(|c| is_double_against_single(c))
        .map(|c| sentence(c, "double TLS", cores_at))
        .collect();
    if sentences.is_empty() {
        sentences.extend(comparisons.iter().map(|c| sentence(c, &c.label, cores_at)));
    }
    if sentences.is_empty() {
        sentences.extend(report.results_of(&first.workload).iter().map(|result| {
            match result.stats.p50_ms {
                Some(median) => format!(
                    "{} answered {} requests a second, with a median latency of {} ms.",
                    result.label,
                    number(result.stats.requests_per_second),
                    number(median)
                ),
                None => format!("No request to {} succeeded.", result.label),
            }
        }));
    }
    sentences.push(format!("(Workload: {}.)", first.workload));
    sentences
}

fn sentence(comparison: &Comparison, subject: &str, cores_at: f64) -> String {
    let mut clauses = Vec::new();
    let mut unchanged = Vec::new();
    for (measure, unit, what) in [
        (Measure::TotalCpuUs, "µs", "CPU per request"),
        (Measure::P50Ms, "ms", "median latency"),
    ] {
        let Some(difference) = comparison.differences.get(&measure) else {
            continue;
        };
        if !difference.distinguishable {
            unchanged.push(what);
            continue;
        }
        let change = difference.change;
        let verb = if change > 0.0 { "adds" } else { "saves" };
        let size = change.abs();
        let repeated = clauses
            .first()
            .is_some_and(|first: &String| first.starts_with(verb));
        let mut share = format!("{:.0}%", size / difference.base * 100.0);
        if measure == Measure::TotalCpuUs {
            share += &format!(
                ", or {} cores at {} requests a second",
                number(size * cores_at / 1e6),
                number(cores_at)
            );
        }
        let amount = format!("{} {unit} of {what} ({share})", number(size));
        clauses.push(if repeated {
            amount
        } else {
            format!("{verb} {amount}")
        });
    }
    clauses.extend((!unchanged.is_empty()).then(|| {
        format!(
            "makes no distinguishable difference to {}",
            unchanged.join(" or ")
        )
    }));
    format!(
        "Against {}, {subject} {}.",
        comparison.against,
        clauses.join(" and ")
    )
}

fn capacities(report: &Report) -> Vec<String> {
    let each = report.capacities.iter().map(|capacity| {
        match capacity
            .safe_requests_per_second
            .zip(capacity.requests_per_second)
        {
            Some((safe, sustained)) => format!(
                "A safe load for one instance of {} is {} requests a second; it sustained {} ({}).",
                capacity.label,
                number(safe),
                number(sustained),
                capacity.workload
            ),
            None => format!(
                "{} did not sustain even the first rate; lower --rate ({}).",
                capacity.label, capacity.workload
            ),
        }
    });
    each.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Difference;

    /// A change of None is not distinguishable.
    fn sentence_for(cpu: Option<f64>, latency: Option<f64>) -> String {
        let difference = |base, change: Option<f64>| Difference {
            base,
            change: change.unwrap_or(1.0),
            interval: None,
            distinguishable: change.is_some(),
        };
        let differences = [
            (Measure::TotalCpuUs, difference(40.0, cpu)),
            (Measure::P50Ms, difference(2.0, latency)),
        ]
        .into();
        let comparison = Comparison {
            workload: String::new(),
            label: String::new(),
            against: "A".into(),
            control: false,
            differences,
        };
        sentence(&comparison, "B", 50_000.0)
    }

    #[test]
    fn the_sentence_claims_only_what_is_distinguishable() {
        assert_eq!(
            sentence_for(Some(10.0), Some(0.5)),
            "Against A, B adds 10 µs of CPU per request (25%, or 0.500 cores at 50,000 requests a second) and 0.500 ms of median latency (25%)."
        );
        assert_eq!(
            sentence_for(None, Some(-1.0)),
            "Against A, B saves 1 ms of median latency (50%) and makes no distinguishable difference to CPU per request."
        );
        assert_eq!(
            sentence_for(None, None),
            "Against A, B makes no distinguishable difference to CPU per request or median latency."
        );
    }
}
