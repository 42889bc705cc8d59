//! The slot map: which nodes hold which SKUs.

use anyhow::{Context, Result, ensure};
use inventory::format::{SLOTS, slot};
use redis::Value;

use crate::address::Address;

const UNASSIGNED: u16 = u16::MAX;

/// A standalone server is one shard that holds everything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    shards: Vec<Shard>,
    /// On Cluster, the index in `shards` of each slot.
    slots: Option<Box<[u16]>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub primary: Address,
    pub replicas: Vec<Address>,
}

impl Topology {
    pub fn standalone(primary: Address, replicas: Vec<Address>) -> Self {
        Self {
            shards: vec![Shard { primary, replicas }],
            slots: None,
        }
    }

    /// Reads the reply that `source` gave to `CLUSTER SLOTS`.
    pub fn cluster(reply: &Value, source: &Address) -> Result<Self> {
        let malformed = || format!("Redis at {source} sent a malformed slot map");
        let ranges = reply.as_sequence().with_context(malformed)?;
        ensure!(
            !ranges.is_empty(),
            "Redis at {source} is a Cluster node that knows of no slots; create or join the cluster"
        );
        let ranges = ranges.iter().map(|range| slot_range(range, source));
        let mut ranges: Vec<_> = ranges.collect::<Option<_>>().with_context(malformed)?;
        // Nodes list the same cluster in different orders.
        ranges.sort_by_key(|(first, ..)| *first);
        let mut shards: Vec<Shard> = Vec::new();
        let mut slots = vec![UNASSIGNED; SLOTS].into_boxed_slice();
        for (first, last, shard) in ranges {
            let known = shards.iter().position(|it| it.primary == shard.primary);
            let index = u16::try_from(known.unwrap_or(shards.len()))?;
            if known.is_none() {
                shards.push(shard);
            }
            let range = slots.get_mut(first..=last).with_context(malformed)?;
            range.fill(index);
        }
        Ok(Self {
            shards,
            slots: Some(slots),
        })
    }

    pub fn is_cluster(&self) -> bool {
        self.slots.is_some()
    }

    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    pub fn assigned_slots(&self) -> usize {
        let assigned = |slots: &[u16]| slots.iter().filter(|&&shard| shard != UNASSIGNED).count();
        self.slots.as_deref().map_or(SLOTS, assigned)
    }

    /// Whether each slot has the same primary in both.
    pub fn has_primaries_of(&self, other: &Self) -> bool {
        let [these, others] = [self, other].map(|it| it.shards.iter().map(|shard| &shard.primary));
        self.slots == other.slots && these.eq(others)
    }

    /// The index in [`Self::shards`] of a SKU's shard, unless no node serves its slot.
    pub fn shard_of(&self, sku: &[u8]) -> Option<usize> {
        let index = self
            .slots
            .as_ref()
            .map_or(0, |slots| slots[usize::from(slot(sku))]);
        (index != UNASSIGNED).then_some(usize::from(index))
    }
}

fn slot_range(range: &Value, source: &Address) -> Option<(usize, usize, Shard)> {
    let [first, last, primary, replicas @ ..] = range.as_sequence()? else {
        return None;
    };
    let shard = Shard {
        primary: node_address(primary, source)?,
        replicas: node_addresses(replicas, source),
    };
    Some((parse(first)?, parse(last)?, shard))
}

/// Sorted, so that topologies can be compared.
pub fn node_addresses(nodes: &[Value], source: &Address) -> Vec<Address> {
    let addresses = nodes.iter().filter_map(|node| node_address(node, source));
    let mut addresses: Vec<_> = addresses.collect();
    addresses.sort();
    addresses
}

/// A list that starts with a host and a port, as `CLUSTER SLOTS` and `ROLE` give them.
pub fn node_address(node: &Value, source: &Address) -> Option<Address> {
    let [host, port, ..] = node.as_sequence()? else {
        return None;
    };
    let host = parse::<Option<String>>(host)?.unwrap_or_default();
    Some(source.announced(&host, parse(port)?))
}

pub fn parse<T: redis::FromRedisValue>(value: &Value) -> Option<T> {
    redis::from_redis_value_ref(value).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ranges: &[(i64, i64, i64)]) -> Result<Topology> {
        let range = |&(first, last, port)| {
            let node = Value::Array(vec![Value::Nil, Value::Int(port)]);
            Value::Array(vec![Value::Int(first), Value::Int(last), node])
        };
        let source = Address::Tcp {
            host: "seed".into(),
            port: 1,
        };
        Topology::cluster(&Value::Array(ranges.iter().map(range).collect()), &source)
    }

    #[test]
    fn ranges_of_one_primary_make_one_shard_in_any_order() {
        let topology = read(&[(0, 9, 1), (10, 99, 2), (100, 16_383, 1)]).unwrap();
        assert_eq!(topology.shards().len(), 2);
        assert_eq!(topology.shards()[1].primary.to_string(), "seed:2");
        assert_eq!(
            topology,
            read(&[(10, 99, 2), (100, 16_383, 1), (0, 9, 1)]).unwrap()
        );
    }

    #[test]
    fn an_unassigned_slot_has_no_shard() {
        let slot = i64::from(slot(b"A"));
        let topology = read(&[(slot, slot, 1)]).unwrap();
        assert_eq!(
            (topology.shard_of(b"A"), topology.shard_of(b"B")),
            (Some(0), None)
        );
    }

    #[test]
    fn impossible_ranges_are_errors() {
        for range in [(0, 16_384, 1), (9, 2, 1), (-1, 2, 1), (0, 1, 70_000)] {
            assert!(read(&[range]).is_err());
        }
    }
}
