//! A whole stack on one certificate folder, with client certificates and CRLs on every hop.

use std::net::SocketAddr;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use harness::{Output, Pki, Redis, Run, Server, command, curl, everyhop, wait_until};

use crate::folder::{Certs, STANDARD, assert_says};

struct Stack {
    proxy: Server,
    backend: Server,
    redis: Redis,
    certs: Certs,
}

impl Stack {
    fn start() -> Self {
        let certs = Certs::init("");
        let dir = certs.0.root().display().to_string();
        let redis = redis(&certs, "");
        ingest(&certs, &redis);
        let start = |line: String| {
            let line = line + " --threads 1 --listen 127.0.0.1:0 --admin 127.0.0.1:0";
            Server::from_command(everyhop(&line).current_dir(&dir))
        };
        let backend = start(format!(
            "backend --cert backend.pem --key backend.key --redis-timeout 30s \
             --client-ca proxy-client-ca.pem --client-crl proxy-client-ca.crl {}",
            redis_flags(&redis)
        ));
        backend.wait_until_ready();
        let proxy = start(format!(
            "proxy --mode reencrypt --cert proxy.pem --key proxy.key \
             --client-ca client-ca.pem --client-crl client-ca.crl \
             --target {} --target-ca ca.pem --target-crl ca.crl \
             --target-cert proxy-client.pem --target-key proxy-client.key",
            backend.addr()
        ));
        Self {
            proxy,
            backend,
            redis,
            certs,
        }
    }

    /// Copies the trust file and an identity, as a client on another machine would hold them.
    fn hand_out(&self, name: &str) -> String {
        let copy = |file: &str| {
            let path = format!("copies/{}-{file}", fastrand::u64(..));
            self.certs.0.write(&path, self.certs.read(file))
        };
        let [ca, cert, key] = ["ca.pem", &format!("{name}.pem"), &format!("{name}.key")].map(copy);
        format!("--cacert {ca} --cert {cert} --key {key}")
    }

    fn fingerprints(&self, file: &str) -> Vec<String> {
        let found = self.certs.run(&format!("inspect {file}.pem --json")).json();
        let all = found["files"][0]["certificates"]
            .as_array()
            .expect("certificates")
            .iter();
        all.map(|certificate| certificate["sha256"].to_string())
            .collect()
    }

    /// Waits until both servers use the files as they are now, and has Redis load them.
    fn settle(&self) {
        self.redis.query::<()>(&[
            "CONFIG",
            "SET",
            "tls-cert-file",
            &self.certs.0.path("redis.pem"),
        ]);
        for (server, files) in [
            (&self.proxy, ["proxy", "proxy-client", "client-ca", "ca"]),
            (
                &self.backend,
                ["backend", "redis-client", "proxy-client-ca", "ca"],
            ),
        ] {
            let wanted = files.map(|file| self.fingerprints(file)).concat();
            wait_until("a reload", || {
                let hops = server.hops().to_string();
                wanted.iter().all(|fingerprint| hops.contains(fingerprint))
            });
        }
    }
}

pub fn redis(certs: &Certs, args: &str) -> Redis {
    let (pki, dir) = (Pki::new(), certs.0.root().display());
    // Later arguments replace the harness's own certificate.
    let args = format!(
        "--tls-cert-file {dir}/redis.pem --tls-key-file {dir}/redis.key \
         --tls-ca-cert-file {dir}/redis-client-ca.pem --tls-auth-clients yes {args}"
    );
    Redis::builder().tls(&pki).args(&args).start()
}

fn redis_flags(redis: &Redis) -> String {
    format!(
        "--redis {} --redis-ca ca.pem --redis-crl ca.crl \
         --redis-cert redis-client.pem --redis-key redis-client.key",
        redis.url()
    )
}

fn ingest(certs: &Certs, redis: &Redis) {
    certs
        .0
        .write("inventory.csv", "sku,location,quantity\nA,L,1\n");
    let line = format!("ingest inventory.csv {}", redis_flags(redis));
    everyhop(&line).current_dir(certs.0.root()).run().success();
}

fn get(address: SocketAddr, flags: &str) -> Output {
    curl(&format!("--fail {flags} https://{address}/v1/inventory/A"))
}

#[test]
fn a_certificate_that_opens_one_hop_opens_no_other() {
    let stack = Stack::start();
    let admitted = |opens: &dyn Fn(&str) -> bool| -> Vec<_> {
        let names = STANDARD.map(|(name, _)| name).into_iter();
        names.filter(|name| opens(&stack.hand_out(name))).collect()
    };
    let ping = |flags: &str| {
        let line = format!("redis-cli -u {} --tls {flags} ping", stack.redis.url());
        command(&line).run().stdout == "PONG\n"
    };
    assert_eq!(
        admitted(&|flags| get(stack.proxy.addr(), flags).status.success()),
        ["client"]
    );
    assert_eq!(
        admitted(&|flags| get(stack.backend.addr(), flags).status.success()),
        ["proxy-client"]
    );
    assert_eq!(admitted(&ping), ["redis", "redis-client"]);
}

#[test]
fn redis_nodes_admit_each_other() {
    let certs = Certs::init("");
    let primary = redis(&certs, "--repl-diskless-sync-delay 0");
    primary.query::<()>(&["SET", "key", "value"]);
    let port = primary.addr().port();
    let replica = redis(
        &certs,
        &format!("--tls-replication yes --replicaof 127.0.0.1 {port}"),
    );
    wait_until("replication", || {
        replica
            .query::<String>(&["INFO"])
            .contains("master_link_status:up")
    });
    assert_eq!(replica.query::<String>(&["GET", "key"]), "value");
}

#[test]
fn a_revoked_client_is_refused_without_a_restart() {
    let stack = Stack::start();
    stack.certs.run("issue . other --role client").success();
    let [client, other] = ["client", "other"].map(|name| stack.hand_out(name));
    get(stack.proxy.addr(), &client).success();
    stack.certs.run("revoke . client").success();
    wait_until("the refusal", || {
        !get(stack.proxy.addr(), &client).status.success()
    });
    get(stack.proxy.addr(), &other).success();
}

#[test]
fn leaves_and_then_the_cas_rotate_under_load_with_no_failed_request() {
    /// Stops the load when the test ends, by a panic too.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let stack = Stack::start();
    let address = stack.proxy.addr();
    let first = stack.hand_out("client");
    let old_ca = stack.fingerprints("ca").remove(0);
    let client = RwLock::new(first.clone());
    let (stopped, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let failures = RwLock::new(Vec::new());

    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        // Each round is 20 requests: on one connection, or on a new one each.
        for protocol in ["--http2", "--http1.1 --header 'Connection: close'"] {
            let (client, stopped, rounds, failures) = (&client, &stopped, &rounds, &failures);
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    let flags = client.read().unwrap();
                    let url = format!("https://{address}/v1/inventory?skus=A,x[1-20]");
                    let answers = curl(&format!("{protocol} {flags} {url}"));
                    drop(flags);
                    if answers.stdout.matches(r#""quantity":1"#).count() != 20 {
                        failures.write().unwrap().push(answers);
                    }
                    rounds.fetch_add(1, Relaxed);
                }
            });
        }
        let carry_load = || {
            let goal = rounds.load(Relaxed) + 4;
            wait_until("more load", || rounds.load(Relaxed) >= goal);
        };
        carry_load();
        for step in [
            "renew .",
            "rotate . begin",
            "rotate . switch",
            "rotate . finish",
        ] {
            stack.certs.run(step).success();
            stack.certs.verify_all();
            stack.settle();
            carry_load();
            *client.write().unwrap() = stack.hand_out("client");
            ingest(&stack.certs, &stack.redis);
            carry_load();
        }
        for server in [&stack.proxy, &stack.backend] {
            wait_until("the old CA to go", || {
                !server.hops().to_string().contains(&old_ca)
            });
        }
        carry_load();
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{failures:#?}");
    println!("{} requests, none failed", rounds.load(Relaxed) * 20);

    let current = stack.hand_out("client");
    let stale = get(
        address,
        &format!("{first} --cacert {}", stack.certs.0.path("ca.pem")),
    );
    assert!(!stale.status.success());
    stack
        .redis
        .query::<u64>(&["CLIENT", "KILL", "TYPE", "normal"]);
    wait_until("a new connection to Redis", || {
        get(address, &current).status.success()
    });
    assert_says(&get(address, &current).success(), r#""sku":"A""#);
}
