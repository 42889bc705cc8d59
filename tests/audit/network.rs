//! A stack that is not ours, on hosts of its own, audited from a policy and a real capture.

use std::collections::BTreeSet;
use std::process::Command;

use harness::{Pki, Process, Run, command, wait_until};
use serde_json::Value;

use crate::databases::{AS_A_USER, postgres_script};
use crate::findings::{Findings, items, text};
use crate::hosts::{Network, in_namespaces};

const POLICY: &str = r#"
name = "Shop"

[require]
min-tls = "1.3"
allow-local-plaintext = true

[[hop]]
name = "client to balancer"
from = "192.0.2.10"
to = "https://balancer:8443"
ca = "ca.pem"

[[hop]]
name = "balancer to web"
from = "192.0.2.11"
to = "https://web:8443"
ca = "ca.pem"
impostor = "192.0.2.16:9444"

[[hop]]
name = "web to database"
from = "192.0.2.12"
to = "postgres://db"
ca = "ca.pem"
mutual-tls = true
min-tls = "1.2"

[[hop]]
name = "replication"
from = "192.0.2.15"
to = "rediss://primary:6380"
ca = "ca.pem"
cert = "client.pem"
key = "client.key"
mutual-tls = true
"#;

const LOCAL_HOP: &str = "[[hop]]\nname = 'sidecar'\nto = 'redis://127.0.0.1:6379'\nprobe = false";

struct Shop {
    network: Network,
    pki: Pki,
    own: harness::Identity,
}

impl Shop {
    fn on(&self, host: &str, script: &str) -> Command {
        let mut command = self.network.host(host).command(&[]);
        command
            .args(["sh", "-ec", script])
            .current_dir(self.pki.folder.root());
        command
    }

    fn serve(&self, host: &str, script: &str, ready: &str) -> Process {
        let server = self.on(host, script).start();
        server.wait_for_line(ready);
        server
    }

    /// Its second frontend has the same settings for its server, and leads to the impostor.
    fn balancer(&self, versions: &str, verify: &str) -> Process {
        let route = |name: &str, bind: &str, target: &str| {
            format!("listen {name}\n bind {bind}\n server a {target} ssl sni str(web) {verify}\n")
        };
        let config = format!(
            "defaults\n mode http\n retries 0\n timeout connect 9s\n timeout client 9s\n timeout server 9s\n{}{}",
            route(
                "shop",
                &format!(":8443 ssl crt both.pem ssl-min-ver {versions}"),
                "192.0.2.12:8443"
            ),
            route("staging", "127.0.0.1:8080", "192.0.2.16:9444")
        );
        self.pki.folder.write("haproxy.cfg", config);
        self.serve(
            "balancer",
            "exec haproxy -W -db -f haproxy.cfg",
            "Loading success",
        )
    }

    fn tcpdump(&self, before: &str, link: &str, file: &str) -> Process {
        let file = self.pki.folder.path(file);
        let tcpdump = command(&format!(
            "{before} tcpdump -n --immediate-mode -s 66000 -B 65536 -i {link} -w {file}"
        ))
        .start();
        tcpdump.wait_for_line("listening on");
        tcpdump
    }

    fn use_it(&self, curl_flags: &str, value: &str) {
        self.on(
            "client",
            &format!("curl -sSf --noproxy '*' --cacert ca.pem {curl_flags} https://balancer:8443/"),
        )
        .run()
        .success();
        let psql = "psql -Xc 'select 1' 'host=db user=postgres sslmode=verify-full sslrootcert=ca.pem sslcert=client.pem sslkey=client.key'";
        self.on("web", psql).run().success();
        self.on("primary", &format!("redis-cli set stock {value}"))
            .run()
            .success();
        wait_until("the replica", || {
            self.on("replica", "redis-cli -p 7000 get stock")
                .run()
                .stdout
                .trim()
                == value
        });
    }

    fn audit(&self, policy: &str, captures: &str) -> Findings {
        self.pki.folder.write("policy.toml", policy);
        let line =
            format!("exec everyhop audit --json --timeout 20s --policy policy.toml {captures}");
        let mut audit = self.serve("reviewer", &line, "listening");
        self.on("balancer", "curl -s --noproxy '*' http://127.0.0.1:8080/")
            .run();
        Findings(serde_json::from_str(&audit.finish().stdout).expect("a report"))
    }
}

#[test]
fn planted_faults_are_found_and_the_mended_stack_passes() {
    in_namespaces(|| {
        let names = [
            "client", "balancer", "web", "db", "primary", "replica", "reviewer",
        ];
        let pki = Pki::new();
        let shop = Shop {
            network: Network::new(&names),
            own: pki.leaf("server").hosts(&names).issue(),
            pki,
        };
        let folder = &shop.pki.folder;
        shop.pki.issue("client");
        folder.write(
            "both.pem",
            [&shop.own.cert, &shop.own.key]
                .map(|path| std::fs::read(path).unwrap())
                .concat(),
        );
        folder.write(
            "nginx.conf",
            "daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {}
             http { access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
                    uwsgi_temp_path tmp; scgi_temp_path tmp;
                    server { listen 8443 ssl; ssl_protocols TLSv1.3; ssl_certificate server.pem;
                             ssl_certificate_key server.key; return 200 stock; } }",
        );
        let hba = folder.write("hba", "hostssl all all all trust clientcert=verify-ca");
        let postgres = postgres_script(
            "data",
            ([0, 0, 0, 0], 5432).into(),
            &shop.pki,
            &shop.own,
            &hba,
        );
        folder.write("postgres.sh", postgres);
        let _db = shop.serve(
            "db",
            &format!("exec {AS_A_USER} postgres.sh"),
            "ready to accept connections",
        );
        let _web = shop.serve("web", "exec nginx -p . -c nginx.conf", "nginx/");
        let redis = |host: &str, flags: &str| {
            let line = format!(
                "exec redis-server --save '' --protected-mode no --repl-diskless-sync-delay 0 --dbfilename {host}.rdb {flags}"
            );
            shop.serve(host, &line, "Ready to accept")
        };

        // Redis has a TLS port, as the policy says, but the replica uses the other.
        let mut capture = shop.tcpdump("", "any", "faulty.pcap");
        let tls = "--tls-port 6380 --tls-protocols TLSv1.3 --tls-cert-file server.pem --tls-key-file server.key --tls-ca-cert-file ca.pem";
        let faulty = [
            redis("primary", tls),
            redis("replica", "--port 7000 --replicaof 192.0.2.14 6379"),
            shop.balancer("TLSv1.2", "verify none"),
        ];
        shop.use_it("--tls-max 1.2", "1");
        shop.on(
            "client",
            "curl -sSf --noproxy '*' --cacert ca.pem https://web:8443/",
        )
        .run()
        .success();
        capture.terminate();
        let findings = shop.audit(POLICY, "--capture faulty.pcap");
        findings
            .assert_findings(&[
                "fail min-tls client to balancer",
                "fail verification balancer to web",
                "unknown traffic replication",
                "fail undeclared 192.0.2.12:8443",
                "fail undeclared 192.0.2.14:6379",
                "fail plaintext 192.0.2.14:6379",
            ])
            .assert_fact("0 fail observed: clients use TLS 1.2, below TLS 1.3 (from 192.0.2.10)");
        assert_tshark_agrees(&folder.path("faulty.pcap"), &findings.0);
        drop(faulty);

        let on_replica = format!(
            "nsenter --net=/run/netns/{}",
            shop.network.host("replica").link
        );
        let captures = [
            shop.tcpdump("", "any", "mended.pcap"),
            shop.tcpdump(&on_replica, "lo", "local.pcap"),
        ];
        let proxy = |host: &str, flags: &str| {
            shop.serve(
                host,
                &format!("exec everyhop proxy --threads 1 {flags}"),
                "listening",
            )
        };
        let _mended = [
            redis("primary", "--bind 127.0.0.1"),
            proxy(
                "primary",
                "--listen 0.0.0.0:6380 --mode offload --min-tls 1.3 --cert server.pem --key server.key --client-ca ca.pem --target 127.0.0.1:6379",
            ),
            proxy(
                "replica",
                "--listen 127.0.0.1:6379 --mode originate --target primary:6380 --target-ca ca.pem --target-cert client.pem --target-key client.key",
            ),
            redis(
                "replica",
                "--bind 127.0.0.1 --port 7000 --replicaof 127.0.0.1 6379",
            ),
            shop.balancer("TLSv1.3", "verify required ca-file ca.pem"),
        ];
        shop.use_it("", "2");
        for mut capture in captures {
            capture.terminate();
        }
        let policy = format!("{POLICY}{LOCAL_HOP}\nseen-as = '127.0.0.1:7000'");
        let findings = shop.audit(&policy, "--capture mended.pcap --capture local.pcap");
        findings
            .assert_findings(&[])
            .assert_verdicts(&["PASS"; 5])
            .assert_verdict("PASS");
        assert_tshark_agrees(&folder.path("mended.pcap"), &findings.0);
    });
}

/// Both find the same TCP flows off loopback, and the same version and server name in each.
#[track_caller]
fn assert_tshark_agrees(capture: &str, report: &Value) {
    let fields = "-e ip.src -e tcp.srcport -e ip.dst -e tcp.dstport -e tcp.flags -e tls.handshake.type -e tls.handshake.version \
                  -e tls.handshake.extensions.supported_version -e tls.handshake.extensions_server_name";
    let table = command(&format!("tshark -n -r {capture} -d tcp.port==8443,tls -d tcp.port==6380,tls -Y tcp -T fields -E occurrence=f {fields}")).run().success();
    let mut theirs = BTreeSet::new();
    for row in table.lines() {
        let cells = Vec::from_iter(row.split('\t'));
        let [
            source,
            source_port,
            destination,
            port,
            flags,
            message,
            legacy_version,
            version,
            name,
        ] = cells[..]
        else {
            panic!("{row}");
        };
        let minor = if version.is_empty() {
            legacy_version
        } else {
            version
        }
        .bytes()
        .last()
        .map(|digit| digit - b'1');
        theirs.extend(match (flags, message) {
            ("0x0012", _) => Some(format!("{destination} {source}:{source_port}")),
            (_, "1") => Some(format!("{source} {destination}:{port} {name}")),
            (_, "2") => {
                minor.map(|minor| format!("{destination} {source}:{source_port} TLS 1.{minor}"))
            }
            _ => None,
        });
    }
    let mut ours = BTreeSet::new();
    for flow in items(&report["flows"])
        .filter(|flow| flow["transport"] == "tcp" && flow["client"] != "127.0.0.1")
    {
        let ends = format!("{} {}", text(&flow["client"]), text(&flow["server"]));
        ours.extend(
            items(&flow["versions"])
                .chain(items(&flow["server_names"]))
                .map(|item| format!("{ends} {}", text(item))),
        );
        ours.insert(ends);
    }
    assert_eq!(ours, theirs);
}
