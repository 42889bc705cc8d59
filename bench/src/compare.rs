//! Which differences are real.

use std::collections::BTreeMap;

use crate::estimate::Estimate;
use crate::report::{Cell, Comparison, Difference, Figures, Measure, Part};

/// The chance that a comparison of identical set-ups claims any difference.
const FALSE_ALARMS: f64 = 0.05;

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::TotalCpuUs,
        Self::ProxyCpuUs,
        Self::FirstByteP50Ms,
        Self::P50Ms,
        Self::P99Ms,
        Self::RequestsPerSecond,
    ];

    fn of(self, figures: &Figures) -> Option<f64> {
        match self {
            Self::TotalCpuUs => figures.total_cpu_us,
            Self::ProxyCpuUs => figures.cpu_us.get(&Part::Proxy).copied(),
            Self::FirstByteP50Ms => figures.first_byte_p50_ms,
            Self::P50Ms => figures.p50_ms,
            Self::P99Ms => figures.p99_ms,
            Self::RequestsPerSecond => {
                (figures.requests > 0).then_some(figures.requests_per_second)
            }
        }
    }
}

/// Compares each pair of (contender, the one it is measured against), and last the control pair.
pub fn compare(
    pairs: &[(&Cell, &Cell)],
    control: Option<(&Cell, &Cell)>,
    measures: &[Measure],
) -> Vec<Comparison> {
    let comparison = |(cell, against): (&Cell, &Cell), control, noise: &_| Comparison {
        workload: cell.workload.clone(),
        label: cell.label.clone(),
        against: against.label.clone(),
        control,
        differences: differences(&cell.rounds, &against.rounds, measures, noise),
    };
    let none = BTreeMap::new();
    let control = control.map(|pair| comparison(pair, true, &none));
    let noise = control
        .as_ref()
        .map_or(&none, |control| &control.differences);
    let mut all: Vec<_> = pairs
        .iter()
        .map(|pair| comparison(*pair, false, noise))
        .collect();
    all.extend(control);
    all
}

/// Differences are taken within each round, so that a machine whose speed drifts cancels out.
///
/// Two things widen each interval. The allowed false alarms are shared among the measures
/// (Bonferroni). And two processes can differ steadily, by their memory layout for one, which no
/// number of rounds averages out: so the gap between the identical pair, `noise`, is added in
/// quadrature, as a second source of error.
fn differences(
    rounds: &[Figures],
    against: &[Figures],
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
    let confidence = 1.0 - FALSE_ALARMS / seen.len() as f64;
    let each = seen.into_iter().map(|(measure, (changes, bases))| {
        let base = Estimate::of(&bases, confidence).mean;
        let mut estimate = Estimate::of(&changes, confidence);
        let gap = noise
            .get(&measure)
            .map_or(0.0, |noise| noise.change / noise.base * base);
        estimate.margin = estimate.margin.hypot(gap);
        let Estimate { mean, margin } = estimate;
        let interval = margin.is_finite().then_some([mean - margin, mean + margin]);
        (
            measure,
            Difference {
                base,
                change: mean,
                interval,
                distinguishable: estimate.excludes_zero(),
            },
        )
    });
    each.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten rounds around `level`, on a machine whose speed drifts by far more than the noise.
    fn rounds(random: &mut fastrand::Rng, level: f64) -> Vec<Figures> {
        let round = |number| {
            let mut value = || Some(level + f64::from(number) * 20.0 + random.f64() + random.f64());
            Figures {
                p50_ms: value(),
                p99_ms: value(),
                first_byte_p50_ms: value(),
                total_cpu_us: value(),
                ..Figures::default()
            }
        };
        (0..10).map(round).collect()
    }

    #[test]
    fn identical_set_ups_rarely_differ_in_any_measure() {
        let random = &mut fastrand::Rng::with_seed(1);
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
        let random = &mut fastrand::Rng::with_seed(1);
        let (slow, fast) = (rounds(random, 102.0), rounds(random, 100.0));
        let alone = differences(&slow, &fast, &Measure::ALL, &BTreeMap::new());
        let [low, high] = alone[&Measure::P50Ms].interval.unwrap();
        assert!(0.0 < low && low < 2.0 && 2.0 < high, "{low} to {high}");

        let with_noisy_control = differences(&slow, &fast, &Measure::ALL, &alone);
        assert!(!with_noisy_control[&Measure::P50Ms].distinguishable);
    }
}
