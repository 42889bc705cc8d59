//! The `ingest` command: its flags, and the load of a file from first byte to summary.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use everyhop_redis::RedisArgs;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use inventory::{Catalogue, FileArgs, read_with_progress};

use crate::follow::follow;
use crate::summary::Summary;
use crate::write::{Mode, RetryPolicy, Settings, Update, Writer};

const RESUME: &str =
    "the load is incomplete; no SKU is half-written, and running it again finishes it";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// CSV, TSV, xlsx, JSON Lines or a JSON array; - reads standard input
    file: PathBuf,

    /// Also remove every record that the file does not have
    #[arg(long)]
    replace: bool,

    /// Let --replace remove more than half of the SKUs
    #[arg(long)]
    yes: bool,

    /// Say what would change, and write nothing. Without --redis, only check the file
    #[arg(long)]
    dry_run: bool,

    /// Apply JSON Lines as they arrive, until the input ends
    #[arg(long, conflicts_with_all = ["replace", "dry_run", "columns", "sheet"])]
    follow: bool,

    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,

    /// Allow redis:// across a network
    #[arg(long)]
    allow_plaintext: bool,

    #[command(flatten)]
    redis: RedisArgs,

    #[command(flatten)]
    reading: FileArgs,
}

pub struct Ingest {
    args: Args,
    /// A dry run may do without Redis.
    writer: Option<Writer>,
}

impl Ingest {
    /// Fails only for bad usage.
    pub fn new(args: Args) -> Result<Self> {
        let settings = Settings {
            redis: args.redis.clone(),
            allow_plaintext: args.allow_plaintext,
            dry_run: args.dry_run,
            retry: match args.follow {
                true => RetryPolicy::Forever,
                false => RetryPolicy::UntilStalled,
            },
        };
        let only_checks = args.dry_run && !args.replace && args.redis.redis.is_empty();
        let writer = (!only_checks).then(|| Writer::new(settings)).transpose()?;
        Ok(Self { args, writer })
    }

    pub fn run(mut self) -> Result<Summary> {
        // A virtual machine returns free huge pages to its host, and faulting them in again takes
        // longer than reading a million records.
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::disable_transparent_huge_pages(true);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let args = &self.args;
        let mut summary = Summary::default();
        summary.dry_run = args.dry_run;
        match &mut self.writer {
            Some(writer) if args.follow => {
                runtime.block_on(follow(&args.file, &args.reading, writer, &mut summary))?;
            }
            writer => {
                let size = args.file.metadata().ok().map(|file| file.len());
                let bar = bar("reading", "{bytes}", size.filter(|&size| size > 0));
                let inventory = read_with_progress(&args.file, &args.reading, &bar)?;
                drop(bar);
                summary.count(&inventory);
                if let Some(writer) = writer {
                    runtime.block_on(load(&inventory.catalogue, args, writer, &mut summary))?;
                }
            }
        }
        if let Some(writer) = self.writer {
            summary.changes = Some(writer.changes);
            summary.refused_skus = writer.refused;
        }
        Ok(summary)
    }
}

async fn load(
    catalogue: &Catalogue,
    args: &Args,
    writer: &mut Writer,
    summary: &mut Summary,
) -> Result<()> {
    writer.connect().await?;
    let mut mode = Mode::Merge;
    let mut absent = Vec::new();
    if args.replace {
        let scan = writer.scan_keys(catalogue).await?;
        summary.needs_yes = scan.emptied * 2 > scan.stored && !args.yes;
        ensure!(
            !summary.needs_yes || args.dry_run,
            "--replace would remove {} of the {} SKUs in Redis, so nothing was written; \
             if the file is complete, add --yes",
            scan.emptied,
            scan.stored
        );
        mode = Mode::Replace;
        absent = scan.absent;
    }

    let total = (catalogue.skus().len() + absent.len()) as u64;
    let bar = bar("loading", "{human_pos}/{human_len} SKUs", Some(total));
    let loading = async {
        writer.write(catalogue, mode, &bar).await?;
        // Removals come last, so a SKU that was renamed is never missing under both names.
        let removal = |index: usize| Update {
            name: &absent[index],
            sku: None,
            mode,
        };
        writer.apply(absent.len(), removal, &bar).await
    };
    match loading.await {
        Err(error) if !args.dry_run => Err(error).context(RESUME),
        result => result,
    }
}

/// Draws on standard error, and only when that is a terminal.
fn bar(verb: &str, amount: &str, len: Option<u64>) -> ProgressBar {
    let (bar, gauge) = match len {
        Some(len) => (ProgressBar::new(len), "{wide_bar}"),
        None => (ProgressBar::no_length(), "{spinner}"),
    };
    let style = ProgressStyle::with_template(&format!("{verb} {gauge} {amount}"));
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
