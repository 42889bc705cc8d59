//! What does a long CRL cost a handshake? `cargo bench --bench crl` gives two proxies an empty CRL
//! and one of 100,000 entries, and sends them full handshakes with a client certificate in turns.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::time::Instant;

use harness::{Client, Peer, Pki, Server, Target, cpu_time, echo};

const ROUNDS: usize = 21;
const HANDSHAKES: u32 = 200;

fn main() {
    let pki = Pki::new();
    let own = pki.issue("proxy").flags();
    let shop = pki.issue("shop");
    let target = Target::tcp(echo);
    let proxies = [0, 100_000].map(|entries| {
        let crl = pki.long_crl(entries);
        let began = Instant::now();
        let proxy = Server::start(&format!(
            "proxy --threads 1 --listen 127.0.0.1:0 --mode offload --allow-plaintext {own} \
             --access-log=false --target {} --client-ca {} --client-crl {crl}",
            target.addr(),
            pki.ca
        ));
        (entries, began.elapsed(), proxy)
    });

    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((.., proxy), samples) in proxies.iter().zip(&mut samples) {
            let address = proxy.addr();
            let before = cpu_microseconds(proxy.pid());
            for _ in 0..HANDSHAKES {
                let client = Client::new(&pki).identity(&shop);
                assert!(client.connect(address).unwrap().echoes());
            }
            samples.push((cpu_microseconds(proxy.pid()) - before) / f64::from(HANDSHAKES));
        }
    }
    println!("CRL entries   CPU µs a handshake   start-up ms   resident MiB");
    for ((entries, start_up, proxy), mut samples) in proxies.iter().zip(samples) {
        samples.sort_by(f64::total_cmp);
        let median = samples[ROUNDS / 2];
        let resident = harness::resident_bytes(proxy.pid()) >> 20;
        println!(
            "{entries:11} {median:20.1} {:13} {resident:14}",
            start_up.as_millis()
        );
    }
}

fn cpu_microseconds(pid: u32) -> f64 {
    cpu_time(pid).as_secs_f64() * 1e6
}
