//! Topology discovery: reads the slot map or the replication roles from the nodes.
//!
//! An old standalone primary may restart with old data and still claim the role. So the current
//! primary is left only when it steps down, refuses connections or stays unresponsive.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use tokio::time::{sleep, timeout};

use crate::address::Address;
use crate::dial::{CONNECT_TIMEOUT, Dialer};
use crate::report::Report;
use crate::topology::Topology;

/// How long to wait for one node before the next is queried too.
const HEDGE_DELAY: Duration = Duration::from_millis(100);
/// How long to wait for the other seeds once the primary is known.
const OTHER_SEEDS_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a silent or busy primary is kept while another seed claims the role.
const UNRESPONSIVE_TIMEOUT: Duration = Duration::from_secs(8);

/// Keeps its connections and the nodes it has found, so a refresh is cheap and works without the seeds.
pub struct Discovery {
    dialer: Arc<Dialer>,
    /// The nodes to query, in order of preference.
    candidates: Vec<Address>,
    /// The seed that was last the standalone primary. It is the first candidate.
    primary: Option<Address>,
    /// The replicas that the primary last listed.
    listed_replicas: Vec<Address>,
    /// The seeds that last said they were replicas. The primary may list them under addresses that
    /// cannot be reached from here.
    replica_seeds: BTreeSet<Address>,
    /// The seeds that last claimed to be the primary, so that a conflict is logged once.
    claimants: BTreeSet<Address>,
    idle: Mutex<HashMap<Address, MultiplexedConnection>>,
    refreshes: usize,
}

/// From the candidates that answered or failed in time, in the candidates' order.
type Reports = Vec<(Address, Result<Report>)>;

impl Discovery {
    /// `known` is what an earlier discovery of the same deployment found.
    pub fn new(dialer: Arc<Dialer>, known: Option<&Topology>) -> Self {
        let mut discovery = Self {
            candidates: dialer.seeds().to_vec(),
            dialer,
            primary: None,
            listed_replicas: Vec::new(),
            replica_seeds: BTreeSet::new(),
            claimants: BTreeSet::new(),
            idle: Mutex::default(),
            refreshes: 0,
        };
        if let Some(topology) = known {
            discovery.update_candidates(topology);
        }
        discovery
    }

    pub async fn discover(&mut self) -> Result<Topology> {
        let started_at = Instant::now();
        let mut reports = self.query_candidates().await;
        while self.would_leave_unresponsive_primary(&reports)
            && started_at.elapsed() < UNRESPONSIVE_TIMEOUT
        {
            sleep(HEDGE_DELAY).await;
            reports = self.query_candidates().await;
        }
        let slot_map = reports.iter().find_map(|(source, report)| match report {
            Ok(Report::Cluster(slots)) => Some(Topology::cluster(slots, source)),
            _ => None,
        });
        let topology = slot_map.unwrap_or_else(|| self.standalone(reports))?;
        self.update_candidates(&topology);
        Ok(topology)
    }

    fn would_leave_unresponsive_primary(&self, reports: &Reports) -> bool {
        let is_unresponsive =
            matches!(reports.first(), Some((_, Err(error))) if !is_refusal(error));
        self.primary.is_some() && is_unresponsive && claimants(reports).next().is_some()
    }

    fn standalone(&mut self, reports: Reports) -> Result<Topology> {
        let Some(primary) = choose_primary(&reports).cloned() else {
            let error = reports.into_iter().find_map(|(_, report)| report.err());
            return Err(error.unwrap_or_else(|| {
                anyhow!("--redis names only replicas; name the primary too, or allow ROLE")
            }));
        };
        let claimants: BTreeSet<_> = claimants(&reports).cloned().collect();
        if claimants.len() > 1 && claimants != self.claimants {
            let nodes: Vec<_> = claimants.iter().map(Address::to_string).collect();
            tracing::warn!(
                "{} each claim to be the primary, and {primary} is used; stop any that is out of \
                 date, or make it a replica",
                nodes.join(" and ")
            );
        }
        for (node, report) in reports {
            match report {
                Ok(Report::Replica(Some(its_primary)))
                    if its_primary == primary || !claimants.contains(&its_primary) =>
                {
                    self.replica_seeds.insert(node);
                }
                Ok(Report::Primary(replicas)) if node == primary => self.listed_replicas = replicas,
                Ok(_) => _ = self.replica_seeds.remove(&node),
                Err(_) => {}
            }
        }
        self.claimants = claimants;
        let mut replicas = self.replica_seeds.clone();
        replicas.extend(self.listed_replicas.iter().cloned());
        replicas.remove(&primary);
        Ok(Topology::standalone(primary, Vec::from_iter(replicas)))
    }

    /// Chooses the nodes to query next time: the seeds, and every node of a Cluster.
    fn update_candidates(&mut self, topology: &Topology) {
        self.candidates = self.dialer.seeds().to_vec();
        if topology.is_cluster() {
            for shard in topology.shards() {
                self.candidates
                    .extend(shard.replicas.iter().chain([&shard.primary]).cloned());
            }
            self.candidates.sort();
            self.candidates.dedup();
            // Rotating the order limits how long the stale map of a partitioned node is used.
            self.refreshes += 1;
            let offset = self.refreshes % self.candidates.len();
            self.candidates.rotate_left(offset);
        } else {
            let primary = &topology.shards()[0].primary;
            if self.candidates.contains(primary) {
                self.primary = Some(primary.clone());
            }
            self.candidates
                .sort_by_key(|seed| Some(seed) != self.primary.as_ref());
        }
        self.idle()
            .retain(|address, _| self.candidates.contains(address));
    }

    /// Asks the candidates in order, with hedged requests. One slot map is enough. Otherwise the
    /// first candidate is waited for, and once there is a primary, the others only briefly.
    async fn query_candidates(&self) -> Reports {
        let mut remaining = self.candidates.iter();
        let mut in_flight = FuturesUnordered::new();
        let mut reports = Reports::new();
        let position = |node: &Address| self.candidates.iter().position(|it| it == node);
        let query = async |node: &Address| (node.clone(), self.query(node).await);
        loop {
            in_flight.extend(remaining.next().map(query));
            let is_last = remaining.len() == 0;
            let delay = match is_last {
                true => OTHER_SEEDS_TIMEOUT,
                false => HEDGE_DELAY,
            };
            let has_first = reports.iter().any(|(node, _)| *node == self.candidates[0]);
            match timeout(delay, in_flight.next()).await {
                Ok(Some(report @ (_, Ok(Report::Cluster(_))))) => return vec![report],
                Ok(Some(report)) => {
                    reports.push(report);
                    reports.sort_by_key(|(node, _)| position(node));
                }
                Ok(None) => return reports,
                Err(_) if is_last && has_first && choose_primary(&reports).is_some() => {
                    return reports;
                }
                Err(_) => {}
            }
        }
    }

    /// Uses the idle connection if there is one, and dials again if that has been closed.
    async fn query(&self, address: &Address) -> Result<Report> {
        loop {
            let idle = self.idle().remove(address);
            let was_idle = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.dialer.connect(address, CONNECT_TIMEOUT).await?,
            };
            let report = match Report::read(&mut connection, address).await {
                Ok(report) => report,
                Err(error) if was_idle && error.is_connection_dropped() => continue,
                Err(error) if error.code() == Some("BUSY") => {
                    let error = self.dialer.record_failure(address, &error);
                    return Err(io::Error::new(io::ErrorKind::ResourceBusy, error).into());
                }
                Err(error) => return Err(self.dialer.record_failure(address, &error)),
            };
            if let Report::Cluster(slots) = &report {
                // A node that has not joined its Cluster must not hide the map of the next.
                Topology::cluster(slots, address)?;
            }
            // A name that leads to a replica is resolved again next time: it may be about to move.
            if !matches!(report, Report::Replica(_)) {
                self.idle().insert(address.clone(), connection);
            }
            return Ok(report);
        }
    }

    fn idle(&self) -> MutexGuard<'_, HashMap<Address, MultiplexedConnection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The first candidate if it claims the role, or the live seed that it follows. Failing that, any
/// other that claims it, and last, the node that a replica follows, which may be gone.
fn choose_primary(reports: &Reports) -> Option<&Address> {
    let is_live = |seed| (reports.iter()).any(|(node, report)| node == seed && report.is_ok());
    if let Some((_, Ok(Report::Replica(Some(successor))))) = reports.first()
        && is_live(successor)
    {
        return Some(successor);
    }
    let mut followed = reports.iter().filter_map(|(_, report)| match report {
        Ok(Report::Replica(primary)) => primary.as_ref(),
        _ => None,
    });
    claimants(reports).next().or_else(|| followed.next())
}

fn claimants(reports: &Reports) -> impl Iterator<Item = &Address> {
    let primaries = (reports.iter()).filter(|(_, report)| matches!(report, Ok(Report::Primary(_))));
    primaries.map(|(node, _)| node)
}

/// Whether nothing listens at the node's address.
fn is_refusal(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(
        kind,
        Some(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
    )
}
