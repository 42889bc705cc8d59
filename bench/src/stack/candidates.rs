//! Starting a stack with a candidate for each mode and each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::catalogue::SkuRequest;
use super::{Deployment, Server, Stack};
use crate::candidate::{Candidate, Candidates, RequestSets};
use crate::options::Labelled;
use crate::procfs::ProcessTree;
use crate::report::{Component, Transport};
use crate::workload::{Http, Mode, name};

impl Stack {
    pub(crate) async fn start_candidates(&mut self) -> Result<Candidates> {
        self.start_store().await?;
        let backend = self.start_backend(Transport::Tls).await?;
        let request_sets = self.request_sets(backend).await?;

        let options = self.options.clone();
        let mut candidates = Candidates::default();
        let modes = options.stack.modes();
        for &mode in &modes {
            let deployment = self.deploy(mode, backend).await?;
            let candidate = self
                .candidate(&name(&mode), &deployment, &request_sets)
                .await?;
            candidates.all.push(candidate);
            self.deployments.push(deployment);
        }
        let index_of = |mode: Mode| modes.iter().position(|other| *other == mode);
        let subject = index_of(Mode::Reencrypt).unwrap_or(modes.len() - 1);
        for mode in [Mode::Passthrough, Mode::Offload, Mode::Direct] {
            if let Some(other) = index_of(mode).filter(|other| *other != subject) {
                candidates.pairs.push((subject, other));
            }
        }

        let uses_http2 = options.workloads().iter().any(|w| w.http == Http::Two);
        for peer in &options.stack.peer {
            let candidate = self.peer(peer, backend, &request_sets).await?;
            if uses_http2 && !candidate.http_versions.contains(&Http::Two) {
                candidates.warnings.push(format!(
                    "{} does not carry HTTP/2, so it skipped those workloads.",
                    peer.label
                ));
            }
            let same_mode = candidate.mode.and_then(index_of).unwrap_or(subject);
            candidates.pairs.push((same_mode, candidates.all.len()));
            candidates.all.push(candidate);
        }
        if !candidates.pairs.is_empty() && !options.load.find_capacity {
            let copy = self.deploy(modes[subject], backend).await?;
            let control = self.candidate("the control", &copy, &request_sets).await?;
            candidates.add_control(control, subject);
        }
        Ok(candidates)
    }

    /// Sends each request to the backend once and verifies the answer. Under load, every answer
    /// through every candidate must then match it.
    async fn request_sets(&self, backend: Server) -> Result<RequestSets> {
        let workloads = self.options.workloads();
        let answers: BTreeSet<_> = workloads.iter().filter_map(|w| w.answer).collect();
        let mut request_sets = RequestSets::new();
        for answer in answers {
            let sku_requests = self.catalogue.sku_requests(answer)?;
            for sku_request in &sku_requests {
                let verified = self
                    .fetch_verified(backend.address, Http::One, sku_request)
                    .await;
                verified.map_err(|error| anyhow!("the backend {error:#}"))?;
            }
            let requests = sku_requests.into_iter().map(|verified| verified.request);
            request_sets.insert(Some(answer), requests.collect());
        }
        Ok(request_sets)
    }

    /// Every mode but `offload` uses `tls_backend`.
    async fn deploy(&mut self, mode: Mode, tls_backend: Server) -> Result<Deployment> {
        let backend = match mode {
            Mode::Offload => self.start_backend(Transport::Plaintext).await?,
            _ => tls_backend,
        };
        let proxy = match mode {
            Mode::Direct => None,
            _ => Some(self.start_proxy(mode, backend).await?),
        };
        Ok(Deployment {
            mode,
            proxy,
            backend,
        })
    }

    /// A peer that shows the client the backend's own certificate passes TLS through.
    async fn peer(
        &mut self,
        peer: &Labelled,
        backend: Server,
        request_sets: &RequestSets,
    ) -> Result<Candidate> {
        let label = &peer.label;
        let proxy = self.start_peer(peer, backend).await?;
        let presented = self.smoke_test(label, proxy.address, Http::One).await?;
        let backend_cert = CertificateDer::from_pem_file(self.certs.cert("backend"))?;
        let over_http2 = self.smoke_test(label, proxy.address, Http::Two).await;

        let mode = if presented == Some(backend_cert) {
            Mode::Passthrough
        } else {
            Mode::Reencrypt
        };
        let deployment = Deployment {
            mode,
            proxy: Some(proxy),
            backend,
        };
        let mut candidate = self.candidate(label, &deployment, request_sets).await?;
        if over_http2.is_err() {
            candidate.http_versions = vec![Http::One];
        }
        Ok(candidate)
    }

    async fn candidate(
        &self,
        label: &str,
        deployment: &Deployment,
        request_sets: &RequestSets,
    ) -> Result<Candidate> {
        let address = deployment.address();
        self.smoke_test(label, address, Http::One).await?;
        // A proxy that has answered has started its workers, so its process tree is complete now.
        let servers = [
            (Component::Proxy, deployment.proxy),
            (Component::Backend, Some(deployment.backend)),
            (Component::Redis, self.redis),
        ];
        let components = servers
            .into_iter()
            .filter_map(|(component, server)| Some((component, ProcessTree::of(server?.pid))));
        let mut candidate = Candidate {
            label: label.to_owned(),
            mode: Some(deployment.mode),
            endpoint: self.endpoint(self.relay.link(1, address)?)?,
            request_sets: request_sets.clone(),
            http_versions: vec![Http::One, Http::Two],
            components: components.collect(),
            memory_at_rest: BTreeMap::new(),
            backend_admin: deployment.backend.admin,
        };
        candidate.memory_at_rest = candidate.memory();
        Ok(candidate)
    }

    async fn smoke_test(
        &self,
        label: &str,
        address: SocketAddr,
        http: Http,
    ) -> Result<Option<CertificateDer<'static>>> {
        let sku_request = SkuRequest::new(vec![&self.catalogue.skus[0]])?;
        let verified = self.fetch_verified(address, http, &sku_request).await;
        verified.map_err(|error| anyhow!("{label} {error:#}"))
    }

    /// Returns the certificate that the client was shown.
    async fn fetch_verified(
        &self,
        address: SocketAddr,
        http: Http,
        sku_request: &SkuRequest<'_>,
    ) -> Result<Option<CertificateDer<'static>>> {
        let response = self.fetch(address, http, &sku_request.request).await?;
        sku_request.verify(&response.body)?;
        Ok(response.session.and_then(|session| session.certificate))
    }
}
