//! A connection's life: open both hops, relay, close, and record how it went.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;

use certs::Purpose;
use service::{Client, Phase, Stream, TrustWatch, Verdict, change, phase};
use tokio::time::{Instant, Sleep};

use crate::group::Connected;
use crate::opening::Opening;
use crate::record::{Outcome, Record, Side};
use crate::relay::{Relay, deliver};
use crate::server::Worker;

/// What a connection has once both hops are ready.
pub(crate) struct Open {
    pub(crate) target: Connected,
    pub(crate) client: TrustWatch,
    /// For the client, and for the target.
    pub(crate) is_untrusted: [bool; 2],
    pub(crate) relay: Relay,
}

/// Every idle connection holds this future, so its rare steps are boxed. A word more would move
/// its task from the allocator's blocks of 768 bytes to those of 896.
#[expect(
    clippy::manual_async_fn,
    reason = "an async fn would keep a second copy of the client"
)]
pub(crate) fn serve(worker: Rc<Worker>, mut client: Client) -> impl Future<Output = ()> {
    async move {
        let mut seen = change::count();
        let Some(listener) = worker.listener(&client.listener) else {
            return;
        };
        let mut record = Record::new(listener);
        let mut open = match Box::pin(Opening::new(&worker, &mut client, &mut record).run()).await {
            Ok(open) => open,
            Err(outcome) => return record.finish(&client, None, &outcome),
        };
        let outcome = loop {
            let timer = pin!(open.relay.timer());
            let relay = open.relay(&mut client.stream, timer);
            if let Some(outcome) = change::unless_after(seen, relay).await {
                break outcome;
            }
            seen = change::count();
            if let Some(outcome) = Box::pin(open.review(&worker, &client, &record)).await {
                break outcome;
            }
        };
        if !matches!(outcome, Outcome::Closed) {
            Box::pin(open.abort(&mut client, &outcome)).await;
        }
        record.finish(&client, Some(&open), &outcome);
    }
}

impl Open {
    fn relay(
        &mut self,
        client: &mut Stream,
        mut timer: Pin<&mut Sleep>,
    ) -> impl Future<Output = Outcome> {
        poll_fn(move |cx| {
            let ends = [&mut *client, &mut self.target.link.stream];
            self.relay.poll(cx, ends, timer.as_mut())
        })
    }

    /// Whether the process, the target and both peers' certificates still allow this connection.
    async fn review(
        &mut self,
        worker: &Worker,
        client: &Client,
        record: &Record,
    ) -> Option<Outcome> {
        let Connected { link, target, .. } = &mut self.target;
        if phase() == Phase::Stopping || target.is_drained() {
            return Some(Outcome::Drained);
        }
        let route = record.route.as_ref()?;
        let required = worker.client_trust(&client.listener, record.server_name.as_deref(), route);
        let of_client = (self
            .client
            .review(client.stream.peer_chain(), Purpose::Client, required))
        .await;
        let connector = link.stream.tls().and(target.connector());
        let required = connector.map(|it| it.settings.client.servers.clone());
        let of_target = (link
            .trust
            .review(link.stream.peer_chain(), Purpose::Server, required))
        .await;

        for (side, verdict) in [(Side::Client, of_client), (Side::Target, of_target)] {
            match verdict {
                None => {}
                Some(Verdict::Revoked) => return Some(Outcome::Revoked(side)),
                Some(Verdict::Trusted) => self.is_untrusted[side as usize] = false,
                Some(Verdict::Untrusted(_)) if self.is_untrusted[side as usize] => {}
                Some(Verdict::Untrusted(error)) => {
                    self.is_untrusted[side as usize] = true;
                    let peer = ["client", "target"][side as usize];
                    tracing::warn!(client = %client.address, target = %target.address, error, "draining a {peer} that is no longer trusted");
                }
            }
        }
        let drain_timeout = route.group.config.load().drain_timeout;
        let deadline = self
            .relay
            .drain_deadline
            .unwrap_or(Instant::now() + drain_timeout);
        self.relay.drain_deadline = self.is_untrusted.contains(&true).then_some(deadline);
        None
    }

    /// Resets both sides, after the surviving one has what was read for it.
    async fn abort(&mut self, client: &mut Client, outcome: &Outcome) {
        let (client, target) = (&mut client.stream, &mut self.target.link.stream);
        match outcome {
            // It has crossed as a truncation already.
            Outcome::Truncated(_) if client.tls().is_some() && target.tls().is_some() => return,
            Outcome::Truncated(Side::Client) | Outcome::Reset(Side::Client, _) => {
                deliver(target).await
            }
            Outcome::Truncated(Side::Target) | Outcome::Reset(Side::Target, _) => {
                deliver(client).await
            }
            _ => {}
        }
        client.reset_on_close();
        target.reset_on_close();
    }
}
