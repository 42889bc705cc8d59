//! `--find-knee`: finds the highest rate that a candidate sustains, by doubling and then bisecting.

use crate::report::{Capacity, Limit, SATURATED, Stats, Step};

/// A rate fails when p95 is this many times its best, and at least `MIN_P95_RISE_MS` above it.
const MAX_P95_FACTOR: f64 = 3.0;
const MIN_P95_RISE_MS: f64 = 2.0;
/// The search ends when the rate that failed is within this factor of the one sustained.
const PRECISION: f64 = 1.1;
const SAFE_SHARE: f64 = 0.7;

pub struct Search {
    first_rate: f64,
    steps: Vec<Step>,
}

impl Search {
    pub fn from(first_rate: f64) -> Self {
        Self {
            first_rate,
            steps: Vec::new(),
        }
    }

    pub fn next_rate(&self) -> Option<f64> {
        // A rate gets a second try, so that one stall of the machine does not end the search.
        if let Some(last) = self.steps.last()
            && !last.sustained
            && !self.has_failed(last.rate)
        {
            return Some(last.rate);
        }
        match (self.highest_sustained(), self.lowest_failed()) {
            (None, None) => Some(self.first_rate),
            (None, Some(_)) => None,
            (Some(sustained), None) => Some(sustained.rate * 2.0),
            (Some(sustained), Some(failed)) => (failed.rate > sustained.rate * PRECISION)
                .then(|| (sustained.rate * failed.rate).sqrt()),
        }
    }

    pub fn record(&mut self, rate: f64, stats: Stats) {
        let best = self.lowest(|stats| stats.p95_ms);
        let flat = stats
            .p95_ms
            .is_some_and(|p95| p95 <= (best * MAX_P95_FACTOR).max(best + MIN_P95_RISE_MS));
        // The first step has no earlier p95 to compare with, so throughput is checked too.
        let kept_up = stats.requests_per_second >= rate * 0.8;
        self.steps.push(Step {
            rate,
            sustained: flat && kept_up && stats.errors == 0,
            stats,
        });
    }

    /// `concurrency` is how many requests could be in flight.
    pub fn finish(self, label: String, workload: String, concurrency: usize) -> Capacity {
        let unloaded_ms = self.lowest(|stats| stats.p50_ms);
        let limit = match self.lowest_failed() {
            Some(step) if step.stats.errors > 0 => Limit::Errors,
            Some(step) if step.rate * unloaded_ms / 1e3 > 0.8 * concurrency as f64 => {
                Limit::Connections
            }
            Some(step) if step.stats.load_generator_busy > SATURATED => Limit::LoadGenerator,
            _ => Limit::Latency,
        };
        let highest = self.highest_sustained().map(|step| step.rate);
        Capacity {
            label,
            workload,
            requests_per_second: highest,
            safe_requests_per_second: highest.map(|rate| rate * SAFE_SHARE),
            limit,
            steps: self.steps,
        }
    }

    fn lowest(&self, latency: fn(&Stats) -> Option<f64>) -> f64 {
        let all = self.steps.iter().filter_map(|step| latency(&step.stats));
        all.fold(f64::INFINITY, f64::min)
    }

    fn has_failed(&self, rate: f64) -> bool {
        self.steps
            .iter()
            .filter(|step| step.rate == rate && !step.sustained)
            .count()
            >= 2
    }

    fn highest_sustained(&self) -> Option<&Step> {
        self.steps
            .iter()
            .filter(|step| step.sustained)
            .max_by(|a, b| a.rate.total_cmp(&b.rate))
    }

    fn lowest_failed(&self) -> Option<&Step> {
        let failed = self
            .steps
            .iter()
            .rev()
            .filter(|step| self.has_failed(step.rate));
        failed.min_by(|a, b| a.rate.total_cmp(&b.rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches a server that gives (p95, errors) for a rate and the number of the step.
    fn search(server: impl Fn(f64, usize) -> (f64, u64)) -> Capacity {
        let mut search = Search::from(100.0);
        while let Some(rate) = search.next_rate() {
            let (p95, errors) = server(rate, search.steps.len());
            let stats = Stats {
                requests_per_second: rate,
                p50_ms: Some(0.1),
                p95_ms: Some(p95),
                errors,
                ..Stats::default()
            };
            search.record(rate, stats);
        }
        search.finish(String::new(), String::new(), 1000)
    }

    #[test]
    fn the_capacity_is_found_within_a_tenth_despite_a_stall() {
        for limit in [150.0, 5_000.0, 123_456.0] {
            let is_slow = |rate, step| rate > limit || step == 2;
            let capacity = search(|rate, step| (if is_slow(rate, step) { 50.0 } else { 1.0 }, 0));
            let found = capacity.requests_per_second.unwrap();
            assert!(
                found <= limit && found * PRECISION >= limit,
                "{found} for {limit}"
            );
            assert!(capacity.safe_requests_per_second.unwrap() < found);
            assert_eq!(capacity.limit, Limit::Latency);
        }
    }

    #[test]
    fn errors_end_the_search_while_latency_is_flat() {
        let capacity = search(|rate, _| (1.0, u64::from(rate > 1000.0)));
        assert!(capacity.requests_per_second.unwrap() <= 1000.0);
        assert_eq!(capacity.limit, Limit::Errors);
        assert_eq!(search(|_, _| (1.0, 1)).requests_per_second, None);
    }
}
