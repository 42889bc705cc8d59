//! The flags that say how to reach Redis.

use std::path::PathBuf;

/// Shared by `backend`, `ingest` and `export`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Redis", about = None, long_about = None)]
pub struct RedisArgs {
    /// rediss://[USER@]HOST[:PORT][/DB], redis://… or unix:///PATH. Repeat it to name more nodes
    /// of the same Cluster or replica set
    // A plain string, because clap would quote a rejected value, password included.
    #[arg(long, value_name = "URL")]
    pub redis: Vec<String>,

    /// CA that signed Redis's certificate [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    pub redis_ca: Vec<PathBuf>,

    /// Revocation list to check Redis's certificate against
    #[arg(long, value_name = "FILE")]
    pub redis_crl: Vec<PathBuf>,

    /// Name that every node's certificate must carry [default: each node's own host]
    #[arg(long, value_name = "NAME")]
    pub redis_name: Option<String>,

    /// Client certificate to present to Redis
    #[arg(long, value_name = "FILE", requires = "redis_key")]
    pub redis_cert: Option<PathBuf>,

    /// Private key of --redis-cert
    #[arg(long, value_name = "FILE", requires = "redis_cert")]
    pub redis_key: Option<PathBuf>,

    /// File that holds the password
    #[arg(long, value_name = "FILE")]
    pub redis_password_file: Option<PathBuf>,
}
