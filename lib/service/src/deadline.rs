//! Timers for deadlines that seldom pass, kept by a thread beside the one that sets them.
//!
//! A worker with a timer of its own must arm one in the kernel each time that it sleeps, and disarm
//! it when a packet wakes it. That is 2% of a small relayed request. The keeper sleeps instead, and
//! wakes the worker only when a deadline has passed.

use std::future::pending;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::time::{self, Instant, Sleep, Timeout};

thread_local! {
    /// Started with the thread's first deadline. If that fails, the thread keeps its own timers.
    static KEEPER: Option<Handle> = start_keeper();
}

pub fn sleep_until(at: Instant) -> Sleep {
    with_keeper(|| time::sleep_until(at))
}

pub fn timeout<F: Future>(limit: Duration, work: F) -> Timeout<F> {
    with_keeper(|| time::timeout(limit, work))
}

pub fn timeout_at<F: Future>(at: Instant, work: F) -> Timeout<F> {
    with_keeper(|| time::timeout_at(at, work))
}

/// A timer belongs to the runtime that was current when it was made.
fn with_keeper<T>(make: impl FnOnce() -> T) -> T {
    KEEPER.with(|keeper| {
        let _current = keeper.as_ref().map(Handle::enter);
        make()
    })
}

fn start_keeper() -> Option<Handle> {
    let runtime = Builder::new_current_thread().enable_time().build().ok()?;
    let (handle, thread) = (
        runtime.handle().clone(),
        std::thread::Builder::new().name("deadlines".into()),
    );
    thread
        .spawn(move || runtime.block_on(pending::<()>()))
        .ok()?;
    Some(handle)
}
