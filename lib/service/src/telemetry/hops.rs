//! The `/hops` report: what each hop is set to, and what it has negotiated.

use std::sync::{Mutex, PoisonError};

use certs::{Identity, Negotiated, Summary, Trust};
use prometheus::IntCounter;
use serde::{Deserialize, Serialize};
use transport::net::Address;
use transport::{CertificateDer, ClientTls, ServerTls, Stream};

use super::metrics::HANDSHAKES;
use crate::access::AccessArgs;

pub const FORMAT: u32 = 1;
/// Bounds the report, since a target may echo any ALPN name that a client offers.
const MAX_COUNTS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    /// `proxy` or `backend`.
    pub role: String,
    pub version: String,
    pub hops: Vec<Hop>,
}

/// One route of a listener, one target of a group, or one Redis node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hop {
    pub direction: Direction,
    /// As bound or dialled: HOST:PORT, or the path of a Unix socket.
    pub address: String,
    pub transport: Transport,
    /// Inbound: the listener's name.
    pub listener: Option<String>,
    /// Proxy: the target group that a route leads to, or that a target is in.
    pub group: Option<String>,
    /// Proxy: `passthrough`, `reencrypt`, `offload` or `originate`.
    pub mode: Option<String>,
    /// Inbound: the names that select this route, or none for the default route.
    pub server_names: Vec<String>,
    /// Outbound: the name that the peer's certificate must hold.
    pub server_name: Option<String>,
    /// Outbound: such as `healthy`, `unhealthy`, `primary` or `replica`.
    pub state: Option<String>,
    /// Whether a PROXY header precedes TLS, from some clients or to this peer.
    pub proxy_protocol: bool,
    /// Present where this process is an end of the TLS session.
    pub policy: Option<Policy>,
    pub negotiated: Vec<Count>,
    /// The chain that a peer last presented, leaf first.
    pub peer_certificates: Vec<Summary>,
    /// Outbound: why the last attempt to connect failed, until one succeeds.
    pub error: Option<String>,
    /// Inbound: who may connect.
    #[serde(default)]
    pub access: Option<AccessArgs>,
    /// Proxy: the target as it is written, before its name was resolved.
    #[serde(default)]
    pub target: Option<String>,
    /// Proxy: a target's weight in its group, or a group's among those of its route.
    #[serde(default)]
    pub weight: Option<u32>,
    #[serde(default)]
    pub backup: bool,
    /// Proxy: of a target, or of a route's whole listener.
    #[serde(default)]
    pub open_connections: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Inbound,
    Outbound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// This process is an end of the TLS session.
    Tls,
    /// Only streams that open as TLS are relayed, unread.
    Passthrough,
    /// Plaintext is used or let through, as by `passthrough` with `--allow-plaintext`.
    Plaintext,
    Unix,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub min_version: String,
    /// Inbound: a client certificate is required. Outbound: always true.
    pub verifies_peer: bool,
    pub checks_revocation: bool,
    /// What this process presents, leaf first.
    pub certificates: Vec<Summary>,
    /// Whom it trusts. Empty with `verifies_peer` means the system's roots.
    pub authorities: Vec<Summary>,
    /// Outbound: `authorities` are the peers' own certificates, and only their keys are checked.
    #[serde(default)]
    pub pinned: bool,
    /// Inbound: further chains that it presents, to clients that cannot use the first one's key.
    #[serde(default)]
    pub other_certificates: Vec<Vec<Summary>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Count {
    #[serde(flatten)]
    pub negotiated: Negotiated,
    pub count: u64,
}

/// Counts the handshakes of one hop, for `/hops` and the metrics. Keep it across reloads.
#[derive(Debug)]
pub struct HandshakeCounter {
    direction: Direction,
    handshakes: Mutex<Handshakes>,
}

#[derive(Debug, Default)]
struct Handshakes {
    counts: Vec<(Count, IntCounter)>,
    chain: Vec<CertificateDer<'static>>,
}

impl Hop {
    pub fn new(
        direction: Direction,
        address: impl ToString,
        transport: Transport,
        counter: &HandshakeCounter,
    ) -> Self {
        let handshakes = counter
            .handshakes
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let counts = handshakes.counts.iter().map(|(count, _)| count.clone());
        let negotiated = counts.collect();
        let chain = handshakes.chain.clone();
        drop(handshakes);
        Self {
            direction,
            address: address.to_string(),
            transport,
            listener: None,
            group: None,
            mode: None,
            server_names: Vec::new(),
            server_name: None,
            state: None,
            proxy_protocol: false,
            policy: None,
            negotiated,
            peer_certificates: Summary::of_chain(&chain),
            error: None,
            access: None,
            target: None,
            weight: None,
            backup: false,
            open_connections: None,
        }
    }
}

impl Transport {
    /// For a hop without TLS.
    pub fn plain_to(address: &Address) -> Self {
        match address {
            Address::Tcp(_) => Self::Plaintext,
            Address::Unix(_) => Self::Unix,
        }
    }
}

impl Policy {
    pub fn of_server(tls: &ServerTls) -> Self {
        let clients = tls.clients().map(|store| store.current());
        let others = tls.identities().iter().skip(1);
        Self {
            other_certificates: others.map(|it| it.chain().cloned().collect()).collect(),
            ..Self::new(tls.policy(), tls.identities().first(), clients.as_ref())
        }
    }

    pub fn of_client(tls: &ClientTls) -> Self {
        Self::new(
            &tls.policy,
            tls.identity.as_ref(),
            Some(&tls.servers.current()),
        )
    }

    pub fn new(policy: &certs::Policy, identity: Option<&Identity>, trust: Option<&Trust>) -> Self {
        Self {
            min_version: policy.min_version.name().into(),
            verifies_peer: trust.is_some(),
            checks_revocation: trust.is_some_and(Trust::checks_revocation),
            certificates: identity
                .map(|identity| identity.chain().cloned().collect())
                .unwrap_or_default(),
            authorities: trust.map(Trust::authorities).unwrap_or_default(),
            pinned: trust.is_some_and(Trust::is_pinned),
            other_certificates: Vec::new(),
        }
    }
}

impl HandshakeCounter {
    pub fn new(direction: Direction) -> Self {
        Self {
            direction,
            handshakes: Mutex::default(),
        }
    }

    /// Counts the stream's finished handshake.
    pub fn record(&self, stream: &Stream) {
        let Some(negotiated) = stream.negotiated() else {
            return;
        };
        let chain = stream.peer_chain();
        let mut handshakes = self
            .handshakes
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // A resumed session brings back an older chain than the one that the peer now presents.
        if handshakes.chain != chain && (!negotiated.resumed || handshakes.chain.is_empty()) {
            handshakes.chain = chain.to_vec();
        }
        if let Some((known, metric)) = handshakes
            .counts
            .iter_mut()
            .find(|(c, _)| c.negotiated == negotiated)
        {
            known.count += 1;
            return metric.inc();
        }
        let direction = if self.direction == Direction::Inbound {
            "inbound"
        } else {
            "outbound"
        };
        let Negotiated {
            version,
            cipher,
            key_exchange,
            resumed,
            ..
        } = &negotiated;
        let metric = HANDSHAKES.with_label_values(&[
            direction,
            version,
            cipher,
            key_exchange,
            &resumed.to_string(),
        ]);
        metric.inc();
        if handshakes.counts.len() < MAX_COUNTS {
            handshakes.counts.push((
                Count {
                    negotiated,
                    count: 1,
                },
                metric,
            ));
        }
    }
}
