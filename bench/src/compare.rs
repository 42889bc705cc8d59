//! The rounds of one candidate, and how two candidates differ.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use crate::bootstrap::Percentile;
use crate::estimate::Estimate;
use crate::load::Buckets;
use crate::report::{Difference, Measure, Stats, Verdict};

/// A difference under this share of its base does not matter.
pub const NEGLIGIBLE: f64 = 0.05;
/// The same for errors, whose base is mostly zero, in percentage points.
const NEGLIGIBLE_ERRORS: f64 = 0.1;
/// A difference grows and shrinks with the machine's speed, which changes more between runs than
/// within one. This share of it is added to its error.
const DRIFT: f64 = 0.1;
/// A rerun may meet a pause of the machine that no round of this run met: one time slice.
const PAUSE_MS: f64 = 10.0;

pub struct Round {
    pub stats: Stats,
    pub first_byte: Buckets,
    pub last_byte: Buckets,
}

/// One candidate's rounds under one load.
#[derive(Default)]
pub struct Series {
    rounds: Vec<Round>,
    /// Resampled when they are first needed, after the last round.
    percentiles: OnceCell<BTreeMap<Measure, Percentile>>,
}

impl Series {
    pub fn push(&mut self, round: Round) {
        self.rounds.push(round);
        self.percentiles.take();
    }

    pub fn stats(&self) -> Vec<Stats> {
        self.rounds
            .iter()
            .map(|round| round.stats.clone())
            .collect()
    }

    /// Each round's figure.
    pub fn values(&self, measure: Measure) -> Vec<Option<f64>> {
        self.rounds
            .iter()
            .map(|round| measure.of(&round.stats))
            .collect()
    }

    pub fn estimate(&self, measure: Measure) -> Option<Estimate> {
        match self.percentiles().get(&measure) {
            Some(percentile) => Some(percentile.estimate()),
            None => mean(&self.values(measure)),
        }
    }

    /// Differences are taken within each round, so that a machine whose speed drifts cancels out.
    pub fn minus(&self, base: &Self, measure: Measure) -> Option<Difference> {
        let change = match self
            .percentiles()
            .get(&measure)
            .zip(base.percentiles().get(&measure))
        {
            Some((own, base)) => own.minus(base),
            None => mean(&subtract(&self.values(measure), &base.values(measure)))?,
        };
        let mut change = change.widened(DRIFT * change.value);
        if measure == Measure::MeanMs {
            // The requests that fall due in a pause wait for half of it on average.
            change = change.widened(self.paused_share() * PAUSE_MS / 2.0);
        }
        Some(Difference::new(
            measure,
            base.estimate(measure)?.value,
            change,
        ))
    }

    /// The share of the requests that one pause would delay.
    fn paused_share(&self) -> f64 {
        let served = self
            .rounds
            .iter()
            .map(|round| &round.stats)
            .filter(|stats| stats.requests > 0);
        let seconds: f64 = served
            .map(|stats| stats.requests as f64 / stats.requests_per_second)
            .sum();
        (PAUSE_MS / 1e3 / seconds).min(1.0)
    }

    fn percentiles(&self) -> &BTreeMap<Measure, Percentile> {
        self.percentiles.get_or_init(|| {
            let first_byte: Vec<_> = self.rounds.iter().map(|round| &round.first_byte).collect();
            let last_byte: Vec<_> = self.rounds.iter().map(|round| &round.last_byte).collect();
            let paused = self.paused_share();
            let all = [
                (
                    Measure::FirstByteP50Ms,
                    Percentile::of(&first_byte, 50.0, paused),
                ),
                (Measure::P50Ms, Percentile::of(&last_byte, 50.0, paused)),
                (Measure::P99Ms, Percentile::of(&last_byte, 99.0, paused)),
            ];
            all.into_iter()
                .filter_map(|(measure, found)| Some((measure, found?)))
                .collect()
        })
    }
}

pub fn subtract(rounds: &[Option<f64>], base: &[Option<f64>]) -> Vec<Option<f64>> {
    rounds
        .iter()
        .zip(base)
        .map(|(own, base)| Some((*own)? - (*base)?))
        .collect()
}

/// Of the rounds that have a figure.
pub fn mean(rounds: &[Option<f64>]) -> Option<Estimate> {
    Estimate::mean_of(&Vec::from_iter(rounds.iter().flatten().copied()))
}

impl Difference {
    pub(crate) fn new(measure: Measure, base: f64, change: Estimate) -> Self {
        let interval = change.interval();
        let verdict = Verdict::of(measure, base, interval);
        Self {
            base,
            change: change.value,
            interval,
            distinguishable: matches!(verdict, Verdict::Higher | Verdict::Lower),
            verdict,
        }
    }

    /// In another unit. `factor` is positive.
    pub(crate) fn times(self, factor: f64) -> Self {
        Self {
            base: self.base * factor,
            change: self.change * factor,
            interval: self
                .interval
                .map(|bounds| bounds.map(|bound| bound * factor)),
            ..self
        }
    }
}

impl Verdict {
    pub(crate) fn of(measure: Measure, base: f64, interval: Option<[f64; 2]>) -> Self {
        let negligible = match measure {
            Measure::ErrorPercent => NEGLIGIBLE_ERRORS,
            _ => NEGLIGIBLE * base.abs(),
        };
        match interval {
            Some([low, _]) if low > 0.0 => Self::Higher,
            Some([_, high]) if high < 0.0 => Self::Lower,
            Some([low, high]) if high.max(-low) <= negligible => Self::Same,
            _ => Self::TooNoisy,
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const MEASURES: [Measure; 4] = [
        Measure::P50Ms,
        Measure::MeanMs,
        Measure::P99Ms,
        Measure::TotalCpuUs,
    ];

    fn normal(random: &mut Rng) -> f64 {
        (0..12).map(|_| random.f64()).sum::<f64>() - 6.0
    }

    /// 200 ms at 1,000 requests a second, which take about `level` ms. Each new process is a little
    /// faster or slower. The requests that fall due during the stall wait for its end.
    fn round(random: &mut Rng, level: f64, stall_ms: f64) -> Round {
        let level = level * (1.0 + 0.03 * normal(random));
        let latency = |due: u32| {
            level * (0.8 - 0.3 * random.f64().ln()) + (stall_ms - f64::from(due)).max(0.0)
        };
        let latencies: Vec<f64> = (0..200).map(latency).collect();
        // Hundredths of a millisecond keep the resampling quick.
        let mut buckets = BTreeMap::new();
        for ms in &latencies {
            *buckets.entry((ms * 100.0) as u64 * 10_000).or_default() += 1;
        }
        Round {
            stats: Stats {
                requests: 200,
                requests_per_second: 1000.0,
                mean_ms: Some(latencies.iter().sum::<f64>() / 200.0),
                total_cpu_us: Some(level * 30.0 * (1.0 + 0.02 * normal(random))),
                ..Stats::default()
            },
            first_byte: Vec::new(),
            last_byte: buckets.into_iter().collect(),
        }
    }

    /// Ten rounds of two candidates, on a machine whose speed drifts by more than they differ. The
    /// first takes `factor` times as long, and stalls for 100 ms in `stalls` of its rounds.
    fn run(random: &mut Rng, factor: f64, stalls: usize) -> [Difference; 4] {
        let mut subject = Series::default();
        let mut base = Series::default();
        for number in 0..10 {
            let speed = 1.0 + 0.3 * random.f64();
            subject.push(round(
                random,
                speed * factor,
                if number < stalls { 100.0 } else { 0.0 },
            ));
            base.push(round(random, speed, 0.0));
        }
        MEASURES.map(|measure| subject.minus(&base, measure).unwrap())
    }

    #[test]
    fn intervals_hold_a_rerun_and_a_real_difference_shows_through_drift() {
        let random = &mut Rng::with_seed(seed::get());
        let runs: Vec<_> = (0..100).map(|_| run(random, 1.15, 0)).collect();
        for (index, measure) in MEASURES.iter().enumerate() {
            let found = || runs.iter().map(|run| run[index]);
            let holds = |one: &Difference, rerun: f64| {
                one.interval
                    .is_some_and(|[low, high]| (low..=high).contains(&rerun))
            };
            let held: usize = found()
                .map(|one| found().filter(|rerun| holds(&one, rerun.change)).count())
                .sum();
            assert!(held >= 8800, "{measure:?}: {held} of 10,000");
            let higher = found().filter(|one| one.verdict == Verdict::Higher).count();
            assert!(
                higher >= 90 || *measure == Measure::P99Ms,
                "{measure:?}: {higher} of 100"
            );
        }
    }

    #[test]
    fn identical_set_ups_are_rarely_told_apart_by_any_measure() {
        let random = &mut Rng::with_seed(seed::get());
        let claims = (0..150).filter(|_| {
            run(random, 1.0, 0)
                .iter()
                .any(|found| found.distinguishable)
        });
        let claims = claims.count();
        assert!(claims <= 15, "{claims} of 150");
    }

    #[test]
    fn a_stall_of_100_ms_in_2_s_is_in_the_p99_and_is_certain_once_it_repeats() {
        let random = &mut Rng::with_seed(seed::get());
        let [_, _, once, _] = run(random, 1.0, 1);
        assert!((75.0..85.0).contains(&once.change), "{once:?}");
        assert!(
            once.verdict != Verdict::Same && once.interval.unwrap()[0] > -5.0,
            "{once:?}"
        );
        let [_, _, repeated, _] = run(random, 1.0, 5);
        assert_eq!(repeated.verdict, Verdict::Higher, "{repeated:?}");
    }

    #[test]
    fn only_a_narrow_interval_shows_that_two_are_the_same() {
        let verdict = |interval| Verdict::of(Measure::P50Ms, 0.54, interval);
        assert_eq!(verdict(Some([-0.02, 0.01])), Verdict::Same);
        assert_eq!(verdict(Some([-0.02, 0.58])), Verdict::TooNoisy);
        assert_eq!(verdict(None), Verdict::TooNoisy);
        assert_eq!(verdict(Some([-0.02, -0.01])), Verdict::Lower);
    }
}
