//! Starts a candidate for one trial: its backend or the user's service, and the proxies in front.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use certs::Negotiated;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::candidate::{Candidate, Kind};
use crate::delay::DelayRelay;
use crate::load::{Endpoint, Failure, Load, LoadConfig, LoadModel, RequestSet, Response, Template};
use crate::options::{Labelled, Options};
use crate::origin::{Address, Origin};
use crate::plan::{Path, Scenario};
use crate::procfs::{self, Processes};
use crate::report::{PROXY, Transport};
use crate::stack::{Catalogue, Deployment, Stack, Upstream};
use crate::trial::{Chain, Subject};
use crate::worker::Worker;
use crate::workload::{AnswerSize, Handshake, Http, Mode, Workload};

/// Long enough for the backend to see each SKU several times, and so to cache it.
const CACHE_FILL: Duration = Duration::from_millis(40);

/// What outlives the trials.
pub struct Testbed {
    options: Options,
    /// Each `--url`, or each `--target` with the encrypted one first.
    pub origins: Vec<Origin>,
    /// For bench's own backend.
    request_sets: BTreeMap<AnswerSize, RequestSet>,
    /// None with `--url`.
    pub stack: Option<Stack>,
}

/// Dropping it stops the candidate's processes.
pub struct Running {
    pub subject: Subject,
    pub deployment: Option<Deployment>,
    _relay: DelayRelay,
}

impl Testbed {
    /// Checks the user's servers, and starts a store that holds `catalogue` or else a generated one.
    pub async fn prepare(
        options: &Options,
        templates: &[Template],
        catalogue: Option<Catalogue>,
    ) -> Result<Self> {
        check_pids(options).map_err(service::usage)?;
        let mut testbed = Self {
            options: options.clone(),
            origins: Vec::new(),
            request_sets: BTreeMap::new(),
            stack: None,
        };
        for address in addresses(options, templates).map_err(service::usage)? {
            let mut versions = options.load.http_versions();
            if options.starts_proxies() && !address.is_encrypted() && versions.len() > 1 {
                // Few servers speak both on a plaintext port. `inspect` finds out about HTTP/2.
                versions = vec![Http::One];
            }
            let origin = address.probe(&versions, options.load.timeout()).await?;
            if let Some((cause, advice)) =
                origin.refusal.as_ref().filter(|_| options.starts_proxies())
            {
                bail!(
                    "{} ({}) {cause}, so no load was sent; {advice}",
                    origin.label,
                    origin.source
                );
            }
            testbed.origins.push(origin);
        }
        if options.starts_proxies() {
            let of_service = testbed.origins.first().and_then(|origin| origin.key_type);
            let key_type = options.stack.key_type.or(of_service).unwrap_or_default();
            let stack = testbed
                .stack
                .insert(Stack::prepare(options, key_type, catalogue)?);
            // Hop 1 ends at the service in some modes and at a proxy in others. Left to choose, the two
            // could make handshakes that differ by a round trip, which would be charged to double TLS.
            if let Some(origin) = testbed.origins.first_mut()
                && let (Some(tls), Some(session)) = (&mut origin.endpoint.tls, &origin.negotiated)
            {
                *tls = tls.limited_to(session, key_type)?;
                stack.tls_client = stack.tls_client.limited_to(session, key_type)?;
            }
            if options.starts_backend() {
                stack.start_store().await?;
                let backend = stack
                    .start_backend(Transport::Tls, &DelayRelay::default())
                    .await?;
                let workloads = options.workloads();
                let mut answers: BTreeSet<_> = workloads.iter().filter_map(|w| w.answer).collect();
                answers.extend(options.has_levers().then_some(AnswerSize::Small));
                for answer in answers {
                    testbed
                        .request_sets
                        .insert(answer, stack.requests(backend.address, answer).await?);
                }
            }
        }
        Ok(testbed)
    }

    /// What `--target` negotiated, to which hop 1 is limited in every mode.
    pub fn target_session(&self) -> Option<&Negotiated> {
        self.stack
            .as_ref()
            .and(self.origins.first()?.negotiated.as_ref())
    }

    /// The same, in words.
    pub fn hop1_offer(&self) -> Option<String> {
        self.target_session()
            .map(|tls| format!("TLS {} with {}", tls.version, tls.key_exchange))
    }

    pub fn path(&self) -> Path {
        Path {
            hops: self
                .stack
                .as_ref()
                .map_or(1, |stack| 2 + usize::from(stack.redis.is_some())),
            latency: self
                .origins
                .iter()
                .map(|origin| origin.latency)
                .max()
                .unwrap_or_default(),
            is_post_quantum: self
                .target_session()
                .is_none_or(Negotiated::is_post_quantum),
        }
    }

    /// Learns what only running a candidate shows: a peer's mode, and whether HTTP/2 gets through.
    pub async fn inspect(&self, candidate: &mut Candidate, scenario: &Scenario) -> Result<()> {
        let Some(stack) = &self.stack else {
            return Ok(());
        };
        if self.options.starts_backend() && matches!(candidate.kind, Kind::Everyhop) {
            return Ok(());
        }
        let mut running = self.start(candidate, scenario).await?;
        let subject = &mut running.subject;
        let origin = self.origin(candidate);
        let is_plaintext = origin.is_some_and(|origin| origin.endpoint.tls.is_none());
        let http = if is_plaintext && self.options.load.http_versions() == [Http::Two] {
            Http::Two
        } else {
            Http::One
        };
        let mut answer = self.fetch(subject, http).await;
        if candidate.mode.is_none() {
            // A peer that does not show the certificate that it was given passes TLS through.
            if let (Err(Failure::Tls(_)), Some(origin)) = (&answer, origin) {
                subject.endpoint.tls = origin.endpoint.tls.clone();
                answer = self.fetch(subject, http).await;
            }
            let given = CertificateDer::from_pem_file(stack.certs.cert("proxy"))?;
            let shown = answer
                .as_ref()
                .ok()
                .and_then(|response| response.session.as_ref()?.certificate.as_ref());
            candidate.mode = Some(if shown == Some(&given) {
                Mode::Reencrypt
            } else {
                Mode::Passthrough
            });
        }
        answer.map_err(|failure| match (&failure, self.hop1_offer()) {
            (Failure::Tls(_), Some(offer)) => anyhow!(
                "{} must accept {offer}, as the service does, but it {failure}",
                candidate.label
            ),
            _ => anyhow!("{} {failure}", candidate.label),
        })?;
        if self
            .options
            .workloads()
            .iter()
            .any(|workload| workload.http == Http::Two)
        {
            candidate.has_http2 = self.fetch(subject, Http::Two).await.is_ok();
        }
        Ok(())
    }

    /// A server that sometimes fails is still measured, so a closed connection gets more tries.
    async fn fetch(&self, subject: &Subject, http: Http) -> Result<Response, Failure> {
        let mut tries = 0;
        loop {
            tries += 1;
            match subject
                .endpoint
                .fetch(http, subject.requests.pick(0), self.options.load.timeout())
                .await
            {
                Err(Failure::Closed) if tries < 5 => {}
                answer => return answer,
            }
        }
    }

    fn origin(&self, candidate: &Candidate) -> Option<&Origin> {
        self.origins.get(match candidate.kind {
            Kind::Url(index) => index,
            _ => usize::from(candidate.mode == Some(Mode::Offload)),
        })
    }

    pub fn requests(&self, candidate: &Candidate, scenario: &Scenario) -> Result<RequestSet> {
        let own = scenario
            .config
            .workload
            .answer
            .and_then(|answer| self.request_sets.get(&answer));
        let requests = self
            .origin(candidate)
            .map(|origin| &origin.requests)
            .or(own);
        requests.cloned().context("a workload has no requests")
    }

    pub async fn start(&self, candidate: &Candidate, scenario: &Scenario) -> Result<Running> {
        let relay = DelayRelay::start(scenario.round_trips)?;
        let origin = self.origin(candidate);
        let mut endpoint = origin.map(|origin| origin.endpoint.clone());
        let pids = self.options.service.pid.iter();
        let mut components: BTreeMap<_, _> = pids
            .map(|(label, pid)| (label.clone(), Processes::Trees(vec![*pid])))
            .collect();
        let mut deployment = None;
        if let Some(stack) = &self.stack {
            let deployment =
                deployment.insert(self.deploy(stack, candidate, scenario, &relay).await?);
            components.extend(stack.components(deployment));
            let shows_origin = matches!(candidate.mode, Some(Mode::Direct | Mode::Passthrough));
            let origin_tls = endpoint
                .and_then(|endpoint| endpoint.tls)
                .filter(|_| shows_origin);
            endpoint = Some(Endpoint {
                address: deployment.address,
                tls: origin_tls.or(Some(stack.tls_client.clone())),
            });
        }
        let mut endpoint = endpoint.context("a candidate has no server")?;
        endpoint.address = relay.link(1, endpoint.address)?;
        let subject = Subject {
            endpoint,
            requests: self.requests(candidate, scenario)?,
            components,
            backend_admin: deployment
                .as_ref()
                .and_then(|deployment| deployment.backend.as_ref()?.admin),
            chain: self.options.stack.chain.map(|copies| Chain {
                copies,
                cpus: self.options.server_threads(),
            }),
        };
        if matches!(candidate.kind, Kind::Peer(_)) && candidate.mode.is_some() {
            // A proxy that has answered has started its workers.
            let _ = self.fetch(&subject, Http::One).await;
        }
        Ok(Running {
            subject,
            deployment,
            _relay: relay,
        })
    }

    async fn deploy(
        &self,
        stack: &Stack,
        candidate: &Candidate,
        scenario: &Scenario,
        relay: &DelayRelay,
    ) -> Result<Deployment> {
        let mut backend = None;
        let mut upstream = match self.origin(candidate) {
            Some(origin) => self.upstream(origin),
            None => {
                let transport = match candidate.mode {
                    Some(Mode::Offload) => Transport::Plaintext,
                    _ => Transport::Tls,
                };
                stack.upstream(
                    backend
                        .insert(stack.start_backend(transport, relay).await?)
                        .address,
                )
            }
        };
        let mut proxies = Vec::new();
        if candidate.mode != Some(Mode::Direct) {
            upstream.address = relay.link(2, upstream.address)?;
            for _ in 0..self.options.stack.chain.unwrap_or(1) {
                let proxy = match (&candidate.kind, candidate.mode) {
                    (Kind::Peer(peer), _) => stack.start_peer(peer, &upstream).await?,
                    (_, mode) => {
                        stack
                            .start_proxy(mode.context("a proxy has no mode")?, &upstream, scenario)
                            .await?
                    }
                };
                upstream = stack.upstream(proxy.address);
                proxies.push(proxy);
            }
        }
        Ok(Deployment {
            address: upstream.address,
            proxies,
            backend,
        })
    }

    /// Proxies get the address that answered, so a name that changes cannot lead them elsewhere.
    fn upstream(&self, origin: &Origin) -> Upstream {
        let service = &self.options.service;
        Upstream {
            address: origin.endpoint.address,
            name: origin
                .endpoint
                .tls
                .iter()
                .map(|tls| tls.name.to_str())
                .collect(),
            cas: service.ca.clone(),
            identity: service.cert.clone().zip(service.key.clone()),
        }
    }

    /// Fills the cache of bench's own backend, which a warm-up at a low rate would not.
    pub async fn fill_cache(
        &self,
        workers: &[Worker],
        running: &Running,
        scenario: &Scenario,
        mode: Option<Mode>,
    ) -> Result<()> {
        let backend = running
            .deployment
            .as_ref()
            .and_then(|deployment| deployment.backend.as_ref());
        let (Some(stack), Some(backend)) = (
            self.stack.as_ref().filter(|stack| stack.redis.is_some()),
            backend,
        ) else {
            return Ok(());
        };
        let mut endpoint = stack.endpoint(backend.address);
        endpoint.tls.take_if(|_| mode == Some(Mode::Offload));
        let config = LoadConfig {
            workload: Workload::new(None, Http::One, Handshake::KeepAlive),
            connections: 8,
            ..scenario.config
        };
        let (mut load, _) =
            Load::open(workers, &endpoint, &running.subject.requests, config).await?;
        let model = LoadModel {
            length: CACHE_FILL + scenario.round_trips[2] * 16,
            ..LoadModel::default()
        };
        load.run(model).await?;
        load.close().await
    }

    /// Fails if a process that is metered has ended.
    pub fn check(&mut self, running: &mut Running) -> Result<()> {
        running
            .deployment
            .iter_mut()
            .try_for_each(Deployment::check)?;
        self.stack.iter_mut().try_for_each(Stack::check)?;
        for (label, pid) in &self.options.service.pid {
            ensure!(
                procfs::resident_bytes(*pid).is_some(),
                "--pid {label}: process {pid} has ended"
            );
        }
        Ok(())
    }
}

fn addresses(options: &Options, templates: &[Template]) -> Result<Vec<Address>> {
    let service = &options.service;
    if !service.ca.is_empty() || service.cert.is_some() {
        // A fault in these files is not that of the first URL to use them.
        options
            .load
            .tls_client("localhost", &service.ca, service.identity())?;
    }
    let urls = options.service.url.iter().map(|Labelled { label, value }| {
        Address::parse(label, value, templates, options).with_context(|| format!("--url {label:?}"))
    });
    let targets = options
        .service
        .target
        .iter()
        .map(|url| Address::parse("target", url, templates, options).context("--target"));
    let mut all = urls.chain(targets).collect::<Result<Vec<_>>>()?;
    if options.starts_proxies() {
        all.sort_by_key(|address| !address.is_encrypted());
        all.iter_mut()
            .skip(1)
            .for_each(|plaintext| plaintext.label = "plaintext target".into());
    }
    Ok(all)
}

/// No process may be counted twice.
fn check_pids(options: &Options) -> Result<()> {
    let mut labels = BTreeSet::from_iter(options.starts_proxies().then_some(PROXY));
    let mut metered = BTreeSet::from([std::process::id()]);
    for (label, pid) in &options.service.pid {
        ensure!(
            labels.insert(label),
            "--pid: the label {label:?} is taken; choose another"
        );
        ensure!(
            procfs::resident_bytes(*pid).is_some(),
            "--pid {label}: there is no process {pid} on this machine"
        );
        ensure!(
            Processes::Trees(vec![*pid])
                .ids()
                .into_iter()
                .all(|id| metered.insert(id)),
            "--pid {label}: a process is metered with its descendants, and those of {pid} include bench itself or overlap another --pid"
        );
    }
    Ok(())
}
