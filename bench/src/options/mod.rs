//! The command line.

mod defaults;
mod validate;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use certs::KeyExchange;
use certs::authority::KeyType;

pub use values::{Delays, Labelled, Sweep, labelled, method, percentage};

use crate::workload::{AnswerSize, Handshake, Http, Mode};
use values::{
    MAX_CONCURRENCY, count, duration, labelled_pid, labelled_url, price, rate, share, size,
};

const MAX_ROUNDS: usize = 1000;

/// What to measure, and how.
#[derive(Clone, Default, clap::Args)]
pub struct Options {
    /// Workers in each proxy and backend [default: 1]; with --url, the same as --load-threads
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    #[command(flatten, next_help_heading = "Your own service")]
    pub service: ServiceOptions,
    #[command(flatten, next_help_heading = "The decision")]
    pub decision: DecisionOptions,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadOptions,
    #[command(
        flatten,
        next_help_heading = "The proxies and servers that bench starts"
    )]
    pub stack: StackOptions,
    /// The demo's run: one workload at saturation and the decision, in a few seconds.
    #[arg(skip)]
    pub is_demo: bool,
}

#[derive(Clone, Default, clap::Args)]
#[command(group = clap::ArgGroup::new("server").args(["target", "url"]))]
pub struct ServiceOptions {
    /// An https:// service to put behind each mode. Add its http:// address to measure offload too
    #[arg(long, value_name = "URL", conflicts_with_all = ["answers", "store", "client_certs", "cache_size"])]
    pub target: Vec<String>,
    /// A deployment to load as it is. Each later one is compared with the first
    #[arg(long, value_name = "LABEL=URL", value_parser = labelled_url)]
    pub url: Vec<Labelled>,
    /// A header for every request, or @FILE with one on each line; repeatable. Never reported
    // It takes the stray words of an unquoted header too, which clap would print in its error.
    #[arg(long, short = 'H', value_name = "NAME: VALUE", num_args = 1.., requires = "server")]
    pub header: Vec<String>,
    /// [default: GET, or POST with --body]
    #[arg(long, value_parser = method, requires = "server")]
    pub method: Option<http::Method>,
    /// The body of each request
    #[arg(long, value_name = "FILE", requires = "server")]
    pub body: Option<PathBuf>,
    /// A weighted mix of requests, as JSON Lines
    ///
    /// A line may have method, path, weight, headers, body or body_file, status and expect:
    /// {"method": "POST", "path": "/orders", "weight": 3, "body": {"sku": "A"}}
    #[arg(long, value_name = "FILE", requires = "server", conflicts_with_all = ["method", "body"])]
    pub requests: Option<PathBuf>,
    /// Also meter the CPU and memory of this process and its descendants; repeatable
    #[arg(long, value_name = "LABEL=PID", value_parser = labelled_pid, requires = "server")]
    pub pid: Vec<(String, u32)>,
    /// CAs that verify the servers [default: the system's]
    #[arg(long, value_name = "FILE", requires = "server")]
    pub ca: Vec<PathBuf>,
    /// A client certificate to present
    #[arg(long, value_name = "FILE", requires_all = ["server", "key"], conflicts_with_all = ["peer", "chain"])]
    pub cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// The name to ask for and verify, instead of each URL's host
    #[arg(long, value_name = "NAME", requires = "server")]
    pub server_name: Option<String>,
    /// Text that each body must contain [default: each must match the first]
    #[arg(long, value_name = "TEXT", requires = "server")]
    pub expect: Option<String>,
    /// Permit http:// to another machine
    #[arg(long)]
    pub allow_plaintext: bool,
}

#[derive(Clone, Default, clap::Args)]
#[group(conflicts_with_all = ["find_capacity", "sweep", "chain"])]
pub struct DecisionOptions {
    /// The price of one core for an hour, in any currency [default: 0.04]
    #[arg(long, value_name = "PRICE", value_parser = price)]
    pub core_price: Option<f64>,
    /// Measure the decision at this rate [default: --rate, or else 2000 if that is under half of
    /// the capacity]
    #[arg(long, value_name = "N", value_parser = rate)]
    pub cores_at: Option<f64>,
    /// Do not measure which change would cut the cost most
    #[arg(long)]
    pub no_levers: bool,
}

#[derive(Clone, Default, clap::Args)]
#[group(conflicts_with = "url")]
pub struct StackOptions {
    /// The modes to compare [default: all]
    #[arg(long, value_name = "MODE,…", value_delimiter = ',', num_args = 1.., ignore_case = true)]
    pub modes: Vec<Mode>,
    /// Answer sizes: small, typical or large (8, 400 or 8,000 records), or bytes, as in 60KB
    /// [default: typical, when another workload flag is given]
    #[arg(long, value_name = "SIZE,…", value_delimiter = ',', num_args = 1..)]
    pub answers: Vec<AnswerSize>,
    /// Another proxy to compare: nginx, haproxy, the path of either, or LABEL=COMMAND; repeatable
    ///
    /// In a command, {port}, {target}, {target_port}, {target_name}, {ca}, {cert}, {key}, {bundle}
    /// (certificate and key), {threads}, {buffer} and {folder} are filled in. {config:FILE} becomes a
    /// copy of FILE, filled in the same way. With {mode}, it runs in passthrough and in reencrypt.
    #[arg(long, value_name = "PEER", conflicts_with = "client_certs")]
    pub peer: Vec<String>,
    /// The size of the peers' buffers [default: 64KiB]
    #[arg(long, value_name = "SIZE", value_parser = service::units::size, requires = "peer")]
    pub peer_buffer: Option<usize>,
    /// Measure a proxy's capacity: each request crosses N copies of it, on CPUs of their own
    #[arg(long, value_name = "N", value_parser = count(16))]
    #[arg(conflicts_with_all = ["no_pin", "client_certs", "rate", "rtt", "find_capacity"])]
    pub chain: Option<usize>,
    /// Where the records are kept [default: redis if a server is on PATH]
    #[arg(long, ignore_case = true)]
    pub store: Option<Store>,
    /// The key of every certificate that bench makes [default: p256]
    #[arg(long, value_enum, ignore_case = true)]
    pub key_type: Option<KeyType>,
    /// Require client certificates on hops 1 and 2
    #[arg(long)]
    pub client_certs: bool,
    /// The backend's cache; 0 turns it off [default: the backend's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub cache_size: Option<String>,
    /// Connections that the proxy opens ahead of need; 0 turns them off [default: 8; 0 with --target]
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

#[derive(Clone, Default, clap::Args)]
pub struct LoadOptions {
    /// Open loop: requests a second, each timed from when it was due [default: a closed loop]
    #[arg(long, value_name = "N", value_parser = rate)]
    pub rate: Option<f64>,
    /// The share of the requests that open a connection, as in 5%
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    pub new_connections: Option<f64>,
    /// A round trip to add to every hop, as in 10ms, or to some, as in hop1=30ms,hop2=1ms
    #[arg(long, value_name = "DURATION")]
    pub rtt: Option<Delays>,
    /// Measure at each value of rate, connections, rtt, hop1, hop2 or hop3, as in rate=500,2000,8000
    #[arg(long, value_name = "SETTING=VALUE,…", conflicts_with = "find_capacity")]
    pub sweep: Option<Sweep>,
    /// How requests get their connection [default: kept, when another workload flag is given]
    #[arg(long, value_name = "KIND,…", value_delimiter = ',', num_args = 1.., ignore_case = true)]
    pub handshakes: Vec<Handshake>,
    /// HTTP versions [default: 1.1, when another workload flag is given]
    #[arg(long, value_name = "VERSION,…", value_delimiter = ',', num_args = 1..)]
    pub http: Vec<Http>,
    /// Connections in use at once [default: 16, or what the rate needs; 128 with --find-knee]
    #[arg(long, value_name = "N", value_parser = count(MAX_CONCURRENCY))]
    pub connections: Option<usize>,
    /// Requests in flight on each kept-alive HTTP/2 connection [default: 1]
    #[arg(long, value_name = "N", value_parser = count(1000))]
    pub streams: Option<usize>,
    /// Raise the rate, from --rate or 100, until p95 rises sharply or errors begin; print a safe load
    #[arg(long = "find-knee", conflicts_with = "rounds")]
    pub find_capacity: bool,
    /// Timed load for each candidate and workload, shared among the rounds [default: 2s; 4s for the
    /// decision]; with --find-knee, for each step [default: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Trials of each candidate, each on new processes [default: 10, or fewer for a short --duration]
    #[arg(long, value_name = "N", value_parser = count(MAX_ROUNDS))]
    pub rounds: Option<usize>,
    /// Untimed load before each trial [default: a fifth of the trial]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub warm_up: Option<Duration>,
    /// The key exchange of hops 1 and 2 [default: the best that both ends have]
    #[arg(long, value_name = "GROUP", ignore_case = true)]
    pub key_exchange: Option<KeyExchange>,
    /// A request that takes longer is an error [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Threads of the load generator [default: a quarter of the CPUs]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub load_threads: Option<usize>,
}
