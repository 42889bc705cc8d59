//! What do long access rules cost a new connection, and what does `ctl connections` cost an open
//! one? `cargo bench --bench access` measures both, on one worker.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use harness::{Client, Peer, Pki, Redis, Run, Server, cpu_time, everyhop};

const NETWORKS: u32 = 10_000;
const IDENTITIES: u32 = 1_000;
const ROUNDS: usize = 41;
const CONNECTIONS_PER_ROUND: u32 = 40;
const OPEN_CONNECTIONS: usize = 9_000;
const LISTINGS: usize = 20;
const CLIENT: &str = "spiffe://example.test/ns/last/sa/web";

fn main() {
    let pki = Pki::new();
    let own = pki.issue("proxy").flags();
    let shop = pki.leaf("shop").hosts(&[CLIENT]).issue();
    let redis = Redis::builder().args("--maxclients 10000").start();
    let proxy = |name: &str, rules: &str| {
        Server::start(&format!(
            "proxy --threads 1 --listen 127.0.0.1:0 --mode offload {own} --client-ca {} \
             --target {} --max-connections 9100 --control {} --config {}",
            pki.ca,
            redis.addr(),
            pki.folder.path(&format!("{name}.sock")),
            pki.folder.write(&format!("{name}.toml"), rules)
        ))
    };
    let proxies = [
        proxy("none", ""),
        proxy("exact", &rules("web")),
        proxy("wildcards", &rules("*")),
    ];

    let new_client = || Client::new(&pki).identity(&shop);
    let resuming = proxies.each_ref().map(|_| new_client());
    println!(
        "CPU µs for a new connection: no rules, {NETWORKS} networks and {IDENTITIES} names, or as many wildcards"
    );
    compare("full handshake", &proxies, |_, address| {
        ping_once(&new_client(), address)
    });
    compare("resumed", &proxies, |at, address| {
        ping_once(&resuming[at], address)
    });

    let control = pki.folder.path("exact.sock");
    list_while_pinging(&resuming[1], proxies[1].addr(), &control);
}

/// No two networks can be merged, and the client's own name comes last.
fn rules(account: &str) -> String {
    let network = |number: u32| format!("{}/24", Ipv4Addr::from_bits((10 << 24) + (number << 9)));
    let networks = Vec::from_iter((1..NETWORKS).map(network).chain(["127.0.0.1".into()]));
    let namespaces = (1..IDENTITIES)
        .map(|it| format!("team-{it}"))
        .chain(["last".into()]);
    let identity = |namespace| format!("spiffe://example.test/ns/{namespace}/sa/{account}");
    let identities = Vec::from_iter(namespaces.map(identity));
    format!("allow-cidr = {networks:?}\nallow-identity = {identities:?}")
}

fn ping(stream: &mut impl Peer) {
    stream.send(b"PING\r\n").unwrap();
    assert_eq!(stream.receive(7).unwrap(), b"+PONG\r\n");
}

fn ping_once(client: &Client, address: SocketAddr) {
    let mut stream = client.connect(address).unwrap();
    ping(&mut stream);
    stream.half_close().unwrap();
    stream.receive_all();
}

/// The proxies take turns, and each ratio is taken within a round.
fn compare(label: &str, proxies: &[Server; 3], connect: impl Fn(usize, SocketAddr)) {
    let addresses = proxies.each_ref().map(Server::addr);
    let round = |_| {
        let before = proxies.each_ref().map(|it| cpu_time(it.pid()));
        for _ in 0..CONNECTIONS_PER_ROUND {
            let mut order = [0, 1, 2];
            fastrand::shuffle(&mut order);
            order.into_iter().for_each(|at| connect(at, addresses[at]));
        }
        let spent = |at: usize| (cpu_time(proxies[at].pid()) - before[at]) / CONNECTIONS_PER_ROUND;
        [0, 1, 2].map(|at| spent(at).as_secs_f64() * 1e6)
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let median = |of: &dyn Fn(&[f64; 3]) -> f64| quantile(rounds.iter().map(of).collect(), 0.5);
    print!("{label:15} {:6.1}", median(&|it| it[0]));
    for at in [1, 2] {
        let ratio = median(&|it| it[at] / it[0]);
        print!(
            "  {:6.1} ({:+.1}%)",
            median(&|it| it[at]),
            (ratio - 1.0) * 100.0
        );
    }
    println!();
}

fn list_while_pinging(client: &Client, address: SocketAddr, control: &str) {
    let open = |_| {
        let mut stream = client.connect(address).unwrap();
        ping(&mut stream);
        stream.sock
    };
    let _open = Vec::from_iter((0..OPEN_CONNECTIONS).map(open));
    let mut probe = client.connect(address).unwrap();
    let mut ping_during = |label: &str, work: &(dyn Fn() + Sync)| {
        let is_done = AtomicBool::new(false);
        let mut times = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                work();
                is_done.store(true, SeqCst);
            });
            while !is_done.load(SeqCst) {
                let began = Instant::now();
                ping(&mut probe);
                times.push(began.elapsed().as_secs_f64() * 1e3);
                thread::sleep(Duration::from_millis(1));
            }
        });
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|it| quantile(times.clone(), it));
        println!(
            "{label:28} p50 {p50:.2}  p99 {p99:.2}  max {max:.2}  ({} pings)",
            times.len()
        );
    };
    println!("\nms for a ping, beside {OPEN_CONNECTIONS} open connections");
    ping_during("with no listing", &|| thread::sleep(Duration::from_secs(2)));
    let began = Instant::now();
    ping_during("listing them without pause", &|| {
        for _ in 0..LISTINGS {
            let listed = everyhop(&format!("ctl --control {control} connections --json")).run();
            assert!(listed.success().len() > OPEN_CONNECTIONS * CLIENT.len());
        }
    });
    println!("one listing took {:.0?}", began.elapsed() / LISTINGS as u32);
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share) as usize]
}
