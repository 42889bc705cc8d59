//! Does one backend serve at capacity while it is overloaded, and recover at once?
//!
//! `cargo bench --bench overload -- [CONNECTIONS…]` loads one worker over TLS with requests for 50
//! SKUs. It fails if useful answers for each CPU-second fall under 70% of their peak, if those that
//! are served are late, if Redis grows by 64 MiB, or if anything fails a second after the load drops.

#![allow(clippy::unwrap_used, reason = "a panic is how this check fails")]

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use harness::{Client, Pki, Redis, Server, cpu_time};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::sleep;
use tokio_rustls::TlsConnector;

/// The default of `--redis-timeout`.
const TIMEOUT: Duration = Duration::from_millis(500);
const WARM_UP: Duration = Duration::from_millis(1500);
const MEASURED: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;
const CALM_CONNECTIONS: usize = 16;

type Connection = SendRequest<Empty<&'static [u8]>>;

/// What a client does after an error.
#[derive(Clone, Copy)]
enum Retry {
    AtOnce,
    AfterASecond,
}

struct Stack {
    backend: Server,
    redis: Redis,
    tls: Arc<rustls::ClientConfig>,
    urls: Rc<[Uri]>,
}

#[derive(Default)]
struct Tally {
    served: Vec<Duration>,
    refused: usize,
    failed: usize,
}

struct Row {
    label: String,
    tally: Tally,
    cpu: Duration,
    redis_growth: u64,
    /// A light load that starts a second after this one ends.
    afterwards: Tally,
}

fn main() {
    let mut counts: Vec<usize> = std::env::args()
        .filter_map(|arg| arg.parse().ok())
        .collect();
    if counts.is_empty() {
        counts = vec![128, 640, 4096];
    }
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();

    let mut holds = true;
    for (title, locations, flags) in [
        ("cache on, 8 locations", 8, ""),
        ("cache off, 50 locations", 50, "--cache-size 0"),
    ] {
        let stack = Stack::start(locations, flags);
        let retries = [Retry::AtOnce, Retry::AfterASecond];
        let loads = counts
            .iter()
            .flat_map(|&count| retries.map(|retry| (count, retry)));
        let mut loads: Vec<_> = loads.map(|load| (load, Vec::new())).collect();
        // The loads take turns, so that a machine whose speed drifts treats them alike.
        for _ in 0..ROUNDS {
            for ((count, retry), rounds) in &mut loads {
                rounds.push(LocalSet::new().block_on(&runtime, stack.overload(*count, *retry)));
            }
        }
        let median = |(_, mut rounds): (_, Vec<Row>)| {
            rounds.sort_by(|one, other| one.useful().total_cmp(&other.useful()));
            rounds.swap_remove(ROUNDS / 2)
        };
        let mut rows: Vec<_> = loads.into_iter().map(median).collect();
        holds &= report(title, &mut rows);
    }
    assert!(holds, "a row that is marked with ! missed a bound");
}

impl Stack {
    fn start(locations: usize, flags: &str) -> Self {
        const SKUS: usize = 20_000;
        let redis = Redis::builder()
            .args("--hash-max-listpack-value 256")
            .start();
        let mut connection = redis.connection();
        for sku in 0..SKUS {
            let mut command = redis::cmd("HSET");
            command.arg(format!("{{sku:S{sku}}}:full"));
            for at in 0..locations {
                let record = format!(
                    r#"{{"sku":"S{sku}","location":"L{at}","quantity":7,"price":"19.90"}}"#
                );
                command.arg(format!("L{at}")).arg(record);
            }
            command.exec(&mut connection).unwrap();
        }
        let pki = Pki::new();
        let backend = Server::start(&format!(
            "backend --listen 127.0.0.1:0 --threads 1 {} {} {flags}",
            pki.issue("backend").flags(),
            redis.flags()
        ));
        backend.wait_until_ready();
        let mut rng = fastrand::Rng::with_seed(1);
        let url = |_| {
            let skus: Vec<_> = (0..50).map(|_| format!("S{}", rng.usize(..SKUS))).collect();
            format!("/v1/inventory?skus={}", skus.join(","))
                .parse()
                .unwrap()
        };
        Self {
            backend,
            redis,
            tls: Client::new(&pki).config(),
            urls: (0..4000).map(url).collect(),
        }
    }

    async fn overload(&self, count: usize, retry: Retry) -> Row {
        let at_rest = self.redis_info("used_memory");
        let tally = Rc::default();
        let calm = self.connect(CALM_CONNECTIONS).await;
        let load = self.load(self.connect(count).await, retry, &tally);
        sleep(WARM_UP).await;
        tally.take();
        let cpu_before = self.cpu();
        let mut peak = at_rest;
        let end = Instant::now() + MEASURED;
        while Instant::now() < end {
            sleep(Duration::from_millis(100)).await;
            peak = peak.max(self.redis_info("used_memory"));
        }
        let cpu = self.cpu() - cpu_before;
        let measured = tally.take();
        drop(load);

        sleep(Duration::from_secs(1)).await;
        let afterwards = Rc::default();
        let _load = self.load(calm, Retry::AtOnce, &afterwards);
        sleep(Duration::from_millis(200)).await;
        let retry = match retry {
            Retry::AtOnce => "at once",
            Retry::AfterASecond => "after 1 s",
        };
        Row {
            label: format!("{count:>11}  {retry:<9}"),
            tally: measured,
            cpu,
            redis_growth: peak - at_rest,
            afterwards: afterwards.take(),
        }
    }

    async fn connect(&self, count: usize) -> Vec<Connection> {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections.push(connect(self.backend.addr(), &self.tls).await);
        }
        connections
    }

    /// The load lasts until the result is dropped.
    fn load(
        &self,
        connections: Vec<Connection>,
        retry: Retry,
        tally: &Rc<RefCell<Tally>>,
    ) -> JoinSet<()> {
        let mut clients = JoinSet::new();
        for connection in connections {
            clients.spawn_local(ask_forever(
                connection,
                self.urls.clone(),
                retry,
                tally.clone(),
            ));
        }
        clients
    }

    /// Of the backend and Redis together.
    fn cpu(&self) -> Duration {
        cpu_time(self.backend.pid()) + cpu_time(self.redis_info("process_id") as u32)
    }

    fn redis_info(&self, field: &str) -> u64 {
        let info: redis::InfoDict = self.redis.query(&["INFO"]);
        info.get(field).unwrap()
    }
}

async fn connect(address: SocketAddr, tls: &Arc<rustls::ClientConfig>) -> Connection {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let stream = TlsConnector::from(tls.clone()).connect("localhost".try_into().unwrap(), socket);
    let (sender, connection) = handshake(TokioIo::new(stream.await.unwrap()))
        .await
        .unwrap();
    spawn_local(connection);
    sender
}

async fn ask_forever(
    mut connection: Connection,
    urls: Rc<[Uri]>,
    retry: Retry,
    tally: Rc<RefCell<Tally>>,
) {
    loop {
        let sent_at = Instant::now();
        let Ok(status) = ask(&mut connection, &urls[fastrand::usize(..urls.len())]).await else {
            return tally.borrow_mut().failed += 1;
        };
        match status {
            StatusCode::OK => tally.borrow_mut().served.push(sent_at.elapsed()),
            StatusCode::SERVICE_UNAVAILABLE => tally.borrow_mut().refused += 1,
            _ => tally.borrow_mut().failed += 1,
        }
        if let (Retry::AfterASecond, false) = (retry, status.is_success()) {
            sleep(Duration::from_secs(1)).await;
        }
    }
}

async fn ask(connection: &mut Connection, url: &Uri) -> hyper::Result<StatusCode> {
    let request = Request::get(url)
        .header("host", "localhost")
        .body(Empty::new());
    connection.ready().await?;
    let mut response = connection.send_request(request.unwrap()).await?;
    while response.frame().await.transpose()?.is_some() {}
    Ok(response.status())
}

impl Row {
    /// Answers for each CPU-second.
    fn useful(&self) -> f64 {
        self.tally.served.len() as f64 / self.cpu.as_secs_f64()
    }
}

impl Tally {
    fn p99(&mut self) -> Duration {
        self.served.sort_unstable();
        let p99 = self.served.get(self.served.len() * 99 / 100);
        p99.copied().unwrap_or(Duration::MAX)
    }
}

/// Returns whether every row is within the bounds.
fn report(title: &str, rows: &mut [Row]) -> bool {
    println!("\n{title}");
    println!(
        "connections  retry      served/s  503s/s  failed  for each CPU s  of peak  p99 ms  Redis +MiB  afterwards: errors, p99 ms"
    );
    let peak = rows.iter().map(Row::useful).fold(0.0, f64::max);
    let mut holds = true;
    for row in rows {
        let useful = row.useful();
        let p99 = row.tally.p99();
        let later_p99 = row.afterwards.p99();
        let later_errors = row.afterwards.refused + row.afterwards.failed;
        let is_good = useful >= 0.7 * peak
            && p99 < TIMEOUT
            && row.redis_growth < 64 << 20
            && later_errors == 0
            && later_p99 < TIMEOUT / 10;
        holds &= is_good;
        let seconds = MEASURED.as_secs() as usize;
        println!(
            "{}{:>10}{:>8}{:>8}{useful:>16.0}{:>9.2}{:>8}{:>12}{later_errors:>20}{:>8} {}",
            row.label,
            row.tally.served.len() / seconds,
            row.tally.refused / seconds,
            row.tally.failed,
            useful / peak,
            p99.as_millis(),
            row.redis_growth >> 20,
            later_p99.as_millis(),
            if is_good { "" } else { "!" }
        );
    }
    holds
}
