//! A client that an [`Acceptor`] has admitted, through reloads, `ctl` and the shutdown.

use std::cell::Cell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use certs::Purpose;
use tokio::sync::SetOnce;
use tokio::time::{Sleep, sleep};
use transport::{Action, CertificateDer, TrustWatch};

use crate::acceptor::Acceptor;
use crate::access::{ClientPermit, Denial};
use crate::admission::Refusal;
use crate::change;
use crate::client::{Client, ListenerSpec};
use crate::live::{Description, Killed, Registration};
use crate::phase::{Phase, phase};
use crate::telemetry::hops::HandshakeCounter;

pub struct Session {
    address: SocketAddr,
    listener: Arc<ListenerSpec>,
    accepted: Instant,
    chain: Box<[CertificateDer<'static>]>,
    admitted_by: Weak<Acceptor>,
    trust: TrustWatch,
    permit: ClientPermit,
    registration: Registration,
    /// Set while the client is no longer trusted.
    drain_timer: Option<Pin<Box<Sleep>>>,
}

/// What a session shares with the code that serves it.
#[derive(Default)]
pub struct SessionState {
    /// It is set when the process drains, or the client is no longer trusted.
    pub drain: SetOnce<()>,
    pub bytes_from_client: Cell<u64>,
    pub bytes_to_client: Cell<u64>,
}

/// Why a session must be reset.
pub enum Reset {
    DrainTimeout,
    Revoked,
    Denied(Denial),
    Killed,
}

impl Session {
    pub async fn admit(
        acceptor: Arc<Acceptor>,
        client: &mut Client,
        counter: &HandshakeCounter,
    ) -> Result<Self, Refusal> {
        let (trust, permit) = acceptor.admit(client, counter).await?;
        Ok(Self {
            address: client.address,
            listener: client.listener.clone(),
            accepted: client.accepted,
            chain: client.stream.peer_chain().into(),
            admitted_by: Arc::downgrade(&acceptor),
            trust,
            permit,
            registration: Registration::new(change::generation()),
            drain_timer: None,
        })
    }

    /// Returns when the connection must be reset. `current` gives the acceptor and the drain
    /// timeout that are in force.
    pub async fn watch(
        &mut self,
        state: &SessionState,
        current: impl Fn() -> (Option<Arc<Acceptor>>, Duration),
    ) -> Reset {
        loop {
            if let Err(reset) = Box::pin(self.check(current())).await {
                return reset;
            }
            if self.drain_timer.is_some() || phase() >= Phase::Draining {
                let _ = state.drain.set(());
            }
            if let Err(reset) = poll_fn(|cx| self.poll_change(cx, state)).await {
                return reset;
            }
        }
    }

    async fn check(
        &mut self,
        (acceptor, drain_timeout): (Option<Arc<Acceptor>>, Duration),
    ) -> Result<(), Reset> {
        if phase() == Phase::Stopping {
            return Err(Reset::DrainTimeout);
        }
        let is_new = |acceptor: &&Arc<Acceptor>| Arc::as_ptr(acceptor) != self.admitted_by.as_ptr();
        if let Some(acceptor) = acceptor.as_ref().filter(is_new) {
            let rechecked =
                (acceptor.access).recheck(self.address.ip(), &self.chain, &mut self.permit);
            rechecked.map_err(Reset::Denied)?;
        }
        let required = acceptor.and_then(|it| it.tls.as_ref()?.clients().cloned());
        match (self
            .trust
            .reverify(&self.chain, Purpose::Client, required, self.address))
        .await
        {
            Action::Keep => self.drain_timer = None,
            Action::Drain => {
                _ = (self.drain_timer).get_or_insert_with(|| Box::pin(sleep(drain_timeout)))
            }
            Action::Reset => return Err(Reset::Revoked),
        }
        Ok(())
    }

    fn poll_change(&mut self, cx: &mut Context, state: &SessionState) -> Poll<Result<(), Reset>> {
        let describe = || Description {
            client: self.address,
            listener: self.listener.clone(),
            accepted: self.accepted,
            certificate: self.chain.first().cloned(),
            server_name: None,
            target: None,
            bytes: [state.bytes_from_client.get(), state.bytes_to_client.get()],
        };
        (self.registration.answer(cx, describe)).map_err(|Killed| Reset::Killed)?;
        match &mut self.drain_timer {
            _ if self.registration.take_change() => Poll::Ready(Ok(())),
            Some(timer) => timer.as_mut().poll(cx).map(|()| Err(Reset::DrainTimeout)),
            None => Poll::Pending,
        }
    }
}
