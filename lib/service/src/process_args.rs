//! The settings of a server process as a whole.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;

use crate::units;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Process")]
pub struct ProcessArgs {
    /// TOML file with any of these settings; EVERYHOP_<FLAG> variables beat it, and flags beat both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Validate the settings and certificates, and exit
    #[arg(long)]
    pub check: bool,

    /// Worker threads [default: the CPUs that the process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub threads: Option<usize>,

    /// Open client connections; more are reset [default: what the descriptor limit allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: Option<u32>,

    /// After SIGTERM, how long to keep accepting while /readyz fails, so that balancers notice
    #[arg(long, value_name = "D", default_value = "0s", value_parser = units::duration)]
    pub drain_delay: Duration,

    /// How long open connections may last once a drain has begun
    #[arg(long, value_name = "D", default_value = "5m", value_parser = units::duration)]
    pub drain_timeout: Duration,

    /// Session ticket keys to share between instances, one to a line (openssl rand -hex 32)
    #[arg(long, value_name = "FILE")]
    pub ticket_keys: Option<PathBuf>,

    /// Serve a status page, /healthz, /readyz, /metrics and /hops on this address
    #[arg(long, value_name = "ADDR", value_parser = units::address)]
    pub admin: Option<SocketAddr>,

    /// Certificate chain for the admin endpoint, which then speaks TLS
    #[arg(long, value_name = "FILE")]
    pub admin_cert: Option<PathBuf>,

    /// Private key of --admin-cert
    #[arg(long, value_name = "FILE")]
    pub admin_key: Option<PathBuf>,

    /// Require a client certificate from this CA on the admin endpoint; repeatable
    #[arg(long, value_name = "FILE")]
    pub admin_client_ca: Vec<PathBuf>,

    /// Refuse the admin endpoint's clients that this CRL revokes; repeatable
    #[arg(long, value_name = "FILE")]
    pub admin_client_crl: Vec<PathBuf>,

    /// Open a Unix socket here for `everyhop ctl`, for this user alone
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,

    /// Also send the metrics to this StatsD server, over UDP
    #[arg(long, value_name = "HOST:PORT")]
    pub statsd: Option<String>,

    /// Let --admin and --statsd leave loopback unencrypted
    #[arg(long)]
    pub allow_plaintext_telemetry: bool,

    /// The least severe lines to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

impl ProcessArgs {
    pub fn threads(&self) -> usize {
        self.threads
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// It is looked up only at start-up, so that DNS cannot fail a reload.
    pub(crate) fn statsd_address(&self) -> Result<Option<SocketAddr>> {
        let Some(server) = &self.statsd else {
            return Ok(None);
        };
        let unknown = || format!("--statsd {server} is not a HOST:PORT that resolves");
        // StatsD servers mostly listen on IPv4 alone, and UDP gives no sign of a wrong choice.
        let addresses = server.to_socket_addrs().with_context(unknown)?;
        let address = addresses
            .min_by_key(SocketAddr::is_ipv6)
            .with_context(unknown)?;
        ensure!(
            self.allows_plaintext_at(address),
            "--statsd {server} is off loopback and StatsD has no TLS; \
             run an agent on this host, or add --allow-plaintext-telemetry"
        );
        Ok(Some(address))
    }

    pub(crate) fn allows_plaintext_at(&self, address: SocketAddr) -> bool {
        self.allow_plaintext_telemetry || transport::net::is_loopback(&address.ip().to_string())
    }
}
