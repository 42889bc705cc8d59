//! `everyhop audit`: evidence that each hop is encrypted and each peer verified.

use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use audit::impostor::Impostor;
use audit::{Audit, Verdict};
use service::{units, usage};
use tokio::net::TcpListener;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    audit: Audit,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Listen here as a target that no balancer should trust, until one sends data or rejects it
    #[arg(long, value_name = "ADDR", value_parser = units::address, conflicts_with_all = [
        "endpoints", "proxy_admins", "backend_admins", "cas", "crls", "connect_to", "send_proxy_protocol", "html",
    ])]
    impostor: Option<SocketAddr>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    service::log::init();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let verdict = match args.impostor {
        Some(address) => runtime.block_on(run_impostor(address, &args)),
        None => runtime.block_on(audit(&args)),
    };
    service::log::flush();
    // A name lookup that hangs must not outlast its deadline.
    runtime.shutdown_background();
    Ok(ExitCode::from(u8::from(verdict? != Verdict::Pass)))
}

async fn audit(args: &Args) -> Result<Verdict> {
    let report = args.audit.run().await.map_err(usage)?;
    match args.json {
        true => writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?,
        false => write!(stdout(), "{report}")?,
    }
    if let Some(path) = &args.html {
        std::fs::write(path, report.html())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(report.verdict)
}

async fn run_impostor(address: SocketAddr, args: &Args) -> Result<Verdict> {
    let impostor = Impostor::new(&args.audit).map_err(usage)?;
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(listener = "impostor", address = %listener.local_addr()?, "listening");
    let finding = impostor.serve(listener).await;
    match args.json {
        true => writeln!(stdout(), "{}", serde_json::to_string_pretty(&finding)?)?,
        false => writeln!(stdout(), "{finding}")?,
    }
    Ok(finding.verdict)
}
