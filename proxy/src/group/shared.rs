//! Lets groups that repeat the same health check or DNS lookup share one run of it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;
use std::time::Duration;

use service::change::{self, Generation};
use tokio::sync::OnceCell;
use tokio::time::Instant;

/// A result is shared for this fraction of its interval, so any number of groups cost ten runs in each.
const SHARED_FRACTION: u32 = 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Shared<K, V> {
    runs: RefCell<Runs<K, V>>,
    next_sweep: Cell<Instant>,
}

/// By the key and the interval.
type Runs<K, V> = HashMap<(K, Duration), Rc<Run<V>>>;

struct Run<V> {
    result: OnceCell<V>,
    expires: Instant,
    /// Nothing from before a reload is used after it.
    began: Generation,
}

impl<K: Eq + Hash, V: Clone> Shared<K, V> {
    pub(super) fn new() -> Rc<Self> {
        Rc::new(Self {
            runs: RefCell::default(),
            next_sweep: Instant::now().into(),
        })
    }

    /// The result of a run for `key` that is under way or has just begun, or else that of `work`.
    /// A caller that asks once in each `interval` never gets the same run twice.
    pub(super) async fn get(&self, key: K, interval: Duration, work: impl Future<Output = V>) -> V {
        let run = self.current_run(key, interval);
        run.result.get_or_init(|| work).await.clone()
    }

    fn current_run(&self, key: K, interval: Duration) -> Rc<Run<V>> {
        let now = Instant::now();
        let is_current = |run: &Run<V>| {
            run.began == change::generation() && (now < run.expires || !run.result.initialized())
        };
        let start = || {
            Rc::new(Run {
                result: OnceCell::new(),
                expires: now + interval / SHARED_FRACTION,
                began: change::generation(),
            })
        };
        let mut runs = self.runs.borrow_mut();
        if self.next_sweep.get() <= now {
            self.next_sweep.set(now + SWEEP_INTERVAL);
            runs.retain(|_, run| is_current(run));
        }
        let run = runs.entry((key, interval)).or_insert_with(start);
        if !is_current(run) {
            *run = start();
        }
        run.clone()
    }
}
