//! A connection whose two hops are open.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use certs::Purpose;
use service::access::ClientPermit;
use service::{Client, Phase, phase};
use tokio::time::{Instant, sleep};
use transport::{Action, Stream, TrustWatch};

use crate::group::{Group, TargetConnection};
use crate::listener::Route;
use crate::outcome::{Outcome, Side};
use crate::relay::Relay;
use crate::routing::Routing;

/// Before a reset, how long a peer may go without acknowledging any of what was sent to it.
const FLUSH_STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Connection {
    pub(crate) target_connection: TargetConnection,
    client_trust: TrustWatch,
    permit: ClientPermit,
    group: Arc<Group>,
    relay: Relay,
}

impl Connection {
    pub(crate) fn new(
        route: Arc<Route>,
        group: Arc<Group>,
        permit: ClientPermit,
        client_trust: TrustWatch,
        target_connection: TargetConnection,
    ) -> Self {
        Self {
            target_connection,
            client_trust,
            permit,
            group,
            relay: Relay::new(route),
        }
    }

    /// From the client, and from the target.
    pub(crate) fn bytes(&self) -> [u64; 2] {
        self.relay.bytes()
    }

    /// Moves bytes until the connection ends. It can be cancelled and called again.
    pub(crate) fn relay(&mut self, client: &mut Client) -> impl Future<Output = Outcome> {
        poll_fn(move |cx| {
            self.relay
                .poll(cx, client, &mut self.target_connection.stream)
        })
    }

    /// Fails if the process is stopping, the target is out, the rules refuse the client, or a peer
    /// is revoked. A peer that is no longer trusted for another reason starts the drain timeout.
    pub(crate) async fn check_still_allowed(
        &mut self,
        routing: &Routing,
        client: &Client,
        server_name: Option<&str>,
    ) -> Result<(), Outcome> {
        let TargetConnection {
            stream,
            trust,
            target,
            epoch,
            ..
        } = &mut self.target_connection;
        if phase() == Phase::Stopping || target.is_past_drain_timeout() {
            return Err(Outcome::DrainTimeout);
        } else if target.epoch() != *epoch {
            return Err(Outcome::TargetUnhealthy);
        }
        let route = routing.route(&client.listener, server_name);
        let chain = client.stream.peer_chain();
        if let Some(route) = route
            .as_ref()
            .filter(|it| !Arc::ptr_eq(it, &self.relay.route))
        {
            (route.settings.access).recheck(client.address.ip(), chain, &mut self.permit)?;
        }

        let required = routing.client_trust(route.as_ref(), &self.group.name);
        let of_client =
            (self.client_trust).reverify(chain, Purpose::Client, required, client.address);
        let connector = target.connector().filter(|_| stream.is_tls());
        let required = connector.map(|it| it.tls.servers.clone());
        let of_target = trust.reverify(
            stream.peer_chain(),
            Purpose::Server,
            required,
            client.address,
        );
        match [of_client.await, of_target.await] {
            [Action::Reset, _] => return Err(Outcome::Revoked(Side::Client)),
            [_, Action::Reset] => return Err(Outcome::Revoked(Side::Target)),
            [Action::Keep, Action::Keep] => self.relay.cancel_drain(),
            _ => self
                .relay
                .start_drain(self.group.config.load().drain_timeout),
        }
        Ok(())
    }

    /// After anything but a clean end, resets both sides. First, a side that is still there gets
    /// what was read for it.
    pub(crate) async fn close(&mut self, client: &mut Client, outcome: &Outcome) {
        let client = &mut client.stream;
        let target = &mut self.target_connection.stream;
        match outcome {
            Outcome::Closed => return,
            // The relay has passed it on as a truncation.
            Outcome::Truncated(_) if client.is_tls() && target.is_tls() => return,
            Outcome::Truncated(Side::Client) | Outcome::Reset(Side::Client, _) => {
                wait_until_acked(target).await
            }
            Outcome::Truncated(Side::Target) | Outcome::Reset(Side::Target, _) => {
                wait_until_acked(client).await
            }
            Outcome::RecordLimit(..) => {
                _ = tokio::join!(wait_until_acked(client), wait_until_acked(target))
            }
            _ => {}
        }
        client.reset_on_close();
        target.reset_on_close();
    }
}

/// A reset discards what the peer has not acknowledged, and no event says when it has.
async fn wait_until_acked(stream: &mut Stream) {
    let mut least_unacked = usize::MAX;
    let mut last_progress = Instant::now();
    let mut pause = Duration::from_millis(1);
    while last_progress.elapsed() < FLUSH_STALL_TIMEOUT {
        let _ = poll_fn(|cx| Poll::Ready(stream.poll_flush(cx))).await;
        match stream.unacked() {
            0 => return,
            unacked if unacked < least_unacked => {
                least_unacked = unacked;
                last_progress = Instant::now();
            }
            _ => pause = (pause * 2).min(Duration::from_millis(100)),
        }
        sleep(pause).await;
    }
}
