//! What `/hops` says of a group's targets.

use std::sync::atomic::Ordering::SeqCst;

use service::hops::{self, Direction, Hop, Transport};

use super::members::{Group, Member};
use crate::config::args::Mode;

impl Group {
    /// One for each target in each mode that leads to it.
    pub(crate) fn hops(&self) -> Vec<Hop> {
        let config = self.config.load();
        let members = self.state().members.clone();
        let hop = |mode: Mode, member: &Member| {
            let target = &member.target;
            let connector = target.connector().filter(|_| mode.opens_tls());
            let transport = match mode {
                Mode::Reencrypt | Mode::Originate => Transport::Tls,
                Mode::Passthrough if !config.allows_plaintext => Transport::Passthrough,
                Mode::Passthrough | Mode::Offload => Transport::plain_to(&target.address),
            };
            Hop {
                group: Some(self.name.clone()),
                mode: Some(mode.name().into()),
                server_name: (connector.as_ref())
                    .and_then(|it| it.verified_name.as_deref().map(str::to_owned)),
                target: Some(target.endpoint.to_string()),
                weight: Some(member.weight),
                backup: member.is_backup,
                open_connections: Some(target.open.load(SeqCst) as u64),
                state: Some(member.state_name().into()),
                error: member.last_error.clone(),
                proxy_protocol: config.args.send_proxy_protocol,
                policy: connector.map(|it| hops::Policy::of_client(&it.tls)),
                ..Hop::new(
                    Direction::Outbound,
                    &target.address,
                    transport,
                    &target.handshakes,
                )
            }
        };
        let modes = config.modes.iter();
        (modes.flat_map(|mode| members.iter().map(move |member| hop(*mode, member)))).collect()
    }
}
