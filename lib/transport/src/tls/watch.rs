//! Verifies the peer of an open connection again, after each change of trust.

use std::net::SocketAddr;
use std::sync::Arc;

use certs::{Purpose, Reason, Trust, TrustStore};
use rustls::pki_types::CertificateDer;

use crate::limiter;

/// The trust that a peer was last verified with. It is empty for a peer that needed no certificate.
#[derive(Debug, Default)]
pub struct TrustWatch(Option<Box<Watched>>);

#[derive(Debug)]
struct Watched {
    store: Arc<TrustStore>,
    trust: Trust,
    verified_name: Option<Arc<str>>,
    action: Action,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Trusted,
    /// A new connection would be refused, for this reason. The open one is drained.
    Untrusted(String),
    /// The open connection is reset at once.
    Revoked,
}

/// What becomes of an open connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Keep,
    /// It has the drain timeout, from when this was first said.
    Drain,
    Reset,
}

impl TrustWatch {
    pub(super) fn new(
        store: &Arc<TrustStore>,
        trust: &Trust,
        verified_name: Option<Arc<str>>,
    ) -> Self {
        Self(Some(Box::new(Watched {
            store: store.clone(),
            trust: trust.clone(),
            verified_name,
            action: Action::Keep,
        })))
    }

    /// The name that the handshake found in a server's certificate.
    pub fn verified_name(&self) -> Option<&str> {
        self.0.as_ref()?.verified_name.as_deref()
    }

    pub fn is_outdated(&self) -> bool {
        (self.0.as_ref()).is_some_and(|watched| !watched.store.is_current(&watched.trust))
    }

    /// The leaf's own expiry and a lapsed CRL are no evidence against a peer that was admitted.
    pub fn verify(&mut self, chain: &[CertificateDer], purpose: Purpose) -> Verdict {
        let Some(watched) = &mut self.0 else {
            return Verdict::Trusted;
        };
        watched.trust = watched.store.current();
        if chain.is_empty() {
            return Verdict::Untrusted(
                "it presented no certificate, and one is now required".into(),
            );
        }
        let Err(rejection) = watched.trust.verify_path(chain, purpose) else {
            return Verdict::Trusted;
        };
        match rejection.reason {
            Reason::Revoked { .. } => Verdict::Revoked,
            _ if watched.trust.lists_as_revoked(chain) => Verdict::Revoked,
            Reason::CrlLapsed { .. } => Verdict::Trusted,
            _ => Verdict::Untrusted(rejection.describe(watched.store.ca_flag(), None)),
        }
    }

    /// Verifies a peer of `client`'s connection again, if the trust has changed. `required` is the
    /// store that a new connection would meet. Without one, the store that admitted the peer
    /// still decides.
    ///
    /// Many connections call this at once, so it waits for the handshake limiter.
    pub async fn reverify(
        &mut self,
        chain: &[CertificateDer<'_>],
        purpose: Purpose,
        required: Option<Arc<TrustStore>>,
        client: SocketAddr,
    ) -> Action {
        match (&mut self.0, required) {
            (Some(watched), Some(store)) => watched.store = store,
            (None, Some(store)) => *self = Self::new(&store, &Trust::empty(), None),
            (_, None) => {}
        }
        let before = self.0.as_ref().map_or(Action::Keep, |it| it.action);
        if !self.is_outdated() {
            return before;
        }
        let _permit = limiter::acquire().await;
        let action = match self.verify(chain, purpose) {
            Verdict::Trusted => Action::Keep,
            Verdict::Revoked => Action::Reset,
            Verdict::Untrusted(_) if before == Action::Drain => before,
            Verdict::Untrusted(error) => {
                let peer = match purpose {
                    Purpose::Client => "client",
                    Purpose::Server => "target",
                };
                tracing::warn!(%client, error, "draining a {peer} that is no longer trusted");
                Action::Drain
            }
        };
        self.0.iter_mut().for_each(|it| it.action = action);
        action
    }
}
