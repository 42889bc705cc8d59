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
use certs::{Files, Identity, Trust};
use rustls::pki_types::ServerName;

pub use catalogue::{Catalogue, path};

use crate::affinity::Placement;
use crate::load::{Endpoint, Fetched, Request};
use crate::options::Options;
use crate::procfs::Family;
use crate::workload::{Http, Mode};
use catalogue::{SERVER_NAME, uri};
use process::Process;
use reaper::Janitor;

/// Dropping it stops every process and removes every file.
pub struct Stack {
    /// Dropped before the janitor, so that they are reaped here and not left to init.
    processes: Vec<Process>,
    janitor: Janitor,
    options: Options,
    pub(crate) placement: Placement,
    pub certs: Folder,
    pub catalogue: Catalogue,
    /// Which store was chosen, in words.
    pub store: String,
    /// None with the embedded store.
    pub redis: Option<Redis>,
    /// One for each mode that was asked for.
    pub entrances: Vec<Entrance>,
}

#[derive(Clone)]
pub struct Redis {
    /// As backends dial it, through any delay.
    pub address: SocketAddr,
    family: Family,
}

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    /// None for another project's proxy.
    pub admin: Option<SocketAddr>,
    family: Family,
}

/// A way into the stack.
#[derive(Clone)]
pub struct Entrance {
    pub mode: Mode,
    pub proxy: Option<Server>,
    pub backend: Server,
}

impl Entrance {
    pub fn address(&self) -> SocketAddr {
        self.proxy.as_ref().unwrap_or(&self.backend).address
    }
}

impl Stack {
    /// Makes the certificates. Without a `catalogue`, one is generated.
    fn prepare(
        options: &Options,
        placement: &Placement,
        catalogue: Option<Catalogue>,
    ) -> Result<Self> {
        let janitor = Janitor::hire()?;
        let certs = Folder::at(janitor.folder.join("certs"));
        let init = authority::Command::Init(Init {
            key_type: options.stack.key_type,
            ..Init::default()
        });
        init.execute(&certs, std::time::SystemTime::now(), |_| Ok(()))?;
        Ok(Self {
            certs,
            catalogue: catalogue.map_or_else(|| Catalogue::generate(&janitor.folder), Ok)?,
            options: options.clone(),
            placement: placement.clone(),
            processes: Vec::new(),
            store: String::new(),
            redis: None,
            entrances: Vec::new(),
            janitor,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.janitor.folder
    }

    /// Fails, with its last words, if a process has ended.
    pub fn check(&mut self) -> Result<()> {
        self.processes.iter_mut().try_for_each(Process::check)
    }

    /// The body of a successful answer to `path`.
    pub async fn get(&self, entrance: &Entrance, path: &str) -> Result<String> {
        let request = Request::new(uri(path)?, None);
        let fetched = self.fetch(entrance.address(), Http::Two, &request).await;
        let fetched = fetched.map_err(|error| anyhow!("the stack {error}"))?;
        Ok(String::from_utf8_lossy(fetched.body.bytes()).into_owned())
    }

    /// Its error completes a sentence that starts with the server.
    async fn fetch(&self, address: SocketAddr, http: Http, request: &Request) -> Result<Fetched> {
        let fetched = self
            .endpoint(address)?
            .fetch(http, request, self.options.load.timeout())
            .await?;
        ensure!(
            fetched.status == 200,
            "answered with status {}",
            fetched.status
        );
        Ok(fetched)
    }

    fn endpoint(&self, address: SocketAddr) -> Result<Endpoint> {
        let files = &mut Files::default();
        let trust = Trust::load(files, &[self.certs.ca()], &[])?;
        let identity =
            Identity::load(files, &self.certs.cert("client"), &self.certs.key("client"))?;
        let config = self.options.load.policy().client(&trust, Some(&identity))?;
        Ok(Endpoint {
            address,
            tls: Some((config, ServerName::try_from(SERVER_NAME)?)),
        })
    }
}
