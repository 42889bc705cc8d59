//! The proxy's flags, which are also the keys of its file.

use std::path::PathBuf;
use std::time::Duration;

use certs::{KeyExchange, Version};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, ValueEnum, value_parser};
use service::access::AccessArgs;
use service::units::{buffer_size, duration, limit, positive_duration, receive_buffer, timeout};
use service::{ListenArgs, ProcessArgs};

use super::target::{TargetName, TargetSpec};

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    listener: ListenerArgs,

    /// Log one line for each connection
    #[arg(
        long,
        value_name = "BOOL",
        help_heading = "Process",
        default_value = "true"
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(crate) access_log: bool,

    /// Memory for what slow peers have not taken, kernel queues included; past it, the connections that hold most are reset
    #[arg(long, value_name = "SIZE", help_heading = "Process", default_value = "1GiB", value_parser = buffer_size)]
    pub(crate) buffer_size: usize,

    #[command(flatten)]
    pub(crate) process: ProcessArgs,
}

/// What a listener and each of its routes can set.
#[derive(clap::Args, Debug)]
pub(crate) struct ListenerArgs {
    /// What to do with TLS
    #[arg(long, default_value = "passthrough", help_heading = "Listener")]
    pub(crate) mode: Mode,

    #[command(flatten)]
    pub(crate) listen: ListenArgs,

    /// Application protocols to offer, best first: to clients in offload, and to targets in originate
    #[arg(long, value_name = "P,…", value_delimiter = ',', help_heading = "Listener", value_parser = protocol)]
    pub(crate) alpn: Vec<String>,

    /// Reset a connection that has been silent both ways for this long; 0 for never
    #[arg(long, value_name = "D", default_value = "350s", help_heading = "Listener", value_parser = timeout)]
    pub(crate) idle_timeout: Duration,

    #[command(flatten)]
    pub(crate) access: AccessArgs,

    #[command(flatten)]
    pub(crate) targets: GroupArgs,
}

/// The keys of a `[[listener]]` or `[[listener.route]]` table that are not flags.
#[derive(clap::Args, Debug)]
pub(crate) struct TableArgs {
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// One name, or names with their weights.
    #[arg(long, value_name = "KEY=VALUE")]
    pub(crate) group: Vec<String>,
    #[arg(long)]
    pub(crate) server_name: Vec<String>,
    #[arg(long)]
    pub(crate) allow_weaker_access: bool,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Targets")]
pub(crate) struct GroupArgs {
    /// Where to send connections, or unix:PATH; repeatable. Each address of a name is a target. Add =N for a weight
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = TargetSpec::parse)]
    pub(crate) target: Vec<TargetSpec>,

    /// A target that is used only while no --target is healthy; repeatable
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = TargetSpec::parse)]
    pub(crate) backup_target: Vec<TargetSpec>,

    /// Open connections to each target; a client that finds all targets full is refused
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true, value_parser = limit)]
    pub(crate) target_max_connections: u32,

    /// How to choose a target
    #[arg(long, value_name = "HOW", default_value = "round-robin")]
    pub(crate) balance: Balance,

    /// Verify targets against this CA; repeatable [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    pub(crate) target_ca: Vec<PathBuf>,

    /// Trust only the public keys of these certificates, whatever their names; repeatable
    #[arg(long, value_name = "FILE")]
    pub(crate) target_pin: Vec<PathBuf>,

    /// The DNS name, address or URI that targets' certificates must hold [default: each target's HOST]
    #[arg(long, value_name = "NAME", value_parser = TargetName::parse)]
    pub(crate) target_name: Option<TargetName>,

    /// Certificate chain to present to targets that ask for one
    #[arg(long, value_name = "FILE")]
    pub(crate) target_cert: Option<PathBuf>,

    /// Private key of --target-cert
    #[arg(long, value_name = "FILE")]
    pub(crate) target_key: Option<PathBuf>,

    /// Refuse the target certificates that this CRL revokes; repeatable
    #[arg(long, value_name = "FILE")]
    pub(crate) target_crl: Vec<PathBuf>,

    /// Oldest TLS version that targets may use
    #[arg(long, value_name = "VERSION", default_value = "1.2")]
    pub(crate) target_min_tls: Version,

    /// Key exchanges to offer targets, best first [default: all]
    #[arg(long, value_name = "GROUP,…", value_delimiter = ',')]
    pub(crate) target_key_exchange: Vec<KeyExchange>,

    /// Open each target connection with a PROXY v2 header
    #[arg(long)]
    pub(crate) send_proxy_protocol: bool,

    /// The most that the kernel queues from a target, on each connection [default: the kernel tunes it]
    #[arg(long, value_name = "SIZE", value_parser = receive_buffer)]
    pub(crate) target_receive_buffer: Option<usize>,

    /// Time to connect to one target and verify it, before the next is tried
    #[arg(long, value_name = "D", default_value = "3s", value_parser = positive_duration)]
    pub(crate) connect_timeout: Duration,

    /// The most connections that a worker opens ahead of need to each target (reencrypt, originate)
    #[arg(long, value_name = "N", default_value = "0", value_parser = value_parser!(u16).range(..=256))]
    pub(crate) warm_connections: u16,

    /// Time for a new or recovered target to reach its full weight
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration)]
    pub(crate) slow_start: Duration,

    /// How often to look up targets' names
    #[arg(long, value_name = "D", default_value = "5s", value_parser = positive_duration)]
    pub(crate) resolve_interval: Duration,

    #[command(flatten)]
    pub(crate) health: HealthArgs,
}

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Health checks")]
pub(crate) struct HealthArgs {
    /// Kind of check [default: tls in reencrypt and originate, otherwise tcp; with --health-path, https, or http in offload]
    #[arg(long, value_name = "KIND")]
    pub(crate) health_check: Option<CheckKind>,

    /// Path to GET; a status from 200 to 399 passes
    #[arg(long, value_name = "PATH", value_parser = path)]
    pub(crate) health_path: Option<String>,

    /// Port to check [default: the target's]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub(crate) health_port: Option<u16>,

    /// Time between checks
    #[arg(long, value_name = "D", default_value = "5s", value_parser = positive_duration)]
    pub(crate) health_interval: Duration,

    /// Time for one check
    #[arg(long, value_name = "D", default_value = "3s", value_parser = positive_duration)]
    pub(crate) health_timeout: Duration,

    /// Passes in a row that bring a target back
    #[arg(long, value_name = "N", default_value = "2", value_parser = value_parser!(u32).range(1..))]
    pub(crate) healthy_threshold: u32,

    /// Failures in a row that take a target out
    #[arg(long, value_name = "N", default_value = "2", value_parser = value_parser!(u32).range(1..))]
    pub(crate) unhealthy_threshold: u32,

    /// With no healthy target, try the unhealthy ones; if false, refuse clients
    #[arg(long, value_name = "BOOL", default_value = "true")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(crate) fail_open: bool,

    /// Reset a target's connections when it becomes unhealthy
    #[arg(long)]
    pub(crate) close_unhealthy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Mode {
    /// Relay it unread: one session, from client to target
    Passthrough,
    /// End it, and open a second, verified session to the target
    Reencrypt,
    /// End it, and speak plaintext to the target (needs --client-ca and local targets, or --allow-plaintext)
    Offload,
    /// Take plaintext from local clients, and open a verified session to the target
    Originate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Balance {
    /// In turn, by weight
    RoundRobin,
    /// The fewest open connections for its weight
    LeastConnections,
    /// The same target for each client address
    SourceAddress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum CheckKind {
    Tcp,
    Tls,
    Http,
    Https,
    None,
}

impl GroupArgs {
    /// The ordinary targets, and then the backups.
    pub(crate) fn all_targets(&self) -> impl Iterator<Item = &TargetSpec> + Clone {
        self.target.iter().chain(&self.backup_target)
    }
}

impl Mode {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Passthrough => "passthrough",
            Self::Reencrypt => "reencrypt",
            Self::Offload => "offload",
            Self::Originate => "originate",
        }
    }

    /// Whether the proxy is the TLS client of the targets.
    pub(crate) fn opens_tls(self) -> bool {
        matches!(self, Self::Reencrypt | Self::Originate)
    }
}

fn protocol(text: &str) -> Result<String, &'static str> {
    let name = Some(text.trim()).filter(|name| (1..=255).contains(&name.len()));
    name.map(str::to_owned)
        .ok_or("expected names such as h2,http/1.1")
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_valid = text.starts_with('/') && text.parse::<hyper::http::uri::PathAndQuery>().is_ok();
    is_valid
        .then(|| text.to_owned())
        .ok_or("expected a path such as /readyz")
}
