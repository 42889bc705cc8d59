//! Timers for deadlines that seldom pass, kept by a thread beside each worker.
//!
//! A worker with a timer of its own must arm one in the kernel each time that it sleeps, and disarm
//! it when a packet wakes it. That is 3% of a small relayed request. The keeper sleeps instead, and
//! wakes the worker only when a deadline has passed.

use std::cell::OnceCell;
use std::future::pending;
use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::time::{self, Instant, Sleep, Timeout};

thread_local! {
    static KEEPER: OnceCell<Handle> = const { OnceCell::new() };
}

/// Gives the calling thread a keeper. A thread without one keeps its own timers.
pub(crate) fn start_keeper(name: String) -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_time().build()?;
    KEEPER.with(|keeper| _ = keeper.set(runtime.handle().clone()));
    let keep = move || runtime.block_on(pending::<()>());
    std::thread::Builder::new().name(name).spawn(keep).map(drop)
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
        let _current = keeper.get().map(Handle::enter);
        make()
    })
}
