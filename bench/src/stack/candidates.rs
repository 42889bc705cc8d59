//! Starting a stack with a candidate for each mode and each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::catalogue::SkuRequest;
use super::{Catalogue, Deployment, Server, Stack};
use crate::candidate::{Candidate, Candidates};
use crate::delay::DelayRelay;
use crate::load::RequestSet;
use crate::options::{Labelled, Options};
use crate::report::{Affinity, Component, Transport};
use crate::workload::{AnswerSize, Http, Mode, name};

pub async fn start(
    options: &Options,
    affinity: &Affinity,
    catalogue: Option<Catalogue>,
    relay: &DelayRelay,
) -> Result<(Stack, Candidates)> {
    let mut stack = Stack::prepare(options, affinity, catalogue)?;
    stack.start_store(relay).await?;
    let backend = stack.start_backend(Transport::Tls).await?;
    let request_sets = request_sets(&stack, &backend).await?;
    let mut builder = Builder {
        stack,
        relay,
        backend,
        request_sets,
    };

    let mut candidates = Candidates::default();
    let modes = options.stack.modes();
    for &mode in &modes {
        let deployment = builder.deployment(mode).await?;
        let candidate = builder.candidate(name(&mode), &deployment).await?;
        candidates.all.push(candidate);
        builder.stack.deployments.push(deployment);
    }
    let index_of = |mode: Option<Mode>| modes.iter().position(|other| Some(*other) == mode);
    let subject = index_of(Some(Mode::Reencrypt)).unwrap_or(modes.len() - 1);
    let others = [Mode::Passthrough, Mode::Offload, Mode::Direct]
        .into_iter()
        .filter_map(|mode| index_of(Some(mode)));
    candidates.pairs = others
        .filter(|other| *other != subject)
        .map(|other| (subject, other))
        .collect();

    let uses_http2 = options.workloads().iter().any(|w| w.http == Http::Two);
    for peer in &options.stack.peer {
        let candidate = builder.peer(peer).await?;
        if uses_http2 && !candidate.http_versions.contains(&Http::Two) {
            candidates.warnings.push(format!(
                "{} does not carry HTTP/2, so it skipped those workloads.",
                peer.label
            ));
        }
        let same_mode = index_of(candidate.mode).unwrap_or(subject);
        candidates.pairs.push((same_mode, candidates.all.len()));
        candidates.all.push(candidate);
    }
    if !candidates.pairs.is_empty() && !options.load.find_capacity {
        let copy = builder.deployment(modes[subject]).await?;
        let control = builder.candidate("the control".into(), &copy).await?;
        candidates.add_control(control, subject);
    }
    Ok((builder.stack, candidates))
}

/// Sends each request to the backend once and verifies the answer. Under load, every answer
/// through every candidate must then match it.
async fn request_sets(
    stack: &Stack,
    backend: &Server,
) -> Result<Vec<(Option<AnswerSize>, RequestSet)>> {
    let workloads = stack.options.workloads();
    let answers: BTreeSet<_> = workloads.iter().filter_map(|w| w.answer).collect();
    let mut request_sets = Vec::new();
    for answer in answers {
        let sku_requests = stack.catalogue.sku_requests(answer)?;
        for sku_request in &sku_requests {
            fetch_verified(stack, backend, Http::One, sku_request)
                .await
                .map_err(|error| anyhow!("the backend {error:#}"))?;
        }
        let requests = sku_requests.into_iter().map(|verified| verified.request);
        request_sets.push((Some(answer), requests.collect()));
    }
    Ok(request_sets)
}

/// Returns the certificate that the client was shown.
async fn fetch_verified(
    stack: &Stack,
    server: &Server,
    http: Http,
    sku_request: &SkuRequest<'_>,
) -> Result<Option<CertificateDer<'static>>> {
    let response = stack
        .fetch(server.address, http, &sku_request.request)
        .await?;
    sku_request.verify(&response.body)?;
    Ok(response.session.and_then(|session| session.certificate))
}

struct Builder<'a> {
    stack: Stack,
    relay: &'a DelayRelay,
    /// With TLS. Every candidate but `offload` shares it.
    backend: Server,
    request_sets: Vec<(Option<AnswerSize>, RequestSet)>,
}

impl Builder<'_> {
    async fn deployment(&mut self, mode: Mode) -> Result<Deployment> {
        let backend = match mode {
            Mode::Offload => self.stack.start_backend(Transport::Plaintext).await?,
            _ => self.backend.clone(),
        };
        let proxy = match mode {
            Mode::Direct => None,
            _ => Some(
                self.stack
                    .start_proxy(mode, self.delayed(2, backend.address)?)
                    .await?,
            ),
        };
        Ok(Deployment {
            mode,
            proxy,
            backend,
        })
    }

    /// A peer that shows the client the backend's own certificate passes TLS through.
    async fn peer(&mut self, peer: &Labelled) -> Result<Candidate> {
        let target = self.delayed(2, self.backend.address)?;
        let proxy = self.stack.start_peer(peer, target).await?;
        let presented = self.smoke_test(&peer.label, &proxy, Http::One).await?;
        let backend_cert = CertificateDer::from_pem_file(self.stack.certs.cert("backend"))?;
        let carries_http2 = self
            .smoke_test(&peer.label, &proxy, Http::Two)
            .await
            .is_ok();

        let mode = if presented == Some(backend_cert) {
            Mode::Passthrough
        } else {
            Mode::Reencrypt
        };
        let deployment = Deployment {
            mode,
            proxy: Some(proxy),
            backend: self.backend.clone(),
        };
        let mut candidate = self.candidate(peer.label.clone(), &deployment).await?;
        candidate
            .http_versions
            .retain(|http| *http == Http::One || carries_http2);
        Ok(candidate)
    }

    async fn candidate(&self, label: String, deployment: &Deployment) -> Result<Candidate> {
        let Deployment {
            mode,
            proxy,
            backend,
        } = deployment;
        self.smoke_test(&label, proxy.as_ref().unwrap_or(backend), Http::One)
            .await?;
        // A proxy that has answered has started its workers, so its process tree is complete now.
        let mut components = BTreeMap::from([(Component::Backend, backend.tree.clone())]);
        if let Some(proxy) = proxy {
            components.insert(Component::Proxy, proxy.tree.rescan());
        }
        if let Some(redis) = &self.stack.redis {
            components.insert(Component::Redis, redis.tree.clone());
        }
        let address = self.delayed(1, deployment.address())?;
        let mut candidate = Candidate {
            label,
            mode: Some(*mode),
            endpoint: self.stack.endpoint(address)?,
            request_sets: self.request_sets.clone(),
            http_versions: vec![Http::One, Http::Two],
            components,
            memory_at_rest: BTreeMap::new(),
            backend_admin: backend.admin,
        };
        candidate.memory_at_rest = candidate.memory();
        Ok(candidate)
    }

    async fn smoke_test(
        &self,
        label: &str,
        server: &Server,
        http: Http,
    ) -> Result<Option<CertificateDer<'static>>> {
        let sku_request = SkuRequest::new(vec![&self.stack.catalogue.skus[0]])?;
        fetch_verified(&self.stack, server, http, &sku_request)
            .await
            .map_err(|error| anyhow!("{label} {error:#}"))
    }

    fn delayed(&self, hop: usize, server: SocketAddr) -> Result<SocketAddr> {
        let round_trip = self.stack.options.load.round_trips().hop(hop);
        Ok(self.relay.link(server, round_trip)?)
    }
}
