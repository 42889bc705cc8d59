//! Evidence of TLS on every hop of a stack.
//!
//! An audit learns the path from admin endpoints, probes each hop, and judges what it saw
//! together with what the servers report.

mod admin;
mod endpoint;
pub mod impostor;
pub mod inventory;
mod judge;
mod path;
mod probe;
mod report;
mod stranger;
mod view;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use certs::{Files, Identity, Trust};
use futures_util::stream::{self, StreamExt};
use rustls::pki_types::ServerName;

pub use admin::Admin;
pub use endpoint::{Address, Endpoint};
use inventory::{Inventory, Strength};
use judge::{Case, Reviewer};
use path::{Leg, Path};
use probe::Evidence;
pub use report::{Accepted, Check, Fact, Hop, Outcome, Place, Report, Source, Verdict};

/// Each takes up to seven connections at a time.
const HOPS_AT_ONCE: usize = 16;

/// What to audit, and with what.
#[derive(Clone, Debug)]
pub struct Audit {
    pub proxy_admins: Vec<Admin>,
    pub backend_admins: Vec<Admin>,
    pub endpoints: Vec<Endpoint>,
    /// None means the system's roots.
    pub cas: Vec<PathBuf>,
    pub crls: Vec<PathBuf>,
    /// Client certificates with their keys. Each is tried on every hop that asks for one.
    pub identities: Vec<(PathBuf, PathBuf)>,
    /// The name that API clients dial.
    pub server_name: Option<ServerName<'static>>,
    /// Addresses, each with another at which the audit can reach it.
    pub connect_to: Vec<(Address, Address)>,
    /// Whether the endpoints expect a PROXY header.
    pub send_proxy_protocol: bool,
    /// For each connection.
    pub timeout: Duration,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            proxy_admins: Vec::new(),
            backend_admins: Vec::new(),
            endpoints: Vec::new(),
            cas: Vec::new(),
            crls: Vec::new(),
            identities: Vec::new(),
            server_name: None,
            connect_to: Vec::new(),
            send_proxy_protocol: false,
            timeout: Duration::from_secs(5),
        }
    }
}

impl Audit {
    /// An error is a fault in the options or their files. Whatever the servers do is in the report.
    pub async fn run(&self) -> Result<Report> {
        ensure!(
            self.proxy_admins.len() + self.backend_admins.len() + self.endpoints.len() > 0,
            "nothing to audit; give --proxy-admin URL, --backend-admin URL or an endpoint"
        );
        let reviewer = self.reviewer()?;
        let mut path = Path::learn(self, &reviewer).await?;
        let probes = path.legs.iter().map(|leg| probe(leg, &reviewer.identities));
        let probes: Vec<_> = probes.collect();
        let evidence: Vec<_> = stream::iter(probes).buffered(HOPS_AT_ONCE).collect().await;
        // The probes made the proxy dial its targets, so it has more to report now.
        path.refresh(Path::learn(self, &reviewer).await?);
        let cases = path.legs.into_iter().zip(evidence);
        let cases: Vec<_> = cases
            .map(|(leg, evidence)| Case::new(leg, evidence))
            .collect();
        Ok(judge::report(&cases, &reviewer, path.unchecked))
    }

    fn reviewer(&self) -> Result<Reviewer> {
        let files = &mut Files::default();
        let identities = self
            .identities
            .iter()
            .map(|(cert, key)| Identity::read(files, cert, key));
        Ok(Reviewer {
            identities: identities.collect::<Result<_>>()?,
            cas: Trust::load(&self.cas, &[])?,
            with_crls: match &self.crls[..] {
                [] => None,
                crls => Some(Trust::load(&self.cas, crls)?),
            },
        })
    }
}

async fn probe(leg: &Leg, identities: &[Identity]) -> Result<Evidence, String> {
    let mut server = leg.server.clone()?;
    let mut evidence = server.probe(identities).await;
    // A listener takes PROXY headers from some networks only, and the audit may be in none.
    if server.send_proxy_header && evidence.as_ref().is_ok_and(|seen| !seen.speaks_tls()) {
        server.send_proxy_header = false;
        evidence = match server.probe(identities).await {
            Ok(second) if second.speaks_tls() => Ok(second),
            _ => evidence,
        };
    }
    evidence.map_err(|why| format!("unreachable from here: {why}"))
}
