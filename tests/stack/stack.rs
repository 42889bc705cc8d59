//! The parts of a stack, each with its own identity from one CA.

use std::net::SocketAddr;

use harness::{Identity, Pki, Redis, Run, Server, curl, everyhop};
use serde_json::Value;

use crate::catalogue::Catalogue;

pub struct Stack {
    pub pki: Pki,
    pub catalogue: Catalogue,
    pub redis: Redis,
    pub proxy_identity: Identity,
    pub backend_identity: Identity,
}

impl Stack {
    /// Starts a TLS Redis that holds nothing yet.
    pub fn new(catalogue: Catalogue) -> Self {
        let pki = Pki::new();
        Self {
            catalogue,
            redis: Redis::tls(&pki),
            proxy_identity: pki.issue("proxy"),
            backend_identity: pki.issue("backend"),
            pki,
        }
    }

    pub fn loaded(catalogue: Catalogue) -> Self {
        let stack = Self::new(catalogue);
        stack.ingest(&stack.redis.flags());
        stack
    }

    pub fn ingest(&self, redis: &str) {
        let file = self.pki.folder.write("stock.csv", self.catalogue.csv());
        everyhop(&format!("ingest {file} --keep price {redis}"))
            .run()
            .success();
    }

    /// A ready backend for a proxy in `mode`. `more` names its store.
    pub fn backend(&self, mode: &str, more: &str) -> Server {
        self.backend_at(([127, 0, 0, 1], 0).into(), mode, more)
    }

    pub fn backend_at(&self, addr: SocketAddr, mode: &str, more: &str) -> Server {
        let tls = match mode {
            "offload" => "--allow-plaintext".to_owned(),
            _ => self.backend_identity.flags(),
        };
        // The default of 500 ms is too short for a machine that runs every test at once.
        let backend = Server::start(&format!(
            "backend --listen {addr} --redis-timeout 30s {tls} {more}"
        ));
        backend.wait_until_ready();
        backend
    }

    pub fn proxy(&self, mode: &str, target: SocketAddr, more: &str) -> Server {
        self.proxy_with(mode, &format!("--target {target} {more}"))
    }

    pub fn proxy_with(&self, mode: &str, more: &str) -> Server {
        let (identity, ca) = (self.proxy_identity.flags(), &self.pki.ca);
        let tls = match mode {
            "passthrough" => String::new(),
            "reencrypt" => format!("{identity} --target-ca {ca}"),
            _ => format!("{identity} --allow-plaintext"),
        };
        Server::start(&format!(
            "proxy --listen 127.0.0.1:0 --mode {mode} {tls} {more}"
        ))
    }

    /// Asks for every SKU with curl. Returns the answer and the HTTP version that carried it.
    pub fn read_everything(&self, addr: SocketAddr, curl_flags: &str) -> (Value, String) {
        let form = format!("skus={}", self.catalogue.skus.join(","));
        let (form, ca) = (self.pki.folder.write("form", form), &self.pki.ca);
        let output = curl(&format!(
            "--fail-with-body --cacert {ca} {curl_flags} --data @{form} \
             --write-out '%{{stderr}}%{{http_version}}' https://{addr}/v1/inventory"
        ));
        let version = output.stderr.clone();
        (output.json(), version)
    }
}
