//! Seeded pauses, restarts, failovers, reloads and cancellations, under a light load. An answer may
//! fail or be aborted, but one that ends well must be whole and hold every acknowledged write.
//!
//! It runs for a minute, or for `HARNESS_FAULT_SECONDS`.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use harness::{Folder, Peer, Redis, Signal, wait_until};

use crate::failover::fail_over;
use crate::fixture::{Backend, info, key, numbers, record, stock};
use crate::http2::{cancel, get, open};
use crate::replicas::primary;

/// More than a first batch, so that the longest answers are streamed.
const SKUS: usize = 150;
/// Most writes go to these, and every request names them.
const HOT_SKUS: usize = 4;
const THINK_TIME: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
enum Fault {
    PausePrimary,
    PauseBackend,
    KillConnections,
    RestartPrimary,
    /// It comes back as a second primary, with no data.
    RestartReplica,
    Failover,
    Reload,
    ReloadWithWrongPassword,
}

/// A SKU's quantity only rises, so it serves as a version.
#[derive(Default)]
struct Versions {
    sent: AtomicU64,
    acknowledged: AtomicU64,
}

struct Run {
    backend: Backend,
    urls: [String; 2],
    /// The index of the node to write to. Holding it stops the writes.
    primary: Mutex<usize>,
    versions: Vec<Versions>,
    answers: AtomicUsize,
    writes: AtomicUsize,
    folder: Folder,
}

impl Run {
    fn write(&self, rng: &mut Rng) {
        let sku = if rng.bool() {
            rng.usize(..HOT_SKUS)
        } else {
            rng.usize(..SKUS)
        };
        let versions = &self.versions[sku];
        let version = versions.sent.fetch_add(1, SeqCst) + 1;
        let sku = sku.to_string();
        let mut write = redis::cmd("HSET");
        write
            .arg(key(&sku))
            .arg("L")
            .arg(record(&sku, "L", version));
        let primary = self.primary.lock().unwrap();
        let client = redis::Client::open(&*self.urls[*primary]).unwrap();
        let connection = client.get_connection();
        if connection.and_then(|mut it| write.exec(&mut it)).is_ok() {
            versions.acknowledged.store(version, SeqCst);
            self.writes.fetch_add(1, SeqCst);
        }
    }

    /// Makes requests on one connection, until one is aborted or a few are done.
    fn read(&self, rng: &mut Rng) {
        let mut client = self.backend.connect();
        for _ in 0..20 {
            sleep(THINK_TIME);
            let count = rng.choice([HOT_SKUS, HOT_SKUS, 20, SKUS]).unwrap();
            let versions = &self.versions[..count];
            let oldest = Vec::from_iter(versions.iter().map(|it| it.acknowledged.load(SeqCst)));
            client.send(
                "GET",
                &format!("/v1/inventory?skus={}", numbers(count)),
                "",
                "",
            );
            let records = match client.response() {
                Ok(response) if matches!(response.status, 503 | 504) => continue,
                Ok(response) => response.records(),
                Err(_) => return,
            };
            let mut served = vec![None; count];
            for record in &records {
                let sku: usize = record["sku"].as_str().unwrap().parse().unwrap();
                served[sku] = record["quantity"].as_u64();
            }
            assert_eq!(records.len(), count);
            for (sku, version) in served.into_iter().enumerate() {
                let possible = oldest[sku]..=versions[sku].sent.load(SeqCst);
                let is_right = version.is_some_and(|version| possible.contains(&version));
                assert!(is_right, "SKU {sku} is at {version:?}, not in {possible:?}");
            }
            self.answers.fetch_add(1, SeqCst);
        }
    }

    fn ask_and_cancel(&self, rng: &mut Rng) {
        let path = format!("/v1/inventory?skus={}", numbers(SKUS));
        let mut client = open(&self.backend);
        let streams = (1..rng.u32(2..16)).step_by(2);
        let requests = streams.clone().flat_map(|stream| get(stream, &path));
        client.send(&Vec::from_iter(requests)).unwrap();
        sleep(Duration::from_micros(rng.u64(..3000)));
        if rng.bool() {
            client
                .send(&Vec::from_iter(streams.flat_map(cancel)))
                .unwrap();
        }
        sleep(40 * THINK_TIME);
    }

    fn inject(&self, fault: Fault, nodes: &mut [Redis; 2], rng: &mut Rng) {
        let index = *self.primary.lock().unwrap();
        let [primary, replica] = nodes.get_disjoint_mut([index, 1 - index]).unwrap();
        let duration = Duration::from_millis(rng.u64(20..1200));
        let pause = |process: &harness::Process| {
            process.signal(Signal::STOP);
            sleep(duration);
            process.signal(Signal::CONT);
        };
        match fault {
            Fault::PausePrimary => pause(&primary.process),
            Fault::PauseBackend => pause(&self.backend),
            Fault::KillConnections => primary.query(&["CLIENT", "KILL", "TYPE", "normal"]),
            Fault::RestartPrimary => {
                let _no_writes = self.primary.lock().unwrap();
                // Redis refuses to save while it makes the snapshot for a replica's full sync.
                wait_until("the save", || {
                    redis::cmd("SAVE").exec(&mut primary.connection()).is_ok()
                });
                primary.stop();
                sleep(duration);
                primary.restart();
            }
            Fault::RestartReplica => {
                replica.restart();
                replica.query::<()>(&["FLUSHALL"]);
                pause(&primary.process);
                replica.query::<()>(&[
                    "REPLICAOF",
                    "127.0.0.1",
                    &primary.addr().port().to_string(),
                ]);
            }
            Fault::Failover => {
                replica.wait_until_in_sync();
                *self.primary.lock().unwrap() = 1 - index;
                fail_over(primary);
                wait_until("the failover", || {
                    info(primary, "master_failover_state").unwrap() == "no-failover"
                });
            }
            Fault::Reload => self.reload("", rng.choice(["0", "1MiB", "64MiB"]).unwrap()),
            Fault::ReloadWithWrongPassword => self.reload("nobody:wrong@", "64MiB"),
        }
    }

    fn reload(&self, login: &str, cache_size: &str) {
        let before = self.backend.metric("everyhop_reloads_total");
        configure(&self.folder, &self.urls, login, cache_size);
        self.backend.signal(Signal::HUP);
        wait_until("the reload", || {
            self.backend.metric("everyhop_reloads_total") > before
        });
    }

    /// Waits for a write and then for answers, unless a thread of the load has failed.
    fn wait_for_recovery(&self, has_failed: impl Fn() -> bool) {
        for counter in [&self.writes, &self.answers] {
            let before = counter.load(SeqCst);
            wait_until("recovery", || {
                counter.load(SeqCst) > before + 10 || has_failed()
            });
        }
    }
}

fn configure(folder: &Folder, urls: &[String; 2], login: &str, cache_size: &str) -> String {
    let urls = urls
        .clone()
        .map(|url| url.replace("//", &format!("//{login}")));
    folder.write(
        "backend.toml",
        format!("redis = {urls:?}\ncache-size = {cache_size:?}"),
    )
}

#[test]
fn no_mix_of_faults_gives_a_wrong_stale_or_silently_cut_answer() {
    use Fault::*;
    let seconds = std::env::var("HARNESS_FAULT_SECONDS").map_or(60, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(seed::get());
    // Neither has --replicaof among its arguments, so each restarts as a primary.
    let mut nodes = [primary(), primary()];
    (0..SKUS).for_each(|sku| stock(&nodes[0], &sku.to_string(), 0));
    nodes[1].query::<()>(&[
        "REPLICAOF",
        "127.0.0.1",
        &nodes[0].addr().port().to_string(),
    ]);
    let urls = nodes.each_ref().map(Redis::url);
    let folder = Folder::new();
    let config = configure(&folder, &urls, "", "64MiB");
    let run = &Run {
        backend: Backend::start(&format!(
            "--config {config} --redis-timeout 500ms --threads 2"
        )),
        urls,
        primary: Mutex::new(0),
        versions: (0..SKUS).map(|_| Versions::default()).collect(),
        answers: AtomicUsize::new(0),
        writes: AtomicUsize::new(0),
        folder,
    };

    let end = Instant::now() + Duration::from_secs(seconds);
    thread::scope(|scope| {
        // The load stops when its sender is dropped, as by a panic here.
        let load = [Run::write, Run::read, Run::read, Run::ask_and_cancel].map(|step| {
            let mut rng = rng.fork();
            let (sender, stop) = mpsc::channel::<()>();
            let thread = scope.spawn(move || {
                while stop.recv_timeout(THINK_TIME) == Err(RecvTimeoutError::Timeout) {
                    step(run, &mut rng);
                }
            });
            (thread, sender)
        });
        let has_failed = || load.iter().any(|(thread, _)| thread.is_finished());
        let mut faults = [
            PausePrimary,
            PauseBackend,
            KillConnections,
            RestartPrimary,
            RestartReplica,
            Failover,
            Reload,
            ReloadWithWrongPassword,
        ];
        while Instant::now() < end && !has_failed() {
            rng.shuffle(&mut faults);
            for fault in faults {
                eprintln!("{fault:?}");
                run.inject(fault, &mut nodes, &mut rng);
                run.wait_for_recovery(has_failed);
            }
        }
    });
    let hits = run.backend.count("cache_hits_total");
    eprintln!(
        "{:?} answers, {:?} writes, {hits} cache hits",
        run.answers, run.writes
    );
    assert!(hits > 0);
    run.backend
        .wait_for_metric("everyhop_backend_requests_in_flight", 0);
}
