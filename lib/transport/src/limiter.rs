//! Limits the share of a worker's CPU that TLS handshakes take, so that open connections keep moving.
//!
//! Each step of a handshake that computes holds a permit, and none is held across a network wait.
//! When the permits have used up a time slice, the worker's other ready tasks run. The next slice
//! is as long as those took, so handshakes get all of an idle worker and half of a busy one.

use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard, Semaphore};

/// The new clients that may wait on one worker. More are shed.
pub const MAX_QUEUED: usize = 4096;
const MIN_SLICE: Duration = Duration::from_micros(200);
const MAX_SLICE: Duration = Duration::from_millis(10);

struct Limiter {
    queue_slots: Semaphore,
    /// New clients compete for a permit one at a time, so that handshakes under way finish first.
    queue_head: Mutex<()>,
    /// What is left of the time slice. Its guard is the permit.
    slice: Mutex<Duration>,
}

thread_local! {
    static LIMITER: &'static Limiter = Box::leak(Box::new(Limiter {
        queue_slots: Semaphore::new(MAX_QUEUED),
        queue_head: Mutex::new(()),
        slice: Mutex::new(MIN_SLICE),
    }));
}

/// The time for which it is held is charged to the slice.
pub(crate) struct Permit {
    slice: MutexGuard<'static, Duration>,
    acquired: Instant,
}

#[derive(Debug)]
pub struct QueueFull;

/// Waits until a new client's handshake may begin.
pub async fn wait_in_queue() -> Result<(), QueueFull> {
    let limiter = LIMITER.with(|limiter| *limiter);
    let _slot = limiter.queue_slots.try_acquire().map_err(|_| QueueFull)?;
    let _head = limiter.queue_head.lock().await;
    acquire().await;
    Ok(())
}

pub(crate) async fn acquire() -> Permit {
    let mut slice = LIMITER.with(|limiter| *limiter).slice.lock().await;
    if slice.is_zero() {
        let paused = Instant::now();
        // tokio polls for I/O, and queues the tasks that this wakes, before it resumes a yield.
        tokio::task::yield_now().await;
        *slice = paused.elapsed().clamp(MIN_SLICE, MAX_SLICE);
    }
    Permit {
        slice,
        acquired: Instant::now(),
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *self.slice = self.slice.saturating_sub(self.acquired.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn other_work_runs_long_before_a_burst_ends() {
        let done = Arc::new(AtomicUsize::new(0));
        for done in std::iter::repeat_n(done.clone(), 50) {
            tokio::spawn(async move {
                wait_in_queue().await.unwrap();
                let _permit = acquire().await;
                std::thread::sleep(MAX_SLICE);
                done.fetch_add(1, SeqCst);
            });
        }
        let seen = tokio::spawn(async move { done.load(SeqCst) });
        assert!(seen.await.unwrap() <= 1);
    }

    #[tokio::test]
    async fn handshakes_are_shed_only_past_the_bound() {
        let _busy = acquire().await;
        let mut waiting: Vec<_> = (0..MAX_QUEUED).map(|_| Box::pin(wait_in_queue())).collect();
        assert!(
            waiting
                .iter_mut()
                .all(|entry| entry.now_or_never().is_none())
        );
        assert!(matches!(
            wait_in_queue().now_or_never(),
            Some(Err(QueueFull))
        ));
        waiting.pop();
        assert!(wait_in_queue().now_or_never().is_none());
    }
}
