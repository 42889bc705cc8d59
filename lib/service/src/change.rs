//! Wakes every open connection when something may concern it: a reload, a drain, a removed target.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

static ALL_THREADS: Mutex<Vec<&'static Notify>> = Mutex::new(Vec::new());
static COUNT: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// A waiter takes this one's lock each time that it is polled, so workers do not share one.
    static THIS_THREAD: &'static Notify = {
        let notify = Box::leak(Box::default());
        all_threads().push(notify);
        notify
    };
}

/// How many changes have been announced. Take it before looking at what may change.
#[derive(Clone, Copy, PartialEq)]
pub struct Generation(u32);

pub fn generation() -> Generation {
    Generation(COUNT.load(SeqCst))
}

/// Call this after the change is visible.
pub fn announce() {
    COUNT.fetch_add(1, SeqCst);
    all_threads().iter().for_each(|it| it.notify_waiters());
}

/// Completes at the first change after this call, even one that comes before it is polled. So call
/// it before looking at what may change.
pub fn next() -> Notified<'static> {
    THIS_THREAD.with(|notify| notify.notified())
}

/// Runs `check` now and after each change, until it finds something.
pub async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        let changed = next();
        if let Some(found) = check() {
            return found;
        }
        changed.await;
    }
}

fn all_threads() -> MutexGuard<'static, Vec<&'static Notify>> {
    ALL_THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}
