//! The command lines of the store and the backend, and what all of everyhop's servers share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use certs::authority::Ca;

use super::process::{Listening, Process, free_address};
use super::{Flag, Server, Stack, concat_pem, everyhop};
use crate::admin;
use crate::delay::DelayRelay;
use crate::options::Store;
use crate::report::Transport;
use crate::workload::name;

impl Stack {
    /// Starts Redis if it is installed, unless the options choose the store.
    pub(crate) async fn start_store(&mut self) -> Result<()> {
        self.store = "the embedded store".into();
        if self.options.stack.store == Some(Store::Embedded) {
            return Ok(());
        }
        match self.start_redis().await {
            Ok((program, redis)) => {
                self.store = format!("a private {program} over TLS");
                self.redis = Some(self.load_catalogue(redis).await?);
            }
            Err(error) if self.options.needs_redis() => {
                return Err(error.context("--store redis, --cache-size and hop3 need Redis"));
            }
            Err(error) => {
                let cause = error.to_string();
                self.store += &format!(", because {}", cause.lines().next().unwrap_or_default());
            }
        }
        Ok(())
    }

    pub(crate) async fn restart_store(&mut self) -> Result<()> {
        if self.redis.take().is_some() {
            let (_, redis) = self.start_redis().await?;
            self.redis = Some(self.load_catalogue(redis).await?);
        }
        Ok(())
    }

    async fn start_redis(&self) -> Result<(&'static str, Server)> {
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
        let server = Server {
            address,
            admin: None,
            process,
        };
        Ok((name, server))
    }

    async fn load_catalogue(&self, redis: Server) -> Result<Server> {
        let mut ingest = everyhop("ingest")?;
        ingest
            .arg(&self.catalogue.file)
            .args(&self.catalogue.file_flags);
        self.redis_flags(&mut ingest, redis.address);
        Process::start("ingest", ingest, &[], &self.reaper)?
            .finish()
            .await?;
        Ok(redis)
    }

    fn redis_flags(&self, command: &mut Command, address: SocketAddr) {
        command
            .flag("--redis", format!("rediss://{address}"))
            .flag("--redis-ca", self.certs.ca())
            .flag("--redis-cert", self.certs.cert("redis-client"))
            .flag("--redis-key", self.certs.key("redis-client"));
    }

    /// The backend behind `offload` is the only one without TLS.
    pub(crate) async fn start_backend(
        &self,
        transport: Transport,
        relay: &DelayRelay,
    ) -> Result<Server> {
        let mut command = everyhop("backend")?;
        if let Some(redis) = &self.redis {
            self.redis_flags(&mut command, relay.link(3, redis.address)?);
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
            let client_ca = concat_pem(self.reaper.folder.join("backend-clients.pem"), &clients)?;
            self.tls_flags(&mut command, "backend", client_ca);
        } else {
            command.arg("--allow-plaintext");
        }
        self.start_server("the backend", command, &self.affinity.backend)
            .await
    }

    pub(super) fn tls_flags(&self, command: &mut Command, identity: &str, client_ca: PathBuf) {
        command
            .flag("--cert", self.certs.cert(identity))
            .flag("--key", self.certs.key(identity));
        // A proxy that holds the user's certificate must not lend it to others on this machine.
        if self.options.stack.client_certs || self.options.service.cert.is_some() {
            command.flag("--client-ca", client_ca);
        }
        if let Some(group) = self.options.load.key_exchange {
            command.flag("--key-exchange", name(&group));
        }
    }

    pub(super) async fn start_server(
        &self,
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
        Ok(Server {
            address,
            admin: Some(admin),
            process,
        })
    }
}
