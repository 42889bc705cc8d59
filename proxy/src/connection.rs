//! A connection whose two hops are open.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use certs::Purpose;
use service::access::ClientPermit;
use service::change::Generation;
use service::live::{Description, Killed, Registration};
use service::{Client, Phase, phase};
use tokio::time::{Instant, sleep};
use transport::{Action, TrustWatch};

use crate::group::TargetConnection;
use crate::listener::Route;
use crate::outcome::{Outcome, Side};
use crate::relay::Relay;
use crate::routing::{Routed, Routing};

/// Before a reset, how long a peer may go without acknowledging any of what was sent to it.
const FLUSH_STALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ACK_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After a clean end, the kernel is left to deliver this much by itself.
const MAX_LEFT_TO_KERNEL: usize = 4 << 10;

pub(crate) struct Connection {
    pub(crate) target_connection: TargetConnection,
    client_trust: TrustWatch,
    permit: ClientPermit,
    pub(crate) registration: Registration,
    relay: Relay,
}

/// Why [`Connection::relay`] returned.
pub(crate) enum RelayEvent {
    Ended(Outcome),
    /// There was a reload or a drain, or a target was removed or closed as unhealthy.
    Changed,
}

impl Connection {
    /// `generation` is from before the route was chosen.
    pub(crate) fn new(
        route: Arc<Route>,
        permit: ClientPermit,
        client_trust: TrustWatch,
        target_connection: TargetConnection,
        generation: Generation,
    ) -> Self {
        Self {
            registration: Registration::new(generation),
            target_connection,
            client_trust,
            permit,
            relay: Relay::new(route),
        }
    }

    /// From the client, and from the target.
    pub(crate) fn bytes(&self) -> [u64; 2] {
        self.relay.bytes()
    }

    /// Moves bytes until the connection ends, or a change may concern it.
    pub(crate) fn relay(
        &mut self,
        client: &mut Client,
        routed: &Routed,
    ) -> impl Future<Output = RelayEvent> {
        poll_fn(move |cx| {
            if let Err(outcome) = self.check_interrupted(cx, client, routed) {
                return Poll::Ready(RelayEvent::Ended(outcome));
            } else if self.registration.take_change() {
                return Poll::Ready(RelayEvent::Changed);
            }
            let target = &mut self.target_connection.stream;
            self.relay.poll(cx, client, target).map(RelayEvent::Ended)
        })
    }

    /// Answers `ctl`, and fails if that kills the connection.
    fn check_interrupted(
        &mut self,
        cx: &mut Context,
        client: &Client,
        routed: &Routed,
    ) -> Result<(), Outcome> {
        let describe = || Description {
            client: client.address,
            listener: client.listener.clone(),
            accepted: client.accepted,
            certificate: client.stream.peer_chain().first().cloned(),
            server_name: routed.server_name.as_deref().map(str::to_owned),
            target: Some(self.target_connection.target.address.to_string()),
            bytes: self.bytes(),
        };
        (self.registration.answer(cx, describe)).map_err(|Killed| Outcome::Killed)
    }

    /// Fails if the process is stopping, the target is out, the rules refuse the client, or a peer
    /// is revoked. A peer that is no longer trusted for another reason starts the drain timeout.
    pub(crate) async fn check_still_allowed(
        &mut self,
        routing: &Routing,
        client: &Client,
        routed: &Routed,
    ) -> Result<(), Outcome> {
        let target = &self.target_connection.target;
        if phase() == Phase::Stopping || target.is_past_drain_timeout() {
            return Err(Outcome::DrainTimeout);
        } else if target.epoch() != self.target_connection.epoch {
            return Err(Outcome::TargetUnhealthy);
        }
        let of_client = self.check_client(routing, client, routed).await?;
        let TargetConnection {
            stream,
            trust,
            target,
            ..
        } = &mut self.target_connection;
        let connector = target.connector().filter(|_| stream.is_tls());
        let required = connector.map(|it| it.tls.servers.clone());
        let of_target = trust.reverify(
            stream.peer_chain(),
            Purpose::Server,
            required,
            client.address,
        );
        match [of_client, of_target.await] {
            [_, Action::Reset] => return Err(Outcome::Revoked(Side::Target)),
            [Action::Keep, Action::Keep] => self.relay.cancel_drain(),
            _ => self
                .relay
                .start_drain(routed.open_group().config.load().drain_timeout),
        }
        Ok(())
    }

    /// Fails if the rules now refuse the client, or it is revoked.
    async fn check_client(
        &mut self,
        routing: &Routing,
        client: &Client,
        routed: &Routed,
    ) -> Result<Action, Outcome> {
        let route = routing.route(&client.listener, routed.server_name.as_deref());
        let chain = client.stream.peer_chain();
        let group = &routed.open_group().name;
        match &route {
            Some(same) if Arc::ptr_eq(same, &self.relay.route) => {}
            Some(new) => {
                (new.settings.access).recheck(client.address.ip(), chain, &mut self.permit)?
            }
            None => routing.check_any_route_admits(group, client)?,
        }
        let required = routing.client_trust(route.as_ref(), group);
        let action = (self.client_trust).reverify(chain, Purpose::Client, required, client.address);
        match action.await {
            Action::Reset => Err(Outcome::Revoked(Side::Client)),
            action => Ok(action),
        }
    }

    /// If the proxy ended the connection, resets both sides. If a peer did, lets each side that is
    /// still there take what was read for it, and passes the end on. Returns the final outcome.
    pub(crate) async fn close(
        &mut self,
        routing: &Routing,
        client: &mut Client,
        routed: &Routed,
        outcome: Outcome,
    ) -> Outcome {
        let is_tls_to_tls = client.stream.is_tls() && self.target_connection.stream.is_tls();
        let sides: &[Side] = match outcome {
            Outcome::Closed => &[],
            // The relay has passed it on as a truncation.
            Outcome::Truncated(_) if is_tls_to_tls => &[],
            Outcome::Truncated(side) | Outcome::Reset(side, _) => &[side.other()],
            Outcome::RecordLimit(..) => &[Side::Client, Side::Target],
            _ => return self.reset(client, outcome),
        };
        if !sides.is_empty() {
            let flushed =
                self.wait_until_acked(routing, client, routed, sides, 0, FLUSH_STALL_TIMEOUT);
            let _ = flushed.await;
            return self.reset(client, outcome);
        }
        // The queue of a closed socket would stay in the kernel, outside every limit.
        let [to_target, to_client] = self.bytes().map(|sent| sent > MAX_LEFT_TO_KERNEL as u64);
        let sides = [
            to_client.then_some(Side::Client),
            to_target.then_some(Side::Target),
        ];
        let sides = Vec::from_iter(sides.into_iter().flatten());
        let timeout = self.relay.route.settings.idle_timeout;
        match self
            .wait_until_acked(routing, client, routed, &sides, MAX_LEFT_TO_KERNEL, timeout)
            .await
        {
            Ok(()) => outcome,
            Err(interruption) => self.reset(client, interruption),
        }
    }

    fn reset(&self, client: &Client, outcome: Outcome) -> Outcome {
        client.stream.reset_on_close();
        self.target_connection.stream.reset_on_close();
        outcome
    }

    /// Waits until `sides` have at most `max_unacked` bytes to acknowledge. No event says when.
    async fn wait_until_acked(
        &mut self,
        routing: &Routing,
        client: &mut Client,
        routed: &Routed,
        sides: &[Side],
        max_unacked: usize,
        stall_timeout: Duration,
    ) -> Result<(), Outcome> {
        let mut least_unacked = usize::MAX;
        let mut last_progress = Instant::now();
        let mut pause = Duration::from_millis(1);
        while last_progress.elapsed() < stall_timeout {
            let mut unacked = 0;
            for side in sides {
                let stream = match side {
                    Side::Client => &mut client.stream,
                    Side::Target => &mut self.target_connection.stream,
                };
                let _ = poll_fn(|cx| Poll::Ready(stream.poll_flush(cx))).await;
                let own = Some(stream.unacked()).filter(|it| *it > 0 && stream.is_connected());
                unacked += own.unwrap_or(0);
            }
            if unacked <= max_unacked || phase() == Phase::Stopping {
                return Ok(());
            } else if unacked < least_unacked {
                least_unacked = unacked;
                last_progress = Instant::now();
            } else {
                pause = (pause * 2).min(MAX_ACK_POLL_INTERVAL);
            }
            if self.registration.take_change() {
                self.check_client(routing, client, routed).await?;
            }
            let mut timer = pin!(sleep(pause));
            poll_fn(|cx| {
                self.check_interrupted(cx, client, routed)?;
                (self.relay.queues).measure(cx, &client.stream, &self.target_connection.stream)?;
                timer.as_mut().poll(cx).map(Ok::<_, Outcome>)
            })
            .await?;
        }
        Err(Outcome::IdleTimeout)
    }
}
