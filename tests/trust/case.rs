//! One peer and one set of trust files, put before everything that verifies a chain.

use harness::{Client, Identity, Output, Peer, Pki, Run, Server, Target, command, echo, everyhop};
use serde_json::Value;

use crate::hierarchy::{Cert, bundle};

/// `Err` has the reason that the user is given.
pub type Verdict = Result<(), String>;

pub struct Case {
    /// For the servers' own certificate. Its folder has the case's files.
    pub pki: Pki,
    pub own: Identity,
    pub peer: Identity,
    pub ca: String,
    pub crl: Option<String>,
}

impl Case {
    /// `chain` is what the peer presents, leaf first.
    pub fn new(chain: &[&Cert], cas: &[&Cert]) -> Self {
        let pki = Pki::new();
        Self {
            own: pki.issue("own"),
            peer: chain[0].write(&pki.folder, "peer", &chain[1..]),
            ca: pki.folder.write("cas.pem", bundle(cas)),
            crl: None,
            pki,
        }
    }

    /// Runs each line of openssl in a folder. They must leave `peer.pem`, `peer.key` and `cas.pem`.
    pub fn from_openssl(lines: &[&str]) -> Self {
        let pki = Pki::new();
        for line in lines {
            let mut shell = command("bash -ec");
            let shell = shell.arg(line).current_dir(pki.folder.root());
            shell.run().success();
        }
        let path = |name| pki.folder.path(name);
        Self {
            own: pki.issue("own"),
            peer: Identity::read(&path("peer.pem"), &path("peer.key")),
            ca: path("cas.pem"),
            crl: None,
            pki,
        }
    }

    pub fn with_crls(mut self, contents: impl AsRef<[u8]>) -> Self {
        self.crl = Some(self.pki.folder.write("crls.pem", contents));
        self
    }

    /// `--PREFIXca F --PREFIXcrl F`.
    pub fn flags(&self, prefix: &str) -> String {
        let crl = self.crl.iter().map(|crl| format!(" --{prefix}crl {crl}"));
        format!("--{prefix}ca {}{}", self.ca, crl.collect::<String>())
    }

    pub fn client(&self) -> Client {
        Client::new(&self.pki).identity(&self.peer)
    }

    /// A proxy that requires client certificates, in front of a plain target.
    pub fn proxy_line(&self, target: &Target) -> String {
        format!(
            "proxy --listen 127.0.0.1:0 --threads 1 --mode offload --allow-plaintext {} --target {} {}",
            self.own.flags(),
            target.addr(),
            self.flags("client-")
        )
    }

    /// A proxy that verifies its target.
    pub fn reencrypt_line(&self, target: &Target) -> String {
        format!(
            "proxy --listen 127.0.0.1:0 --threads 1 --mode reencrypt {} --target {} \
             --target-name localhost --health-check none {}",
            self.own.flags(),
            target.addr(),
            self.flags("target-")
        )
    }

    pub fn backend_line(&self) -> String {
        let inventory = (self.pki.folder).write("inventory.csv", "sku,location,quantity\nA,L,1\n");
        format!(
            "backend --listen 127.0.0.1:0 --threads 1 --inventory {inventory} {} {}",
            self.own.flags(),
            self.flags("client-")
        )
    }

    pub fn as_proxy_client(&self) -> Verdict {
        let target = Target::tcp(echo);
        let proxy = start(&self.proxy_line(&target))?;
        verdict(&proxy, is_echoed(&self.client(), &proxy))
    }

    pub fn as_backend_client(&self) -> Verdict {
        let backend = start(&self.backend_line())?;
        let stream = self.client().connect(backend.addr());
        verdict(
            &backend,
            stream.is_ok_and(|mut stream| is_answered(&mut stream)),
        )
    }

    pub fn as_target(&self) -> Verdict {
        let target = Target::tls(&self.peer).serve(echo);
        let proxy = start(&self.reencrypt_line(&target))?;
        verdict(&proxy, is_echoed(&Client::new(&self.pki), &proxy))
    }

    pub fn inspected(&self, flags: &str) -> Verdict {
        let line = format!(
            "certs inspect {} {} {flags}",
            self.peer.cert,
            self.flags("")
        );
        let Output {
            status,
            stdout,
            stderr,
            ..
        } = everyhop(&line).run();
        status.success().then_some(()).ok_or(stdout + &stderr)
    }

    /// Only the checks of the certificates count.
    pub fn audited(&self) -> Verdict {
        let target = Target::tls(&self.peer).serve(echo);
        let line = format!(
            "audit --json --server-name localhost {} {}",
            target.addr(),
            self.flags("")
        );
        let output = everyhop(&line).run();
        let report: Value = serde_json::from_str(&output.stdout).map_err(|_| output.stderr)?;
        let facts = report["hops"][0]["facts"].as_array().unwrap();
        let faults: Vec<_> = (facts.iter())
            .filter(|fact| {
                let check = fact["check"].as_str().unwrap();
                ["chain", "name", "expiry", "revocation"].contains(&check)
                    && (fact["outcome"] == "fail" || fact["outcome"] == "unknown")
            })
            .map(|fact| fact["text"].as_str().unwrap())
            .collect();
        assert!(!faults.is_empty() || facts.iter().any(|fact| fact["check"] == "chain"));
        faults.is_empty().then_some(()).ok_or(faults.join("\n"))
    }

    fn verdicts(&self) -> [(&str, Verdict); 5] {
        [
            ("the proxy's listener", self.as_proxy_client()),
            ("the backend", self.as_backend_client()),
            ("the proxy's dialler", self.as_target()),
            ("inspect", self.inspected("")),
            ("audit", self.audited()),
        ]
    }

    #[track_caller]
    pub fn assert_admitted(&self) {
        for (verifier, verdict) in self.verdicts() {
            assert_eq!(verdict, Ok(()), "by {verifier}");
        }
    }

    #[track_caller]
    pub fn assert_refused(&self, cause: &str) {
        for (verifier, verdict) in self.verdicts() {
            assert_says(&verdict.expect_err(verifier), cause);
        }
    }
}

/// A server whose files admit nobody says so, and does not start.
fn start(line: &str) -> Result<Server, String> {
    Server::try_start(line).map_err(|output| output.failure(2))
}

fn verdict(server: &Server, is_admitted: bool) -> Verdict {
    if is_admitted {
        return Ok(());
    }
    let line = server.wait_for_log_where("the refusal", |line| line["outcome"].is_string());
    Err(line["error"].as_str().unwrap().to_owned())
}

pub fn is_echoed(client: &Client, proxy: &Server) -> bool {
    client
        .connect(proxy.addr())
        .is_ok_and(|mut stream| stream.echoes())
}

/// Whether a backend answers one more request on this connection.
pub fn is_answered(stream: &mut impl Peer) -> bool {
    let mut head = Vec::new();
    if stream
        .send(b"HEAD /v1/inventory/A HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .is_err()
    {
        return false;
    }
    while !head.ends_with(b"\r\n\r\n") {
        match stream.receive(1) {
            Ok(byte) => head.extend(byte),
            Err(_) => return false,
        }
    }
    true
}

/// Also checks that no debug text of a library is in it.
#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
    for debug in ["OtherError", "Context {", "Error("] {
        assert!(!text.contains(debug), "debug text in: {text}");
    }
}
