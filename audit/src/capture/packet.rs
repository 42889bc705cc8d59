//! Decodes a frame down to the TCP segment or UDP datagram inside any tunnels.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;

use etherparse::{EtherType, IpNumber, Ipv6ExtensionSlice, LaxNetSlice, LaxSlicedPacket};
use etherparse::{TcpHeader, TcpHeaderSlice, UdpHeaderSlice};
use foldhash::HashMap;

const MAX_TUNNEL_DEPTH: u8 = 4;
const MAX_FRAGMENT_SOURCES: usize = 10_000;
/// IANA's port, and Linux's older one, which Flannel and Cilium use.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const GENEVE_PORT: u16 = 6081;

const IPV4: u16 = 0x0800;
const ETHERNET_BRIDGING: u16 = 0x6558;
const ERSPAN_2: u16 = 0x88be;
/// ARP, RARP, flow control, LACP, EAPOL, LLDP, PTP and loop detection.
const CONTROL_ETHER_TYPES: [u16; 8] = [
    0x0806, 0x8035, 0x8808, 0x8809, 0x888e, 0x88cc, 0x88f7, 0x9000,
];
/// Below this, the field is the length of an 802.3 frame, as for spanning tree.
const FIRST_ETHER_TYPE: u16 = 0x0600;
/// ICMP, IGMP, ICMPv6, no next header, OSPF, PIM and VRRP.
const CONTROL_IP_NUMBERS: [u8; 7] = [1, 2, 58, 59, 89, 103, 112];

const CUT_HEADER: Decoded = Decoded::Unread("headers that are cut short or malformed");

pub struct Frame<'a> {
    /// tcpdump.org's LINKTYPE number.
    pub link_type: u16,
    pub bytes: &'a [u8],
    /// How many more it had on the wire.
    pub missing: usize,
    /// Seconds since 1970.
    pub time: Option<i64>,
}

pub enum Decoded<'a> {
    Packet(Packet<'a>),
    /// It carries no application data.
    Control,
    /// A later fragment of an IP packet. The first stands for the packet, as if it were cut short.
    Fragment,
    /// With the cause.
    Unread(&'static str),
}

pub struct Packet<'a> {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Absent for UDP.
    pub tcp: Option<Tcp>,
    pub payload: &'a [u8],
    /// How much more payload it had on the wire.
    pub missing: usize,
    /// Whether its frame went to every host of the link.
    pub is_broadcast: bool,
}

#[derive(Clone, Copy)]
pub struct Tcp {
    pub sequence: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
}

#[derive(Default)]
pub struct Decoder {
    fragments: HashMap<(IpAddr, IpAddr), Fragments>,
}

#[derive(Default)]
struct Fragments {
    has_first: bool,
    later: u64,
}

/// What the outer layers say about the bytes within.
#[derive(Clone, Copy)]
struct Outer {
    missing: usize,
    is_broadcast: bool,
    depth: u8,
}

impl Decoder {
    pub fn decode<'a>(&mut self, frame: &Frame<'a>) -> Decoded<'a> {
        let outer = Outer {
            missing: frame.missing,
            is_broadcast: false,
            depth: 0,
        };
        self.link(frame.link_type, frame.bytes, outer)
            .unwrap_or(CUT_HEADER)
    }

    /// Later fragments between addresses that never showed a first one.
    pub fn stray_fragments(&self) -> u64 {
        let stray = self.fragments.values().filter(|seen| !seen.has_first);
        stray.map(|seen| seen.later).sum()
    }

    fn link<'a>(&mut self, link_type: u16, bytes: &'a [u8], outer: Outer) -> Option<Decoded<'a>> {
        let Some(link) = Link::of(link_type) else {
            return Some(Decoded::Unread(
                "a link type other than Ethernet, Linux cooked, loopback and raw IP",
            ));
        };
        let (ether_type, payload) = link.split(bytes)?;
        let outer = Outer {
            is_broadcast: link.is_broadcast(bytes),
            ..outer
        };
        self.network(ether_type, payload, outer)
    }

    fn network<'a>(
        &mut self,
        mut ether_type: u16,
        mut bytes: &'a [u8],
        mut outer: Outer,
    ) -> Option<Decoded<'a>> {
        if outer.depth > MAX_TUNNEL_DEPTH {
            return Some(Decoded::Unread("tunnels that are nested too deeply"));
        }
        if ether_type == ETHERNET_BRIDGING {
            outer.is_broadcast = bytes.starts_with(&[0xff; 6]);
            ether_type = be16(bytes, 12)?;
            bytes = &bytes[14..];
        }
        let sliced = LaxSlicedPacket::from_ether_type(EtherType(ether_type), bytes);
        let Some(ip) = sliced
            .net
            .as_ref()
            .and_then(|net| Ip::of(net, outer.missing))
        else {
            let inner = sliced
                .ether_payload()
                .map_or(ether_type, |it| it.ether_type.0);
            return match inner < FIRST_ETHER_TYPE || CONTROL_ETHER_TYPES.contains(&inner) {
                true => Some(Decoded::Control),
                false if sliced.stop_err.is_some() => None,
                false => Some(Decoded::Unread("a network protocol other than IP")),
            };
        };
        if CONTROL_IP_NUMBERS.contains(&ip.number.0) {
            return Some(Decoded::Control);
        }
        if let Some(offset) = ip.fragment_offset {
            let key = (ip.source, ip.destination);
            if self.fragments.len() == MAX_FRAGMENT_SOURCES && !self.fragments.contains_key(&key) {
                return Some(Decoded::Unread("IP fragments between too many addresses"));
            }
            let seen = self.fragments.entry(key).or_default();
            seen.has_first |= offset == 0;
            if offset > 0 {
                seen.later += 1;
                return Some(Decoded::Fragment);
            }
        }
        let inner = Outer {
            missing: ip.missing,
            depth: outer.depth + 1,
            ..outer
        };
        match ip.number {
            IpNumber::TCP => ip.tcp().map(Decoded::Packet),
            IpNumber::UDP => {
                let datagram = ip.udp(outer.is_broadcast)?;
                let tunnelled = udp_tunnel(&datagram)
                    .and_then(|(ether_type, bytes)| self.network(ether_type, bytes, inner));
                Some(match tunnelled {
                    // Any client may happen to use a tunnel's port.
                    None | Some(Decoded::Unread(_)) => Decoded::Packet(datagram),
                    Some(decoded) => decoded,
                })
            }
            IpNumber::IPV4 | IpNumber::IPV6 => self.network(IPV4, ip.payload, inner),
            IpNumber::GRE => {
                let (ether_type, bytes) = gre(ip.payload)?;
                self.network(ether_type, bytes, inner)
            }
            IpNumber::ENCAPSULATING_SECURITY_PAYLOAD => {
                Some(Decoded::Unread("IPsec, whose cipher cannot be seen"))
            }
            _ => Some(Decoded::Unread("a transport other than TCP and UDP")),
        }
    }
}

#[derive(Clone, Copy)]
enum Link {
    Ethernet,
    LinuxCooked,
    LinuxCooked2,
    Loopback,
    RawIp,
}

impl Link {
    fn of(link_type: u16) -> Option<Self> {
        match link_type {
            1 => Some(Self::Ethernet),
            113 => Some(Self::LinuxCooked),
            276 => Some(Self::LinuxCooked2),
            0 | 108 => Some(Self::Loopback),
            12 | 14 | 101 | 228 | 229 => Some(Self::RawIp),
            _ => None,
        }
    }

    /// The frame's EtherType, and what follows its header.
    fn split(self, frame: &[u8]) -> Option<(u16, &[u8])> {
        let (ether_type, length) = match self {
            Self::Ethernet => (be16(frame, 12)?, 14),
            Self::LinuxCooked => (be16(frame, 14)?, 16),
            Self::LinuxCooked2 => (be16(frame, 0)?, 20),
            // The packet gives its own version.
            Self::Loopback => (IPV4, 4),
            Self::RawIp => (IPV4, 0),
        };
        Some((ether_type, frame.get(length..)?))
    }

    fn is_broadcast(self, frame: &[u8]) -> bool {
        const LINUX_BROADCAST: u8 = 1;
        match self {
            Self::Ethernet => frame.starts_with(&[0xff; 6]),
            Self::LinuxCooked => frame.get(1) == Some(&LINUX_BROADCAST),
            Self::LinuxCooked2 => frame.get(10) == Some(&LINUX_BROADCAST),
            Self::Loopback | Self::RawIp => false,
        }
    }
}

/// A frame's length by its own headers, without VLAN tags or padding. `frame` may be only its start.
pub fn own_length(link_type: u16, frame: &[u8]) -> Option<usize> {
    let (ether_type, payload) = Link::of(link_type)?.split(frame)?;
    let length = match LaxSlicedPacket::from_ether_type(EtherType(ether_type), payload).net? {
        // With segmentation offload, it may be zero.
        LaxNetSlice::Ipv4(ip) => usize::from(NonZero::new(ip.header().total_len())?.get()),
        LaxNetSlice::Ipv6(ip) => {
            let header = ip.header();
            header.slice().len() + usize::from(NonZero::new(header.payload_length())?.get())
        }
        LaxNetSlice::Arp(arp) => arp.slice().len(),
    };
    Some(frame.len() - payload.len() + length)
}

struct Ip<'a> {
    source: IpAddr,
    destination: IpAddr,
    number: IpNumber,
    payload: &'a [u8],
    missing: usize,
    fragment_offset: Option<u16>,
}

impl<'a> Ip<'a> {
    fn of(net: &LaxNetSlice<'a>, missing_from_frame: usize) -> Option<Self> {
        let payload = net.ip_payload_ref()?;
        let (source, destination, claimed, extensions, offset) = match net {
            LaxNetSlice::Ipv4(ip) => {
                let header = ip.header();
                let auth = ip.extensions().auth.map_or(0, |auth| auth.slice().len());
                let claimed = header.payload_len().unwrap_or(0);
                let offset = header.fragments_offset().value();
                (
                    header.source_addr().into(),
                    header.destination_addr().into(),
                    claimed,
                    auth,
                    offset,
                )
            }
            LaxNetSlice::Ipv6(ip) => {
                let header = ip.header();
                let offset = ip
                    .extensions()
                    .clone()
                    .into_iter()
                    .find_map(|found| match found {
                        Ipv6ExtensionSlice::Fragment(it) => Some(it.fragment_offset().value()),
                        _ => None,
                    });
                let extensions = ip.extensions().slice().len();
                let claimed = header.payload_length();
                (
                    header.source_addr().into(),
                    header.destination_addr().into(),
                    claimed,
                    extensions,
                    offset.unwrap_or(0),
                )
            }
            LaxNetSlice::Arp(_) => return None,
        };
        Some(Self {
            source,
            destination,
            number: payload.ip_number,
            payload: payload.payload,
            missing: match claimed {
                // With segmentation offload, the length is filled in after the capture.
                0 => missing_from_frame,
                _ => usize::from(claimed).saturating_sub(extensions + payload.payload.len()),
            },
            fragment_offset: payload.fragmented.then_some(offset),
        })
    }

    fn tcp(&self) -> Option<Packet<'a>> {
        // A short snap length may cut the options, which are not needed.
        let mut padded = [0; TcpHeader::MAX_LEN];
        padded[..TcpHeader::MIN_LEN].copy_from_slice(self.payload.get(..TcpHeader::MIN_LEN)?);
        let header = TcpHeaderSlice::from_slice(&padded).ok()?;
        let length = header.slice().len();
        let payload = self.payload.get(length..).unwrap_or_default();
        Some(Packet {
            source: SocketAddr::new(self.source, header.source_port()),
            destination: SocketAddr::new(self.destination, header.destination_port()),
            tcp: Some(Tcp {
                sequence: header.sequence_number(),
                ack: header.ack().then(|| header.acknowledgment_number()),
                syn: header.syn(),
                fin: header.fin(),
                rst: header.rst(),
            }),
            payload,
            missing: (self.payload.len() + self.missing).checked_sub(length + payload.len())?,
            is_broadcast: false,
        })
    }

    fn udp(&self, is_broadcast: bool) -> Option<Packet<'a>> {
        let header = UdpHeaderSlice::from_slice(self.payload).ok()?;
        let unfragmented = usize::from(header.length()).saturating_sub(self.payload.len());
        Some(Packet {
            source: SocketAddr::new(self.source, header.source_port()),
            destination: SocketAddr::new(self.destination, header.destination_port()),
            tcp: None,
            payload: &self.payload[header.slice().len()..],
            missing: self.missing.max(unfragmented),
            is_broadcast,
        })
    }
}

/// The EtherType and bytes within VXLAN or Geneve.
fn udp_tunnel<'a>(datagram: &Packet<'a>) -> Option<(u16, &'a [u8])> {
    const VXLAN_HAS_ID: u8 = 0x08;
    let bytes = datagram.payload;
    let first = *bytes.first()?;
    match datagram.destination.port() {
        port if VXLAN_PORTS.contains(&port) && first & VXLAN_HAS_ID != 0 => {
            let frame = bytes.get(8..)?;
            Some((ETHERNET_BRIDGING, frame)).filter(|_| be16(frame, 12) >= Some(FIRST_ETHER_TYPE))
        }
        // Version 0 leaves just the length of the options in the first byte.
        GENEVE_PORT if first < 64 => {
            let ether_type = be16(bytes, 2).filter(|found| *found >= FIRST_ETHER_TYPE)?;
            Some((ether_type, bytes.get(8 + 4 * usize::from(first)..)?))
        }
        _ => None,
    }
}

/// The EtherType and bytes within GRE.
fn gre(bytes: &[u8]) -> Option<(u16, &[u8])> {
    const CHECKSUM_KEY_AND_SEQUENCE: u8 = 0xb0;
    const HAS_SEQUENCE: u8 = 0x10;
    let flags = *bytes.first()?;
    let inner = bytes.get(4 + 4 * (flags & CHECKSUM_KEY_AND_SEQUENCE).count_ones() as usize..)?;
    match be16(bytes, 2)? {
        ERSPAN_2 if flags & HAS_SEQUENCE != 0 => Some((ETHERNET_BRIDGING, inner.get(8..)?)),
        ether_type => Some((ether_type, inner)),
    }
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
