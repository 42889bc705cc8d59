//! deploy/compose without Docker: each service's own command and mounts, on a host of its own, with
//! this machine's Redis and Prometheus in place of their images.

use std::fs;
use std::process::Command;

use harness::{Folder, Output, Process, Run, wait_for, wait_until};
use serde_json::Value;

use crate::capture::Capture;
use crate::hosts::{Host, Network, in_namespaces};
use crate::{monitoring, source, strings, yaml};

const URL: &str = "https://proxy:8443/v1/inventory?skus=TEE-S,MUG";
/// What the API, Redis's protocol and the metrics would each show in the clear.
const SECRETS: [&str; 5] = ["TEE-S", "quantity", "HTTP/1.1", "everyhop_", "HELLO"];

#[test]
fn the_stack_serves_across_hosts_with_no_plaintext_on_any_link() {
    in_namespaces(|| {
        let project = Project::read();
        let network = Network::new(&project.host_names());
        let start_capture = |host: &Host| Capture::start(&host.link);
        let captures: Vec<_> = network.hosts.iter().map(start_capture).collect();

        let mut running = project.up(&network);
        let mut ask_status = project.exec("proxy", network.host("proxy"));
        ask_status.args(["everyhop", "ctl", "status", "--json"]);
        // With no backend, a client gets a TLS alert and no handshake, which would count as plaintext.
        let status = wait_for("a healthy backend", || {
            let status: Value = serde_json::from_str(&ask_status.run().stdout).ok()?;
            let mut targets = status["targets"].as_array()?.iter();
            targets.any(|it| it["state"] == "healthy").then_some(status)
        });
        assert_eq!(status["role"], "proxy");

        let curl = |line: &str| project.curl(&network, line);
        wait_until("an answer with no records", || {
            curl(URL).stdout.trim() == "[]"
        });
        project.load(&network);
        for version in ["--http1.1", "--http2"] {
            let records = wait_for("the sample's records", || {
                let answer = curl(&format!("{version} {URL}"));
                let records = serde_json::from_str::<Vec<Value>>(&answer.stdout).ok();
                records.filter(|records| records.len() == 4)
            });
            let quantities = records.iter().filter_map(|r| r["quantity"].as_i64());
            assert_eq!(quantities.sum::<i64>(), 42);
        }
        let bypass = curl("https://backend:8443/v1/inventory/MUG");
        assert!(!bypass.status.success(), "a client got past the proxy");
        let anonymous = project.client(&network).arg(URL).run();
        assert!(
            !anonymous.status.success(),
            "a client got in with no certificate"
        );

        let series = |query: &str| {
            let mut ask = project.client(&network);
            ask.args(["https://prometheus:9090/api/v1/query", "--data-urlencode"]);
            let answer: Value =
                serde_json::from_str(&ask.arg(format!("query={query}")).run().stdout).ok()?;
            assert_ne!(answer["errorType"], "bad_data", "{query}: {answer}");
            Some(answer["data"]["result"].as_array()?.len())
        };
        wait_until("requests on both backends", || {
            curl(URL);
            series(r#"everyhop_backend_requests_total{status="200"} > 0"#) == Some(2)
        });
        wait_until("no alert, not even a pending one", || {
            series("up == 1") == Some(3) && series("ALERTS") == Some(0)
        });
        wait_until("the age of the data", || {
            series("everyhop_backend_data_age_seconds") == Some(2)
        });
        // The series for failed requests appear with the first failure.
        running.retain(|(name, _)| name != "redis");
        assert!(curl(&format!("--fail {URL}")).status.code() == Some(22));
        monitoring::assert_every_query_has_its_metrics(series);

        for (host, capture) in network.hosts.iter().zip(captures) {
            let (link, traffic) = (&host.link, capture.finish());
            let bytes: usize = traffic.streams.iter().map(|(_, bytes)| bytes.len()).sum();
            println!("{link}: {} streams, {bytes} bytes", traffic.streams.len());
            assert!(bytes > 1000, "{link} was silent");
            assert_eq!(traffic.plaintext(&SECRETS), [""; 0], "on {link}");
            assert_eq!(traffic.other_packets, "", "on {link}");
        }
    });
}

#[test]
fn a_capture_finds_the_plaintext_that_is_there() {
    in_namespaces(|| {
        let network = Network::new(&["backend", "client"]);
        let capture = Capture::start(&network.host("backend").link);
        let backend = (network.host("backend").command(&[]))
            .args("everyhop backend --listen 0.0.0.0:8080 --allow-plaintext".split(' '))
            .args(["--inventory", &source("deploy/compose/inventory.csv")])
            .start();
        backend.wait_for_line("listening");
        let mut curl = network.host("client").command(&[]);
        curl.args("curl -q --noproxy * http://backend:8080/v1/inventory/MUG".split(' '));
        // The capture may miss its last moments, so the request is made twice.
        curl.run().success();
        curl.run().success();
        assert!(capture.finish().plaintext(&[]).len() >= 2);
    });
}

struct Project {
    services: Value,
    volumes: Folder,
}

impl Project {
    fn read() -> Self {
        Self {
            services: yaml("deploy/compose/compose.yaml")[0]["services"].take(),
            volumes: Folder::new(),
        }
    }

    /// One for each copy of each service that is on the network, and one for a client.
    fn host_names(&self) -> Vec<&str> {
        let mut names = vec!["client"];
        for (name, service) in self.services.as_object().expect("services") {
            if service["network_mode"] != "none" {
                let copies = service["deploy"]["replicas"].as_u64().unwrap_or(1);
                names.extend((0..copies).map(|_| name.as_str()));
            }
        }
        names
    }

    fn up(&self, network: &Network) -> Vec<(String, Process)> {
        // Every `docker compose up` runs it again.
        for _ in 0..2 {
            self.container("certs", network.host("client"))
                .run()
                .success();
        }
        let has_no_profile = |host: &&Host| self.services[&host.name]["profiles"].is_null();
        let start = |host: &Host| (host.name.clone(), self.container(&host.name, host).start());
        network.hosts[1..]
            .iter()
            .filter(has_no_profile)
            .map(start)
            .collect()
    }

    /// `docker compose run ingest`, which waits for Redis's health check.
    fn load(&self, network: &Network) {
        let test = self.services["redis"]["healthcheck"]["test"]
            .as_str()
            .expect("a check");
        wait_until("a healthy Redis", || {
            let mut shell = self.exec("redis", network.host("redis"));
            shell.args(["sh", "-c", test]).run().status.success()
        });
        self.container("ingest", network.host("ingest"))
            .run()
            .success();
    }

    /// Add a program, which gets the service's mounts and variables.
    fn exec(&self, name: &str, host: &Host) -> Command {
        let service = &self.services[name];
        let mut mounts = Vec::new();
        for volume in strings(&service["volumes"]) {
            let (from, to) = volume
                .trim_end_matches(":ro")
                .split_once(':')
                .expect(volume);
            if from.starts_with('.') {
                mounts.push((source(&format!("deploy/compose/{from}")), to));
            } else if to.starts_with("/run/") {
                mounts.push((self.volume(from), to));
            }
        }
        for tmpfs in strings(&service["tmpfs"]) {
            let (path, _options) = tmpfs.split_once(':').expect(tmpfs);
            mounts.push((self.volume(&format!("{}-tmpfs", host.link)), path));
        }
        let mut command = host.command(&mounts);
        for (name, value) in service["environment"].as_object().into_iter().flatten() {
            command.env(name, value.as_str().expect(name));
        }
        command
    }

    fn container(&self, name: &str, host: &Host) -> Command {
        let service = &self.services[name];
        let entrypoint = match service["image"].as_str() {
            Some(image) => image.contains("prometheus").then_some("prometheus"),
            None => service["build"]["target"].is_null().then_some("everyhop"),
        };
        let mut container = self.exec(name, host);
        container
            .args(entrypoint)
            .args(strings(&service["command"]));
        // Debian's build has another default than the image's, which is the working folder.
        if entrypoint == Some("prometheus") {
            container.arg("--storage.tsdb.path=data");
        }
        container.current_dir(self.volume(&format!("{name}-data")));
        container
    }

    fn volume(&self, name: &str) -> String {
        let path = self.volumes.path(name);
        fs::create_dir_all(&path).expect("a volume");
        path
    }

    fn client(&self, network: &Network) -> Command {
        let mut curl = network.host("client").command(&[]);
        curl.args("curl -q --silent --noproxy * --cacert".split(' '));
        curl.arg(self.volumes.path("client-certs/ca.pem"));
        curl
    }

    fn curl(&self, network: &Network, line: &str) -> Output {
        let mut curl = self.client(network);
        curl.args(["--cert", &self.volumes.path("client-certs/client.pem")]);
        curl.args(["--key", &self.volumes.path("client-certs/client.key")]);
        curl.args(line.split(' ')).run()
    }
}
