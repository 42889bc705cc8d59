//! The whole stack as child processes on loopback: certificates, a store, backends and proxies.

pub(crate) mod candidates;
mod catalogue;
mod peer;
mod process;
pub(crate) mod reaper;
mod servers;

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use certs::authority::{self, Folder, Init};
use certs::{Files, Identity, Purpose, Trust, Verifier};
use rustls::pki_types::ServerName;

pub use catalogue::{Catalogue, path};

use crate::affinity::Affinity;
use crate::load::{Endpoint, Request, Response};
use crate::options::Options;
use crate::procfs::ProcessTree;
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
    pub(crate) affinity: Affinity,
    pub certs: Folder,
    pub catalogue: Catalogue,
    /// Which store was chosen, in words.
    pub store: String,
    /// None with the embedded store.
    pub redis: Option<Redis>,
    /// One for each mode that was asked for.
    pub deployments: Vec<Deployment>,
}

#[derive(Clone)]
pub struct Redis {
    /// As backends dial it, through any delay.
    pub address: SocketAddr,
    tree: ProcessTree,
}

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    /// None for another project's proxy.
    pub admin: Option<SocketAddr>,
    tree: ProcessTree,
}

/// The servers that a request crosses in one mode.
#[derive(Clone)]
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
    fn prepare(
        options: &Options,
        affinity: &Affinity,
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
            affinity: affinity.clone(),
            processes: Vec::new(),
            store: String::new(),
            redis: None,
            deployments: Vec::new(),
            reaper,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.reaper.folder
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
        let files = &mut Files::default();
        let trust = Trust::load(&[self.certs.ca()], &[])?;
        let identity = Identity::load(
            files,
            &self.certs.cert("client"),
            &self.certs.key("client"),
            Purpose::Client,
        )?;
        let config = self
            .options
            .load
            .policy()
            .client(Verifier::new(&trust), Some(&identity))?;
        Ok(Endpoint {
            address,
            tls: Some((config, ServerName::try_from(SERVER_NAME)?)),
        })
    }
}
