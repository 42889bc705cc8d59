//! `everyhop audit`: evidence that each hop is encrypted and each peer verified.

use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use audit::impostor::Impostor;
use audit::{Address, Admin, Audit, Verdict};
use certs::{Files, Identity};
use rustls::pki_types::ServerName;
use service::{units, usage};
use tokio::net::TcpListener;

const IMPOSTOR_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Any server to probe: https://HOST, rediss://HOST, redis://HOST or HOST:PORT
    #[arg(value_name = "ENDPOINT")]
    endpoints: Vec<String>,
    /// A proxy's admin endpoint, which names hops 1 and 2; repeatable
    #[arg(long, value_name = "URL")]
    proxy_admin: Vec<Admin>,
    /// A backend's admin endpoint, which names hop 3; repeatable
    #[arg(long, value_name = "URL")]
    backend_admin: Vec<Admin>,
    /// Verify servers against this CA; repeatable [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
    /// Check servers against this CRL; repeatable
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// A client certificate to try on each hop; repeatable. With --impostor, the one to present
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// The private key of each --cert, in the same order
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
    /// The name that clients dial, for hop 1 and for each ENDPOINT
    #[arg(long, value_name = "NAME", value_parser = |name: &str| ServerName::try_from(name.to_ascii_lowercase()))]
    server_name: Option<ServerName<'static>>,
    /// Reach a hop at another address, such as a tunnel; repeatable
    #[arg(long, value_name = "HOST:PORT=HOST:PORT", value_parser = connect_to)]
    connect_to: Vec<(Address, Address)>,
    /// Open connections to each ENDPOINT with a PROXY header
    #[arg(long)]
    send_proxy_protocol: bool,
    /// How long to wait on each connection [default: 5s], or for the impostor's verdict [default: 60s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    timeout: Option<Duration>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Listen here as a target that no balancer should trust, until one sends data or rejects it
    #[arg(long, value_name = "ADDR", value_parser = units::address, conflicts_with_all = [
        "endpoints", "proxy_admin", "backend_admin", "ca", "crl", "connect_to", "send_proxy_protocol", "html",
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
    let report = args.audit().map_err(usage)?.run().await.map_err(usage)?;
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
    let impostor = args.impostor().map_err(usage)?;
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

impl Args {
    fn audit(&self) -> Result<Audit> {
        // Parsed here because clap would repeat a bad URL, password and all.
        let endpoints = self.endpoints.iter().zip(1..).map(|(text, number)| {
            text.parse()
                .with_context(|| format!("endpoint {number} is neither a URL nor HOST:PORT"))
        });
        Ok(Audit {
            proxy_admins: self.proxy_admin.clone(),
            backend_admins: self.backend_admin.clone(),
            endpoints: endpoints.collect::<Result<_>>()?,
            cas: self.ca.clone(),
            crls: self.crl.clone(),
            identities: self.identities()?,
            server_name: self.server_name.clone(),
            connect_to: self.connect_to.clone(),
            send_proxy_protocol: self.send_proxy_protocol,
            timeout: self.timeout.unwrap_or(Audit::default().timeout),
        })
    }

    fn impostor(&self) -> Result<Impostor> {
        let mut pairs = self.identities()?;
        ensure!(
            pairs.len() <= 1,
            "--impostor presents one certificate; give --cert once"
        );
        let read =
            |(cert, key): (PathBuf, PathBuf)| Identity::read(&mut Files::default(), &cert, &key);
        Ok(Impostor {
            identity: pairs.pop().map(read).transpose()?,
            name: self
                .server_name
                .as_ref()
                .map(|name| name.to_str().into_owned()),
            timeout: self.timeout.unwrap_or(IMPOSTOR_TIMEOUT),
        })
    }

    fn identities(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let certs = self.cert.len();
        let keys = self.key.len();
        ensure!(
            certs == keys,
            "each --cert needs one --key, and there are {certs} and {keys}"
        );
        Ok(std::iter::zip(self.cert.clone(), self.key.clone()).collect())
    }
}

fn connect_to(text: &str) -> Result<(Address, Address)> {
    let (from, to) = text
        .split_once('=')
        .context("expected HOST:PORT=HOST:PORT")?;
    Ok((from.parse()?, to.parse()?))
}
