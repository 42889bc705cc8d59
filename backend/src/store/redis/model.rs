//! The cache's promise, checked against a model of Redis over seeded interleavings: an answer
//! reflects every write that was applied before its request arrived.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyhop_redis::{Address, Scanner};
use fastrand::Rng;
use inventory::format::split_key;

use super::cache::{Cache, MAX_AGE};
use super::cache_entry::CacheBudget;
use super::pipeline::{NodeInfo, Pipeline, RoleCheck};
use super::queue::Priority;
use super::request::{PendingRequest, Retry};
use crate::metrics::METRICS;
use crate::query::Query;
use crate::requester::Requester;

const SKUS: usize = 3;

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
    commands: VecDeque<Vec<Vec<u8>>>,
    output: VecDeque<u8>,
}

impl Key {
    fn change(&mut self, due: Instant) {
        self.version += 1;
        self.due.push((self.version, due));
    }
}

impl Redis {
    fn execute(&mut self) {
        let Some(command) = self.commands.pop_front() else {
            return;
        };
        let words: Vec<&[u8]> = command.iter().map(Vec::as_slice).collect();
        let is_tracking = std::mem::take(&mut self.tracks_next);
        let reply = match words[..] {
            [b"CLIENT", ..] => {
                self.tracks_next = true;
                "+OK\r\n".to_owned()
            }
            [b"CLUSTER", ..] => format!("*1\r\n:{}\r\n", self.slot_map),
            _ => self.execute_on_key(&words, is_tracking),
        };
        self.output.extend(reply.bytes());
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
                self.output.extend(b">2\r\n$10\r\ninvalidate\r\n_\r\n");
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
            self.output.extend(
                format!(">2\r\n$10\r\ninvalidate\r\n*1\r\n$12\r\n{{sku:{sku}}}:full\r\n").bytes(),
            );
        }
    }

    fn accept(&mut self, mut bytes: &[u8]) {
        let mut scanner = Scanner::default();
        while let Some(command) = scanner.scan(bytes).unwrap() {
            self.commands
                .push_back(command.strings().map(<[u8]>::to_vec).collect());
            bytes = &bytes[command.raw.len()..];
        }
    }

    fn disconnect(&mut self) {
        self.keys.iter_mut().for_each(|key| key.is_tracked = false);
        self.tracks_next = false;
        self.commands.clear();
        self.output.clear();
    }
}

/// Runs one history, and returns how many requests were answered.
fn run(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut now = Instant::now();
    let is_cluster = seed.is_multiple_of(2);
    let budget = Arc::new(CacheBudget::new(1 << 20));
    let connect = |now| {
        let address = Address::Tcp {
            host: "model".into(),
            port: 1,
        };
        let node = NodeInfo {
            address,
            is_cluster,
            is_replica: false,
            speaks_resp3: true,
            reads_per_fence: 0,
            role_check: RoleCheck::Never,
        };
        Pipeline::new(
            node,
            Some(Cache::new(budget.clone(), now)),
            Duration::from_secs(3600),
            now,
        )
    };
    let mut redis = Redis {
        is_cluster,
        ..Redis::default()
    };
    let mut pipeline = connect(now);
    let mut scanner = Scanner::default();
    let mut input = Vec::new();
    // Entries expire only in a history with few enough changes.
    let change_rarity = rng.choice([1, 4, 10]).unwrap();
    let mut requests: Vec<(Rc<PendingRequest>, u32)> = Vec::new();
    let requester = Requester::new();
    let mut answered = 0;
    for step in 0..4000 {
        match rng.u16(..1000) {
            0..120 => {
                let sku = rng.usize(..SKUS);
                let form = format!("sku={sku}{}", if rng.bool() { "&location=L" } else { "" });
                let request = PendingRequest::new(
                    0,
                    Query::parse(None, &[form.as_bytes()]).unwrap(),
                    &requester,
                );
                request.allowance.begin_round(1, Some(100));
                request.buffer().begin_round();
                let due = redis.keys[sku].due.iter().filter(|(_, due)| *due <= now);
                pipeline.read(&request, 0, Priority::Waiting).unwrap();
                requests.push((request, due.map(|(version, _)| *version).max().unwrap_or(0)));
            }
            120..250 => {
                let mut bytes = Vec::new();
                pipeline.flush(&mut bytes, now);
                redis.accept(&bytes);
            }
            250..550 => redis.execute(),
            550..800 => {
                input.extend(
                    redis
                        .output
                        .drain(..rng.usize(..60).min(redis.output.len())),
                );
                let used = pipeline.receive(&mut scanner, &input, now).unwrap();
                input.drain(..used);
            }
            800..830 if rng.u8(..change_rarity) == 0 => redis.change(&mut rng, now),
            830..850 => {
                now += Duration::from_millis(rng.choice([10, 90, 400, 1100]).unwrap());
                pipeline.cache.as_mut().unwrap().evict_expired(now);
            }
            850 => {
                pipeline = connect(now);
                redis.disconnect();
                scanner = Scanner::default();
                input.clear();
            }
            // A request may wake long after its replies, when much has changed.
            _ => requests.retain_mut(|(request, oldest)| {
                if request.buffer().outstanding > 0 {
                    return true;
                }
                let retry = request.buffer().retries.pop();
                match retry {
                    Some((_, Retry::Moved(_))) => return false,
                    Some((sku, retry)) => {
                        pipeline.retry(request, sku, &retry);
                        return true;
                    }
                    None => {}
                }
                if let Some([b'{', digits @ .., b'}']) = request
                    .buffer()
                    .take_records(&request.query)
                    .0
                    .last_chunk::<8>()
                {
                    let version: u32 = str::from_utf8(digits).unwrap().parse().unwrap();
                    assert!(
                        version >= *oldest,
                        "seed {seed}, step {step}: version {version} after {oldest}"
                    );
                }
                answered += 1;
                false
            }),
        }
    }
    drop((pipeline, requests));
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
