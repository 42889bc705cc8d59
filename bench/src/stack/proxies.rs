//! The command lines of everyhop's proxy and of its peers.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result};
use certs::authority::Ca;

use super::process::{Process, free_address};
use super::{Flag, Server, Stack, Upstream, concat_pem, everyhop};
use crate::peer::Peer;
use crate::plan::Scenario;
use crate::workload::{Mode, name};

/// Holds a typical answer whole.
const PEER_BUFFER: usize = 64 << 10;

impl Stack {
    pub(crate) async fn start_proxy(
        &self,
        mode: Mode,
        upstream: &Upstream,
        scenario: &Scenario,
    ) -> Result<Server> {
        // A health check would be counted among the handshakes of hop 2, and peers keep no access log.
        let mut command = everyhop("proxy")?;
        command
            .args(["--health-interval", "1h", "--access-log=false"])
            .flag("--mode", name(&mode))
            .flag("--target", upstream.address.to_string());
        if mode != Mode::Passthrough {
            self.tls_flags(&mut command, "proxy", self.certs.trust(Ca::Client));
        }
        if mode == Mode::Offload {
            command
                .arg("--allow-plaintext")
                .flag("--alpn", "h2,http/1.1");
        }
        if mode == Mode::Reencrypt {
            command
                .flag("--target-name", &upstream.name)
                .flag("--warm-connections", scenario.warm_connections.to_string());
            for ca in &upstream.cas {
                command.flag("--target-ca", ca);
            }
            if let Some((cert, key)) = &upstream.identity {
                command
                    .flag("--target-cert", cert)
                    .flag("--target-key", key);
            }
            if let Some(group) = scenario.hop2_key_exchange {
                command.flag("--target-key-exchange", name(&group));
            }
        }
        let title = format!("the {} proxy", name(&mode));
        self.start_server(&title, command, &self.affinity.proxy)
            .await
    }

    pub(crate) async fn start_peer(&self, peer: &Peer, upstream: &Upstream) -> Result<Server> {
        let address = free_address()?;
        let folder = self.reaper.folder.join(format!("peer-{}", address.port()));
        fs::create_dir_all(&folder)?;
        let cert = self.certs.cert("proxy");
        let key = self.certs.key("proxy");
        let bundle = concat_pem(folder.join("bundle.pem"), &[&cert, &key])?;
        let ca = concat_pem(folder.join("ca.pem"), &upstream.cas)?;
        let target = upstream.address;
        let local_port = (target.ip() == Ipv4Addr::LOCALHOST).then(|| target.port().to_string());
        let given_ca = (!upstream.cas.is_empty()).then(|| ca.display().to_string());
        let buffer = self.options.stack.peer_buffer.unwrap_or(PEER_BUFFER);
        let values = [
            ("port", Ok(address.port().to_string())),
            ("target", Ok(target.to_string())),
            (
                "target_port",
                local_port.ok_or(
                    "means a port of 127.0.0.1, and the target is elsewhere; write {target}",
                ),
            ),
            ("target_name", Ok(upstream.name.clone())),
            (
                "ca",
                given_ca.ok_or("needs --ca, such as /etc/ssl/certs/ca-certificates.crt"),
            ),
            ("threads", Ok(self.options.server_threads().to_string())),
            ("buffer", Ok(buffer.to_string())),
            ("folder", Ok(folder.display().to_string())),
            ("cert", Ok(cert.display().to_string())),
            ("key", Ok(key.display().to_string())),
            ("bundle", Ok(bundle.display().to_string())),
        ];
        let args = peer
            .command(&values, &folder)
            .with_context(|| format!("--peer {:?}", peer.label))
            .map_err(service::usage)?;
        let mut command = Command::new(&args[0]);
        command.args(&args[1..]);
        let mut process = Process::start(&peer.label, command, &self.affinity.proxy, &self.reaper)?;
        process.forks = true;
        let listening = process.wait_until("listen on {port}", async |_| {
            tokio::net::TcpStream::connect(address).await.ok()
        });
        listening
            .await
            .context("a peer must listen on 127.0.0.1:{port} and stay in the foreground")?;
        Ok(Server {
            address,
            admin: None,
            process,
        })
    }
}
