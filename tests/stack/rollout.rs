//! Everything that a deployer does, under steady traffic, with no failed request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use harness::{Client, H2load, Port, Server, Signal, wait_until};

use crate::catalogue::Catalogue;
use crate::stack::Stack;

/// h2load runs, back to back, each of which must succeed whole.
struct Traffic {
    is_over: Arc<AtomicBool>,
    runs: Arc<AtomicUsize>,
    driver: JoinHandle<()>,
}

impl Traffic {
    fn start(addr: SocketAddr, flags: &str) -> Self {
        let line = format!("{flags} https://{addr}/v1/inventory?skus=SECRET-000001,SECRET-000002");
        let (is_over, runs) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (stop, count) = (Arc::clone(&is_over), Arc::clone(&runs));
        let driver = thread::spawn(move || {
            while !stop.load(SeqCst) {
                let tally = H2load::start(&line).finish();
                assert!(
                    tally.succeeded > 0 && tally.failed == 0,
                    "{line}: {tally:?}"
                );
                count.fetch_add(1, SeqCst);
            }
        });
        Self {
            is_over,
            runs,
            driver,
        }
    }

    /// Waits for the run that is under way, and for one that starts after it.
    #[track_caller]
    fn survives(&self, what: &str) {
        let before = self.runs.load(SeqCst);
        wait_until("more requests", || {
            assert!(!self.driver.is_finished(), "requests failed after {what}");
            self.runs.load(SeqCst) >= before + 2
        });
    }

    fn finish(self) {
        self.is_over.store(true, SeqCst);
        self.driver.join().unwrap();
    }
}

fn wait_for_healthy(proxy: &Server, count: u32) {
    proxy.wait_for_metric(r#"everyhop_proxy_targets{state="healthy"}"#, count);
}

fn roll_out(mode: &str) {
    let stack = Stack::loaded(Catalogue::generate(10, 30));
    let ports = [(); 3].map(|()| Port::reserve());
    let backend = |port: &Port| {
        let flags = format!("{} --threads 1 --drain-delay 1h", stack.redis.flags());
        stack.backend_at(port.addr(), mode, &flags)
    };
    let [mut first, mut second, _third] = ports.each_ref().map(backend);
    let configure = |ports: &[Port]| {
        let targets: Vec<String> = ports.iter().map(|port| port.addr().to_string()).collect();
        let toml = format!("target = {targets:?}");
        stack.pki.folder.write("proxy.toml", toml)
    };
    let more = match mode {
        "passthrough" => format!("--target-ca {}", stack.pki.ca),
        "offload" => "--alpn h2,http/1.1".to_owned(),
        _ => String::new(),
    };
    let mut proxy = stack.proxy_with(
        mode,
        &format!(
            "--config {} {more} --threads 2 --slow-start 0s --connect-timeout 30s \
             --health-path /readyz/store --health-interval 200ms --health-timeout 30s",
            configure(&ports[..2])
        ),
    );
    wait_for_healthy(&proxy, 2);
    let addr = proxy.addr();
    let traffic =
        ["", "--h1"].map(|version| Traffic::start(addr, &format!("{version} -c 4 -n 40 --rps 40")));
    let survives = |what| traffic.iter().for_each(|traffic| traffic.survives(what));
    survives("the start");

    let renewed = ["proxy", "backend"].map(|name| stack.pki.issue(name));
    wait_until("the new certificates", || {
        let stream = Client::new(&stack.pki).connect(addr).unwrap();
        let presented = &stream.conn.peer_certificates().unwrap()[0];
        renewed.iter().any(|identity| identity.der == *presented)
    });
    survives("the renewal");

    configure(&ports);
    proxy.reload();
    wait_for_healthy(&proxy, 3);
    survives("the reload");

    // The test ends the delay, as soon as the traffic has moved.
    first.signal(Signal::TERM);
    wait_for_healthy(&proxy, 2);
    survives("the drain");
    first.terminate().success();
    survives("the backend's exit");

    proxy.signal(Signal::USR2);
    assert!(proxy.wait().success());
    survives("the replacement");

    // Requests that are under way on a killed backend must fail, so none are.
    for traffic in traffic {
        traffic.finish();
    }
    second.kill();
    let traffic = Traffic::start(addr, "-c 20 -n 20");
    traffic.survives("the kill");
    traffic.finish();
}

#[test]
fn passthrough_fails_no_request() {
    roll_out("passthrough");
}

#[test]
fn reencrypt_fails_no_request() {
    roll_out("reencrypt");
}

#[test]
fn offload_fails_no_request() {
    roll_out("offload");
}
