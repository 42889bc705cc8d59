//! The listening side of TLS, for the proxy, the backend and the admin endpoint.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use certs::{
    CertLoader, Identities, Identity, KeyExchange, Policy, Purpose, Tickets, TrustFiles,
    TrustStore, Verifier,
};
use rustls::{NamedGroup, ServerConfig};

use super::key_pair::KeyPairFiles;
use super::watch::TrustWatch;
use crate::hello::ClientHello;
use crate::record_layer::RecordLayer;
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub struct ServerTlsSettings {
    pub policy: Policy,
    /// At least one.
    pub key_pairs: Vec<KeyPairFiles>,
    /// With these, a client certificate is required.
    pub clients: Option<TrustFiles>,
}

/// What a listener presents, and whom it admits.
#[derive(Clone, Debug)]
pub struct ServerTls {
    full: PolicyConfig,
    /// rustls picks P-384 over X25519 and P-256 whenever a client lists it, and most do. That costs
    /// them a HelloRetryRequest and a slower key exchange, so they get this instead.
    without_p384: Option<PolicyConfig>,
    identities: Arc<Identities>,
    clients: Option<Arc<TrustStore>>,
    tickets: Tickets,
    ticket_scope: String,
}

#[derive(Clone, Debug)]
struct PolicyConfig {
    policy: Policy,
    /// Asks for no client certificate.
    config: ServerConfig,
}

impl ServerTlsSettings {
    /// A ticket resumes a session only where it was issued with the same `ticket_scope`.
    pub fn load(
        &self,
        certs: &mut CertLoader,
        tickets: &Tickets,
        ticket_scope: String,
    ) -> Result<ServerTls> {
        // All are read before any can fail, so that a change to any is noticed.
        let pairs = self.key_pairs.iter();
        let loaded: Vec<_> = pairs.map(|it| it.load(certs, Purpose::Server)).collect();
        let identities = Arc::new(Identities::new(loaded.into_iter().collect::<Result<_>>()?)?);
        let clients = (self.clients.clone())
            .map(|paths| certs.trust(paths))
            .transpose()?;
        let configure = |policy: Policy| {
            let mut config = server_config(&policy, &identities, None)?;
            config.ticketer = tickets.scoped(&ticket_scope, None);
            anyhow::Ok(PolicyConfig { policy, config })
        };
        let without_p384 = self.policy.without(KeyExchange::P384).map(configure);
        Ok(ServerTls {
            full: configure(self.policy.clone())?,
            without_p384: without_p384.transpose()?,
            identities,
            clients,
            tickets: tickets.clone(),
            ticket_scope,
        })
    }
}

impl ServerTls {
    /// Runs the handshake, and agrees on the first of `alpn` that the client offers. A client that
    /// offers only other protocols is refused. So is one for whose unfinished messages, given
    /// their size, `reserve` fails.
    pub async fn accept(
        &self,
        stream: &mut Stream,
        hello: &ClientHello,
        alpn: Vec<Vec<u8>>,
        reserve: impl FnMut(usize) -> io::Result<()>,
    ) -> io::Result<TrustWatch> {
        let chosen = self.config_for(&hello.key_exchanges);
        let start = |mut config: ServerConfig| {
            config.alpn_protocols = alpn;
            RecordLayer::server(config.into())
        };
        let Some(store) = &self.clients else {
            stream
                .handshake(|| start(chosen.config.clone()), reserve)
                .await?;
            return Ok(TrustWatch::default());
        };
        // With a verifier for this client alone, its tickets can expire with its chain.
        let verifier = Verifier::new(&store.current());
        let start_verifying = || {
            let mut config = server_config(&chosen.policy, &self.identities, Some(&verifier))?;
            config.ticketer = (self.tickets).scoped(&self.ticket_scope, Some(verifier.clone()));
            start(config)
        };
        let handshake = stream.handshake(start_verifying, reserve).await;
        handshake.map_err(|error| verifier.add_evidence(error))?;
        Ok(TrustWatch::new(store, verifier.trust(), None))
    }

    /// `offered` are the client's key exchanges, in its order.
    fn config_for(&self, offered: &[u16]) -> &PolicyConfig {
        let ours = &self.full.config.crypto_provider().kx_groups;
        let is_shared = |group: &NamedGroup| ours.iter().any(|own| own.name() == *group);
        let mut classical = offered
            .iter()
            .map(|id| NamedGroup::from(*id))
            .filter(|group| !group.post_quantum_secure());
        match (classical.find(is_shared), &self.without_p384) {
            (Some(first), Some(chosen)) if first != NamedGroup::secp384r1 => chosen,
            _ => &self.full,
        }
    }

    pub fn clients(&self) -> Option<&Arc<TrustStore>> {
        self.clients.as_ref()
    }

    pub fn policy(&self) -> &Policy {
        &self.full.policy
    }

    /// At least one, with the preferred one first.
    pub fn identities(&self) -> &[Identity] {
        self.identities.all()
    }
}

fn server_config(
    policy: &Policy,
    identities: &Arc<Identities>,
    clients: Option<&Arc<Verifier>>,
) -> Result<ServerConfig, rustls::Error> {
    let mut config = policy.server(&identities.all()[0], clients.cloned())?;
    config.cert_resolver = identities.clone();
    Ok(config)
}
