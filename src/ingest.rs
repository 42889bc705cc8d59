//! `everyhop ingest`: loads an inventory file, or follows a feed, into Redis.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
pub use ingest::Args;
use ingest::Ingest;

pub fn run(args: Args) -> Result<ExitCode> {
    let ingest = Ingest::new(args).map_err(service::usage)?;
    let as_json = ingest.wants_json();
    let summary = ingest.run();
    service::log::flush();
    let summary = summary?;
    if as_json {
        writeln!(std::io::stdout(), "{}", summary.to_json()?)?;
    } else {
        write!(std::io::stdout(), "{summary}")?;
    }
    Ok(ExitCode::from(u8::from(!summary.is_success())))
}
