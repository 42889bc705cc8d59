//! The cache of one Redis node, which all workers share. It does no I/O.
//!
//! One connection, the *tracker's*, fills it. Redis sends invalidations there in order with its
//! replies. A *fence* is a command sent on that connection after a request arrived: once its reply
//! is read, so is every invalidation from before the request. A request may therefore use an entry
//! only if it is still [valid](Entry::is_valid) after its fence.

use std::mem::take;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use tokio::sync::{Notify, SetOnce, oneshot};

use super::cache_entry::{CacheBudget, Entry};
use super::cache_table::{Fill, Key, RecentReads, Table};

/// Fences are numbered from 1, in the order in which they are sent.
pub type FenceId = u64;

const OFF: usize = usize::MAX;

pub struct Cache {
    /// Whoever needs both locks takes this one first.
    table: RwLock<Table>,
    queue: Mutex<TrackerQueue>,
    pub budget: Arc<CacheBudget>,
    pub recent_reads: Arc<RecentReads>,
    /// The latest fence that has returned, or was lost with every entry.
    returned_fence: AtomicU64,
    /// How many reads cost the node as much as a fence, or [`OFF`].
    reads_per_fence: AtomicUsize,
    /// Set once the tracker has connected for the first time, and turned the cache on if it can.
    pub has_started: SetOnce<()>,
}

/// What the workers have asked of the tracker.
#[derive(Default)]
struct TrackerQueue {
    /// Wakes the tracker's task. It is `None` while the cache is off.
    tracker: Option<Arc<Notify>>,
    /// The last fence that was given to the tracker.
    sent_fence: FenceId,
    pending: PendingCommands,
    /// Each worker to wake, and the fence that it waits for.
    waiting: Vec<(FenceId, Arc<Notify>)>,
}

#[derive(Default)]
pub struct PendingCommands {
    pub fills: Vec<Fill>,
    /// The entry whose key the fence names, if any worker wants one.
    pub fence_key: Option<Arc<Entry>>,
}

/// The workers' handle to a cache. Its tracker stops when this is dropped.
pub struct CacheHandle {
    cache: Arc<Cache>,
    _held: oneshot::Sender<()>,
}

impl CacheHandle {
    pub fn new(cache: Arc<Cache>) -> (Arc<Self>, oneshot::Receiver<()>) {
        let (_held, ended) = oneshot::channel();
        (Arc::new(Self { cache, _held }), ended)
    }
}

impl Deref for CacheHandle {
    type Target = Cache;

    fn deref(&self) -> &Cache {
        &self.cache
    }
}

/// What workers call.
impl Cache {
    pub fn new(budget: Arc<CacheBudget>, now: Instant) -> Self {
        let table = Table::new(budget.clone(), now);
        Self {
            recent_reads: table.recent_reads.clone(),
            table: RwLock::new(table),
            queue: Mutex::default(),
            budget,
            returned_fence: AtomicU64::new(0),
            reads_per_fence: AtomicUsize::new(OFF),
            has_started: SetOnce::new(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.reads_per_fence.load(Relaxed) != OFF
    }

    pub fn is_worth_a_fence(&self, reads: usize) -> bool {
        reads >= self.reads_per_fence.load(Relaxed)
    }

    pub fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Requests a fill of each key that has no fresh entry by now. `on_entry` gets each key's entry,
    /// and whether this call requested its fill. A fence must be requested afterwards.
    pub fn request_fills<T>(
        &self,
        wanted: impl Iterator<Item = T>,
        key: impl Fn(&T) -> Key,
        now: Instant,
        mut on_entry: impl FnMut(T, Arc<Entry>, bool),
    ) {
        let mut table = self.table_mut();
        let mut queue = self.queue();
        for item in wanted {
            let fill = table.begin_fill(key(&item), now);
            let (Fill::Begun(entry) | Fill::First(entry) | Fill::Refill(entry)) = &fill;
            let is_new = !matches!(fill, Fill::Begun(_));
            on_entry(item, entry.clone(), is_new);
            if is_new {
                queue.pending.fills.push(fill);
            }
        }
        if queue.tracker.is_none() {
            queue.pending.fills.clear();
            table.clear();
        }
    }

    /// Requests a fence that has not been sent yet, and wakes `worker` when that has returned.
    pub fn request_fence(&self, key: &Arc<Entry>, worker: &Arc<Notify>) -> FenceId {
        let mut queue = self.queue();
        let Some(tracker) = queue.tracker.clone() else {
            // No entry is valid, and every fence so far counts as returned.
            worker.notify_one();
            return queue.sent_fence;
        };
        let fence = queue.sent_fence + 1;
        queue.waiting.push((fence, worker.clone()));
        if queue.pending.fence_key.is_none() {
            queue.pending.fence_key = Some(key.clone());
            drop(queue);
            tracker.notify_one();
        }
        fence
    }

    pub fn has_returned(&self, fence: FenceId) -> bool {
        self.returned_fence.load(Acquire) >= fence
    }

    fn queue(&self) -> MutexGuard<'_, TrackerQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the tracker calls.
impl Cache {
    pub fn table_mut(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Also call it when the cost of a fence changes.
    pub fn turn_on(&self, tracker: &Arc<Notify>, reads_per_fence: usize) {
        self.queue().tracker = Some(tracker.clone());
        self.reads_per_fence.store(reads_per_fence, Relaxed);
    }

    /// Invalidates every entry, and only then lets every fence count as returned.
    pub fn turn_off(&self) {
        self.reads_per_fence.store(OFF, Relaxed);
        let mut table = self.table_mut();
        let mut queue = self.queue();
        table.clear();
        queue.tracker = None;
        queue.pending = PendingCommands::default();
        queue.sent_fence += 1;
        self.returned_fence.store(queue.sent_fence, Release);
        for (_, worker) in queue.waiting.drain(..) {
            worker.notify_one();
        }
    }

    /// The fills to send, and the number of the fence that follows them if one was requested.
    pub fn take_commands(&self) -> (PendingCommands, FenceId) {
        let mut queue = self.queue();
        queue.sent_fence += u64::from(queue.pending.fence_key.is_some());
        (take(&mut queue.pending), queue.sent_fence)
    }

    pub fn on_fence_returned(&self, fence: FenceId) {
        self.returned_fence.fetch_max(fence, Release);
        // A woken worker may run at once, and must not find the lock taken.
        let due: Vec<_> = (self.queue().waiting)
            .extract_if(.., |(awaited, _)| *awaited <= fence)
            .collect();
        for (_, worker) in due {
            worker.notify_one();
        }
    }
}
