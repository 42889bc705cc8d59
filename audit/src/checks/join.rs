//! Joins each flow to the hop that it belongs to.

use std::cmp::Reverse;

use crate::capture::{Flow, Transport};
use crate::discovery::DiscoveredHop;

/// For each flow, the indexes of its hops, those of the policy first. `flows` are sorted by server.
pub fn hops_of_flows(hops: &[DiscoveredHop], flows: &[Flow]) -> Vec<Vec<usize>> {
    let mut joined = Vec::with_capacity(flows.len());
    for flows in flows.chunk_by(|a, b| (a.server, a.transport) == (b.server, b.transport)) {
        let Flow {
            server, transport, ..
        } = flows[0];
        let serves = |at: &usize| {
            let own = hops[*at]
                .declared
                .as_ref()
                .map_or(Transport::Tcp, |hop| hop.transport());
            own == transport && hops[*at].is_served_at(server)
        };
        let (declared, others): (Vec<_>, Vec<_>) = (0..hops.len())
            .filter(serves)
            .partition(|at| hops[*at].declared.is_some());
        for flow in flows {
            joined.push([best(hops, &declared, flow), best(hops, &others, flow)].concat());
        }
    }
    joined
}

/// Among hops that share a server, the server name decides, and then the narrowest `from`. A flow
/// that fits several equally is judged under each.
fn best(hops: &[DiscoveredHop], candidates: &[usize], flow: &Flow) -> Vec<usize> {
    let rank = |at: usize| {
        let hop = &hops[at];
        let prefix = hop
            .declared
            .as_ref()
            .map_or(Some(0), |declared| declared.client_match(flow.client))?;
        let name = hop
            .declared
            .as_ref()
            .and_then(|declared| declared.server_name.as_ref());
        let name = name
            .or(hop.server.as_ref().ok().map(|server| &server.name))
            .or(hop.address.as_ref().map(|it| &it.host));
        let is_named =
            name.is_some_and(|name| flow.server_names.iter().any(|sent| **sent == name.to_str()));
        Some((Reverse((is_named, prefix)), at))
    };
    let mut ranked = Vec::from_iter(candidates.iter().copied().filter_map(rank));
    ranked.sort_unstable();
    let tied = ranked.iter().take_while(|(rank, _)| *rank == ranked[0].0);
    tied.map(|(_, at)| *at).collect()
}
