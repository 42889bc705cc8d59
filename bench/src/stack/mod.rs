//! The whole stack as child processes on loopback: certificates, a store, backends and proxies.

mod candidates;
mod catalogue;
mod peer;
mod process;
pub(crate) mod reaper;
mod servers;

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use certs::authority::{self, Folder, Init};

pub use catalogue::{Catalogue, path};

use crate::affinity::Affinity;
use crate::delay::DelayRelay;
use crate::load::{Endpoint, Request, Response};
use crate::options::Options;
use crate::workload::{Http, Mode};
use catalogue::{SERVER_NAME, uri};
use process::Process;
use reaper::Reaper;

/// Dropping it stops every process and removes every file.
pub struct Stack {
    /// Dropped before the reaper, so that they are reaped here and not left to init.
    processes: Vec<Process>,
    reaper: Reaper,
    options: Options,
    relay: DelayRelay,
    pub(crate) affinity: Affinity,
    pub certs: Folder,
    pub catalogue: Catalogue,
    /// Which store was chosen, in words.
    pub store: String,
    /// As backends dial it, through any delay. None with the embedded store.
    pub redis: Option<Server>,
    /// One for each mode that was asked for.
    pub deployments: Vec<Deployment>,
}

#[derive(Clone, Copy)]
pub struct Server {
    pub address: SocketAddr,
    /// None for Redis, and for another project's proxy.
    pub admin: Option<SocketAddr>,
    pid: u32,
}

/// The servers that a request crosses in one mode.
pub struct Deployment {
    pub mode: Mode,
    pub proxy: Option<Server>,
    pub backend: Server,
}

impl Deployment {
    pub fn address(&self) -> SocketAddr {
        self.proxy.as_ref().unwrap_or(&self.backend).address
    }
}

impl Stack {
    /// Makes the certificates. Without a `catalogue`, one is generated.
    pub(crate) fn prepare(
        options: &Options,
        relay: &DelayRelay,
        catalogue: Option<Catalogue>,
    ) -> Result<Self> {
        let reaper = Reaper::spawn()?;
        let certs = Folder::at(reaper.folder.join("certs"));
        let init = authority::Command::Init(Init {
            key_type: options.stack.key_type,
            ..Init::default()
        });
        init.execute(&certs, std::time::SystemTime::now(), |_| Ok(()))?;
        Ok(Self {
            certs,
            catalogue: catalogue.map_or_else(|| Catalogue::generate(&reaper.folder), Ok)?,
            options: options.clone(),
            relay: relay.clone(),
            affinity: options.affinity()?,
            processes: Vec::new(),
            store: String::new(),
            redis: None,
            deployments: Vec::new(),
            reaper,
        })
    }

    /// Fails, with the end of its log, if a process has ended.
    pub fn check(&mut self) -> Result<()> {
        self.processes.iter_mut().try_for_each(Process::check)
    }

    /// The body of a successful answer to `path`.
    pub async fn get(&self, deployment: &Deployment, path: &str) -> Result<String> {
        let request = Request::new(uri(path)?, None);
        let response = self.fetch(deployment.address(), Http::Two, &request).await;
        let response = response.map_err(|error| anyhow!("the stack {error}"))?;
        Ok(String::from_utf8_lossy(response.body.bytes()).into_owned())
    }

    /// Its error completes a sentence that starts with the server.
    async fn fetch(&self, address: SocketAddr, http: Http, request: &Request) -> Result<Response> {
        let response = self
            .endpoint(address)?
            .fetch(http, request, self.options.load.timeout())
            .await?;
        ensure!(
            response.status == 200,
            "answered with status {}",
            response.status
        );
        Ok(response)
    }

    fn endpoint(&self, address: SocketAddr) -> Result<Endpoint> {
        let cert = self.certs.cert("client");
        let key = self.certs.key("client");
        let load = &self.options.load;
        let tls = load.tls_client(SERVER_NAME, &[self.certs.ca()], Some((&cert, &key)))?;
        Ok(Endpoint {
            address,
            tls: Some(tls),
        })
    }
}
