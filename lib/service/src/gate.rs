//! The handshake gate: bounds the share of a worker's CPU that handshakes take.
//!
//! Each computing step of a handshake takes a turn, and no turn is held across a network wait.
//! After a slice of turns, everything else that is ready on the worker runs. The next slice is as
//! long as that took, so handshakes get all of an idle worker and half of a busy one.

use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard, Semaphore};

use crate::Refusal;
use crate::telemetry::metrics::{HANDSHAKES_SHED, HANDSHAKES_WAITING, Held};

/// New handshakes that may wait on one worker. More are shed.
pub const MOST_WAITING: usize = 4096;
const SHORTEST_SLICE: Duration = Duration::from_micros(200);
const LONGEST_SLICE: Duration = Duration::from_millis(10);

struct Gate {
    places: Semaphore,
    /// Lets new handshakes join the turns one at a time, so that those under way finish first.
    entry: Mutex<()>,
    /// What is left of the slice.
    turns: Mutex<Duration>,
}

thread_local! {
    static GATE: &'static Gate = Box::leak(Box::new(Gate {
        places: Semaphore::new(MOST_WAITING),
        entry: Mutex::new(()),
        turns: Mutex::new(SHORTEST_SLICE),
    }));
}

/// The right to compute. Its time is charged to the slice when it is dropped.
pub struct Turn {
    slice: MutexGuard<'static, Duration>,
    began: Instant,
}

/// Waits until a new client's handshake may begin.
pub async fn enter() -> Result<(), Refusal> {
    let gate = GATE.with(|gate| *gate);
    let Ok(_place) = gate.places.try_acquire() else {
        HANDSHAKES_SHED.inc();
        return Err(Refusal::Shed);
    };
    let _waiting = Held::new(&HANDSHAKES_WAITING);
    let _entry = gate.entry.lock().await;
    turn().await;
    Ok(())
}

pub async fn turn() -> Turn {
    let mut slice = GATE.with(|gate| *gate).turns.lock().await;
    if slice.is_zero() {
        let paused = Instant::now();
        // tokio polls for I/O, and queues the tasks that this wakes, before it resumes a yield.
        tokio::task::yield_now().await;
        *slice = paused.elapsed().clamp(SHORTEST_SLICE, LONGEST_SLICE);
    }
    Turn {
        slice,
        began: Instant::now(),
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.slice = self.slice.saturating_sub(self.began.elapsed());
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
                enter().await.unwrap();
                let _turn = turn().await;
                std::thread::sleep(LONGEST_SLICE);
                done.fetch_add(1, SeqCst);
            });
        }
        let seen = tokio::spawn(async move { done.load(SeqCst) });
        assert!(seen.await.unwrap() <= 1);
    }

    #[tokio::test]
    async fn handshakes_are_shed_only_past_the_bound() {
        let _busy = turn().await;
        let mut waiting: Vec<_> = (0..MOST_WAITING).map(|_| Box::pin(enter())).collect();
        assert!(
            waiting
                .iter_mut()
                .all(|entry| entry.now_or_never().is_none())
        );
        assert!(matches!(enter().now_or_never(), Some(Err(Refusal::Shed))));
        waiting.pop();
        assert!(enter().now_or_never().is_none());
    }
}
