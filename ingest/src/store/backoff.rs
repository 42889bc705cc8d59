//! When to retry after a failed step, and when to give up.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::error::StoreError;

/// How long the load of a file is retried without progress. A Cluster fails over in about 20 s.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_DELAY: Duration = Duration::from_millis(2);
const MAX_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// For a file, which can be loaded again.
    UntilStalled,
    /// For a feed.
    Forever,
}

pub struct Backoff {
    policy: RetryPolicy,
    last_progress: Instant,
    delay: Duration,
    has_warned: bool,
}

impl Backoff {
    pub fn new(policy: RetryPolicy) -> Self {
        Self {
            policy,
            last_progress: Instant::now(),
            delay: Duration::ZERO,
            has_warned: false,
        }
    }

    /// Call it after any progress.
    pub fn reset(&mut self) {
        if self.has_warned {
            tracing::info!("Redis is back");
        }
        *self = Self::new(self.policy);
    }

    /// Waits until the next attempt is due, or gives up. The first retry is immediate, because the
    /// error may only mean that Redis closed an idle connection.
    pub async fn wait(&mut self, error: StoreError) -> Result<()> {
        let cause = match error {
            StoreError::OutOfSpace(cause) if self.policy == RetryPolicy::Forever => cause,
            StoreError::OutOfSpace(_) | StoreError::Fatal(_) | StoreError::WrongType => {
                return Err(error.into_cause());
            }
            _ => error.into_cause(),
        };
        let stalled = self.last_progress.elapsed();
        if self.policy == RetryPolicy::UntilStalled && stalled > STALL_TIMEOUT {
            return Err(cause.context(format!("gave up after {STALL_TIMEOUT:?} without progress")));
        }
        if !self.has_warned && stalled > MAX_DELAY {
            tracing::warn!("waiting for Redis: {cause:#}");
            self.has_warned = true;
        }
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        self.delay = (self.delay * 2).clamp(MIN_DELAY, MAX_DELAY);
        Ok(())
    }
}
