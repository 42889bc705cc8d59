//! `everyhop export`: writes every record in Redis as JSON Lines.

use std::process::ExitCode;

use anyhow::Result;
pub use ingest::export::Args;
use ingest::export::Export;

pub fn run(args: Args) -> Result<ExitCode> {
    let result = Export::new(args).map_err(service::usage)?.run();
    service::log::flush();
    result.map(|()| ExitCode::SUCCESS)
}
