//! `everyhop bench`: what double TLS costs, or how deployments compare.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use bench::options::Options;
use bench::{Bench, ShutdownSignals, export};

#[derive(clap::Args)]
pub struct Args {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write a report with charts, as one file
    #[arg(long, value_name = "FILE", value_parser = output)]
    html: Option<PathBuf>,
    /// Also write the first workload's chart
    #[arg(long, value_name = "FILE", value_parser = output)]
    svg: Option<PathBuf>,
    /// Be the child process that cleans up after a run
    #[arg(long, hide = true, exclusive = true)]
    reaper: bool,
    #[command(flatten)]
    options: Options,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> Result<ExitCode> {
    if args.reaper {
        return bench::reaper().map(|()| ExitCode::SUCCESS);
    }
    let benchmark = async { Bench::start(args.options, None).await?.measure().await };
    let report = ShutdownSignals::listen()?
        .cancel_on_signal(benchmark)
        .await?;

    let text = if args.json {
        serde_json::to_string_pretty(&report)?
    } else {
        export::full(&report)
    };
    let printed = writeln!(std::io::stdout(), "{text}");
    for (file, contents) in [
        (args.html, export::html(&report)),
        (args.svg, export::svg(&report)),
    ] {
        if let Some(file) = file {
            std::fs::write(&file, contents)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
    }
    printed?;
    Ok(if report.has_failed() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Refuses a mistyped path now, and not after minutes of measuring.
fn output(text: &str) -> Result<PathBuf, String> {
    let file = std::path::absolute(text).map_err(|error| error.to_string())?;
    match file.parent() {
        _ if file.is_dir() => Err("that is a folder; name a file".into()),
        Some(folder) if !folder.is_dir() => Err(format!("there is no folder {}", folder.display())),
        _ => Ok(file),
    }
}
