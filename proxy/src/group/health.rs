//! A target's health, as a function of its checks and the time.

use std::time::{Duration, Instant};

/// A ramping target starts with this share of its weight.
const MIN_SLOW_START_FACTOR: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Health {
    /// Not checked yet. The targets that a group starts with are presumed healthy, unless it
    /// fails closed. One that joins later waits for its first pass.
    Initial {
        is_presumed_healthy: bool,
    },
    /// `since` is absent for a target that never had to ramp up.
    Healthy {
        since: Option<Instant>,
        failures: u32,
    },
    Unhealthy {
        passes: u32,
    },
}

impl Health {
    pub(super) const PRESUMED_HEALTHY: Self = Self::Initial {
        is_presumed_healthy: true,
    };
    pub(super) const EJECTED: Self = Self::Unhealthy { passes: 0 };

    pub(super) fn after_pass(self, threshold: u32, now: Instant) -> Self {
        let since = match self {
            Self::Unhealthy { passes } if passes + 1 < threshold => {
                return Self::Unhealthy { passes: passes + 1 };
            }
            Self::Initial {
                is_presumed_healthy: true,
            } => None,
            Self::Healthy { since, .. } => since,
            Self::Initial { .. } | Self::Unhealthy { .. } => Some(now),
        };
        Self::Healthy { since, failures: 0 }
    }

    pub(super) fn after_failure(self, threshold: u32) -> Self {
        match self {
            Self::Healthy { since, failures } if failures + 1 < threshold => Self::Healthy {
                since,
                failures: failures + 1,
            },
            _ => Self::EJECTED,
        }
    }

    pub(super) fn is_usable(self) -> bool {
        matches!(
            self,
            Self::Healthy { .. }
                | Self::Initial {
                    is_presumed_healthy: true
                }
        )
    }

    /// How much of its weight the target has ramped up to.
    pub(super) fn slow_start_factor(self, slow_start: Duration, now: Instant) -> f64 {
        match self {
            Self::Healthy {
                since: Some(since), ..
            } if now - since < slow_start => (now - since)
                .div_duration_f64(slow_start)
                .max(MIN_SLOW_START_FACTOR),
            _ => 1.0,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Initial { .. } => "initial",
            Self::Healthy { .. } => "healthy",
            Self::Unhealthy { .. } => "unhealthy",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_results_changes_the_verdict() {
        let (mut health, now) = (
            Health::Initial {
                is_presumed_healthy: false,
            },
            Instant::now(),
        );
        // Two failures take it out, and three passes bring it back.
        let (results, verdicts) = ("+-+--++-+++", "11110000001");
        for (result, verdict) in results.chars().zip(verdicts.chars()) {
            health = if result == '+' {
                health.after_pass(3, now)
            } else {
                health.after_failure(2)
            };
            assert_eq!(health.is_usable(), verdict == '1');
        }
    }

    #[test]
    fn only_a_target_that_joins_later_ramps_up() {
        let (now, ramp) = (Instant::now(), Duration::from_secs(30));
        let [first, later] = [true, false].map(|is_presumed_healthy| {
            Health::Initial {
                is_presumed_healthy,
            }
            .after_pass(2, now)
        });
        assert_eq!(first.slow_start_factor(ramp, now), 1.0);
        let shares = [0, 15, 30, 90]
            .map(|seconds| later.slow_start_factor(ramp, now + Duration::from_secs(seconds)));
        assert_eq!(shares, [MIN_SLOW_START_FACTOR, 0.5, 1.0, 1.0]);
        assert_eq!(later.slow_start_factor(Duration::ZERO, now), 1.0);
    }
}
