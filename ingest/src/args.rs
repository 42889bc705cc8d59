//! The flags of `ingest`.

use std::path::PathBuf;
use std::time::Duration;

use everyhop_redis::RedisArgs;
use inventory::FileArgs;
use service::job::{AdminArgs, ConfigArgs};
use service::{Flags, units};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// CSV, TSV, xlsx, xls, ods, JSON Lines or a JSON array; - reads standard input
    pub(crate) file: PathBuf,

    #[command(flatten)]
    pub(crate) flags: Flags<Settings>,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// Also remove every record that the file does not have
    #[arg(long)]
    pub replace: bool,

    /// As --replace, but only at the locations that the file names
    #[arg(long, conflicts_with = "replace")]
    pub replace_locations: bool,

    /// Let a load remove most records, or take most of them out of stock
    #[arg(long)]
    pub yes: bool,

    /// Say what would change, and write nothing. Without --redis, only check the file
    #[arg(long)]
    pub dry_run: bool,

    /// Apply JSON Lines as they arrive, until the input ends
    #[arg(
        long,
        conflicts_with_all = ["replace", "replace_locations", "dry_run", "columns", "sheet", "duplicates"]
    )]
    pub follow: bool,

    /// How long to wait for another load to end
    #[arg(long, value_name = "D", default_value = "1m", value_parser = units::duration)]
    pub wait: Duration,

    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub connecting: Connecting,

    #[command(flatten)]
    pub reading: FileArgs,

    #[command(flatten)]
    _config: ConfigArgs,

    #[command(flatten)]
    _admin: AdminArgs,
}

/// How `ingest` and `export` reach Redis.
#[derive(clap::Args, Clone)]
#[command(about = None, long_about = None)]
pub(crate) struct Connecting {
    /// Allow redis:// across a network
    #[arg(long)]
    pub allow_plaintext: bool,

    #[command(flatten)]
    pub redis: RedisArgs,
}
