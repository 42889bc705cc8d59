//! Wakes every open connection when something may concern it: a reload, a drain, a removed target.

use std::future::pending;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

static COUNT: AtomicU64 = AtomicU64::new(0);
static WAITERS: Notify = Notify::const_new();

/// Call this after the change is visible.
pub fn announce() {
    COUNT.fetch_add(1, Ordering::SeqCst);
    WAITERS.notify_waiters();
}

/// How many changes there have been.
pub fn count() -> u64 {
    COUNT.load(Ordering::SeqCst)
}

/// Waits for a change after the first `seen`. The future must stay in the task that first polls it.
pub async fn after(seen: u64) {
    unless_after(seen, pending::<()>()).await;
}

/// Runs `work`, unless there is a change [`after`] the first `seen`. It too must stay in its task.
pub fn unless_after<F: Future>(seen: u64, work: F) -> UnlessAfter<F> {
    UnlessAfter {
        notified: WAITERS.notified(),
        seen,
        is_registered: false,
        work,
    }
}

pin_project! {
    /// Every open connection holds one, and an `async fn` would be twice as large.
    pub struct UnlessAfter<F> {
        #[pin]
        notified: Notified<'static>,
        seen: u64,
        is_registered: bool,
        #[pin]
        work: F,
    }
}

impl<F: Future> Future for UnlessAfter<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        let this = self.project();
        // A busy connection polls this at each wake-up, and must not take the waiters' lock then.
        let is_notified =
            !std::mem::replace(this.is_registered, true) && this.notified.poll(cx).is_ready();
        if is_notified || count() != *this.seen {
            return Poll::Ready(None);
        }
        this.work.poll(cx).map(Some)
    }
}

/// Runs `check` now and after each change, until it finds something.
pub async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        let seen = count();
        if let Some(found) = check() {
            return found;
        }
        after(seen).await;
    }
}
