//! Opens both hops of a connection, in the order that its mode needs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustls::{AlertDescription, NamedGroup};
use service::{Client, Hello, Refusal, ServerTls, TrustWatch, gate};
use tokio::time::timeout;

use crate::config::Handling;
use crate::config::args::Mode;
use crate::connection::Open;
use crate::group::{Connected, Dial, Link, Unserved};
use crate::header;
use crate::listener::Route;
use crate::record::{Outcome, Record};
use crate::relay::Relay;
use crate::server::Worker;

pub(crate) struct Opening<'a> {
    worker: &'a Worker,
    client: &'a mut Client,
    record: &'a mut Record,
    /// What the client dialled, if a PROXY header said so.
    destination: Option<SocketAddr>,
    opens_as_tls: bool,
    /// The key exchanges that the client offers.
    groups: Vec<NamedGroup>,
}

impl<'a> Opening<'a> {
    pub(crate) fn new(worker: &'a Worker, client: &'a mut Client, record: &'a mut Record) -> Self {
        Self {
            worker,
            client,
            record,
            destination: None,
            opens_as_tls: false,
            groups: Vec::new(),
        }
    }

    pub(crate) async fn run(mut self) -> Result<Open, Outcome> {
        let result = self.open().await;
        match &result {
            Ok(_) => {
                let elapsed = self.client.accepted.elapsed();
                self.record
                    .listener
                    .metrics
                    .opening
                    .observe(elapsed.as_secs_f64());
                self.record.opening = Some(elapsed.into());
            }
            Err(outcome) => self.turn_away(outcome),
        }
        result
    }

    async fn open(&mut self) -> Result<Open, Outcome> {
        let hello = self.read_hello().await?;
        self.groups = hello.groups;
        let route = self.route(hello.server_name)?;
        let (client, target) = match &route.handling {
            Handling::Passthrough { .. } => (
                TrustWatch::default(),
                self.connect(&route, None, false).await?,
            ),
            Handling::Offload { tls, protocols } => {
                self.in_time(gate::enter()).await?;
                let client = self.accept(&route, tls, protocols.clone()).await?;
                let target = self.connect(&route, None, false).await?;
                // The group outlives a reload, and its targets may no longer be meant for plaintext.
                if !route.group.config.load().modes.contains(&Mode::Offload) {
                    let why = "a reload ended offload during the client's handshake";
                    return Err(Unserved::NoTarget(why.into()).into());
                }
                (client, target)
            }
            Handling::Reencrypt { tls } => {
                self.in_time(gate::enter()).await?;
                self.reencrypt(&route, tls, &hello.offer).await?
            }
        };
        Ok(Open {
            target,
            client,
            is_untrusted: [false; 2],
            relay: Relay::new(route),
        })
    }

    /// The target sees the client's offer, and the client gets the target's choice.
    async fn reencrypt(
        &mut self,
        route: &Route,
        tls: &ServerTls,
        offer: &[Vec<u8>],
    ) -> Result<(TrustWatch, Connected), Outcome> {
        let (config, warm) = (route.group.config.load_full(), &self.worker.warm);
        let (target, choice) = if config.args.send_proxy_protocol {
            (
                None,
                route
                    .group
                    .choice(self.client.address.ip(), offer, warm)
                    .await?,
            )
        } else {
            let target = self.connect(route, Some(offer), false).await?;
            let choice = target.link.protocol().map(<[u8]>::to_vec);
            (Some(target), choice)
        };
        let agreed = Vec::from_iter(choice);
        let client = self.accept(route, tls, agreed.clone()).await?;

        // Nothing of the client's has been sent, so a target that went away meanwhile costs nothing.
        let Some(target) =
            target.and_then(|mut target| is_alive(&mut target.link).then_some(target))
        else {
            return Ok((client, self.connect(route, Some(&agreed), true).await?));
        };
        warm.refill(
            &target.target,
            offer,
            config.args.warm_connections.into(),
            config.args.connect_timeout,
        );
        Ok((client, target))
    }

    async fn read_hello(&mut self) -> Result<Hello, Refusal> {
        let (listener, limit) = (
            self.record.listener.clone(),
            self.record.listener.handshake_timeout,
        );
        let mut is_past_header = false;
        let read = timeout(limit, async {
            self.destination = self.client.read_proxy_header(&listener.believed).await?;
            is_past_header = true;
            if listener.needs_hello() {
                self.client.read_hello().await.map(Some)
            } else {
                Ok(None)
            }
        });
        let hello = match read.await.unwrap_or(Err(Refusal::Timeout)) {
            Err(Refusal::NotTls | Refusal::UnbelievedProxyHeader | Refusal::Timeout)
                if is_past_header && listener.relays_any_tcp() =>
            {
                None
            }
            read => read?,
        };
        self.opens_as_tls = hello.is_some();
        Ok(hello.unwrap_or_default())
    }

    /// Routes by the configuration as it is now, since the hello may have been long in coming.
    fn route(&mut self, server_name: Option<String>) -> Result<Arc<Route>, Outcome> {
        let listener = self.worker.listener(&self.client.listener);
        let route = listener
            .as_ref()
            .and_then(|it| it.route(server_name.as_deref()));
        self.record.server_name = server_name.map(String::into_boxed_str);
        match route {
            Some(Ok(route)) if self.opens_as_tls || route.handling.relays_any_tcp() => {
                Ok(self.record.route.insert(route.clone()).clone())
            }
            Some(Err(route)) => Err(Outcome::RouteUnavailable(route.fault.clone())),
            _ => Err(Outcome::NoRoute),
        }
    }

    async fn accept(
        &mut self,
        route: &Route,
        tls: &ServerTls,
        protocols: Vec<Vec<u8>>,
    ) -> Result<TrustWatch, Refusal> {
        let began = Instant::now();
        let accepted = timeout(
            self.time_left(),
            tls.accept(
                &mut self.client.stream,
                &self.groups,
                protocols,
                &route.tally,
            ),
        )
        .await;
        self.record.handshake = Some(began.elapsed().into());
        Ok(accepted.map_err(|_| Refusal::Timeout)??)
    }

    /// Each attempt has a deadline of its own, so that a dead target does not use up a live one's.
    async fn connect(
        &mut self,
        route: &Route,
        offer: Option<&[Vec<u8>]>,
        is_agreed: bool,
    ) -> Result<Connected, Unserved> {
        let (began, client) = (Instant::now(), &*self.client);
        let mut header = Vec::new();
        if route.group.config.load().args.send_proxy_protocol {
            let local = client
                .stream
                .socket()
                .local_addr()
                .unwrap_or(client.listener.address);
            let destination = self
                .destination
                .unwrap_or((local.ip().to_canonical(), local.port()).into());
            header = header::for_client(
                [client.address, destination],
                self.record.server_name.as_deref(),
                client.stream.tls(),
            );
        }
        let connected = route
            .group
            .connect(
                client.address.ip(),
                Dial {
                    header: &header,
                    offer,
                    has_hello: !client.stream.held().is_empty(),
                },
                is_agreed,
                &self.worker.warm,
            )
            .await;
        self.record.connect = Some(began.elapsed().into());
        connected
    }

    async fn in_time(
        &self,
        step: impl Future<Output = Result<(), Refusal>>,
    ) -> Result<(), Refusal> {
        timeout(self.time_left(), step)
            .await
            .unwrap_or(Err(Refusal::Timeout))
    }

    /// The time spent on reaching a target is not the client's.
    fn time_left(&self) -> Duration {
        let excused = self.record.connect.map_or(Duration::ZERO, Duration::from);
        (self.record.listener.handshake_timeout + excused)
            .saturating_sub(self.client.accepted.elapsed())
    }

    /// Tells a client that is waiting for a ServerHello why it gets none, and resets any other.
    fn turn_away(&mut self, outcome: &Outcome) {
        let alert = match outcome {
            // rustls has sent its own alert, which a reset could overtake.
            Outcome::Refused(Refusal::Handshake(_) | Refusal::Probe) => return,
            _ if !self.opens_as_tls || self.client.stream.tls().is_some() => {
                return self.client.stream.reset_on_close();
            }
            Outcome::NoRoute => AlertDescription::UnrecognisedName,
            Outcome::Unserved(Unserved::ProtocolRefused) => AlertDescription::NoApplicationProtocol,
            _ => AlertDescription::InternalError,
        };
        const FATAL_ALERT_RECORD: [u8; 6] = [21, 3, 3, 0, 2, 2];
        self.client
            .stream
            .send(&[&FATAL_ALERT_RECORD[..], &[alert.into()]].concat());
    }
}

/// A target that has said something and then closed still has that to deliver.
fn is_alive(link: &mut Link) -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    while link.stream.held().is_empty() {
        match link.stream.poll_hold(&mut cx) {
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(_)) => return !link.stream.held().is_empty(),
            Poll::Pending => break,
        }
    }
    true
}
