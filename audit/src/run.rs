//! The steps of an audit, in order.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use certs::Identity;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use service::usage;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use crate::baseline::Baseline;
use crate::capture::{self, Input, Interrupt};
use crate::checks::{self, Evidence};
use crate::credentials::Credentials;
use crate::discovery::{DiscoveredHop, Discovery};
use crate::endpoint::{Endpoint, Protocol};
use crate::impostor::{Impostor, Listen, Presents};
use crate::options::Audit;
use crate::policy::{DeclaredHop, Destination, Policy};
use crate::probe::ProbeResult;
use crate::report::Report;

/// Each hop takes up to eight connections at a time.
const MAX_CONCURRENT_HOPS: usize = 16;
const MAX_EXTRA_CONNECTIONS: usize = 512;
/// The Ctrl-C that ended the capture may reach tcpdump first, and the audit this much later.
const LATE_INTERRUPT: Duration = Duration::from_secs(1);

/// The options, with every file read. Nothing has been contacted yet.
struct Plan {
    endpoints: Vec<Endpoint>,
    policy: Policy,
    credentials: Credentials,
    baseline: Option<Baseline>,
    /// Each with the name of its hop, unless it is that of `--impostor`.
    impostors: Vec<(Option<String>, Impostor)>,
}

impl Audit {
    /// Fails only for bad options or files. A fault of a server goes into the report.
    pub async fn run(&self) -> Result<Report> {
        let plan = self.plan().map_err(usage)?;
        let evidence = if self.captures.is_empty() {
            self.gather(&plan, None).await
        } else {
            let mut interrupts = signal(SignalKind::interrupt())?;
            let reader = read_captures(self.captures.clone(), &mut interrupts)
                .await
                .map_err(usage)?;
            let interrupted = async {
                sleep(LATE_INTERRUPT).await;
                signal(SignalKind::interrupt()).ok()?.recv().await
            };
            tokio::select! {
                evidence = self.gather(&plan, Some(reader)) => evidence,
                Some(()) = interrupted => bail!("interrupted during the probes, so there is no report"),
            }
        };
        let mut report = checks::report(evidence, plan.policy, &plan.credentials, certs::now());
        report.changes = plan.baseline.map(|baseline| baseline.compare(&report));
        Ok(report)
    }

    /// Whether `--impostor` is all that there is to do.
    pub fn is_impostor_alone(&self) -> bool {
        self.impostor.is_some() && self.policy.is_none() && !self.names_evidence()
    }

    fn names_evidence(&self) -> bool {
        self.proxy_admins.len()
            + self.backend_admins.len()
            + self.endpoints.len()
            + self.captures.len()
            > 0
    }

    fn plan(&self) -> Result<Plan> {
        let endpoints = self.parse_endpoints()?;
        let files = self.credential_files();
        let credentials = files.load()?;
        let policy = self
            .policy
            .as_ref()
            .map(|path| Policy::load(path, &files))
            .transpose()?
            .unwrap_or_default();
        ensure!(
            self.names_evidence() || self.impostor.is_some() || !policy.hops.is_empty(),
            "nothing to audit; give an endpoint, --capture FILE, a --policy with hops, --proxy-admin URL or --backend-admin URL"
        );
        self.refuse_unused_flags(&policy)?;
        let mut impostors = Vec::new();
        for hop in &policy.hops {
            let impostor = self
                .impostor_of(hop)
                .with_context(|| format!("in the hop {:?}", hop.name))?;
            impostors.extend(impostor.map(|impostor| (Some(hop.name.clone()), impostor)));
        }
        if let Some(listen) = self.impostor {
            let presents = match (&credentials.identities[..], self.is_impostor_alone()) {
                ([], _) | (_, false) => self.presents(None, &self.crls),
                ([given], _) if self.issuer_cert.is_none() => Presents::Given(given.clone()),
                _ => bail!(
                    "--impostor presents one certificate; give --cert once, or --issuer-cert for a series"
                ),
            };
            impostors.push((
                None,
                Impostor::new(listen, presents, self.server_name.as_ref())?,
            ));
        }
        ensure!(
            self.issuer_cert.is_none() || !impostors.is_empty(),
            "--issuer-cert is for an impostor; give --impostor ADDR"
        );
        let baseline = self.baseline.as_deref().map(Baseline::load).transpose()?;
        Ok(Plan {
            endpoints,
            policy,
            credentials,
            baseline,
            impostors,
        })
    }

    /// A pass would seem to say that servers were checked against them.
    fn refuse_unused_flags(&self, policy: &Policy) -> Result<()> {
        let servers = self.proxy_admins.len() + self.backend_admins.len() + self.endpoints.len();
        if servers > 0 || self.impostor.is_some() {
            return Ok(());
        }
        ensure!(
            self.server_name.is_none(),
            "--server-name would go unchecked, since it is for an endpoint, hop 1 or --impostor; in a policy, set the hop's `server-name`"
        );
        let is_contacted = policy
            .hops
            .iter()
            .any(|hop| hop.is_probed || hop.impostor.is_some());
        for (flag, files) in [
            ("--ca", &self.cas),
            ("--crl", &self.crls),
            ("--cert", &self.certs),
        ] {
            ensure!(
                is_contacted || files.is_empty(),
                "{flag} would go unchecked, since no server is probed; give an endpoint, or let a hop of the policy be probed"
            );
        }
        Ok(())
    }

    fn impostor_of(&self, hop: &DeclaredHop) -> Result<Option<Impostor>> {
        let Some(address) = hop.impostor else {
            return Ok(None);
        };
        let protocol = match &hop.to {
            Destination::Endpoint(endpoint) => endpoint.protocol,
            _ => Protocol::Unknown,
        };
        let name = hop
            .server_name
            .as_ref()
            .or(hop.address().map(|address| &address.host));
        let issuer = hop.issuer.as_ref().map(|(cert, key)| (cert, key));
        Impostor::new(
            Listen { address, protocol },
            self.presents(issuer, &hop.crls),
            name,
        )
        .map(Some)
    }

    fn presents<'a>(
        &'a self,
        issuer: Option<(&'a PathBuf, &'a PathBuf)>,
        crls: &'a [PathBuf],
    ) -> Presents<'a> {
        match issuer.or(self.issuer_cert.as_ref().zip(self.issuer_key.as_ref())) {
            Some((cert, key)) => Presents::Series { cert, key, crls },
            None => Presents::Untrusted,
        }
    }

    /// Everything that contacts a server comes after the capture, which must not hold it.
    async fn gather(&self, plan: &Plan, reader: Option<capture::Reader>) -> Evidence {
        let impostors = plan.impostors.iter().map(async |(hop, impostor)| {
            (hop.clone(), impostor.run(self.impostor_timeout()).await)
        });
        let mut discovery = Discovery::of_admins(self, &plan.credentials).await;
        discovery
            .add_named(self, &plan.policy.hops, &plan.endpoints)
            .await;
        let hops = &discovery.hops;
        let probes = Vec::from_iter(
            hops.iter()
                .map(|hop| probe(hop, None, hops, &plan.credentials)),
        );
        let probes = stream::iter(probes)
            .buffered(MAX_CONCURRENT_HOPS)
            .collect()
            .await;
        let addresses = hops
            .iter()
            .enumerate()
            .flat_map(|(at, hop)| hop.each_address().iter().map(move |address| (at, *address)));
        let by_address = Vec::from_iter(addresses.map(async |(at, address)| {
            (
                at,
                address,
                probe(&hops[at], Some(address), hops, &plan.credentials).await,
            )
        }));
        let by_address = stream::iter(by_address)
            .buffered(MAX_CONCURRENT_HOPS)
            .collect()
            .await;
        // The probes made the proxy dial its targets, so it has more to report now.
        discovery.refresh(Discovery::of_admins(self, &plan.credentials).await);
        // After the probes, which a balancer would otherwise pass on to its impostor.
        let impostors = join_all(impostors).await;
        let is_declared = |server| discovery.hops.iter().any(|hop| hop.is_served_at(server));
        let (flows, coverage) = reader.map(|reader| reader.finish(is_declared)).unzip();
        Evidence {
            discovery,
            probes,
            by_address,
            flows: flows.unwrap_or_default(),
            coverage,
            impostors,
        }
    }
}

async fn read_captures(paths: Vec<PathBuf>, interrupts: &mut Signal) -> Result<capture::Reader> {
    let interrupt = Interrupt::default();
    // A missing file should not wait for the others to be read.
    for path in paths.iter().filter(|path| path.as_os_str() != "-") {
        std::fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let shared = interrupt.clone();
    let mut reading = tokio::task::spawn_blocking(move || {
        let mut reader = capture::Reader::default();
        for path in paths {
            let input = Input::open(&path, shared.clone())?;
            let name = input.name.clone();
            reader
                .read(&name, input)
                .with_context(|| format!("cannot read {name} as a capture"))?;
        }
        Ok(reader)
    });
    loop {
        tokio::select! {
            result = &mut reading => return result?,
            _ = interrupts.recv() => interrupt.raise(),
        }
    }
}

/// `address` picks one of those that the hop's name has.
async fn probe(
    hop: &DiscoveredHop,
    address: Option<SocketAddr>,
    all: &[DiscoveredHop],
    credentials: &Credentials,
) -> Result<ProbeResult, String> {
    let credentials = hop
        .declared
        .as_ref()
        .map_or(credentials, |declared| &declared.credentials);
    let identities: &[Identity] = &credentials.identities;
    let mut server = hop.server.clone()?;
    server.address = address.map_or(server.address, |address| address.to_string());
    let mut result = server.probe(identities).await;
    // A listener accepts PROXY headers from some networks only, and the audit may be in none.
    if server.send_proxy_header && result.as_ref().is_ok_and(|probed| !probed.speaks_tls()) {
        server.send_proxy_header = false;
        result = match server.probe(identities).await {
            Ok(second) if second.speaks_tls() => Ok(second),
            _ => result,
        };
    }
    let probed = result.map_err(|why| format!("unreachable from here: {why}"))?;
    // Only a new connection shows that a target admits the proxy now, so each should get a few.
    let needs_proof = |target: &&DiscoveredHop| {
        let mut policies = target.dialers.iter().flat_map(|dialer| &dialer.policy);
        hop.leads_to(target) && policies.any(|policy| !policy.certificates.is_empty())
    };
    let each = 2 * identities.len() + 2;
    let count = (all.iter().filter(needs_proof).count() * each).min(MAX_EXTRA_CONNECTIONS);
    for _ in 0..if probed.speaks_tls() { count } else { 0 } {
        probed.server.draw_connection().await;
    }
    Ok(probed)
}
