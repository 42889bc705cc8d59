//! Opens both hops of a connection, in the order that its mode needs.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use service::access::{ClientPermit, Denial};
use service::{Admission, Client, Phase, Refusal, change, phase};
use tracing::debug;
use transport::hello::ClientHello;
use transport::{Alert, ServerTls, Stream, TrustWatch, proxy_protocol};

use crate::access_log::AccessLog;
use crate::config::ModeConfig;
use crate::config::args::Mode;
use crate::connection::Connection;
use crate::group::{DialMode, DialOptions, Group, GroupError, TargetConnection, WarmPools};
use crate::listener::Route;
use crate::outcome::Outcome;
use crate::routing::{Routed, Routing};

struct Opening<'a> {
    routing: &'a Routing,
    warm_pools: &'a WarmPools,
    client: &'a mut Client,
    routed: &'a mut Routed,
    log: &'a mut AccessLog,
    admission: Admission,
    /// Absent for a stream that is not TLS, which some passthrough routes take.
    hello: Option<ClientHello>,
    permit: ClientPermit,
}

/// The route, and the one of its groups that this connection goes to.
#[derive(Clone, Copy)]
struct Destination<'a> {
    route: &'a Route,
    group: &'a Group,
}

impl Destination<'_> {
    fn must_be_local(self) -> bool {
        self.route.mode_config.mode() == Mode::Offload && !self.route.settings.allow_plaintext
    }
}

/// On an error, the client has been told.
pub(crate) async fn open(
    routing: &Routing,
    warm_pools: &WarmPools,
    client: &mut Client,
    routed: &mut Routed,
    log: &mut AccessLog,
) -> Result<Connection, Outcome> {
    let mut opening = Opening {
        admission: Admission::new(client, log.listener.handshake_timeout),
        hello: None,
        permit: ClientPermit::default(),
        routing,
        warm_pools,
        client,
        routed,
        log,
    };
    let result = tokio::select! {
        biased;
        result = opening.open() => result,
        () = change::until(|| (phase() == Phase::Stopping).then_some(())) => Err(Outcome::DrainTimeout),
    };
    let connection = result.inspect_err(|outcome| opening.refuse(outcome))?;
    let elapsed = client.accepted.elapsed();
    log.listener.metrics.opening.observe(elapsed.as_secs_f64());
    log.opening.add(elapsed);
    debug!(client = %client.address, target = %connection.target_connection.target.address, "relaying");
    Ok(connection)
}

impl Opening<'_> {
    async fn open(&mut self) -> Result<Connection, Outcome> {
        self.hello = self.read_hello().await?;
        loop {
            match self.open_route().await {
                // The client has been sent nothing, so it can take its route as that is now.
                Err(Outcome::NoTarget(GroupError::Reconfigured))
                    if !self.client.stream.is_tls() =>
                {
                    self.permit = ClientPermit::default();
                }
                result => return result,
            }
        }
    }

    async fn open_route(&mut self) -> Result<Connection, Outcome> {
        let generation = change::generation();
        let route = self.route()?;
        self.permit = (route.settings.access).before_handshake(self.client.address.ip())?;
        let group = route.split.choose(self.client.address.ip());
        let mode = route.mode_config.mode().name();
        debug!(client = %self.client.address, mode, group = group.name, "chose a route");
        self.routed.group = Some(group.clone());

        let destination = Destination {
            route: &route,
            group,
        };
        let (client_trust, mut target) = match &route.mode_config {
            ModeConfig::Passthrough { .. } => self.passthrough(destination).await?,
            ModeConfig::Reencrypt { tls, alpn } => self.reencrypt(destination, tls, alpn).await?,
            ModeConfig::Offload { tls, alpn } => self.offload(destination, tls, alpn).await?,
            ModeConfig::Originate { alpn } => self.originate(destination, alpn).await?,
        };
        if self.client.listener.address.tcp().is_none() {
            self.client.stream.enable_unix_reset();
        }
        if target.target.address.tcp().is_none() {
            target.stream.enable_unix_reset();
        }
        let permit = std::mem::take(&mut self.permit);
        Ok(Connection::new(
            route,
            permit,
            client_trust,
            target,
            generation,
        ))
    }

    async fn read_hello(&mut self) -> Result<Option<ClientHello>, Refusal> {
        let listener = &self.log.listener;
        self.admission.read_proxy_header(self.client).await?;
        if !listener.may_admit(self.client.address.ip()) {
            return Err(Denial::Address.into());
        }
        if !listener.needs_hello() {
            return Ok(None);
        }
        match self.admission.read_hello(self.client).await {
            Err(Refusal::Timeout) if !self.client.stream.peeked().is_empty() => {
                Err(Refusal::Timeout)
            }
            // A client that sends nothing may be waiting for its server to speak first.
            Err(Refusal::NotTls | Refusal::UntrustedProxyHeader | Refusal::Timeout)
                if listener.relays_any_tcp() =>
            {
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    /// Routes by the configuration as it is now, since the hello may have been long in coming.
    fn route(&mut self) -> Result<Arc<Route>, Outcome> {
        self.routed.server_name = self
            .hello
            .as_ref()
            .and_then(|it| it.server_name.as_deref())
            .map(Box::from);
        let listener = self.routing.listener(&self.client.listener);
        let route = match listener
            .as_ref()
            .and_then(|it| it.route(self.routed.server_name.as_deref()))
        {
            Some(Ok(route)) if self.hello.is_some() || route.mode_config.relays_any_tcp() => route,
            Some(Err(route)) => return Err(Outcome::RouteUnavailable(route.fault.clone())),
            _ => return Err(Outcome::NoRoute),
        };
        self.routed.route = Some(route.clone());
        Ok(route.clone())
    }

    async fn passthrough(
        &mut self,
        destination: Destination<'_>,
    ) -> Result<(TrustWatch, TargetConnection), Outcome> {
        let mode = match self.client.stream.peeked() {
            [] => DialMode::Plain,
            _ => DialMode::PlainClientFirst,
        };
        self.admission.finish()?;
        Ok((
            TrustWatch::default(),
            self.connect(destination, mode).await?,
        ))
    }

    /// The target sees the client's ALPN offer, and the client gets the target's choice. So the
    /// target's handshake comes first, unless a PROXY header must tell it of the client's, or a
    /// client that is then refused would have used up what a rule is meant to protect.
    async fn reencrypt(
        &mut self,
        destination: Destination<'_>,
        tls: &ServerTls,
        allowed: &[Vec<u8>],
    ) -> Result<(TrustWatch, TargetConnection), Outcome> {
        self.admission.wait_for_limiter(self.client).await?;
        let mut offer = self
            .hello
            .as_ref()
            .map(|it| it.alpn.clone())
            .unwrap_or_default();
        if !allowed.is_empty() && !offer.is_empty() {
            offer.retain(|protocol| allowed.contains(protocol));
            if offer.is_empty() {
                return Err(GroupError::AlpnRefused.into());
            }
        }
        let config = destination.group.config.load_full();
        let handshakes_with_client_first = config.args.send_proxy_protocol
            || destination.route.settings.access.decides_after_handshake()
            || (tls.clients().is_some() && config.args.target_max_connections > 0);
        let (chosen, target_connection) = if handshakes_with_client_first {
            let began = Instant::now();
            let chosen =
                destination
                    .group
                    .alpn_choice(self.client.address, &offer, self.warm_pools);
            let chosen = self.admission.before_handshake(self.client, chosen).await;
            self.record_connect_time(began);
            (chosen??, None)
        } else {
            let target_connection = self
                .connect(destination, DialMode::TlsOffering(&offer))
                .await?;
            (
                target_connection.stream.alpn().map(<[u8]>::to_vec),
                Some(target_connection),
            )
        };
        let chosen = Vec::from_iter(chosen);
        let trust = self.handshake(destination, tls, chosen.clone()).await?;
        if let Some(mut target_connection) = target_connection
            && !has_closed(&mut target_connection.stream)
        {
            self.warm_pools
                .refill(&target_connection.target, &offer, &config);
            return Ok((trust, target_connection));
        }
        // If the first connection has closed, it carried none of the client's bytes.
        let target_connection = self
            .connect(destination, DialMode::TlsRequiring(&chosen))
            .await?;
        if handshakes_with_client_first && !config.args.send_proxy_protocol {
            (self.warm_pools).refill(&target_connection.target, &chosen, &config);
        }
        Ok((trust, target_connection))
    }

    async fn offload(
        &mut self,
        destination: Destination<'_>,
        tls: &ServerTls,
        alpn: &[Vec<u8>],
    ) -> Result<(TrustWatch, TargetConnection), Outcome> {
        self.admission.wait_for_limiter(self.client).await?;
        // A finished handshake would pass a TLS health check, and keep a proxy from its next target.
        if destination.group.is_down() {
            let began = Instant::now();
            let client = self.client.address;
            let must_be_local = destination.must_be_local();
            let probe = destination
                .group
                .probe(client, must_be_local, self.warm_pools);
            let probed = self.admission.before_handshake(self.client, probe).await;
            self.record_connect_time(began);
            probed??;
        }
        let trust = self.handshake(destination, tls, alpn.to_vec()).await?;
        let target = self.connect(destination, DialMode::Plain).await?;
        // The group outlives a reload, and its targets may no longer be meant for plaintext.
        if !destination
            .group
            .config
            .load()
            .modes
            .contains(&Mode::Offload)
        {
            let why = "a reload ended offload during the client's handshake";
            return Err(GroupError::AllFailed(why.into()).into());
        }
        Ok((trust, target))
    }

    async fn originate(
        &mut self,
        destination: Destination<'_>,
        alpn: &[Vec<u8>],
    ) -> Result<(TrustWatch, TargetConnection), Outcome> {
        self.admission.finish()?;
        let connection = self
            .connect(destination, DialMode::TlsOffering(alpn))
            .await?;
        (self.warm_pools).refill(&connection.target, alpn, &destination.group.config.load());
        Ok((TrustWatch::default(), connection))
    }

    async fn handshake(
        &mut self,
        destination: Destination<'_>,
        tls: &ServerTls,
        alpn: Vec<Vec<u8>>,
    ) -> Result<TrustWatch, Refusal> {
        let hello = self.hello.as_ref().ok_or(Refusal::NotTls)?;
        let began = Instant::now();
        let handshake = (self.admission).handshake(
            self.client,
            tls,
            hello,
            alpn,
            &destination.route.handshakes,
        );
        let result = handshake.await;
        self.log.handshake.add(began.elapsed());
        let trust = result?;
        let Client {
            address, stream, ..
        } = &*self.client;
        let access = &destination.route.settings.access;
        access.after_handshake(address.ip(), stream.peer_chain(), &mut self.permit)?;
        Ok(trust)
    }

    /// Once the client's handshake has ended, a reload can change only how its group is dialled.
    async fn connect(
        &mut self,
        destination: Destination<'_>,
        mode: DialMode<'_>,
    ) -> Result<TargetConnection, Outcome> {
        loop {
            match self.try_connect(destination, mode).await {
                Err(Outcome::NoTarget(GroupError::Reconfigured))
                    if self.client.stream.is_tls() && !destination.group.is_removed() => {}
                result => return result,
            }
        }
    }

    async fn try_connect(
        &mut self,
        destination: Destination<'_>,
        mode: DialMode<'_>,
    ) -> Result<TargetConnection, Outcome> {
        let began = Instant::now();
        let proxy_header = match destination.group.config.load().args.send_proxy_protocol {
            true => self.proxy_header(),
            false => Vec::new(),
        };
        let options = DialOptions {
            proxy_header: &proxy_header,
            mode,
            must_be_local: destination.must_be_local(),
        };
        let client = &mut *self.client;
        let connect = destination
            .group
            .connect(client.address, options, self.warm_pools);
        let result = match mode {
            // This client may have written its data and closed at once, as syslog does.
            _ if self.hello.is_none() || client.stream.is_tls() => Ok(connect.await),
            DialMode::TlsOffering(_) => self.admission.before_handshake(client, connect).await,
            // Passthrough relays even a hello that a FIN follows.
            _ => tokio::select! {
                biased;
                () = client.stream.peer_reset() => Err(Refusal::Left),
                connected = connect => Ok(connected),
            },
        };
        self.record_connect_time(began);
        Ok(result??)
    }

    fn record_connect_time(&mut self, began: Instant) {
        self.log.connect.add(began.elapsed());
        self.admission.extend_deadline(began.elapsed());
    }

    fn proxy_header(&self) -> Vec<u8> {
        let Client {
            stream,
            address,
            proxy_header,
            ..
        } = &*self.client;
        let local = stream
            .socket()
            .local_addr()
            .unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let destination = proxy_header.as_ref().and_then(|header| header.destination);
        let destination = destination.unwrap_or((local.ip().to_canonical(), local.port()).into());
        proxy_protocol::for_client(
            *address,
            destination,
            self.routed.server_name.as_deref(),
            stream,
        )
    }

    /// Sends an alert to a client that is waiting for a ServerHello, and resets any other.
    fn refuse(&mut self, outcome: &Outcome) {
        let stream = &mut self.client.stream;
        let alert = match outcome {
            // The client has gone, or has been sent an alert that a reset could overtake.
            Outcome::Refused(Refusal::Handshake(_) | Refusal::Probe) => return,
            _ if self.hello.is_none() || stream.is_tls() => return stream.reset_on_close(),
            Outcome::Refused(Refusal::Denied(_)) => return stream.reset_on_close(),
            Outcome::NoRoute => Alert::UnrecognizedName,
            Outcome::NoTarget(GroupError::AlpnRefused) => Alert::NoApplicationProtocol,
            _ => Alert::InternalError,
        };
        stream.send(&alert.record());
    }
}

/// A target that has sent something and then closed still has that to deliver, and does not count.
fn has_closed(target: &mut Stream) -> bool {
    let end = target.poll_peek_until_end(&mut Context::from_waker(Waker::noop()), 0);
    end.is_ready() && target.peeked().is_empty()
}
