//! What does `originate` cost beside HAProxy? `cargo bench --bench originate` fetches 60 KB answers
//! from nginx through each in turns. `HARNESS_HAPROXY` names another build of HAProxy.
//!
//! nginx and h2load have the first core. The proxies share it, so that it is full, and then have
//! the second to themselves.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::net::SocketAddr;

use harness::{
    H2load, Nginx, Pki, Port, Process, Run, binary, command, connect, cpu_time, noise, pin_to_core,
};

const ROUNDS: usize = 7;
const REQUESTS: u32 = 3_000;
const HAPROXY_BUFFERS: [u32; 3] = [16 << 10, 64 << 10, 256 << 10];

struct Contender {
    name: String,
    process: Process,
    address: SocketAddr,
}

fn main() {
    pin_to_core(0);
    let pki = Pki::new();
    let nginx = Nginx::tls(
        &pki.issue("origin"),
        "ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; output_buffers 1 64k;",
    );
    nginx.folder.write("page", noise(1, 60_000));
    for (core, label) in [(0, "on a full core"), (1, "on a core of their own")] {
        println!("{label:26} CPU µs a request   everyhop's share of it");
        compare(&pki, nginx.addr(), core);
    }
}

fn compare(pki: &Pki, origin: SocketAddr, core: usize) {
    let mut contenders = vec![start("everyhop".into(), core, |listen| {
        format!(
            "{} proxy --threads 1 --listen {listen} --mode originate --target {origin} --target-ca {}",
            binary().display(),
            pki.ca
        )
    })];
    let haproxy = std::env::var("HARNESS_HAPROXY").unwrap_or("haproxy".into());
    contenders.extend(HAPROXY_BUFFERS.map(|buffer| {
        start(
            format!("HAProxy, {} KiB buffers", buffer >> 10),
            core,
            |listen| {
                let settings = format!(
                    "global\n nbthread 1\n maxconn 200\n tune.bufsize {buffer}\n\
                 defaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n\
                 listen relay\n bind {listen}\n\
                 server origin {origin} ssl verify required ca-file {} verifyhost localhost\n",
                    pki.ca
                );
                let file = pki.folder.write(&format!("{buffer}.cfg"), settings);
                format!("{haproxy} -db -f {file}")
            },
        )
    }));

    let round = |_| Vec::from_iter(contenders.iter().map(microseconds_per_request));
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    for (at, contender) in contenders.iter().enumerate() {
        let cpu = median(rounds.iter().map(|it| it[at]));
        let ratio = median(rounds.iter().map(|it| it[0] / it[at]));
        println!("{:26} {cpu:16.1} {ratio:24.2}", contender.name);
    }
}

fn start(name: String, core: usize, line: impl Fn(SocketAddr) -> String) -> Contender {
    let port = Port::reserve();
    let address = port.addr();
    let process = command(&format!("taskset -c {core} {}", line(address))).start();
    process.wait_for_output("the proxy to listen", || connect(address).ok());
    Contender {
        name,
        process,
        address,
    }
}

fn microseconds_per_request(contender: &Contender) -> f64 {
    let before = cpu_time(contender.process.pid());
    let load = format!("--h1 -c 32 -n {REQUESTS} http://{}/page", contender.address);
    assert_eq!(H2load::start(&load).finish().succeeded, u64::from(REQUESTS));
    ((cpu_time(contender.process.pid()) - before) / REQUESTS).as_secs_f64() * 1e6
}

fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
