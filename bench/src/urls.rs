//! Candidates given with `--url`: servers that are already running.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::{Position, Url};

use crate::candidate::{Candidate, Candidates};
use crate::delay::DelayRelay;
use crate::load::{Body, Endpoint, Failure, Request, TlsClient};
use crate::options::{Labelled, Options};
use crate::workload::Http;

/// Answers fetched from each URL before the load, to learn what a right one looks like.
const SAMPLES: usize = 5;

pub async fn candidates(options: &Options, relay: &DelayRelay) -> Result<Candidates> {
    let parse = |named: &Labelled| {
        Target::parse(&named.value, options).with_context(|| format!("--url {:?}", named.label))
    };
    let targets: Result<Vec<Target>> = options.urls.url.iter().map(parse).collect();
    let targets = targets.map_err(service::usage)?;
    let mut http_versions = Vec::from_iter(options.workloads().iter().map(|w| w.http));
    http_versions.dedup();

    let mut candidates = Candidates::default();
    for (Labelled { label, value }, target) in options.urls.url.iter().zip(targets) {
        let probed = target.probe(&http_versions, options).await;
        let (mut endpoint, answers) =
            probed.map_err(|error| anyhow!("{label} ({value}) {error:#}"))?;
        endpoint.address = relay.link(1, endpoint.address)?;

        let mut request = Request::new(target.uri.clone(), options.urls.expect.clone());
        let is_usual = |body: &&Body| {
            let same = answers.iter().filter(|b| b.fingerprint == body.fingerprint);
            same.count() * 2 > answers.len()
        };
        if let Some(usual) = answers.iter().find(is_usual) {
            // The first answer to be checked is the one that all later ones must match.
            let _ = request.check(usual);
        } else if !answers.is_empty() && options.urls.expect.is_none() {
            request = Request::new(target.uri, Some(String::new()));
            candidates.warnings.push(format!(
                "The answers of {label} vary, so its bodies were only checked to be complete. Name text that they contain with --expect."
            ));
        }
        candidates.all.push(Candidate {
            label: label.clone(),
            mode: None,
            endpoint,
            request_sets: BTreeMap::from([(None, [request].into())]),
            http_versions: http_versions.clone(),
            components: BTreeMap::new(),
            memory_at_rest: BTreeMap::new(),
            backend_admin: None,
        });
    }
    candidates.pairs = (1..candidates.all.len()).map(|later| (later, 0)).collect();
    if !candidates.pairs.is_empty() && !options.load.find_capacity {
        candidates.add_control(candidates.all[0].clone(), 0);
    }
    Ok(candidates)
}

struct Target {
    url: Url,
    uri: http::Uri,
    tls: Option<TlsClient>,
}

impl Target {
    fn parse(text: &str, options: &Options) -> Result<Self> {
        ensure!(
            text.contains("://"),
            "the URL has no scheme; start it with https://"
        );
        let url = Url::parse(text)?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "a user or password in the URL would reach the report; remove it"
        );
        let mut named = url.clone();
        if let Some(name) = &options.urls.server_name {
            named.set_host(Some(name)).context("--server-name")?;
        }
        let tls = match url.scheme() {
            "https" => {
                let host = named
                    .host_str()
                    .unwrap_or_default()
                    .trim_matches(['[', ']']);
                let urls = &options.urls;
                let identity = urls.cert.as_deref().zip(urls.key.as_deref());
                Some(options.load.tls_client(host, &urls.ca, identity)?)
            }
            "http" if options.urls.allow_plaintext => None,
            "http" => bail!("http:// is not encrypted; use https://, or pass --allow-plaintext"),
            other => bail!("the scheme is {other}://; use https://"),
        };
        Ok(Self {
            uri: named[..Position::AfterQuery].parse()?,
            url,
            tls,
        })
    }

    /// The first of the host's addresses that accepts a connection, and its successful answers.
    async fn probe(
        &self,
        http_versions: &[Http],
        options: &Options,
    ) -> Result<(Endpoint, Vec<Body>)> {
        let addresses = self.url.socket_addrs(|| None);
        let mut outcome = Err(anyhow!("has no address"));
        for address in addresses.context("could not be resolved")? {
            let endpoint = Endpoint {
                address,
                tls: self.tls.clone(),
            };
            match self.sample(&endpoint, http_versions, options).await {
                Ok(answers) => return Ok((endpoint, answers)),
                Err(failure @ (Failure::Connect(_) | Failure::Timeout)) => {
                    outcome = Err(failure.into())
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        outcome
    }

    /// Returns the bodies of the 2xx answers. It fails only if no request gets any answer.
    async fn sample(
        &self,
        endpoint: &Endpoint,
        http_versions: &[Http],
        options: &Options,
    ) -> Result<Vec<Body>, Failure> {
        let request = Request::new(self.uri.clone(), None);
        let mut answers = Vec::new();
        for &http in http_versions {
            let mut answered = false;
            for attempt in 1..=SAMPLES {
                match endpoint.fetch(http, &request, options.load.timeout()).await {
                    Ok(response) => {
                        answered = true;
                        if (200..300).contains(&response.status) {
                            answers.push(response.body);
                        }
                    }
                    Err(_) if answered => {}
                    Err(Failure::Closed) if attempt < SAMPLES => {}
                    Err(failure) => return Err(failure),
                }
            }
        }
        Ok(answers)
    }
}
