//! What every connection to a node does, whatever it is for: match replies to commands, and check
//! that the node is alive and still has its role. It does no I/O.

use std::collections::VecDeque;
use std::mem::swap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use everyhop_redis::{Address, ErrorKind, Reply, Scanner};

use super::commands;

pub const UNEXPECTED_REPLY: &str = "it sent a reply that fits no command";
const DEMOTED: &str = "it is no longer a primary";

/// What a connection is for: a worker's `Pipeline`, or a cache's `Tracker`.
pub trait ReplyHandler {
    /// What it remembers of a command until the reply.
    type Command;

    fn link(&mut self) -> &mut Link<Self::Command>;

    /// Adds the commands that are due to the link.
    fn prepare_flush(&mut self, now: Instant);

    /// An error ends the connection.
    fn on_reply(&mut self, command: Self::Command, reply: Reply, now: Instant) -> Result<()>;

    /// A RESP3 push is a message that answers no command.
    fn on_push(&mut self, _push: Reply) {}

    /// Called whenever the connection's task is woken. Returns how many reads are waiting for the
    /// next flush, or 0 if there is no use in waiting for more.
    fn on_wake(&mut self) -> usize {
        0
    }

    /// Whether the last flush held commands back, for which replies make room.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Called at each heartbeat interval.
    fn on_tick(&mut self, _now: Instant) {}

    /// Swaps the commands that are due into the empty `bytes`, and returns their number.
    fn flush(&mut self, bytes: &mut Vec<u8>, now: Instant) -> usize {
        self.prepare_flush(now);
        let link = self.link();
        swap(&mut link.write_buf, bytes);
        let commands = link.expected.len() - link.flushed;
        link.flushed = link.expected.len();
        commands
    }

    /// Handles every whole reply in `input`, and returns their length. An error ends the connection.
    fn receive(&mut self, scanner: &mut Scanner, input: &[u8], now: Instant) -> Result<usize> {
        let mut used = 0;
        while let Some(reply) = scanner.scan(&input[used..])? {
            used += reply.raw.len();
            if reply.is_push() {
                self.on_push(reply);
                continue;
            }
            let link = self.link();
            link.flushed = link.flushed.checked_sub(1).context(UNEXPECTED_REPLY)?;
            match link.expected.pop_front() {
                Some(Expected::Command(command)) => self.on_reply(command, reply, now)?,
                Some(Expected::RoleCheck) => link.on_role(reply)?,
                Some(Expected::Heartbeat) => link.on_heartbeat(reply)?,
                None => bail!(UNEXPECTED_REPLY),
            }
        }
        Ok(used)
    }
}

pub struct Link<C> {
    pub node: NodeInfo,
    /// The commands of the next flush.
    write_buf: Vec<u8>,
    /// One for each command that has no reply yet, oldest first.
    expected: VecDeque<Expected<C>>,
    /// How many of `expected` have been flushed.
    flushed: usize,
    /// The shortest that a heartbeat has taken, which is that of an idle link.
    pub min_round_trip: Option<Duration>,
    pub events: Events,
}

enum Expected<C> {
    Command(C),
    RoleCheck,
    Heartbeat,
}

/// What a node said of itself when the connection was set up.
#[derive(Clone, Debug)]
pub struct NodeInfo {
    pub address: Address,
    pub is_cluster: bool,
    pub is_replica: bool,
    pub speaks_resp3: bool,
    /// How many reads cost the node as much as a fence, however short its slot map.
    pub reads_per_fence: usize,
    /// The command that starts each flush, so that a change of role closes the connection before any
    /// read is used. A standalone primary that was demoted and a replica that has lost its primary
    /// both still answer reads, with old data or none.
    pub role_check: Option<&'static [u8]>,
}

/// What replies have shown that concerns the connection's task, which takes it after each read.
#[derive(Default)]
pub struct Events {
    pub errors: u64,
    pub got_heartbeat: bool,
    pub is_topology_stale: bool,
}

impl NodeInfo {
    /// The command that checks an idle connection. In a Cluster it names no key, since a node
    /// redirects a read of a key that it does not own.
    pub fn heartbeat(&self) -> &'static [u8] {
        match (self.is_cluster, self.speaks_resp3) {
            (false, _) => commands::PROBE,
            (true, true) => commands::HELLO,
            (true, false) => commands::PING,
        }
    }
}

impl<C> Link<C> {
    pub fn new(node: NodeInfo) -> Self {
        Self {
            node,
            write_buf: Vec::new(),
            expected: VecDeque::new(),
            flushed: 0,
            min_round_trip: None,
            events: Events::default(),
        }
    }

    /// Adds a command to the next flush. The caller writes it into the buffer that is returned.
    #[inline]
    pub fn push(&mut self, command: C) -> &mut Vec<u8> {
        self.check_role();
        self.expected.push_back(Expected::Command(command));
        &mut self.write_buf
    }

    /// Asks whether the node is alive and still has the same role.
    pub fn heartbeat(&mut self) {
        self.check_role();
        self.push_own(self.node.heartbeat(), Expected::Heartbeat);
    }

    pub fn unanswered(&self) -> impl Iterator<Item = &C> {
        self.expected.iter().filter_map(|expected| match expected {
            Expected::Command(command) => Some(command),
            _ => None,
        })
    }

    #[inline]
    fn check_role(&mut self) {
        if self.write_buf.is_empty()
            && let Some(command) = self.node.role_check
        {
            self.push_own(command, Expected::RoleCheck);
        }
    }

    fn push_own(&mut self, command: &[u8], expected: Expected<C>) {
        self.write_buf.extend_from_slice(command);
        self.expected.push_back(expected);
    }

    fn on_heartbeat(&mut self, reply: Reply) -> Result<()> {
        check_heartbeat(reply, &self.node.address)?;
        ensure!(self.node.is_replica || !is_replica(reply), DEMOTED);
        self.events.got_heartbeat = true;
        Ok(())
    }

    fn on_role(&mut self, reply: Reply) -> Result<()> {
        if self.node.is_replica {
            let error = "it is no longer a replica that is in sync";
            ensure!(is_in_sync(reply), error);
        } else {
            ensure!(!is_replica(reply), DEMOTED);
        }
        Ok(())
    }
}

/// Fails if the reply to a heartbeat shows that the node cannot serve reads now, as while it is
/// loading or wants a password.
pub fn check_heartbeat(reply: Reply, node: &Address) -> Result<()> {
    if let Some(error) = reply.error() {
        let kind = ErrorKind::of(error, node);
        let spares_reads = matches!(kind, ErrorKind::KeyDenied | ErrorKind::OutOfSpace);
        ensure!(spares_reads || kind.rejects_command(), "{error}");
    }
    Ok(())
}

/// Takes the reply to `HELLO` or to `ROLE`.
pub fn is_replica(reply: Reply) -> bool {
    let role = reply.value_of("role").or_else(|| reply.strings().next());
    matches!(role, Some(b"replica" | b"slave"))
}

/// The strings of a replica's `ROLE` are its role, its primary's host and its replication state.
pub fn is_in_sync(role: Reply) -> bool {
    let mut strings = role.strings();
    matches!(
        (strings.next(), strings.nth(1)),
        (Some(b"slave" | b"replica"), Some(b"connected"))
    )
}
