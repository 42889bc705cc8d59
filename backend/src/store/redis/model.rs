//! The cache's promise, checked against a model of Redis over seeded interleavings of
//! several workers and their tracker: an answer
//! reflects every write that was applied before its request arrived.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyhop_redis::{Address, Scanner};
use fastrand::Rng;
use inventory::format::split_key;

use super::cache::{Cache, CacheHandle};
use super::cache_entry::CacheBudget;
use super::cache_table::MAX_AGE;
use super::link::{NodeInfo, ReplyHandler};
use super::pipeline::Pipeline;
use super::queue::Priority;
use super::request::{PendingRequest, Retry};
use super::tracker::Tracker;
use crate::metrics::METRICS;
use crate::query::Query;
use crate::requester::Requester;

const SKUS: usize = 3;
const WORKERS: usize = 3;
/// The tracker's connection follows the workers'.
const TRACKER: usize = WORKERS;

#[derive(Clone, Default)]
struct Key {
    /// Rises with every change. The second record holds it, and the first never changes.
    version: u32,
    exists: bool,
    has_ttl: bool,
    has_field_ttl: bool,
    is_denied: bool,
    is_tracked: bool,
    has_moved: bool,
    /// Each version, and from when answers must be at least that new.
    due: Vec<(u32, Instant)>,
}

#[derive(Default)]
struct Redis {
    keys: [Key; SKUS],
    is_cluster: bool,
    slot_map: u32,
    tracks_next: bool,
    sockets: [Socket; WORKERS + 1],
}

#[derive(Default)]
struct Socket {
    commands: VecDeque<Vec<Vec<u8>>>,
    output: VecDeque<u8>,
    /// What the backend has read and not yet used.
    input: Vec<u8>,
    scanner: Scanner,
}

impl Key {
    fn change(&mut self, due: Instant) {
        self.version += 1;
        self.due.push((self.version, due));
    }
}

impl Redis {
    fn execute(&mut self, socket: usize) {
        let Some(command) = self.sockets[socket].commands.pop_front() else {
            return;
        };
        let words: Vec<&[u8]> = command.iter().map(Vec::as_slice).collect();
        let is_tracking = socket == TRACKER && std::mem::take(&mut self.tracks_next);
        let reply = match words[..] {
            [b"CLIENT", ..] => {
                self.tracks_next = true;
                "+OK\r\n".to_owned()
            }
            [b"CLUSTER", ..] => self.slots(),
            _ => self.execute_on_key(&words, is_tracking),
        };
        self.sockets[socket].output.extend(reply.bytes());
    }

    fn slots(&self) -> String {
        format!("*1\r\n:{}\r\n", self.slot_map)
    }

    fn execute_on_key(&mut self, words: &[&[u8]], is_tracking: bool) -> String {
        let sku = usize::from(split_key(words[1]).unwrap().0[0] - b'0');
        let key = &mut self.keys[sku];
        if key.has_moved {
            return "-MOVED 1 other:1\r\n".to_owned();
        } else if key.is_denied {
            return "-NOPERM no permissions to access a key\r\n".to_owned();
        }
        key.is_tracked |= is_tracking;
        let first = "$2\r\n{}\r\n";
        let second = format!("$8\r\n{{{:06}}}\r\n", key.version);
        let ttl = |has_ttl| if has_ttl { ":50\r\n" } else { ":-1\r\n" };
        match (words, key.exists) {
            ([b"PTTL", _], false) => ":-2\r\n".to_owned(),
            ([b"PTTL", _], true) => ttl(key.has_ttl).to_owned(),
            ([b"HGETALL", _], true) => format!("%2\r\n$1\r\nK\r\n{first}$1\r\nL\r\n{second}"),
            ([b"HGETALL", _], false) => "%0\r\n".to_owned(),
            ([b"HMGET", ..], true) => format!("*1\r\n{second}"),
            ([b"HMGET", ..], false) => "*1\r\n_\r\n".to_owned(),
            (_, true) => format!("*2\r\n{first}{second}"),
            (_, false) => "*0\r\n".to_owned(),
        }
    }

    /// Another client, or time, changes something.
    fn change(&mut self, rng: &mut Rng, now: Instant) {
        let sku = rng.usize(..SKUS);
        let key = &mut self.keys[sku];
        match rng.u8(..40) {
            _ if key.has_moved && rng.u8(..4) > 0 => key.change(now),
            // A slot that returns comes with its keys, and restoring those invalidates them.
            _ if key.has_moved => {
                key.has_moved = false;
                self.slot_map += 1;
                self.invalidate(sku);
            }
            _ if key.has_ttl => {
                key.exists = false;
                key.has_ttl = false;
                key.change(now);
            }
            0 if self.is_cluster => {
                key.has_moved = true;
                self.slot_map += 1;
            }
            _ if key.is_denied => {
                key.is_denied = false;
                self.invalidate(sku);
            }
            // A field expires, with no invalidation.
            _ if key.has_field_ttl && rng.bool() => key.change(now + MAX_AGE),
            // SWAPDB, with a database that has the same keys.
            1..=3 => {
                let swapped = self.keys.iter_mut().filter(|key| key.exists);
                swapped.for_each(|key| key.change(now + MAX_AGE));
            }
            7 | 8 => {
                key.is_denied = true;
                key.change(now + MAX_AGE);
            }
            4 => {
                for key in &mut self.keys {
                    key.exists = false;
                    key.has_ttl = false;
                    key.is_tracked = false;
                    key.change(now);
                }
                self.sockets[TRACKER]
                    .output
                    .extend(b">2\r\n$10\r\ninvalidate\r\n_\r\n");
            }
            kind => {
                key.exists = kind != 5;
                key.has_ttl = kind == 6;
                key.has_field_ttl = kind == 9;
                key.change(now);
                self.invalidate(sku);
            }
        }
    }

    fn invalidate(&mut self, sku: usize) {
        if std::mem::take(&mut self.keys[sku].is_tracked) {
            self.sockets[TRACKER].output.extend(
                format!(">2\r\n$10\r\ninvalidate\r\n*1\r\n$12\r\n{{sku:{sku}}}:full\r\n").bytes(),
            );
        }
    }

    fn disconnect_tracker(&mut self) {
        self.keys.iter_mut().for_each(|key| key.is_tracked = false);
        self.tracks_next = false;
        self.sockets[TRACKER] = Socket::default();
    }
}

impl Socket {
    fn flush(&mut self, from: &mut impl ReplyHandler, now: Instant) {
        let mut written = Vec::new();
        from.flush(&mut written, now);
        let mut bytes = &written[..];
        let mut scanner = Scanner::default();
        while let Some(command) = scanner.scan(bytes).unwrap() {
            self.commands
                .push_back(command.strings().map(<[u8]>::to_vec).collect());
            bytes = &bytes[command.raw.len()..];
        }
    }

    fn deliver(&mut self, bytes: usize, to: &mut impl ReplyHandler, now: Instant) {
        self.input
            .extend(self.output.drain(..bytes.min(self.output.len())));
        let used = to.receive(&mut self.scanner, &self.input, now).unwrap();
        self.input.drain(..used);
    }
}

/// A request, and the oldest version that its answer may have.
type Request = (Rc<PendingRequest>, u32);

fn begin_request(rng: &mut Rng, redis: &Redis, pipeline: &mut Pipeline, now: Instant) -> Request {
    let sku = rng.usize(..SKUS);
    let form = format!("sku={sku}{}", if rng.bool() { "&location=L" } else { "" });
    let query = Query::parse(None, &[form.as_bytes()]).unwrap();
    let request = PendingRequest::new(0, query, &Requester::new());
    request.allowance.begin_round(1, Some(100));
    request.buffer().begin_round();
    pipeline.read(&request, 0, Priority::New).unwrap();
    let due = redis.keys[sku].due.iter().filter(|(_, due)| *due <= now);
    (request, due.map(|(version, _)| *version).max().unwrap_or(0))
}

/// Returns whether the request has ended.
fn wake_request((request, oldest): &Request, pipeline: &mut Pipeline, seed: u64) -> bool {
    if request.buffer().outstanding > 0 {
        return false;
    }
    let retry = request.buffer().retries.pop();
    match retry {
        Some((_, Retry::Moved(_))) => return true,
        Some((sku, retry)) => {
            pipeline.retry(request, sku, &retry);
            return false;
        }
        None => {}
    }
    let (records, _) = request.buffer().take_records(&request.query);
    if let Some([b'{', digits @ .., b'}']) = records.last_chunk::<8>() {
        let version: u32 = str::from_utf8(digits).unwrap().parse().unwrap();
        assert!(
            version >= *oldest,
            "seed {seed}: version {version} after {oldest}"
        );
    }
    true
}

/// Runs one history, and returns how many requests were answered.
fn run(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut now = Instant::now();
    let mut redis = Redis {
        is_cluster: seed.is_multiple_of(2),
        ..Redis::default()
    };
    let node = NodeInfo {
        address: Address::Tcp {
            host: "model".into(),
            port: 1,
        },
        is_cluster: redis.is_cluster,
        is_replica: false,
        speaks_resp3: true,
        reads_per_fence: 0,
        role_check: None,
    };
    let budget = Arc::new(CacheBudget::new(1 << 20));
    let cache = Arc::new(Cache::new(budget.clone(), now));
    let (handle, _) = CacheHandle::new(cache.clone());
    let timeout = Duration::from_secs(3600);
    let connect = |now| {
        Pipeline::new(
            node.clone(),
            Some(handle.clone()),
            Arc::default(),
            timeout,
            now,
        )
    };
    let mut pipelines = [now; WORKERS].map(connect);
    let mut tracker = None;
    let mut requests: [Vec<Request>; WORKERS] = Default::default();
    // Entries expire only in a history with few enough changes.
    let change_rarity = rng.choice([1, 4, 10]).unwrap();
    let mut answered = 0;
    for _ in 0..5000 {
        let worker = rng.usize(..WORKERS);
        let pipeline = &mut pipelines[worker];
        match (rng.u16(..1400), &mut tracker) {
            (0..120, _) => requests[worker].push(begin_request(&mut rng, &redis, pipeline, now)),
            (120..250, _) => redis.sockets[worker].flush(pipeline, now),
            (250..370, _) => redis.execute(worker),
            (370..550, _) => redis.sockets[worker].deliver(rng.usize(..60), pipeline, now),
            (550..650, _) => _ = pipeline.on_wake(),
            (650..740, Some(tracker)) => redis.sockets[TRACKER].flush(tracker, now),
            (740..960, Some(_)) => redis.execute(TRACKER),
            (960..1160, Some(tracker)) => {
                redis.sockets[TRACKER].deliver(rng.usize(..60), tracker, now)
            }
            (650..700, None) => {
                let wake = Some(Arc::default());
                redis.disconnect_tracker();
                tracker = Some(Tracker::new(
                    node.clone(),
                    cache.clone(),
                    wake,
                    redis.slots().into(),
                ));
            }
            (1160..1190, _) if rng.u8(..change_rarity) == 0 => redis.change(&mut rng, now),
            (1190..1210, tracker) => {
                now += Duration::from_millis(rng.choice([10, 90, 400, 1100]).unwrap());
                tracker.iter_mut().for_each(|tracker| tracker.on_tick(now));
            }
            (1210, _) => {
                *pipeline = connect(now);
                redis.sockets[worker] = Socket::default();
            }
            (1211, tracker) => *tracker = None,
            // A request may wake long after its replies, when much has changed.
            _ => {
                let ended = requests[worker].extract_if(.., |it| wake_request(it, pipeline, seed));
                answered += ended.count();
            }
        }
    }
    drop((pipelines, tracker, requests, redis));
    assert_eq!(budget.used(), 0, "seed {seed}");
    answered
}

#[test]
fn no_interleaving_gives_a_stale_answer() {
    let first = seed::get();
    let answered: usize = (0..600).map(|n| run(first.wrapping_add(n))).sum();
    let hits = METRICS.cache_hits.get() as usize;
    assert!(
        answered > 100_000 && hits > answered / 5,
        "too little was tested: {hits} hits in {answered}"
    );
}
