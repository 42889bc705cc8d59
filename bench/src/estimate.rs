//! A mean over rounds, and the interval in which a rerun's would fall.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

const CONFIDENCE: f64 = 0.95;

/// A figure, and how far from it a rerun's may lie.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    /// Below and above. None when a single round leaves the spread unknown.
    pub margins: Option<[f64; 2]>,
}

impl Estimate {
    /// No round is left out, however far it lies from the others. None without any.
    pub fn mean_of(rounds: &[f64]) -> Option<Self> {
        let count = rounds.len() as f64;
        let mean = (!rounds.is_empty()).then(|| rounds.iter().sum::<f64>() / count)?;
        let squares: f64 = rounds.iter().map(|value| (value - mean).powi(2)).sum();
        let standard_error = (squares / (count * (count - 1.0))).sqrt();
        Some(Self {
            value: mean,
            margins: rerun_factor(rounds.len()).map(|factor| [factor * standard_error; 2]),
        })
    }

    /// Adds an independent source of error.
    pub fn widened(self, margin: f64) -> Self {
        Self {
            margins: self
                .margins
                .map(|margins| margins.map(|own| own.hypot(margin))),
            ..self
        }
    }

    pub fn interval(&self) -> Option<[f64; 2]> {
        self.margins
            .map(|[below, above]| [self.value - below, self.value + above])
    }
}

/// How many standard errors from a figure a rerun's may lie. The rerun has an error of its own, as
/// large as this run's, so Student's factor is multiplied by √2.
pub fn rerun_factor(rounds: usize) -> Option<f64> {
    (rounds > 1).then(|| critical_t(CONFIDENCE, rounds - 1) * 2f64.sqrt())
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
    fn the_interval_holds_a_rerun_as_often_as_it_says() {
        let mut random = fastrand::Rng::with_seed(seed::get());
        let mut noise = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let mut run = || Estimate::mean_of(&[(); 10].map(|()| noise())).unwrap();
        let misses = (0..4000).filter(|_| {
            let [low, high] = run().interval().unwrap();
            !(low..=high).contains(&run().value)
        });
        let misses = misses.count();
        assert!((135..265).contains(&misses), "{misses} of 4000");
    }

    #[test]
    fn one_round_has_no_interval() {
        assert_eq!(Estimate::mean_of(&[1e9]).unwrap().interval(), None);
    }
}
