//! The changes that can be asked of a folder.

use std::time::Duration;

use super::request::{Host, KeySource, KeyType, Request};
use super::role::{Ca, Role};

#[derive(Clone, Debug)]
pub enum Command {
    /// Makes the CAs, and a certificate for each server and each hop's client.
    Init(Init),
    /// Issues one more certificate.
    Issue(Request),
    /// Replaces certificates. Keys are new too, except those that came in a CSR.
    Renew(Renewal),
    /// Adds certificates to their CAs' revocation lists.
    Revoke(Revocation),
    Rotate(Step),
}

#[derive(Clone, Debug, Default)]
pub struct Init {
    /// Every certificate is valid for these, and for loopback.
    pub shared_hosts: Vec<Host>,
    pub proxy_hosts: Vec<Host>,
    pub backend_hosts: Vec<Host>,
    pub redis_hosts: Vec<Host>,
    pub lifetime: Option<Duration>,
    pub key_type: KeyType,
}

/// Which certificates to renew, and how.
#[derive(Clone, Debug, Default)]
pub struct Renewal {
    /// None means every certificate that is not revoked.
    pub names: Vec<String>,
    /// Leaves alone those with more time left than this, if their files are sound.
    pub within: Option<Duration>,
    /// Replaces the lifetime that each was issued with.
    pub lifetime: Option<Duration>,
}

/// Which certificates to revoke.
#[derive(Clone, Debug)]
pub enum Revocation {
    /// Every certificate issued under a name.
    Name(String),
    /// Every certificate issued under a name, but the latest.
    Superseded(String),
    /// One certificate, by its serial number in hex.
    Serial(String),
}

/// The steps of a CA rotation. The files of each must be in use everywhere before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Step {
    /// Make new CAs, and trust them beside the old ones
    Begin,
    /// Reissue every certificate from the new CAs
    Switch,
    /// Stop trusting the old CAs, and delete their keys
    Finish,
}

impl Command {
    /// The words that tell it from other commands, such as `issue shop`.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Init(_) => "init".to_owned(),
            Self::Issue(request) => format!("issue {}", request.name),
            Self::Renew(_) => "renew".to_owned(),
            Self::Revoke(_) => "revoke".to_owned(),
            Self::Rotate(step) => format!("rotate {}", step.as_str()),
        }
    }
}

impl Init {
    pub fn requests(&self) -> [Request; 6] {
        [
            ("proxy", Role::Server, &self.proxy_hosts[..]),
            ("backend", Role::Server, &self.backend_hosts),
            ("redis", Role::Redis, &self.redis_hosts),
            ("client", Role::Client, &[]),
            ("proxy-client", Role::ProxyClient, &[]),
            ("redis-client", Role::RedisClient, &[]),
        ]
        .map(|(name, role, own_hosts)| {
            let given = self.shared_hosts.iter().chain(own_hosts).cloned();
            // A client with the servers' names would be known by those, and not by its own.
            let hosts = Host::loopback()
                .chain(given)
                .filter(|_| role.ca() == Ca::Server);
            let mut request = Request::new(name, role, hosts.collect());
            request.lifetime = self.lifetime.unwrap_or(request.lifetime);
            request.key = KeySource::Generate(self.key_type);
            request
        })
    }
}

impl Step {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Begin => "begin",
            Self::Switch => "switch",
            Self::Finish => "finish",
        }
    }
}
