//! A backend over TLS, and records in format 1 to put behind it.

use std::io::BufReader;
use std::ops::{Deref, DerefMut};

use harness::{Client, Output, Pki, Redis, Server, curl, wait_for, wait_until};
use serde_json::json;

use crate::http1::{Http1Client, Response};

pub struct Backend {
    server: Server,
    pub pki: Pki,
}

impl Backend {
    /// Ready, and with a Redis timeout long enough for a loaded machine unless `flags` set a timeout.
    #[track_caller]
    pub fn start(flags: &str) -> Self {
        let backend = Self::unready(flags);
        backend.wait_until_ready();
        backend
    }

    #[track_caller]
    pub fn unready(flags: &str) -> Self {
        let pki = Pki::new();
        let mut line = format!(
            "backend --listen 127.0.0.1:0 {} {flags}",
            pki.issue("backend").flags()
        );
        for (flag, value) in [("--redis-timeout", "30s"), ("--threads", "1")] {
            if !flags.contains(flag) {
                line += &format!(" {flag} {value}");
            }
        }
        Self {
            server: Server::start(&line),
            pki,
        }
    }

    #[track_caller]
    pub fn connect(&self) -> Http1Client {
        Http1Client(BufReader::new(
            Client::new(&self.pki).connect(self.addr()).unwrap(),
        ))
    }

    #[track_caller]
    pub fn get(&self, url: &str) -> Response {
        self.connect().get(url)
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.addr())
    }

    pub fn curl(&self, options: &str, path: &str) -> Output {
        curl(&format!(
            "--cacert {} {options} '{}'",
            self.pki.ca,
            self.url(path)
        ))
    }

    /// The quantity of a SKU that has at most one record.
    #[track_caller]
    pub fn quantity(&self, sku: &str) -> Option<u64> {
        // A Cluster is fenced only for several SKUs. These share the slot, and do not exist.
        let padding: String = (0..8).map(|n| format!("&sku={sku}%7D{n}")).collect();
        let records = self
            .get(&format!("/v1/inventory?sku={sku}{padding}"))
            .records();
        records
            .first()
            .map(|record| record["quantity"].as_u64().unwrap())
    }

    #[track_caller]
    pub fn wait_for_status(&self, url: &str, status: u16) -> Response {
        wait_for(&format!("a {status} from {url}"), || {
            Some(self.get(url)).filter(|response| response.status == status)
        })
    }

    /// Reads a SKU until it comes from the cache.
    #[track_caller]
    pub fn warm(&self, sku: &str) {
        let hits = self.count("cache_hits_total");
        wait_until("a cache hit", || {
            self.quantity(sku);
            self.count("cache_hits_total") > hits
        });
    }

    pub fn count(&self, name: &str) -> u64 {
        self.metric(&format!("everyhop_backend_{name}")) as u64
    }
}

impl Deref for Backend {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Backend {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

pub fn key(sku: &str) -> String {
    format!("{{sku:{sku}}}:full")
}

pub fn record(sku: &str, location: &str, quantity: u64) -> String {
    json!({"sku": sku, "location": location, "quantity": quantity}).to_string()
}

/// Sets a SKU's quantity at location `L`.
pub fn stock(redis: &Redis, sku: &str, quantity: u64) {
    redis.query::<()>(&["HSET", &key(sku), "L", &record(sku, "L", quantity)]);
}

/// A Redis in which SKU `A` has quantity 1.
pub fn stocked() -> Redis {
    let redis = Redis::plain();
    stock(&redis, "A", 1);
    redis
}

/// Stores SKUs `0` to `count - 1`, each with about `bytes` in one record, and returns their list.
pub fn stock_many(redis: &Redis, count: usize, bytes: usize) -> String {
    let mut pipeline = redis::pipe();
    let padding = "x".repeat(bytes);
    for sku in 0..count {
        pipeline.hset(
            key(&sku.to_string()),
            "L",
            format!(r#"{{"sku":"{sku}","note":"{padding}"}}"#),
        );
    }
    pipeline.exec(&mut redis.connection()).unwrap();
    numbers(count)
}

pub fn numbers(count: usize) -> String {
    (0..count)
        .map(|number| number.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

/// A field of `INFO`, such as `tracking_total_keys`.
pub fn info(redis: &Redis, field: &str) -> Option<String> {
    let info: String = redis.query(&["INFO", "everything"]);
    info.lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
}

/// How often Redis has run a command.
pub fn calls(redis: &Redis, command: &str) -> u64 {
    info(redis, &format!("cmdstat_{command}")).map_or(0, |stats| {
        stats.split(['=', ',']).nth(1).unwrap().parse().unwrap()
    })
}
