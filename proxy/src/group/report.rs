//! What `/hops` says of a group's targets.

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
            let connector = target.connector().filter(|_| mode == Mode::Reencrypt);
            let transport = match mode {
                Mode::Reencrypt => Transport::Tls,
                Mode::Passthrough if !config.allows_plaintext => Transport::Passthrough,
                Mode::Passthrough | Mode::Offload => Transport::Plaintext,
            };
            Hop {
                group: Some(self.name.clone()),
                mode: Some(mode.name().into()),
                server_name: connector.as_ref().map(|it| it.name.to_str().into_owned()),
                state: Some(member.state_name().into()),
                error: member.last_error.clone(),
                proxy_protocol: config.args.send_proxy_protocol,
                policy: connector.map(|it| hops::Policy::of_client(&it.tls)),
                ..Hop::new(
                    Direction::Outbound,
                    target.address,
                    transport,
                    &target.handshakes,
                )
            }
        };
        let modes = config.modes.iter();
        (modes.flat_map(|mode| members.iter().map(move |member| hop(*mode, member)))).collect()
    }
}
