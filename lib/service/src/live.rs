//! The list of open connections, which wakes them for a change, and lets `ctl` see and close them.
//!
//! An entry is little more than a waker. A connection describes itself only when it is asked, in its
//! own task, so nothing is copied or locked while nobody looks.

use std::cell::RefCell;
use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};
use std::time::Instant;

use slab::Slab;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_local, yield_now};
use transport::CertificateDer;

use crate::change::{self, Generation};
use crate::client::ListenerSpec;

/// A worker's other connections run after it has asked this many.
const BATCH: usize = 64;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
static WORKERS: Mutex<Vec<mpsc::Sender<Survey>>> = Mutex::new(Vec::new());

thread_local! {
    static LIST: RefCell<List> = RefCell::default();
}

/// A connection's place in the list of its thread.
pub struct Registration {
    key: u32,
    generation: Generation,
}

/// What a connection says of itself.
pub struct Description {
    pub client: SocketAddr,
    pub listener: Arc<ListenerSpec>,
    pub accepted: Instant,
    /// The client's. It is parsed later, off the worker.
    pub certificate: Option<CertificateDer<'static>>,
    pub server_name: Option<String>,
    pub target: Option<String>,
    /// From the client, and to it.
    pub bytes: [u64; 2],
}

/// The connection must be reset now.
pub struct Killed;

/// Unique among a process and those that it has replaced.
pub struct ConnectionId(pub(crate) u64);

#[derive(Default)]
struct List {
    entries: Slab<Entry>,
    answers: Vec<(u64, Description)>,
    unanswered: usize,
    /// It is dropped with the last answer.
    on_answered: Option<oneshot::Sender<()>>,
}

struct Entry {
    serial: u64,
    waker: Option<Waker>,
    question: Option<Question>,
}

#[derive(Clone, Copy, PartialEq)]
enum Question {
    Describe,
    Kill,
}

struct Survey {
    /// The serial numbers to kill. Without them, every connection is described.
    to_kill: Option<Arc<HashSet<u64>>>,
    reply: oneshot::Sender<Vec<(u64, Description)>>,
}

impl Registration {
    /// The first check of the connection must cover every change up to `generation`.
    pub fn new(generation: Generation) -> Self {
        let entry = Entry {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            waker: None,
            question: None,
        };
        let key = LIST.with_borrow_mut(|list| list.entries.insert(entry)) as u32;
        Self { key, generation }
    }

    pub fn id(&self) -> ConnectionId {
        ConnectionId(LIST.with_borrow(|list| list.entries[self.key as usize].serial))
    }

    /// True once for any number of changes. Then check that the connection is still allowed.
    pub fn take_change(&mut self) -> bool {
        let now = change::generation();
        std::mem::replace(&mut self.generation, now) != now
    }

    /// Call this each time that the task runs. It is then woken for each change and each question.
    pub fn answer(
        &self,
        cx: &Context,
        describe: impl FnOnce() -> Description,
    ) -> Result<(), Killed> {
        LIST.with_borrow_mut(|list| {
            let entry = &mut list.entries[self.key as usize];
            if !(entry.waker.as_ref()).is_some_and(|it| it.will_wake(cx.waker())) {
                entry.waker = Some(cx.waker().clone());
            }
            let Some(question) = entry.question.take() else {
                return Ok(());
            };
            list.answers.push((entry.serial, describe()));
            list.count_answer();
            match question {
                Question::Describe => Ok(()),
                Question::Kill => Err(Killed),
            }
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        LIST.with_borrow_mut(|list| {
            if list.entries.remove(self.key as usize).question.is_some() {
                list.count_answer();
            }
        });
    }
}

impl std::fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        static PID: std::sync::LazyLock<u32> = std::sync::LazyLock::new(std::process::id);
        write!(f, "{}-{}", *PID, self.0)
    }
}

impl List {
    fn count_answer(&mut self) {
        self.unanswered -= 1;
        if self.unanswered == 0 {
            self.on_answered = None;
        }
    }

    /// Returns whether it has asked any.
    fn ask(&mut self, keys: std::ops::Range<usize>, to_kill: Option<&HashSet<u64>>) -> bool {
        let before = self.unanswered;
        for key in keys {
            let Some(entry) = self.entries.get_mut(key) else {
                continue;
            };
            entry.question = match to_kill {
                None => Some(Question::Describe),
                Some(serials) if serials.contains(&entry.serial) => Some(Question::Kill),
                Some(_) => continue,
            };
            entry.waker.iter().for_each(Waker::wake_by_ref);
            self.unanswered += 1;
        }
        self.unanswered > before
    }
}

/// Every open connection, with its serial number.
pub(crate) async fn describe() -> Vec<(u64, Description)> {
    survey(None).await
}

/// Returns those that were still open.
pub(crate) async fn kill(serials: HashSet<u64>) -> Vec<(u64, Description)> {
    survey(Some(serials.into())).await
}

async fn survey(to_kill: Option<Arc<HashSet<u64>>>) -> Vec<(u64, Description)> {
    let workers = workers().clone();
    let mut all = Vec::new();
    for worker in workers {
        let (reply, answers) = oneshot::channel();
        let to_kill = to_kill.clone();
        let _ = worker.send(Survey { to_kill, reply }).await;
        all.extend(answers.await.unwrap_or_default());
    }
    all
}

/// Call this once on each thread that has connections.
pub(crate) fn wake_on_changes() {
    spawn_local(change::until(|| {
        LIST.with_borrow(|list| {
            let wakers = list.entries.iter().flat_map(|(_, entry)| &entry.waker);
            wakers.for_each(Waker::wake_by_ref);
        });
        None::<()>
    }));
}

/// Call this once on each thread whose connections `ctl` should see.
pub(crate) fn answer_surveys() {
    let (sender, mut surveys) = mpsc::channel::<Survey>(1);
    workers().push(sender);
    spawn_local(async move {
        while let Some(Survey { to_kill, reply }) = surveys.recv().await {
            let end = LIST.with_borrow(|list| list.entries.capacity());
            for start in (0..end).step_by(BATCH) {
                if LIST.with_borrow_mut(|list| list.ask(start..start + BATCH, to_kill.as_deref())) {
                    yield_now().await;
                }
            }
            let (sender, answered) = oneshot::channel();
            LIST.with_borrow_mut(move |list| {
                list.on_answered = (list.unanswered > 0).then_some(sender)
            });
            let _ = answered.await;
            let _ = reply.send(LIST.with_borrow_mut(|list| std::mem::take(&mut list.answers)));
        }
    });
}

fn workers() -> MutexGuard<'static, Vec<mpsc::Sender<Survey>>> {
    WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}
