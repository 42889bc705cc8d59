//! The command line of each server in the stack.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use certs::authority::Ca;

use super::catalogue::SERVER_NAME;
use super::process::{Listening, Process, free_address};
use super::{Redis, Server, Stack, peer};
use crate::admin;
use crate::delay::DelayRelay;
use crate::options::{Labelled, Store};
use crate::procfs::ProcessTree;
use crate::report::Transport;
use crate::workload::{Mode, name};

impl Stack {
    /// Starts Redis and loads the catalogue if Redis is installed, unless the options choose the store.
    pub(super) async fn start_store(&mut self, relay: &DelayRelay) -> Result<()> {
        if self.options.stack.store == Some(Store::Embedded) {
            self.store = "the embedded store".into();
            return Ok(());
        }
        match self.start_redis().await {
            Ok((program, redis)) => {
                let mut ingest = Arguments::of(&["ingest"]);
                ingest
                    .arg(&self.catalogue.file)
                    .args(&self.catalogue.file_flags);
                self.redis_flags(&mut ingest, redis.address);
                Process::start(
                    "ingest",
                    std::env::current_exe()?,
                    &ingest.0,
                    &[],
                    &self.reaper,
                )?
                .finish()
                .await?;
                let address = relay.link(redis.address, self.options.load.round_trips().hop(3))?;
                self.redis = Some(Redis { address, ..redis });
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

    async fn start_redis(&mut self) -> Result<(&'static str, Redis)> {
        let found = ["redis-server", "valkey-server"]
            .into_iter()
            .find_map(|name| Some((name, which::which(name).ok()?)));
        let (name, program) = found.context("neither redis-server nor valkey-server is on PATH")?;
        let address = free_address()?;
        let mut arguments = Arguments::of(&["--bind", "127.0.0.1", "--port", "0", "--save", ""]);
        arguments
            .flag("--dir", self.folder())
            .flag("--tls-port", address.port().to_string())
            .flag("--tls-cert-file", self.certs.cert("redis"))
            .flag("--tls-key-file", self.certs.key("redis"))
            .flag("--tls-ca-cert-file", self.certs.trust(Ca::RedisClient));
        let mut process = Process::start(
            &format!("{name} with TLS"),
            program,
            &arguments.0,
            &self.affinity.redis,
            &self.reaper,
        )?;
        process
            .wait_until("listen", async |log| {
                log.contains("Ready to accept connections").then_some(())
            })
            .await?;
        Ok((
            name,
            Redis {
                address,
                tree: self.register(process),
            },
        ))
    }

    fn redis_flags(&self, arguments: &mut Arguments, address: SocketAddr) {
        arguments
            .flag("--redis", format!("rediss://{address}"))
            .flag("--redis-ca", self.certs.ca())
            .flag("--redis-cert", self.certs.cert("redis-client"))
            .flag("--redis-key", self.certs.key("redis-client"));
    }

    /// The backend behind `offload` is the only one without TLS.
    pub(super) async fn start_backend(&mut self, transport: Transport) -> Result<Server> {
        let mut arguments = Arguments::of(&["backend"]);
        if let Some(redis) = &self.redis {
            self.redis_flags(&mut arguments, redis.address);
            // A slow answer belongs in the latency figures, and --rtt may be over the usual limit.
            arguments.flag("--redis-timeout", "10s");
        } else {
            arguments
                .flag("--inventory", &self.catalogue.file)
                .args(&self.catalogue.file_flags);
        }
        if let Some(size) = &self.options.stack.cache_size {
            arguments.flag("--cache-size", size);
        }
        if transport == Transport::Tls {
            let clients = [Ca::Client, Ca::ProxyClient].map(|ca| self.certs.trust(ca));
            self.tls_flags(
                &mut arguments,
                "backend",
                self.concat_pem("backend-clients.pem", clients)?,
            );
        } else {
            arguments.arg("--allow-plaintext");
        }
        self.start_server("the backend", self.affinity.backend.clone(), arguments)
            .await
    }

    pub(super) async fn start_proxy(&mut self, mode: Mode, target: SocketAddr) -> Result<Server> {
        // A health check would be counted among the handshakes of hop 2, and peers keep no access log.
        let mut arguments =
            Arguments::of(&["proxy", "--health-interval", "1h", "--access-log=false"]);
        arguments
            .flag("--mode", name(&mode))
            .flag("--target", target.to_string());
        if mode != Mode::Passthrough {
            self.tls_flags(&mut arguments, "proxy", self.certs.trust(Ca::Client));
        }
        if mode == Mode::Offload {
            arguments
                .arg("--allow-plaintext")
                .flag("--alpn", "h2,http/1.1");
        }
        if mode == Mode::Reencrypt {
            arguments
                .flag("--target-ca", self.certs.ca())
                .flag("--target-name", SERVER_NAME);
            if self.options.stack.client_certs {
                arguments
                    .flag("--target-cert", self.certs.cert("proxy-client"))
                    .flag("--target-key", self.certs.key("proxy-client"));
            }
            if let Some(count) = self.options.stack.warm_connections {
                arguments.flag("--warm-connections", count.to_string());
            }
        }
        self.start_server(
            &format!("the {} proxy", name(&mode)),
            self.affinity.proxy.clone(),
            arguments,
        )
        .await
    }

    fn tls_flags(&self, arguments: &mut Arguments, identity: &str, client_ca: PathBuf) {
        arguments
            .flag("--cert", self.certs.cert(identity))
            .flag("--key", self.certs.key(identity));
        if self.options.stack.client_certs {
            arguments.flag("--client-ca", client_ca);
        }
        if let Some(group) = self.options.load.key_exchange {
            arguments.flag("--key-exchange", name(&group));
        }
    }

    async fn start_server(
        &mut self,
        name: &str,
        cpus: Vec<usize>,
        mut arguments: Arguments,
    ) -> Result<Server> {
        arguments.args(&["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        arguments.flag("--threads", self.options.server_threads().to_string());
        let mut process = Process::start(
            name,
            std::env::current_exe()?,
            &arguments.0,
            &cpus,
            &self.reaper,
        )?;
        let Listening { address, admin } = process.listening().await?;
        process
            .wait_until("become ready", async |_| {
                admin::is_ready(admin).await.then_some(())
            })
            .await?;
        Ok(Server {
            address,
            admin: Some(admin),
            tree: self.register(process),
        })
    }

    pub(super) async fn start_peer(
        &mut self,
        Labelled { label, value }: &Labelled,
        target: SocketAddr,
    ) -> Result<Server> {
        let address = free_address()?;
        let folder = self.folder().join(format!("peer-{}", address.port()));
        fs::create_dir(&folder)?;
        let cert = self.certs.cert("proxy");
        let key = self.certs.key("proxy");
        let values = [
            ("port", address.port().to_string()),
            ("target_port", target.port().to_string()),
            ("threads", self.options.server_threads().to_string()),
            ("folder", folder.display().to_string()),
            ("ca", self.certs.ca().display().to_string()),
            ("cert", cert.display().to_string()),
            ("key", key.display().to_string()),
            (
                "bundle",
                self.concat_pem("proxy-bundle.pem", [cert, key])?
                    .display()
                    .to_string(),
            ),
        ];
        let args = peer::command(value, &values, &folder)
            .with_context(|| format!("--peer {label:?}"))
            .map_err(service::usage)?;
        let mut process = Process::start(
            label,
            &args[0],
            &args[1..],
            &self.affinity.proxy,
            &self.reaper,
        )?;
        let listening = process.wait_until("listen on {port}", async |_| {
            tokio::net::TcpStream::connect(address).await.ok()
        });
        listening
            .await
            .context("a peer must listen on 127.0.0.1:{port} and stay in the foreground")?;
        Ok(Server {
            address,
            admin: None,
            tree: self.register(process),
        })
    }

    fn register(&mut self, process: Process) -> ProcessTree {
        let tree = ProcessTree::of(process.id());
        self.processes.push(process);
        tree
    }

    /// Two PEM files as one.
    fn concat_pem(&self, name: &str, [first, second]: [PathBuf; 2]) -> Result<PathBuf> {
        let joined = self.folder().join(name);
        fs::write(&joined, [fs::read(first)?, fs::read(second)?].concat())?;
        Ok(joined)
    }
}

struct Arguments(Vec<OsString>);

impl Arguments {
    fn of(args: &[&str]) -> Self {
        Self(args.iter().map(OsString::from).collect())
    }

    fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args(&[arg])
    }

    fn args(&mut self, args: &[impl AsRef<OsStr>]) -> &mut Self {
        self.0
            .extend(args.iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.arg(name).arg(value)
    }
}
