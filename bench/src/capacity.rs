//! Finding the rate at which latency bends: double it until it does not hold, then close in.

use crate::report::{Figures, Knee, Limit, Step};
use crate::warnings::SATURATED;

/// p95 has bent when it is this many times its best, and by at least `LEAST_BEND_MS`.
const BEND: f64 = 3.0;
const LEAST_BEND_MS: f64 = 2.0;
/// The search ends when the rate that failed is within this factor of the one that held.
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
        // A rate gets a second try, so that one hiccup of the machine is not taken for the knee.
        if let Some(last) = self
            .steps
            .last()
            .filter(|step| !step.held && !self.has_failed(step.rate))
        {
            return Some(last.rate);
        }
        match (self.highest_held(), self.lowest_failed()) {
            (None, None) => Some(self.first_rate),
            (None, Some(_)) => None,
            (Some(held), None) => Some(held.rate * 2.0),
            (Some(held), Some(failed)) => {
                (failed.rate > held.rate * PRECISION).then(|| (held.rate * failed.rate).sqrt())
            }
        }
    }

    pub fn record(&mut self, rate: f64, figures: Figures) {
        let best = self
            .steps
            .iter()
            .filter_map(|step| step.figures.p95_ms)
            .fold(f64::INFINITY, f64::min);
        let flat = figures
            .p95_ms
            .is_some_and(|p95| p95 <= (best * BEND).max(best + LEAST_BEND_MS));
        // The first step has no earlier latency to bend from, so it must also keep up.
        let kept_up = figures.requests_per_second >= rate * 0.8;
        self.steps.push(Step {
            rate,
            held: flat && kept_up && figures.errors == 0,
            figures,
        });
    }

    /// `lanes` is how many requests could be in flight.
    pub fn finish(self, label: String, workload: String, lanes: usize) -> Knee {
        let unloaded_ms = self
            .steps
            .iter()
            .filter_map(|step| step.figures.p50_ms)
            .fold(f64::INFINITY, f64::min);
        let limit = match self.lowest_failed() {
            Some(step) if step.figures.errors > 0 => Limit::Errors,
            Some(step) if step.rate * unloaded_ms / 1e3 > 0.8 * lanes as f64 => Limit::Connections,
            Some(step) if step.figures.load_generator_busy > SATURATED => Limit::LoadGenerator,
            _ => Limit::Latency,
        };
        let knee = self.highest_held().map(|step| step.rate);
        Knee {
            label,
            workload,
            requests_per_second: knee,
            safe_requests_per_second: knee.map(|rate| rate * SAFE_SHARE),
            limit,
            steps: self.steps,
        }
    }

    fn has_failed(&self, rate: f64) -> bool {
        self.steps
            .iter()
            .filter(|step| step.rate == rate && !step.held)
            .count()
            >= 2
    }

    fn highest_held(&self) -> Option<&Step> {
        self.steps
            .iter()
            .filter(|step| step.held)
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
    fn search(server: impl Fn(f64, usize) -> (f64, u64)) -> Knee {
        let mut search = Search::from(100.0);
        while let Some(rate) = search.next_rate() {
            let (p95, errors) = server(rate, search.steps.len());
            let figures = Figures {
                requests_per_second: rate,
                p50_ms: Some(0.1),
                p95_ms: Some(p95),
                errors,
                ..Figures::default()
            };
            search.record(rate, figures);
        }
        search.finish(String::new(), String::new(), 1000)
    }

    #[test]
    fn the_knee_is_found_within_a_tenth_despite_a_hiccup() {
        for capacity in [150.0, 5_000.0, 123_456.0] {
            let knee = search(|rate, step| {
                (
                    if rate > capacity || step == 2 {
                        50.0
                    } else {
                        1.0
                    },
                    0,
                )
            });
            let found = knee.requests_per_second.unwrap();
            assert!(
                found <= capacity && found * PRECISION >= capacity,
                "{found} for {capacity}"
            );
            assert!(knee.safe_requests_per_second.unwrap() < found);
            assert_eq!(knee.limit, Limit::Latency);
        }
    }

    #[test]
    fn errors_end_the_climb_while_latency_is_flat() {
        let knee = search(|rate, _| (1.0, u64::from(rate > 1000.0)));
        assert!(knee.requests_per_second.unwrap() <= 1000.0);
        assert_eq!(knee.limit, Limit::Errors);
        assert_eq!(search(|_, _| (1.0, 1)).requests_per_second, None);
    }
}
