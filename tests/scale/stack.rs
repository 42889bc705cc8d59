//! The whole loop: load on the proxy, counted by backends, read by a real Prometheus, and turned
//! into more or fewer backends.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use harness::{
    Folder, H2load, Pki, Port, Process, Run, Server, Signal, Tally, command, http_get, wait_until,
};
use serde_json::json;

use crate::scaler::Scaler;
use crate::usage::assert_refused;

#[test]
fn copies_follow_the_load_and_hold_while_prometheus_is_down() {
    let mut fleet = Fleet::start();
    let mut prometheus = Prometheus::start(&fleet.folder, &fleet.admins);
    let load = Load::start(&format!("https://{}/v1/inventory/A", fleet.proxy.addr()));
    let scaler = Scaler::start(
        &fleet.folder,
        &format!(
            "--prometheus {} --query sum(rate(everyhop_backend_requests_total[4s])) \
             --setpoint 40 --max 6 --running 2 --interval 250ms --down-after 4s -- sh {} {{n}}",
            prometheus.url(),
            fleet.script
        ),
    );

    for (rate, copies) in [(20, 2), (140, 4), (260, 6)] {
        load.rate.store(rate, Relaxed);
        fleet.settle_at(copies, &scaler);
    }
    wait_until("every copy to get requests", || {
        let served = |backend: &Server| backend.metric("everyhop_backend_requests_total") > 0.0;
        fleet.apply_request();
        fleet.backends.iter().all(served)
    });

    // Twenty rounds outlast --down-after.
    prometheus.process.terminate();
    load.rate.store(20, Relaxed);
    let rounds = scaler.wait_for_run(20, |round| round["no_reading"].is_string());
    assert!(rounds.iter().all(|round| round["copies"] == 6));
    assert_eq!((fleet.requested(), fleet.backends.len()), (None, 6));

    prometheus.restart();
    fleet.settle_at(2, &scaler);
    let tally = load.finish();
    assert_eq!(tally.failed, 0, "{tally:?}");
    assert!(tally.succeeded > 500, "{tally:?}");
    println!("copies: {:?}; {tally:?}", fleet.history);
}

#[test]
fn a_query_that_gives_no_single_number_is_refused() {
    let folder = Folder::new();
    let prometheus = Prometheus::start(&folder, &[]);
    let line = |query| {
        let url = prometheus.url();
        format!("--prometheus {url} --query '{query}' --setpoint 150 --max 4 -- echo {{n}}")
    };
    let two_series = r#"vector(1) or label_replace(vector(2), "zone", "b", "", "")"#;
    assert_refused(&line(two_series), "2 series");
    assert_refused(&line("sum(rate(up[1m])"), "parse error");
    assert_refused(&line("up[1m]"), "a range");
    Scaler::start(&folder, &line("700")).wait_for("up", 4);
}

/// The backends and their proxy. The scaler's command writes the count to a file, and waits until
/// the test has applied it.
struct Fleet {
    backends: Vec<Server>,
    /// Prometheus scrapes these from the start, so it misses no request of a new copy.
    admins: [Port; 6],
    proxy: Server,
    history: Vec<usize>,
    script: String,
    backend_line: String,
    folder: Folder,
    _pki: Pki,
}

impl Fleet {
    fn start() -> Self {
        let pki = Pki::new();
        let folder = Folder::new();
        let request_file = folder.path("requested");
        let script =
            format!("echo $1 >{request_file}; while [ -e {request_file} ]; do sleep 0.05; done");
        let inventory = folder.write("stock.csv", "sku,location,quantity\nA,L1,7\n");
        let backend_line = format!(
            "backend --listen 127.0.0.1:0 --threads 1 --inventory {inventory} {}",
            pki.issue("backend").flags()
        );
        let admins = [(); 6].map(|()| Port::reserve());
        let backends = vec![
            backend(&backend_line, &admins[0]),
            backend(&backend_line, &admins[1]),
        ];
        let proxy = Server::start(&format!(
            "proxy --listen 127.0.0.1:0 --mode reencrypt --slow-start 0s --access-log=false \
             --target-ca {} --config {} {}",
            pki.ca,
            publish(&folder, &backends),
            pki.issue("proxy").flags()
        ));
        Self {
            backends,
            admins,
            proxy,
            history: vec![2],
            script: folder.write("set-copies", script),
            backend_line,
            folder,
            _pki: pki,
        }
    }

    #[track_caller]
    fn settle_at(&mut self, copies: usize, scaler: &Scaler) {
        wait_until(&format!("{copies} copies that match the load"), || {
            self.apply_request();
            let rounds = scaler.rounds();
            rounds.last_chunk::<3>().is_some_and(|last| {
                (last.iter()).all(|round| round["action"] == "hold" && round["wanted"] == copies)
            })
        });
        assert_eq!(self.backends.len(), copies);
    }

    fn requested(&self) -> Option<usize> {
        let request_file = fs::read_to_string(self.folder.path("requested")).ok()?;
        request_file.trim().parse().ok()
    }

    /// Copies join the proxy once they listen, and leave it before they drain.
    fn apply_request(&mut self) {
        let Some(copies) = self.requested() else {
            return;
        };
        for admin in self.admins[..copies].iter().skip(self.backends.len()) {
            self.backends.push(backend(&self.backend_line, admin));
        }
        let leaving = self.backends.split_off(copies);
        let reloads = self.proxy.logs_with("reloaded").len();
        publish(&self.folder, &self.backends);
        self.proxy.signal(Signal::HUP);
        self.proxy.wait_for_logs("reloaded", reloads + 1);
        for mut backend in leaving {
            backend.terminate().success();
        }
        self.history.push(copies);
        fs::remove_file(self.folder.path("requested")).expect("the requested count");
    }
}

fn backend(line: &str, admin: &Port) -> Server {
    Server::start(&format!("{line} --admin {}", admin.addr()))
}

/// Writes the proxy's file, and returns its path.
fn publish(folder: &Folder, backends: &[Server]) -> String {
    let targets: Vec<_> = backends.iter().map(Server::addr).collect();
    folder.write("proxy.toml", format!("target = {}", json!(targets)))
}

struct Prometheus {
    process: Process,
    line: String,
    port: Port,
}

impl Prometheus {
    fn start(folder: &Folder, targets: &[Port]) -> Self {
        let targets: Vec<_> = targets.iter().map(Port::addr).collect();
        let config = json!({
            "global": {"scrape_interval": "500ms"},
            "scrape_configs": [{"job_name": "backend", "static_configs": [{"targets": targets}]}],
        });
        let port = Port::reserve();
        let line = format!(
            "prometheus --config.file {} --storage.tsdb.path {} --web.listen-address {}",
            folder.write("prometheus.yml", config.to_string()),
            folder.path("data"),
            port.addr()
        );
        let process = Self::spawn(&line, &port);
        Self {
            process,
            line,
            port,
        }
    }

    fn restart(&mut self) {
        self.process = Self::spawn(&self.line, &self.port);
    }

    fn spawn(line: &str, port: &Port) -> Process {
        let process = command(line).start();
        process.wait_for_line("ready to receive web requests");
        assert_eq!(http_get(port.addr(), "/-/ready").0, 200);
        process
    }

    fn url(&self) -> String {
        format!("http://{}", self.port.addr())
    }
}

/// Requests at a rate that the test changes. Each batch sends what the clock says is due, so a
/// busy machine delays requests without lowering the rate.
struct Load {
    rate: Arc<AtomicU32>,
    thread: JoinHandle<Tally>,
}

impl Load {
    fn start(url: &str) -> Self {
        let rate = Arc::new(AtomicU32::new(20));
        let wanted = Arc::downgrade(&rate);
        let url = url.to_owned();
        let thread = thread::spawn(move || {
            let mut total = Tally::default();
            let mut last = Instant::now();
            while let Some(rate) = wanted.upgrade().map(|rate| rate.load(Relaxed)) {
                thread::sleep(Duration::from_millis(100));
                let since = std::mem::replace(&mut last, Instant::now());
                let due = ((last - since).as_secs_f64() * f64::from(rate)).round() as u32;
                let batch = H2load::start(&format!("-c 2 -m 8 -n {due} {url}")).finish();
                total.succeeded += batch.succeeded;
                total.failed += batch.failed;
            }
            total
        });
        Self { rate, thread }
    }

    fn finish(self) -> Tally {
        drop(self.rate);
        self.thread.join().expect("the load ran to its end")
    }
}
