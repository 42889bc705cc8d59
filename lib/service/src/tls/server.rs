//! The listening side of TLS, for the proxy, the backend and the admin endpoint.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use certs::{Identity, KeyExchange, Policy, Purpose, Tickets, TrustFiles, TrustStore, Verifier};
use rustls::{NamedGroup, ServerConfig};

use super::key_pair::KeyPairFiles;
use super::watch::TrustWatch;
use crate::hops::{self, Tally};
use crate::{Loader, Stream};

#[derive(Clone, Debug)]
pub struct ServerTlsSettings {
    pub policy: Policy,
    pub key_pair: KeyPairFiles,
    /// With these, a client certificate is required.
    pub clients: Option<TrustFiles>,
}

/// What a listener presents, and whom it admits.
#[derive(Clone, Debug)]
pub struct ServerTls {
    full: Profile,
    /// rustls picks P-384 over X25519 and P-256 whenever a client lists it, and most do. That costs
    /// them a HelloRetryRequest and a slower key exchange, so they get this instead.
    without_p384: Option<Profile>,
    identity: Identity,
    clients: Option<Arc<TrustStore>>,
    tickets: Tickets,
    ticket_scope: String,
}

#[derive(Clone, Debug)]
struct Profile {
    policy: Policy,
    /// Asks for no client certificate.
    config: ServerConfig,
}

impl ServerTlsSettings {
    /// Sessions resume only on the listener called `listener`.
    pub fn load(&self, listener: &str, loader: &mut Loader) -> Result<ServerTls> {
        let identity = self.key_pair.load(loader.certs, Purpose::Server)?;
        let clients = (self.clients.clone())
            .map(|paths| loader.certs.trust(paths))
            .transpose()?;
        let tickets = loader.tickets.clone();
        let ticket_scope = format!("{}/{listener}", loader.role);
        let profile = |policy: Policy| {
            let mut config = policy.server(&identity, None)?;
            config.ticketer = tickets.scoped(&ticket_scope, None);
            anyhow::Ok(Profile { policy, config })
        };
        let without_p384 = self.policy.without(KeyExchange::P384).map(profile);
        Ok(ServerTls {
            full: profile(self.policy.clone())?,
            without_p384: without_p384.transpose()?,
            identity,
            clients,
            tickets,
            ticket_scope,
        })
    }
}

impl ServerTls {
    /// Finishes the handshake, agreeing on the first of `protocols` that the client offers. A client
    /// that offers only others is refused.
    pub async fn accept(
        &self,
        stream: &mut Stream,
        key_exchanges: &[NamedGroup],
        protocols: Vec<Vec<u8>>,
        tally: &Tally,
    ) -> io::Result<TrustWatch> {
        let profile = self.profile_for(key_exchanges);
        let Some(store) = &self.clients else {
            let mut config = profile.config.clone();
            config.alpn_protocols = protocols;
            stream.accept_tls(config.into()).await?;
            tally.record(stream);
            return Ok(TrustWatch::default());
        };
        // A verifier of the client's own lets its tickets expire with its chain.
        let verifier = Verifier::new(&store.current());
        let config = profile
            .policy
            .server(&self.identity, Some(verifier.clone()));
        let mut config = config.map_err(io::Error::other)?;
        config.ticketer = (self.tickets).scoped(&self.ticket_scope, Some(verifier.clone()));
        config.alpn_protocols = protocols;
        let accepted = stream.accept_tls(config.into()).await;
        accepted.map_err(|error| verifier.add_evidence(error))?;
        tally.record(stream);
        Ok(TrustWatch::new(store, verifier.trust()))
    }

    /// `offered` are the client's key exchanges, in its order.
    fn profile_for(&self, offered: &[NamedGroup]) -> &Profile {
        let ours = &self.full.config.crypto_provider().kx_groups;
        let is_shared = |group: &&NamedGroup| ours.iter().any(|own| own.name() == **group);
        let mut classical = offered.iter().filter(|group| !group.post_quantum_secure());
        match (classical.find(is_shared), &self.without_p384) {
            (Some(first), Some(profile)) if *first != NamedGroup::secp384r1 => profile,
            _ => &self.full,
        }
    }

    pub fn clients(&self) -> Option<&Arc<TrustStore>> {
        self.clients.as_ref()
    }

    pub fn report(&self) -> hops::Policy {
        let trust = self.clients.as_ref().map(|store| store.current());
        hops::Policy::new(&self.full.policy, Some(&self.identity), trust.as_ref())
    }
}
