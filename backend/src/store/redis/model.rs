//! The cache's promise, checked against a model of Redis over seeded interleavings: an answer
//! reflects every write that was applied before its request arrived.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyhop_redis::Address;
use fastrand::Rng;
use inventory::format::split_key;

use super::cache::{Cache, MAX_AGE, Room};
use super::request::{Lookup, Retry};
use super::scanner::Scanner;
use super::session::{Node, Session};
use crate::metrics::METRICS;
use crate::query::Query;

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
    slot_map: u32,
    knows_field_ttls: bool,
    tracks_next: bool,
    watched: Option<usize>,
    is_touched: bool,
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
            [b"CLIENT", b"INFO"] => {
                let flags = if self.is_touched { "td" } else { "tU" };
                format!("=22\r\ntxt:id=1 flags={flags} db=0\r\n")
            }
            [b"CLIENT", ..] => {
                self.tracks_next = true;
                "+OK\r\n".to_owned()
            }
            [b"UNWATCH"] => {
                (self.watched, self.is_touched) = (None, false);
                "+OK\r\n".to_owned()
            }
            [b"PING"] => "+PONG\r\n".to_owned(),
            [b"CLUSTER", ..] => format!("*1\r\n:{}\r\n", self.slot_map),
            [b"HPTTL", ..] if !self.knows_field_ttls => "-ERR unknown command\r\n".to_owned(),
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
        let (first, second) = ("$2\r\n{}\r\n", format!("$8\r\n{{{:06}}}\r\n", key.version));
        let ttl = |has_ttl| if has_ttl { ":50\r\n" } else { ":-1\r\n" };
        match (words, key.exists) {
            ([b"WATCH", _], _) => {
                self.watched = Some(sku);
                "+OK\r\n".to_owned()
            }
            ([b"PTTL", _], false) => ":-2\r\n".to_owned(),
            ([b"PTTL", _], true) => ttl(key.has_ttl).to_owned(),
            ([b"HPTTL", _, _, b"2", ..], true) => {
                format!("*2\r\n:-1\r\n{}", ttl(key.has_field_ttl))
            }
            ([b"HPTTL", ..], _) => "*1\r\n:-2\r\n".to_owned(),
            ([b"HGETALL", _], true) => format!("%2\r\n$1\r\nK\r\n{first}$1\r\nL\r\n{second}"),
            ([b"HGETALL", _], false) => "%0\r\n".to_owned(),
            ([b"HMGET", _, b"K"], true) => format!("*1\r\n{first}"),
            ([b"HMGET", ..], true) => format!("*1\r\n{second}"),
            ([b"HMGET", ..], false) => "*1\r\n_\r\n".to_owned(),
            (_, true) => format!("*2\r\n{first}{second}"),
            (_, false) => "*0\r\n".to_owned(),
        }
    }

    /// Another client, or time, changes something.
    fn change(&mut self, rng: &mut Rng, is_cluster: bool, now: Instant) {
        let sku = rng.usize(..SKUS);
        let key = &mut self.keys[sku];
        match rng.u8(..40) {
            _ if key.has_moved && rng.u8(..4) > 0 => key.change(now),
            // A slot that returns comes with its keys, and restoring those is announced.
            _ if key.has_moved => {
                key.has_moved = false;
                self.slot_map += 1;
                self.announce(sku);
            }
            _ if key.has_ttl => {
                (key.exists, key.has_ttl) = (false, false);
                key.change(now);
            }
            0 if is_cluster => {
                key.has_moved = true;
                self.slot_map += 1;
            }
            _ if key.is_denied => {
                key.is_denied = false;
                self.announce(sku);
            }
            // A field expires, in silence.
            _ if key.has_field_ttl && rng.bool() => key.change(now + MAX_AGE),
            // SWAPDB, with a database that has the same keys.
            1..=3 => {
                let swapped = self.keys.iter_mut().filter(|key| key.exists);
                swapped.for_each(|key| key.change(now + MAX_AGE));
                self.is_touched |= self.watched.is_some_and(|sku| self.keys[sku].exists);
            }
            7 | 8 => {
                key.is_denied = true;
                key.change(now + MAX_AGE);
            }
            4 => {
                for key in &mut self.keys {
                    (key.exists, key.has_ttl, key.is_tracked) = (false, false, false);
                    key.change(now);
                }
                self.is_touched = true;
                self.output.extend(b">2\r\n$10\r\ninvalidate\r\n_\r\n");
            }
            kind => {
                (key.exists, key.has_ttl) = (kind != 5, kind == 6);
                key.has_field_ttl = kind == 9 && self.knows_field_ttls;
                key.change(now);
                self.announce(sku);
            }
        }
    }

    fn announce(&mut self, sku: usize) {
        self.is_touched |= self.watched == Some(sku);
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

    fn hang_up(&mut self) {
        self.keys.iter_mut().for_each(|key| key.is_tracked = false);
        (self.tracks_next, self.watched, self.is_touched) = (false, None, false);
        self.commands.clear();
        self.output.clear();
    }
}

/// Runs one history, and returns how many requests were answered.
fn run(seed: u64) -> usize {
    let (mut rng, mut now, is_cluster) =
        (Rng::with_seed(seed), Instant::now(), seed.is_multiple_of(2));
    let room = Arc::new(Room::new(1 << 20));
    let connect = |now| {
        let address = Address::Tcp {
            host: "model".into(),
            port: 1,
        };
        let node = Node {
            address,
            is_cluster,
            is_replica: false,
            speaks_resp3: true,
            // Half of the models then turn out to know `HPTTL` all the same.
            predates_field_expiry: true,
            reads_per_fence: 0,
        };
        Session::new(node, Some(Cache::new(room.clone(), now)))
    };
    let (mut redis, mut session, mut input) = (Redis::default(), connect(now), Vec::new());
    redis.knows_field_ttls = rng.bool();
    // Entries are renewed only in a history that is calm enough for them to grow old.
    let calm = rng.choice([1, 4, 10]).unwrap();
    let mut requests: Vec<(Rc<Lookup>, u32)> = Vec::new();
    let mut answered = 0;
    for step in 0..4000 {
        match rng.u16(..1000) {
            0..120 => {
                let sku = rng.usize(..SKUS);
                let form = format!("sku={sku}{}", if rng.bool() { "&location=L" } else { "" });
                let lookup = Lookup::new(Query::parse(None, &[form.as_bytes()]).unwrap(), now);
                let due = redis.keys[sku].due.iter().filter(|(_, due)| *due <= now);
                session.read(&lookup, 0);
                requests.push((lookup, due.map(|(version, _)| *version).max().unwrap_or(0)));
            }
            120..250 => {
                let mut bytes = Vec::new();
                session.flush(&mut bytes, now);
                redis.accept(&bytes);
            }
            250..550 => redis.execute(),
            550..800 => {
                input.extend(
                    redis
                        .output
                        .drain(..rng.usize(..60).min(redis.output.len())),
                );
                let (used, _) = session.receive(&input, now).unwrap();
                input.drain(..used);
            }
            800..830 if rng.u8(..calm) == 0 => redis.change(&mut rng, is_cluster, now),
            830..850 => {
                now += Duration::from_millis(rng.choice([10, 90, 400, 1100]).unwrap());
                session.sweep(now);
            }
            850 => {
                session = connect(now);
                redis.hang_up();
                input.clear();
            }
            // Requests wake whenever they do, so late that much may have changed.
            _ => requests.retain_mut(|(lookup, oldest)| {
                if lookup.is_expecting() {
                    return true;
                }
                match lookup.take_retries().pop() {
                    Some((_, Retry::Moved(_))) => return false,
                    Some(_) => {
                        session.read_directly(lookup, 0, false);
                        return true;
                    }
                    None => {}
                }
                if let Some([b'{', digits @ .., b'}']) = lookup.take_records().0.last_chunk::<8>() {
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
    drop((session, requests));
    assert_eq!(room.used(), 0, "seed {seed}");
    answered
}

#[test]
fn no_interleaving_gives_a_stale_answer() {
    let answered: usize = (0..600).map(run).sum();
    let (hits, renewals) = (
        METRICS.cache_hits.get() as usize,
        METRICS.cache_renewals.get(),
    );
    assert!(
        answered > 100_000 && hits > answered / 5 && renewals > 2_000,
        "too little was tested: {hits} hits and {renewals} renewals in {answered}"
    );
}
