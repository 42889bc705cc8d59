//! The dialling side of TLS, for the proxy's targets and for Redis.

use std::sync::Arc;

use anyhow::Result;
use certs::{CertLoader, Identity, Policy, Purpose, TrustFiles, TrustStore, Verifier};
use rustls::ClientConfig;
use rustls::client::Resumption;

use super::key_pair::KeyPairFiles;
use crate::hops;

#[derive(Clone, Debug)]
pub struct ClientTlsSettings {
    pub policy: Policy,
    pub servers: TrustFiles,
    pub key_pair: Option<KeyPairFiles>,
}

/// Whom a client trusts, and what it presents.
#[derive(Clone, Debug)]
pub struct ClientTls {
    config: ClientConfig,
    policy: Policy,
    identity: Option<Identity>,
    pub servers: Arc<TrustStore>,
}

impl ClientTlsSettings {
    pub fn load(&self, certs: &mut CertLoader) -> Result<ClientTls> {
        let servers = certs.trust(self.servers.clone())?;
        let identity = (self.key_pair.as_ref())
            .map(|pair| pair.load(certs, Purpose::Client))
            .transpose()?;
        let verifier = Verifier::new(&certs::Trust::empty());
        let mut config = self.policy.client(verifier, identity.as_ref())?;
        config.resumption = Resumption::disabled();
        Ok(ClientTls {
            config,
            policy: self.policy.clone(),
            identity,
            servers,
        })
    }
}

impl ClientTls {
    /// A configuration that verifies by the current trust and resumes no session, and its verifier.
    pub fn config(&self) -> (ClientConfig, Arc<Verifier>) {
        let verifier = Verifier::new(&self.servers.current());
        let mut config = self.config.clone();
        config
            .dangerous()
            .set_certificate_verifier(verifier.clone());
        (config, verifier)
    }

    pub fn report(&self) -> hops::Policy {
        let trust = self.servers.current();
        hops::Policy::new(&self.policy, self.identity.as_ref(), Some(&trust))
    }
}

impl PartialEq for ClientTls {
    fn eq(&self, other: &Self) -> bool {
        self.policy == other.policy
            && self.identity == other.identity
            && Arc::ptr_eq(&self.servers, &other.servers)
    }
}
