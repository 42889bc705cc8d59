//! The connections that may still get packets, in bounded memory.

use foldhash::HashMap;

use super::flows::Flows;
use super::packet::Packet;
use super::summary::{Ends, Transport};
use super::tcp::TcpConnection;
use super::udp::UdpConnection;

const MAX_CONNECTIONS: usize = 50_000;
/// For segments that wait for an earlier one, and for messages that are incomplete.
const MAX_HELD_BYTES: usize = 16 << 20;
/// A connection that has closed is kept for its retransmissions, for about this many packets.
const CLOSED_LIFETIME: u64 = 100_000;

#[derive(Default)]
pub struct Connections {
    table: HashMap<Ends, Entry>,
    flows: Flows,
    held_bytes: usize,
    packets: u64,
    evicted_while_open: u64,
}

struct Entry {
    connection: Connection,
    /// Seconds since 1970.
    start: Option<i64>,
    last_packet: u64,
}

enum Connection {
    Tcp(Box<TcpConnection>),
    Udp(Box<UdpConnection>),
}

impl Connections {
    pub fn add(&mut self, packet: &Packet, time: Option<i64>) {
        let sender = usize::from(packet.source > packet.destination);
        let mut addresses = [packet.source, packet.destination];
        addresses.swap(0, sender);
        let ends = Ends(
            addresses,
            packet.tcp.map_or(Transport::Udp, |_| Transport::Tcp),
        );
        let new = || Entry {
            connection: match packet.tcp {
                Some(_) => Connection::Tcp(Box::default()),
                None => Connection::Udp(Box::default()),
            },
            start: time,
            last_packet: 0,
        };
        let entry = self.table.entry(ends).or_insert_with(new);
        self.held_bytes -= entry.held_bytes();
        if let (Connection::Tcp(connection), Some(tcp)) = (&entry.connection, packet.tcp)
            && !connection.fits(sender, packet, tcp)
        {
            std::mem::replace(entry, new()).finish(ends, &mut self.flows);
        }
        match (&mut entry.connection, packet.tcp) {
            (Connection::Tcp(connection), Some(tcp)) => connection.add(sender, packet, tcp),
            (Connection::Udp(connection), _) => connection.add(sender, packet),
            (Connection::Tcp(_), None) => {}
        }
        self.held_bytes += entry.held_bytes();
        self.packets += 1;
        entry.last_packet = self.packets;

        if self.packets.is_multiple_of(CLOSED_LIFETIME) {
            let before = self.packets - CLOSED_LIFETIME;
            self.evict(|entry| entry.is_closed() && entry.last_packet <= before);
        }
        if self.held_bytes > MAX_HELD_BYTES {
            self.release_memory();
        }
        if self.table.len() > MAX_CONNECTIONS {
            self.evict_a_quarter();
        }
    }

    pub fn evicted_while_open(&self) -> u64 {
        self.evicted_while_open
    }

    pub fn finish(mut self) -> Flows {
        for (ends, entry) in self.table {
            entry.finish(ends, &mut self.flows);
        }
        self.flows
    }

    /// Gives up on the missing segments, and then on the connections that still hold most.
    fn release_memory(&mut self) {
        for entry in self.table.values_mut() {
            if let Connection::Tcp(connection) = &mut entry.connection {
                self.held_bytes -= connection.held_bytes();
                connection.flush();
                self.held_bytes += connection.held_bytes();
            }
        }
        if self.held_bytes > MAX_HELD_BYTES / 2 {
            let share = MAX_HELD_BYTES / 2 / self.table.len();
            self.evict(|entry| entry.held_bytes() > share);
        }
    }

    /// Closed connections and UDP go first, and the longest idle before the others.
    fn evict_a_quarter(&mut self) {
        let rank = |entry: &Entry| (entry.is_open_tcp(), entry.last_packet);
        let mut ranks = Vec::from_iter(self.table.values().map(rank));
        let (_, &mut limit, _) = ranks.select_nth_unstable(MAX_CONNECTIONS / 4);
        self.evict(|entry| rank(entry) <= limit);
    }

    fn evict(&mut self, is_due: impl Fn(&Entry) -> bool) {
        for (ends, entry) in self.table.extract_if(|_, entry| is_due(entry)) {
            self.held_bytes -= entry.held_bytes();
            self.evicted_while_open += u64::from(entry.is_open_tcp());
            entry.finish(ends, &mut self.flows);
        }
    }
}

impl Entry {
    fn is_closed(&self) -> bool {
        matches!(&self.connection, Connection::Tcp(connection) if connection.is_closed())
    }

    fn is_open_tcp(&self) -> bool {
        matches!(&self.connection, Connection::Tcp(connection) if !connection.is_closed())
    }

    fn held_bytes(&self) -> usize {
        match &self.connection {
            Connection::Tcp(connection) => connection.held_bytes(),
            Connection::Udp(_) => 0,
        }
    }

    fn finish(self, ends: Ends, flows: &mut Flows) {
        let summary = match self.connection {
            Connection::Tcp(connection) => connection.finish(),
            Connection::Udp(connection) => connection.finish(ends.0[0].port() == ends.0[1].port()),
        };
        flows.add(ends, summary, self.start);
    }
}
