//! A percentile of all the requests of a run, and its interval from resampling whole rounds.
//!
//! A mean of each round's p99 is not the p99 of the run: a stall in one round is lost in it.

use crate::estimate::{Estimate, rerun_factor};
use crate::load::Buckets;

const RESAMPLES: usize = 1000;
/// The central 95% of a normal distribution lies within this many standard deviations.
const NORMAL_95: f64 = 1.96;
/// Latencies are recorded to three digits, so no interval is narrower than this share.
const RESOLUTION: f64 = 0.001;

/// Fewer rounds than this cannot show on which side the longer tail lies.
const MIN_ROUNDS_FOR_SKEW: usize = 8;

/// In milliseconds.
pub struct Percentile {
    value: f64,
    /// The same figure from rounds drawn with replacement. Every candidate gets the same draws.
    resampled: Vec<Option<f64>>,
    rounds: usize,
    /// How far it would rise if the machine paused once more.
    rise: f64,
}

impl Percentile {
    /// One pause would delay `paused_share` of the requests. None if no round had a request.
    pub fn of(rounds: &[&Buckets], percentile: f64, paused_share: f64) -> Option<Self> {
        let counts = CumulativeCounts::new(rounds);
        let mut random = fastrand::Rng::with_seed(1);
        let resample = |_| {
            let mut draws = vec![0; rounds.len()];
            (0..rounds.len()).for_each(|_| draws[random.usize(..rounds.len())] += 1);
            counts.percentile(&draws, percentile)
        };
        let once_each = vec![1; rounds.len()];
        let value = counts.percentile(&once_each, percentile)?;
        let raised = (percentile + 100.0 * paused_share).min(100.0);
        Some(Self {
            value,
            rise: counts.percentile(&once_each, raised)? - value,
            resampled: (0..RESAMPLES).map(resample).collect(),
            rounds: rounds.len(),
        })
    }

    pub fn estimate(&self) -> Estimate {
        let resampled = self.resampled.iter().flatten().copied();
        let mut estimate = self
            .spread(self.value, resampled.collect())
            .widened(self.value * RESOLUTION);
        if let Some([below, above]) = &mut estimate.margins {
            *above = above.hypot(self.rise);
            *below = below.min(self.value);
        }
        estimate
    }

    /// Both sides take the same rounds, so that a machine whose speed drifts cancels out.
    pub fn minus(&self, base: &Self) -> Estimate {
        let both = self.resampled.iter().zip(&base.resampled);
        let changes = both.filter_map(|(own, base)| Some((*own)? - (*base)?));
        let mut change = self
            .spread(self.value - base.value, changes.collect())
            .widened(base.value * RESOLUTION);
        // The difference lies no further out than the bounds of its two sides allow.
        if let Some([below, above]) = &mut change.margins
            && let Some((own, other)) = self.estimate().margins.zip(base.estimate().margins)
        {
            *below = below.hypot(base.rise).min(own[0] + other[1]);
            *above = above.hypot(self.rise).min(own[1] + other[0]);
        }
        change
    }

    /// The central 95% of `resampled`, stretched about `value` to cover a rerun of so few rounds.
    fn spread(&self, value: f64, mut resampled: Vec<f64>) -> Estimate {
        resampled.sort_by(f64::total_cmp);
        let margins = rerun_factor(self.rounds).and_then(|factor| {
            let cut = resampled.len() / 40;
            let low = resampled.get(cut)?;
            let high = resampled[resampled.len() - 1 - cut];
            let rounds = self.rounds as f64;
            let stretch = factor / NORMAL_95 * (rounds / (rounds - 1.0)).sqrt();
            let mut margins = [value - low, high - value];
            if self.rounds < MIN_ROUNDS_FOR_SKEW {
                margins = [margins[0].max(margins[1]); 2];
            }
            Some(margins.map(|margin| margin.max(0.0) * stretch))
        });
        Estimate { value, margins }
    }
}

/// For each latency that occurred, how many requests of each round took no longer.
struct CumulativeCounts(Vec<(u64, Vec<u64>)>);

impl CumulativeCounts {
    fn new(rounds: &[&Buckets]) -> Self {
        let mut all = Vec::new();
        for (round, buckets) in rounds.iter().enumerate() {
            all.extend(
                buckets
                    .iter()
                    .map(|&(nanoseconds, count)| (nanoseconds, round, count)),
            );
        }
        all.sort_unstable();
        let mut so_far = vec![0; rounds.len()];
        let rows = all.chunk_by(|a, b| a.0 == b.0).map(|same| {
            same.iter()
                .for_each(|&(_, round, count)| so_far[round] += count);
            (same[0].0, so_far.clone())
        });
        Self(rows.collect())
    }

    /// Each round counts as often as `draws` says.
    fn percentile(&self, draws: &[u64], percentile: f64) -> Option<f64> {
        let drawn = |counts: &[u64]| counts.iter().zip(draws).map(|(a, b)| a * b).sum::<u64>();
        let total = Some(drawn(&self.0.last()?.1)).filter(|total| *total > 0)?;
        let rank = (percentile / 100.0 * total as f64).ceil() as u64;
        let row = self.0.partition_point(|(_, counts)| drawn(counts) < rank);
        Some(self.0.get(row)?.0 as f64 / 1e6)
    }
}
