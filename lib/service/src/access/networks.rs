//! A set of networks, searched in logarithmic time.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::units;

/// Sorted networks that do not overlap, each with its first and last address.
#[derive(Debug)]
pub struct NetworkSet(Vec<(IpAddr, IpAddr)>);

impl NetworkSet {
    pub fn new<'a>(networks: impl IntoIterator<Item = &'a IpNet>) -> Self {
        let merged = IpNet::aggregate(&networks.into_iter().copied().collect());
        let mut ranges: Vec<_> = (merged.iter().map(|it| (it.network(), it.broadcast()))).collect();
        ranges.sort_unstable();
        Self(ranges)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.covers(address, address)
    }

    pub(super) fn is_subset(&self, other: &Self) -> bool {
        (self.0.iter()).all(|&(first, last)| other.covers(first, last))
    }

    fn covers(&self, first: IpAddr, last: IpAddr) -> bool {
        let after = self.0.partition_point(|range| range.0 <= first);
        after > 0 && last <= self.0[after - 1].1
    }
}

/// Refuses host bits, since `10.1.2.3/8` may be a slip that admits far more than was meant.
pub(super) fn parse(text: &str) -> Result<IpNet, String> {
    let network = units::network(text)?;
    if let IpAddr::V6(address) = network.addr()
        && let Some(v4) = address.to_ipv4_mapped()
    {
        return Err(format!("write an IPv4 network in its own form, as {v4}/N"));
    }
    match network.trunc() {
        whole if whole == network => Ok(network),
        whole => Err(format!(
            "it has bits set beyond its prefix; write {whole} for the network, or {} for one address",
            network.addr()
        )),
    }
}

pub(super) mod as_text {
    use ipnet::IpNet;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(networks: &[IpNet], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(networks.iter().map(IpNet::to_string))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<IpNet>, D::Error> {
        let texts = Vec::<String>::deserialize(from)?;
        (texts.iter().map(|it| it.parse().map_err(Error::custom))).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn set(networks: &[&str]) -> NetworkSet {
        NetworkSet::new(&Vec::from_iter(
            networks.iter().map(|it| parse(it).unwrap()),
        ))
    }

    #[test]
    fn the_two_families_stay_apart() {
        let contains = |network, address: &str| set(&[network]).contains(address.parse().unwrap());
        assert!(contains("0.0.0.0/0", "255.255.255.255"));
        assert!(contains("10.0.0.0/8", "::ffff:10.1.2.3"));
        assert!(contains("::/0", "ffff::1"));
        assert!(!contains("::/0", "10.1.2.3"));
        assert!(!contains("0.0.0.0/0", "::1"));
    }

    #[test]
    fn two_halves_cover_the_whole() {
        let halves = set(&["10.0.0.0/9", "10.128.0.0/9"]);
        assert!(set(&["10.0.0.0/8"]).is_subset(&halves));
        assert!(!set(&["10.0.0.0/7"]).is_subset(&halves));
    }

    proptest! {
        #![proptest_config(seed::proptest(64))]
        #[test]
        fn it_agrees_with_a_scan(written in prop::collection::vec((any::<u8>(), 24..=32u8), 1..20)) {
            let address = |low: u8| IpAddr::from([255, 255, 255, low]);
            let network = |&(low, prefix)| IpNet::new(address(low), prefix).unwrap().trunc();
            let networks: Vec<IpNet> = written.iter().map(network).collect();
            let set = NetworkSet::new(&networks);
            for address in (0..=255).map(address) {
                let is_listed = networks.iter().any(|it| it.contains(&address));
                prop_assert_eq!(set.contains(address), is_listed);
            }
        }
    }
}
