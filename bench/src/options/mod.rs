//! The command line.

mod defaults;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use certs::KeyExchange;
use certs::authority::KeyType;

pub use values::Labelled;

use crate::delay::RoundTrips;
use crate::workload::{AnswerSize, Handshake, Http, Mode};
use values::{count, duration, labelled, labelled_url, rate, size};

const MAX_CONCURRENCY: usize = 100_000;
const MAX_ROUNDS: usize = 1000;

/// What to measure, and how.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Workers in each proxy and backend [default: 1]; with --url, the same as --load-threads
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    #[command(flatten, next_help_heading = "A stack that bench starts")]
    pub stack: StackOptions,
    #[command(flatten, next_help_heading = "Deployments that already run")]
    pub urls: UrlOptions,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadOptions,
    /// Rounds are dropped so as to finish measuring within this.
    #[arg(skip)]
    pub time_limit: Option<Duration>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[group(conflicts_with = "url")]
pub struct StackOptions {
    /// The modes to compare [default: all]
    #[arg(long, value_name = "MODE,…", value_delimiter = ',', num_args = 1.., ignore_case = true)]
    pub modes: Vec<Mode>,
    /// Answer sizes [default: typical, when another workload flag is given]
    #[arg(long, value_name = "SIZE,…", value_delimiter = ',', num_args = 1.., ignore_case = true)]
    pub answers: Vec<AnswerSize>,
    /// One more candidate: another proxy, run in front of the same backend
    ///
    /// {port}, {target_port}, {ca}, {cert}, {key}, {bundle} (certificate and key), {threads} and
    /// {folder} are filled in. {config:FILE} becomes a copy of FILE, filled in the same way.
    #[arg(long, value_name = "LABEL=COMMAND", value_parser = labelled, conflicts_with = "client_certs")]
    pub peer: Vec<Labelled>,
    /// Where the records are kept [default: redis if a server is on PATH]
    #[arg(long, ignore_case = true)]
    pub store: Option<Store>,
    /// The key of every certificate
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub key_type: KeyType,
    /// Require client certificates on hops 1 and 2
    #[arg(long)]
    pub client_certs: bool,
    /// The backend's cache; 0 turns it off [default: the backend's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub cache_size: Option<String>,
    /// Connections that the proxy opens ahead of need; 0 turns them off [default: 8]
    #[arg(long, value_name = "N")]
    pub warm_connections: Option<usize>,

    /// Let the scheduler move the servers and the load between CPUs, which makes figures noisier
    #[arg(long)]
    pub no_pin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Store {
    /// A private redis-server or valkey-server, over TLS
    Redis,
    /// The backend's memory
    Embedded,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct UrlOptions {
    /// A URL to load. Each later one is compared with the first
    #[arg(long, value_name = "LABEL=URL", value_parser = labelled_url)]
    pub url: Vec<Labelled>,
    /// CAs that verify the servers [default: the system's]
    #[arg(long, value_name = "FILE", requires = "url")]
    pub ca: Vec<PathBuf>,
    /// A client certificate to present
    #[arg(long, value_name = "FILE", requires_all = ["url", "key"])]
    pub cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// The name to ask for and verify, instead of each URL's host
    #[arg(long, value_name = "NAME", requires = "url")]
    pub server_name: Option<String>,
    /// Text that each body must contain [default: each must match the first]
    #[arg(long, value_name = "TEXT", requires = "url")]
    pub expect: Option<String>,
    /// Permit http:// URLs
    #[arg(long)]
    pub allow_plaintext: bool,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct LoadOptions {
    /// How requests get their connection [default: kept, when another workload flag is given]
    #[arg(long, value_name = "KIND,…", value_delimiter = ',', num_args = 1.., ignore_case = true)]
    pub handshakes: Vec<Handshake>,
    /// HTTP versions [default: 1.1, when another workload flag is given]
    #[arg(long, value_name = "VERSION,…", value_delimiter = ',', num_args = 1..)]
    pub http: Vec<Http>,
    /// Connections in use at once [default: 16; 128 with --find-knee]
    #[arg(long, value_name = "N", value_parser = count(MAX_CONCURRENCY))]
    pub connections: Option<usize>,
    /// Requests in flight on each kept-alive HTTP/2 connection [default: 1]
    #[arg(long, value_name = "N", value_parser = count(1000))]
    pub streams: Option<usize>,
    /// Open loop: requests a second, each timed from when it was due [default: a closed loop]
    #[arg(long, value_name = "N", value_parser = rate)]
    pub rate: Option<f64>,
    /// Raise the rate, from --rate or 100, until p95 rises sharply or errors begin; print a safe load
    #[arg(long = "find-knee", conflicts_with = "rounds")]
    pub find_capacity: bool,
    /// Timed load for each candidate and workload, shared among the rounds [default: 2s]; with
    /// --find-knee, for each step [default: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Trials of each candidate [default: 20, or fewer where requests are slow]
    #[arg(long, value_name = "N", value_parser = count(MAX_ROUNDS))]
    pub rounds: Option<usize>,
    /// A round trip to add to every hop, as in 10ms, or to some, as in hop1=30ms,hop2=1ms
    #[arg(long, value_name = "DURATION")]
    pub rtt: Option<RoundTrips>,
    /// The key exchange of hops 1 and 2 [default: the best that both ends have]
    #[arg(long, value_name = "GROUP", ignore_case = true)]
    pub key_exchange: Option<KeyExchange>,
    /// A request that takes longer is an error [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Threads of the load generator [default: a quarter of the CPUs]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub load_threads: Option<usize>,
    /// The request rate at which the conclusion gives the cost in cores [default: 10000]
    #[arg(long, value_name = "N", value_parser = rate)]
    pub cores_at: Option<f64>,
}
