//! The command line of each server in the stack.

use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use certs::authority::Ca;

use super::catalogue::SERVER_NAME;
use super::process::{Listening, Process, free_address};
use super::{Server, Stack, peer};
use crate::admin;
use crate::options::{Labelled, Store};
use crate::report::Transport;
use crate::workload::{Mode, name};

impl Stack {
    /// Starts Redis and loads the catalogue if Redis is installed, unless the options choose the store.
    pub(super) async fn start_store(&mut self) -> Result<()> {
        if self.options.stack.store == Some(Store::Embedded) {
            self.store = "the embedded store".into();
            return Ok(());
        }
        match self.start_redis().await {
            Ok((program, redis)) => {
                let mut ingest = everyhop("ingest")?;
                ingest
                    .arg(&self.catalogue.file)
                    .args(&self.catalogue.file_flags);
                self.redis_flags(&mut ingest, redis.address);
                let ingest = Process::start("ingest", ingest, &[], &self.reaper)?;
                ingest.finish().await?;
                let address = self.relay.link(3, redis.address)?;
                self.redis = Some(Server { address, ..redis });
                self.store = format!("a private {program} over TLS");
            }
            Err(error) if self.options.stack.store == Some(Store::Redis) => return Err(error),
            Err(error) => {
                let cause = error.to_string();
                self.store = format!(
                    "the embedded store, because {}",
                    cause.lines().next().unwrap_or_default()
                );
            }
        }
        Ok(())
    }

    async fn start_redis(&mut self) -> Result<(&'static str, Server)> {
        let found = ["redis-server", "valkey-server"]
            .into_iter()
            .find_map(|name| Some((name, which::which(name).ok()?)));
        let (name, program) = found.context("neither redis-server nor valkey-server is on PATH")?;
        let address = free_address()?;
        let mut command = Command::new(program);
        command
            .args(["--bind", "127.0.0.1", "--port", "0", "--save", ""])
            .flag("--dir", &self.reaper.folder)
            .flag("--tls-port", address.port().to_string())
            .flag("--tls-cert-file", self.certs.cert("redis"))
            .flag("--tls-key-file", self.certs.key("redis"))
            .flag("--tls-ca-cert-file", self.certs.trust(Ca::RedisClient));
        let title = format!("{name} with TLS");
        let mut process = Process::start(&title, command, &self.affinity.redis, &self.reaper)?;
        process
            .wait_until("listen", async |log| {
                log.contains("Ready to accept connections").then_some(())
            })
            .await?;
        Ok((name, self.register(process, address, None)))
    }

    fn redis_flags(&self, command: &mut Command, address: SocketAddr) {
        command
            .flag("--redis", format!("rediss://{address}"))
            .flag("--redis-ca", self.certs.ca())
            .flag("--redis-cert", self.certs.cert("redis-client"))
            .flag("--redis-key", self.certs.key("redis-client"));
    }

    /// The backend behind `offload` is the only one without TLS.
    pub(super) async fn start_backend(&mut self, transport: Transport) -> Result<Server> {
        let mut command = everyhop("backend")?;
        if let Some(redis) = &self.redis {
            self.redis_flags(&mut command, redis.address);
            // A slow answer belongs in the latency figures, and --rtt may be over the usual limit.
            command.flag("--redis-timeout", "10s");
        } else {
            command
                .flag("--inventory", &self.catalogue.file)
                .args(&self.catalogue.file_flags);
        }
        if let Some(size) = &self.options.stack.cache_size {
            command.flag("--cache-size", size);
        }
        if transport == Transport::Tls {
            let clients = [Ca::Client, Ca::ProxyClient].map(|ca| self.certs.trust(ca));
            let client_ca = self.concat_pem("backend-clients.pem", clients)?;
            self.tls_flags(&mut command, "backend", client_ca);
        } else {
            command.arg("--allow-plaintext");
        }
        let cpus = self.affinity.backend.clone();
        self.start_server("the backend", command, &cpus).await
    }

    pub(super) async fn start_proxy(&mut self, mode: Mode, backend: Server) -> Result<Server> {
        let target = self.relay.link(2, backend.address)?;
        // A health check would be counted among the handshakes of hop 2, and peers keep no access log.
        let mut command = everyhop("proxy")?;
        command
            .args(["--health-interval", "1h", "--access-log=false"])
            .flag("--mode", name(&mode))
            .flag("--target", target.to_string());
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
                .flag("--target-ca", self.certs.ca())
                .flag("--target-name", SERVER_NAME);
            if self.options.stack.client_certs {
                command
                    .flag("--target-cert", self.certs.cert("proxy-client"))
                    .flag("--target-key", self.certs.key("proxy-client"));
            }
            // As in the shipped configurations.
            let warm = self.options.stack.warm_connections.unwrap_or(8);
            command.flag("--warm-connections", warm.to_string());
        }
        let title = format!("the {} proxy", name(&mode));
        let cpus = self.affinity.proxy.clone();
        self.start_server(&title, command, &cpus).await
    }

    fn tls_flags(&self, command: &mut Command, identity: &str, client_ca: PathBuf) {
        command
            .flag("--cert", self.certs.cert(identity))
            .flag("--key", self.certs.key(identity));
        if self.options.stack.client_certs {
            command.flag("--client-ca", client_ca);
        }
        if let Some(group) = self.options.load.key_exchange {
            command.flag("--key-exchange", name(&group));
        }
    }

    async fn start_server(
        &mut self,
        name: &str,
        mut command: Command,
        cpus: &[usize],
    ) -> Result<Server> {
        command.args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        command.flag("--threads", self.options.server_threads().to_string());
        let mut process = Process::start(name, command, cpus, &self.reaper)?;
        let Listening { address, admin } = process.listening().await?;
        process
            .wait_until("become ready", async |_| {
                admin::is_ready(admin).await.then_some(())
            })
            .await?;
        Ok(self.register(process, address, Some(admin)))
    }

    pub(super) async fn start_peer(&mut self, peer: &Labelled, backend: Server) -> Result<Server> {
        let Labelled { label, value } = peer;
        let target = self.relay.link(2, backend.address)?;
        let address = free_address()?;
        let folder = self.reaper.folder.join(format!("peer-{}", address.port()));
        fs::create_dir(&folder)?;
        let cert = self.certs.cert("proxy");
        let key = self.certs.key("proxy");
        let bundle = self.concat_pem("proxy-bundle.pem", [cert.clone(), key.clone()])?;
        let values = [
            ("port", address.port().to_string()),
            ("target_port", target.port().to_string()),
            ("threads", self.options.server_threads().to_string()),
            ("folder", folder.display().to_string()),
            ("ca", self.certs.ca().display().to_string()),
            ("cert", cert.display().to_string()),
            ("key", key.display().to_string()),
            ("bundle", bundle.display().to_string()),
        ];
        let args = peer::command(value, &values, &folder)
            .with_context(|| format!("--peer {label:?}"))
            .map_err(service::usage)?;
        let mut command = Command::new(&args[0]);
        command.args(&args[1..]);
        let mut process = Process::start(label, command, &self.affinity.proxy, &self.reaper)?;
        let listening = process.wait_until("listen on {port}", async |_| {
            tokio::net::TcpStream::connect(address).await.ok()
        });
        listening
            .await
            .context("a peer must listen on 127.0.0.1:{port} and stay in the foreground")?;
        Ok(self.register(process, address, None))
    }

    fn register(
        &mut self,
        process: Process,
        address: SocketAddr,
        admin: Option<SocketAddr>,
    ) -> Server {
        let pid = process.id();
        self.processes.push(process);
        Server {
            address,
            admin,
            pid,
        }
    }

    /// Two PEM files as one.
    fn concat_pem(&self, name: &str, [first, second]: [PathBuf; 2]) -> Result<PathBuf> {
        let joined = self.reaper.folder.join(name);
        fs::write(&joined, [fs::read(first)?, fs::read(second)?].concat())?;
        Ok(joined)
    }
}

fn everyhop(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(subcommand);
    Ok(command)
}

trait Flag {
    fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self;
}

impl Flag for Command {
    fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.arg(name).arg(value)
    }
}
