//! Decides which differences between candidates are statistically significant.

use std::collections::BTreeMap;

use crate::estimate::Estimate;
use crate::report::{Comparison, Component, Difference, Measure, Measurement, Stats};

/// The chance that a comparison of identical set-ups claims any difference.
const ALPHA: f64 = 0.05;

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::TotalCpuUs,
        Self::ProxyCpuUs,
        Self::FirstByteP50Ms,
        Self::P50Ms,
        Self::P99Ms,
        Self::RequestsPerSecond,
    ];

    fn of(self, stats: &Stats) -> Option<f64> {
        match self {
            Self::TotalCpuUs => stats.total_cpu_us,
            Self::ProxyCpuUs => stats.cpu_us.get(&Component::Proxy).copied(),
            Self::FirstByteP50Ms => stats.first_byte_p50_ms,
            Self::P50Ms => stats.p50_ms,
            Self::P99Ms => stats.p99_ms,
            Self::RequestsPerSecond => (stats.requests > 0).then_some(stats.requests_per_second),
        }
    }
}

/// Compares each pair of (candidate, the one it is measured against), and last the control pair.
pub fn compare(
    pairs: &[(&Measurement, &Measurement)],
    control: Option<(&Measurement, &Measurement)>,
    measures: &[Measure],
) -> Vec<Comparison> {
    let comparison = |(result, against): (&Measurement, &Measurement), noise: &_| Comparison {
        workload: result.workload.clone(),
        label: result.label.clone(),
        against: against.label.clone(),
        control: false,
        differences: differences(&result.rounds, &against.rounds, measures, noise),
    };
    let none = BTreeMap::new();
    let control = control.map(|pair| Comparison {
        control: true,
        ..comparison(pair, &none)
    });
    let noise = control
        .as_ref()
        .map_or(&none, |control| &control.differences);
    let compared = pairs.iter().map(|pair| comparison(*pair, noise));
    let mut all: Vec<_> = compared.collect();
    all.extend(control);
    all
}

/// Differences are taken within each round, so that a machine whose speed drifts cancels out.
///
/// Two things widen each interval. `ALPHA` is divided among the measures (Bonferroni). And two
/// identical processes can differ in every round, for example by their memory layout, so the
/// control's difference, `noise`, is added in quadrature as a second source of error.
fn differences(
    rounds: &[Stats],
    against: &[Stats],
    measures: &[Measure],
    noise: &BTreeMap<Measure, Difference>,
) -> BTreeMap<Measure, Difference> {
    let paired = |measure: Measure| -> (Vec<f64>, Vec<f64>) {
        let both = rounds
            .iter()
            .zip(against)
            .filter_map(|(a, b)| measure.of(a).zip(measure.of(b)));
        both.map(|(value, base)| (value - base, base)).unzip()
    };
    let seen: Vec<_> = measures
        .iter()
        .map(|&m| (m, paired(m)))
        .filter(|(_, (changes, _))| !changes.is_empty())
        .collect();
    let confidence = 1.0 - ALPHA / seen.len() as f64;
    let mut differences = BTreeMap::new();
    for (measure, (changes, bases)) in seen {
        let base = Estimate::of(&bases, confidence).mean;
        let mut estimate = Estimate::of(&changes, confidence);
        let gap = noise
            .get(&measure)
            .map_or(0.0, |noise| noise.change / noise.base * base);
        estimate.margin = estimate.margin.hypot(gap);
        let Estimate { mean, margin } = estimate;
        let difference = Difference {
            base,
            change: mean,
            interval: margin.is_finite().then_some([mean - margin, mean + margin]),
            distinguishable: estimate.excludes_zero(),
        };
        differences.insert(measure, difference);
    }
    differences
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten rounds around `level`, on a machine whose speed drifts by far more than the noise.
    fn rounds(random: &mut fastrand::Rng, level: f64) -> Vec<Stats> {
        let round = |number| {
            let mut value = || Some(level + f64::from(number) * 20.0 + random.f64() + random.f64());
            Stats {
                p50_ms: value(),
                p99_ms: value(),
                first_byte_p50_ms: value(),
                total_cpu_us: value(),
                ..Stats::default()
            }
        };
        (0..10).map(round).collect()
    }

    #[test]
    fn identical_set_ups_rarely_differ_in_any_measure() {
        let random = &mut fastrand::Rng::with_seed(seed::get());
        let claims = (0..1000).filter(|_| {
            let found = differences(
                &rounds(random, 100.0),
                &rounds(random, 100.0),
                &Measure::ALL,
                &BTreeMap::new(),
            );
            found.values().any(|difference| difference.distinguishable)
        });
        assert!(claims.count() <= 50);
    }

    #[test]
    fn a_small_difference_shows_through_drift_unless_the_control_has_it_too() {
        let random = &mut fastrand::Rng::with_seed(seed::get());
        let slow = rounds(random, 102.0);
        let fast = rounds(random, 100.0);
        let alone = differences(&slow, &fast, &Measure::ALL, &BTreeMap::new());
        let [low, high] = alone[&Measure::P50Ms].interval.unwrap();
        assert!(0.0 < low && low < 2.0 && 2.0 < high, "{low} to {high}");

        let with_noisy_control = differences(&slow, &fast, &Measure::ALL, &alone);
        assert!(!with_noisy_control[&Measure::P50Ms].distinguishable);
    }
}
