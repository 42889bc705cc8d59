//! Wakes every open connection when something may concern it: a reload, a drain, a removed target.

use std::sync::LazyLock;

use tokio::sync::watch;

static CHANGES: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

/// Call this after the change is visible.
pub fn announce() {
    CHANGES.send_replace(());
}

/// Subscribe before looking at what may change, so that no change is missed.
pub fn subscribe() -> watch::Receiver<()> {
    CHANGES.subscribe()
}

/// Runs `check` now and after each change, until it finds something.
pub async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let mut changes = subscribe();
    loop {
        if let Some(found) = check() {
            return found;
        }
        let _ = changes.changed().await;
    }
}
