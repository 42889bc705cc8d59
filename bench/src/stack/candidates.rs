//! Starting a stack with a contender for each mode and each peer.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::catalogue::Order;
use super::{Catalogue, Entrance, Server, Stack};
use crate::candidate::{Contender, LineUp};
use crate::delay::Network;
use crate::load::Script;
use crate::options::{Labelled, Options};
use crate::report::{Part, Placement};
use crate::workload::{Answer, Http, Mode, name};

pub async fn start(
    options: &Options,
    placement: &Placement,
    catalogue: Option<Catalogue>,
    network: &Network,
) -> Result<(Stack, LineUp)> {
    let mut stack = Stack::prepare(options, placement, catalogue)?;
    stack.start_store(network).await?;
    let backend = stack.start_backend(true).await?;
    let scripts = scripts(&stack, &backend).await?;
    let mut builder = Builder {
        stack,
        network,
        backend,
        scripts,
    };

    let mut line_up = LineUp::default();
    let modes = options.stack.modes();
    for &mode in &modes {
        let entrance = builder.entrance(mode).await?;
        line_up
            .contenders
            .push(builder.contender(name(&mode), &entrance).await?);
        builder.stack.entrances.push(entrance);
    }
    let place = |mode: Option<Mode>| modes.iter().position(|other| Some(*other) == mode);
    let subject = place(Some(Mode::Reencrypt)).unwrap_or(modes.len() - 1);
    let others = [Mode::Passthrough, Mode::Offload, Mode::Direct]
        .into_iter()
        .filter_map(|mode| place(Some(mode)));
    line_up.pairs = others
        .filter(|other| *other != subject)
        .map(|other| (subject, other))
        .collect();

    for peer in &options.stack.peer {
        let contender = builder.peer(peer).await?;
        if !contender.speaks.contains(&Http::Two)
            && options
                .workloads()
                .iter()
                .any(|workload| workload.http == Http::Two)
        {
            line_up.caveats.push(format!(
                "{} does not carry HTTP/2, and sat those workloads out.",
                peer.label
            ));
        }
        line_up.pairs.push((
            place(contender.mode).unwrap_or(subject),
            line_up.contenders.len(),
        ));
        line_up.contenders.push(contender);
    }
    if !line_up.pairs.is_empty() && !options.load.find_knee {
        let copy = builder.entrance(modes[subject]).await?;
        line_up.add_control(
            builder.contender("the control".into(), &copy).await?,
            subject,
        );
    }
    Ok((builder.stack, line_up))
}

/// Asks the backend each request once and reads the answer in full. Under load, every answer
/// through every contender must then match it.
async fn scripts(stack: &Stack, backend: &Server) -> Result<Vec<(Option<Answer>, Script)>> {
    let mut answers: Vec<Answer> = stack
        .options
        .workloads()
        .iter()
        .filter_map(|workload| workload.answer)
        .collect();
    answers.sort();
    answers.dedup();
    let mut scripts = Vec::new();
    for answer in answers {
        let orders = stack.catalogue.orders(answer)?;
        for order in &orders {
            ask(stack, backend, Http::One, order)
                .await
                .map_err(|error| anyhow!("the backend {error:#}"))?;
        }
        scripts.push((
            Some(answer),
            orders.into_iter().map(|order| order.request).collect(),
        ));
    }
    Ok(scripts)
}

/// Returns the certificate that the client was shown.
async fn ask(
    stack: &Stack,
    server: &Server,
    http: Http,
    order: &Order<'_>,
) -> Result<Option<CertificateDer<'static>>> {
    let fetched = stack.fetch(server.address, http, &order.request).await?;
    order.verify(&fetched.body)?;
    Ok(fetched.session.and_then(|session| session.certificate))
}

struct Builder<'a> {
    stack: Stack,
    network: &'a Network,
    /// With TLS. Every contender but `offload` shares it.
    backend: Server,
    scripts: Vec<(Option<Answer>, Script)>,
}

impl Builder<'_> {
    async fn entrance(&mut self, mode: Mode) -> Result<Entrance> {
        let backend = match mode {
            Mode::Offload => self.stack.start_backend(false).await?,
            _ => self.backend.clone(),
        };
        let proxy = match mode {
            Mode::Direct => None,
            _ => Some(
                self.stack
                    .start_proxy(mode, self.hop(2, backend.address)?)
                    .await?,
            ),
        };
        Ok(Entrance {
            mode,
            proxy,
            backend,
        })
    }

    /// A peer that shows the client the backend's own certificate passes TLS through.
    async fn peer(&mut self, peer: &Labelled) -> Result<Contender> {
        let proxy = self
            .stack
            .start_peer(peer, self.hop(2, self.backend.address)?)
            .await?;
        let shown = self.try_out(&peer.label, &proxy, Http::One).await?;
        let passes_through = shown
            == Some(CertificateDer::from_pem_file(
                self.stack.certs.cert("backend"),
            )?);
        let carries_http2 = self.try_out(&peer.label, &proxy, Http::Two).await.is_ok();

        let mode = if passes_through {
            Mode::Passthrough
        } else {
            Mode::Reencrypt
        };
        let entrance = Entrance {
            mode,
            proxy: Some(proxy),
            backend: self.backend.clone(),
        };
        let mut contender = self.contender(peer.label.clone(), &entrance).await?;
        contender
            .speaks
            .retain(|http| *http == Http::One || carries_http2);
        Ok(contender)
    }

    async fn contender(&self, label: String, entrance: &Entrance) -> Result<Contender> {
        let Entrance {
            mode,
            proxy,
            backend,
        } = entrance;
        self.try_out(&label, proxy.as_ref().unwrap_or(backend), Http::One)
            .await?;
        // A proxy that has answered has started its workers, so its family is complete now.
        let mut parts = BTreeMap::from([(Part::Backend, backend.family.clone())]);
        parts.extend(
            proxy
                .as_ref()
                .map(|proxy| (Part::Proxy, proxy.family.now())),
        );
        parts.extend(
            self.stack
                .redis
                .as_ref()
                .map(|redis| (Part::Redis, redis.family.clone())),
        );
        let mut contender = Contender {
            label,
            mode: Some(*mode),
            endpoint: self.stack.endpoint(self.hop(1, entrance.address())?)?,
            scripts: self.scripts.clone(),
            speaks: vec![Http::One, Http::Two],
            parts,
            memory_at_rest: BTreeMap::new(),
            backend_admin: backend.admin,
        };
        contender.memory_at_rest = contender.memory();
        Ok(contender)
    }

    async fn try_out(
        &self,
        label: &str,
        server: &Server,
        http: Http,
    ) -> Result<Option<CertificateDer<'static>>> {
        let order = Order::new(vec![&self.stack.catalogue.skus[0]])?;
        ask(&self.stack, server, http, &order)
            .await
            .map_err(|error| anyhow!("{label} {error:#}"))
    }

    fn hop(&self, number: usize, server: std::net::SocketAddr) -> Result<std::net::SocketAddr> {
        Ok(self
            .network
            .link(server, self.stack.options.load.round_trips().hop(number))?)
    }
}
