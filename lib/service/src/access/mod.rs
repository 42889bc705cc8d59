//! Who may connect: rules by network and by identity, and limits for each client.

mod denial;
mod identities;
mod limits;
mod networks;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use certs::{PeerName, Summary};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use transport::CertificateDer;
use transport::net::Address;

use crate::client::ListenerSpec;
use crate::fairness::Source;
use crate::units;
pub use denial::Denial;
use identities::IdentitySet;
pub use limits::ClientPermit;
use limits::{Key, Limits};
pub use networks::NetworkSet;

/// The settings without which everyone is admitted, each with the TOML that admits everyone too.
pub(crate) const ALLOW_LISTS: [(&str, &str); 2] = [
    ("allow-cidr", r#"["0.0.0.0/0", "::/0"]"#),
    ("allow-identity", r#""**""#),
];

#[derive(clap::Args, Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[command(next_help_heading = "Access")]
pub struct AccessArgs {
    /// Admit only clients from this network, such as 10.0.0.0/16; repeatable [default: any address]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = networks::parse)]
    #[serde(with = "networks::as_text")]
    pub allow_cidr: Vec<IpNet>,

    /// Admit only clients whose verified certificate has this name; repeatable [default: any name]
    ///
    /// NAME is matched against the certificate's DNS and URI names, or against its common name if
    /// it has neither. A * matches within one DNS label or path segment, and ** alone lifts the rule.
    #[arg(long, value_name = "NAME", value_parser = identities::parse)]
    pub allow_identity: Vec<String>,

    /// Maximum open connections for each client. A client is a verified identity, or else an IP
    /// address [default: no limit]
    #[arg(long, value_name = "N", value_parser = units::limit)]
    pub max_connections_per_client: Option<u32>,

    /// Maximum new connections per second for each client [default: no limit]
    #[arg(long, value_name = "N", value_parser = units::limit)]
    pub max_rate_per_client: Option<u32>,
}

impl AccessArgs {
    /// Without the lists that admit everyone. Those lift an inherited rule, so they are valid
    /// where no rule could be enforced.
    pub fn effective(&self) -> Self {
        let mut args = self.clone();
        let networks = IpNet::aggregate(&args.allow_cidr);
        if networks.len() == 2 && networks.iter().all(|it| it.prefix_len() == 0) {
            args.allow_cidr.clear();
        }
        if args.allow_identity.iter().any(|it| it == identities::ANY) {
            args.allow_identity.clear();
        }
        args
    }
}

/// The rules of a listener or a route.
#[derive(Debug, Default)]
pub struct Access {
    args: AccessArgs,
    networks: Option<NetworkSet>,
    identities: Option<IdentitySet>,
    limits: Option<Limits>,
    verifies_clients: bool,
    admits_nobody: bool,
    /// Rules with the same scope count a client's connections together.
    scope: String,
}

impl Access {
    /// `verifies_clients` says whether the listener or route requires a client certificate.
    pub fn new(
        args: &AccessArgs,
        listener: &ListenerSpec,
        verifies_clients: bool,
        scope: &str,
    ) -> Result<Self> {
        let args = args.effective();
        ensure!(
            args.allow_identity.is_empty() || verifies_clients,
            "--allow-identity needs --client-ca, the CA that vouches for clients' names"
        );
        ensure!(
            args.allow_cidr.is_empty()
                || matches!(listener.address, Address::Tcp(_))
                || !listener.trusted_proxies.is_empty(),
            "the clients of a Unix socket have no address, so --allow-cidr cannot be enforced; \
             remove it, and use --socket-mode"
        );
        let trusts_anyone = listener
            .trusted_proxies
            .iter()
            .any(|it| it.prefix_len() == 0);
        if trusts_anyone && !args.allow_cidr.is_empty() {
            tracing::warn!(
                "any peer of {} can pass --allow-cidr by claiming an address in a PROXY header; \
                 narrow --accept-proxy-protocol to the balancers' networks",
                listener.address
            );
        }
        Ok(Self::from_args(args, verifies_clients, scope))
    }

    fn from_args(args: AccessArgs, verifies_clients: bool, scope: &str) -> Self {
        let limits = Limits {
            connections: args.max_connections_per_client.and_then(NonZeroU32::new),
            rate: args.max_rate_per_client.and_then(NonZeroU32::new),
        };
        Self {
            networks: (!args.allow_cidr.is_empty()).then(|| NetworkSet::new(&args.allow_cidr)),
            identities: (!args.allow_identity.is_empty())
                .then(|| IdentitySet::new(&args.allow_identity)),
            limits: Some(limits).filter(|it| it.connections.or(it.rate).is_some()),
            verifies_clients,
            admits_nobody: false,
            scope: scope.to_owned(),
            args,
        }
    }

    /// Rules that admit only those whom both these and `other` admit. `None` if that is nobody.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let within_networks = |network: &IpNet, set: &_| NetworkSet::new([network]).is_subset(set);
        let within_names =
            |name: &String, set: &_| IdentitySet::new(std::slice::from_ref(name)).is_subset(set);
        let both = [self, other];
        let networks = both.map(|it| (&it.args.allow_cidr[..], it.networks.as_ref()));
        let names = both.map(|it| (&it.args.allow_identity[..], it.identities.as_ref()));
        let lower =
            |limits: [Option<u32>; 2]| limits.into_iter().flatten().filter(|it| *it > 0).min();
        let args = AccessArgs {
            allow_cidr: allowed_by_both(networks, within_networks)?,
            allow_identity: allowed_by_both(names, within_names)?,
            max_connections_per_client: lower(both.map(|it| it.args.max_connections_per_client)),
            max_rate_per_client: lower(both.map(|it| it.args.max_rate_per_client)),
        };
        let verifies_clients = self.verifies_clients || other.verifies_clients;
        let admits_anyone = !self.admits_nobody && !other.admits_nobody;
        admits_anyone.then(|| Self::from_args(args, verifies_clients, &self.scope))
    }

    pub(crate) fn nobody() -> Self {
        Self {
            admits_nobody: true,
            ..Self::default()
        }
    }

    /// The rules in force.
    pub fn args(&self) -> &AccessArgs {
        &self.args
    }

    pub(crate) fn check_address(&self, address: IpAddr) -> Result<(), Denial> {
        match &self.networks {
            _ if self.admits_nobody => Err(Denial::Unavailable),
            Some(networks) if !networks.contains(address) => Err(Denial::Address),
            _ => Ok(()),
        }
    }

    /// Applies the rules that need no certificate, so that a client whom they refuse costs no handshake.
    pub fn before_handshake(&self, address: IpAddr) -> Result<ClientPermit, Denial> {
        self.check_address(address)?;
        match self.verifies_clients {
            true => Ok(ClientPermit::default()),
            false => self.count(address, &[]),
        }
    }

    /// Whether a client with a valid certificate may still be refused after its handshake.
    pub fn decides_after_handshake(&self) -> bool {
        self.verifies_clients && (self.identities.is_some() || self.limits.is_some())
    }

    /// Applies the others. A resumed session has its client's chain too, so they hold there as well.
    pub fn after_handshake(
        &self,
        address: IpAddr,
        chain: &[CertificateDer],
        permit: &mut ClientPermit,
    ) -> Result<(), Denial> {
        if self.verifies_clients {
            self.check_identity(chain)?;
            *permit = self.count(address, chain)?;
        }
        Ok(())
    }

    fn count(&self, address: IpAddr, chain: &[CertificateDer]) -> Result<ClientPermit, Denial> {
        match self.limits {
            Some(limits) => ClientPermit::acquire(self.key(address, chain), limits),
            None => Ok(ClientPermit::default()),
        }
    }

    /// Applies these rules to a connection that others may have admitted.
    pub fn recheck(
        &self,
        address: IpAddr,
        chain: &[CertificateDer],
        permit: &mut ClientPermit,
    ) -> Result<(), Denial> {
        self.check_rules(address, chain)?;
        match self.limits.and_then(|limits| limits.connections) {
            Some(limit) => permit.renew(self.key(address, chain), limit),
            None => Ok(()),
        }
    }

    /// Applies the rules by network and by identity, and counts nothing.
    pub fn check_rules(&self, address: IpAddr, chain: &[CertificateDer]) -> Result<(), Denial> {
        self.check_address(address)?;
        self.check_identity(chain)
    }

    /// A rule of `other` that refuses clients whom these rules admit.
    pub fn bypassed_rule(&self, other: &Self) -> Option<&'static str> {
        if exceeds(&self.networks, &other.networks, NetworkSet::is_subset) {
            return Some("allow-cidr");
        }
        exceeds(&self.identities, &other.identities, IdentitySet::is_subset)
            .then_some("allow-identity")
    }

    /// A limit of `other` that these rules lack, or set higher.
    pub fn bypassed_limit(&self, other: &Self) -> Option<&'static str> {
        let [own, other] = [self, other].map(|it| it.limits.unwrap_or_default());
        if exceeds(&own.connections, &other.connections, NonZeroU32::le) {
            return Some("max-connections-per-client");
        }
        exceeds(&own.rate, &other.rate, NonZeroU32::le).then_some("max-rate-per-client")
    }

    fn check_identity(&self, chain: &[CertificateDer]) -> Result<(), Denial> {
        let Some(identities) = &self.identities else {
            return Ok(());
        };
        let names = (chain.first()).map_or(Vec::new(), |leaf| PeerName::all_of(leaf));
        match names.iter().any(|name| identities.contains(name)) {
            true => Ok(()),
            false => Err(Denial::Identity(
                names.iter().map(|name| name.as_str().into()).collect(),
            )),
        }
    }

    fn key(&self, address: IpAddr, chain: &[CertificateDer]) -> Key {
        match chain.first().and_then(|leaf| Summary::of(leaf).ok()) {
            Some(leaf) => Key::of((&self.scope, leaf.identity())),
            None => Key::of((&self.scope, Source::of(address))),
        }
    }
}

/// The entries of each list that lie within the other's set. A list with no set allows everything,
/// as does an empty result, so `None` stands for nothing.
fn allowed_by_both<T: Clone + Ord, S>(
    [(first, first_set), (second, second_set)]: [(&[T], Option<&S>); 2],
    is_within: impl Fn(&T, &S) -> bool,
) -> Option<Vec<T>> {
    let mut both = BTreeSet::new();
    for (list, bound) in [(first, second_set), (second, first_set)] {
        both.extend((list.iter()).filter(|it| bound.is_none_or(|set| is_within(it, set))));
    }
    let has_rule = first_set.or(second_set).is_some();
    (!both.is_empty() || !has_rule).then(|| both.into_iter().cloned().collect())
}

/// Whether `own` allows more than `bound`. `None` allows everything.
fn exceeds<T>(own: &Option<T>, bound: &Option<T>, is_within: fn(&T, &T) -> bool) -> bool {
    (bound.as_ref()).is_some_and(|bound| !own.as_ref().is_some_and(|own| is_within(own, bound)))
}
