//! A trimmed mean and its confidence interval.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

const MIN_VALUES_TO_TRIM: usize = 8;

/// A trimmed mean, and how far the true value may lie from it on either side.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    /// Infinite when a single round leaves the spread unknown.
    pub margin: f64,
}

impl Estimate {
    /// Leaves out the lowest and the highest fifth of `values`, so that the few rounds which
    /// something else disturbed do not dominate. The interval is Yuen's: Student's, with
    /// the winsorized variance.
    pub fn of(values: &[f64], confidence: f64) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let cut = if values.len() < MIN_VALUES_TO_TRIM {
            0
        } else {
            values.len() / 5
        };
        let trimmed = &sorted[cut..values.len() - cut];
        let &[lowest, .., highest] = trimmed else {
            return Self {
                mean: mean(trimmed),
                margin: f64::INFINITY,
            };
        };
        let winsorized: Vec<f64> = values
            .iter()
            .map(|value| value.clamp(lowest, highest))
            .collect();
        let centre = mean(&winsorized);
        let squares: f64 = winsorized
            .iter()
            .map(|value| (value - centre).powi(2))
            .sum();
        let standard_error = (squares / (trimmed.len() * (trimmed.len() - 1)) as f64).sqrt();
        // With Yuen's own degrees of freedom, 99% intervals miss a quarter too often at these sizes.
        let freedom = trimmed.len() - 1 - cut;
        Self {
            mean: mean(trimmed),
            margin: critical_t(confidence, freedom) * standard_error,
        }
    }

    pub fn excludes_zero(&self) -> bool {
        self.mean.abs() > self.margin
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The `t` for which Student's distribution has `confidence` of its mass within ±`t`.
fn critical_t(confidence: f64, freedom: usize) -> f64 {
    let mut low = 0.0;
    let mut high = FRAC_PI_2;
    for _ in 0..50 {
        let angle = f64::midpoint(low, high);
        if central_mass(angle, freedom) < confidence {
            low = angle;
        } else {
            high = angle;
        }
    }
    high.tan() * (freedom as f64).sqrt()
}

/// The mass within ±`t`, where `angle` is atan(t / √freedom). For whole degrees of freedom it is
/// a finite series in the angle's cosine.
fn central_mass(angle: f64, freedom: usize) -> f64 {
    let (sin, cos) = angle.sin_cos();
    let odd = freedom % 2 == 1;
    let mut term = if odd { cos } else { 1.0 };
    let mut series = 0.0;
    for step in (2 + usize::from(odd)..=freedom).step_by(2) {
        series += term;
        term *= cos * cos * (step - 1) as f64 / step as f64;
    }
    if odd {
        FRAC_2_PI * (angle + sin * series)
    } else {
        sin * series
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_values_match_the_published_table() {
        let table = [
            (0.95, 1, 12.706),
            (0.95, 2, 4.303),
            (0.95, 9, 2.262),
            (0.99, 14, 2.977),
            (0.95, 120, 1.980),
        ];
        for (confidence, freedom, expected) in table {
            let found = critical_t(confidence, freedom);
            assert!((found - expected).abs() < 0.001, "{freedom}: {found}");
        }
    }

    #[test]
    fn the_interval_holds_the_true_mean_as_often_as_it_says() {
        let mut random = fastrand::Rng::with_seed(seed::get());
        let mut noise = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let misses = (0..4000)
            .filter(|_| Estimate::of(&[(); 20].map(|()| noise()), 0.95).excludes_zero())
            .count();
        assert!((120..220).contains(&misses), "{misses} of 4000");
    }

    #[test]
    fn a_disturbed_round_does_not_hide_a_steady_difference() {
        let estimate = Estimate::of(&[5.1, 4.9, -60.0, 5.0, 5.2, 4.8, 5.0, 5.0], 0.95);
        assert!(
            (estimate.mean - 5.0).abs() < 0.1 && estimate.margin < 0.5,
            "{estimate:?}"
        );
    }

    #[test]
    fn one_round_proves_nothing() {
        assert!(!Estimate::of(&[1e9], 0.95).excludes_zero());
    }
}
