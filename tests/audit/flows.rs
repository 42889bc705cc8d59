//! How the capture reader classifies connections, however they were captured.

use audit::capture::Reader;
use harness::{Dialogue, Link, Packet, PcapWriter, noise};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::traffic::{
    CLIENT, SERVER, TLS12, TLS13, connection, preambles, redis, segmented, turns,
};

fn read(capture: &[u8]) -> Vec<Value> {
    let mut reader = Reader::default();
    reader.read("test", capture).expect("a capture");
    let (flows, _) = reader.finish(|server| server.port() == 50_000);
    flows.iter().map(|flow| json!(flow)).collect()
}

#[track_caller]
fn only_flow(packets: &[Packet]) -> Value {
    let mut flows = read(&PcapWriter::of(packets));
    assert_eq!(flows.len(), 1, "{flows:?}");
    flows.remove(0)
}

#[track_caller]
fn class(dialogue: &Dialogue) -> Value {
    only_flow(&connection(CLIENT, SERVER, dialogue))["class"].take()
}

/// A session of either version after one of the preambles, with the protocol and the version.
fn any_session() -> impl Strategy<Value = (usize, bool)> {
    (0..preambles().len(), any::<bool>())
}

fn session((preamble, is_tls13): (usize, bool)) -> Dialogue {
    let tls = if is_tls13 { &TLS13 } else { &TLS12 };
    [preambles().swap_remove(preamble).1, tls.to_vec()].concat()
}

proptest! {
    #![proptest_config(seed::proptest(96))]

    #[test]
    fn tls_is_read_whole_however_it_is_cut_repeated_and_reordered(
        kind in any_session(), size in prop_oneof![1..9usize, 9..1500usize], wraps: bool, seed: u64, has_syn: bool,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut dialogue = session(kind);
        dialogue.retain(|(_, bytes)| size > 8 || bytes.len() < 10_000);
        let first_sequence = if wraps { u32::MAX - 900 } else { 7 };
        let mut packets = Vec::new();
        for packet in segmented(CLIENT, SERVER, &dialogue, size, first_sequence).into_iter().skip(if has_syn { 0 } else { 3 }) {
            packets.extend(std::iter::repeat_n(packet, random.usize(1..3)));
        }
        packets.chunks_mut(5).for_each(|near| random.shuffle(near));
        let flow = only_flow(&packets);
        prop_assert_eq!(&flow["class"], "tls");
        prop_assert_eq!(&flow["server"], SERVER);
        prop_assert_eq!(&flow["connections"], 1);
        prop_assert_eq!(&flow["protocol"], &json!(preambles()[kind.0].0));
        prop_assert_eq!(&flow["server_names"], &json!(["localhost"]));
        let (version, group) = if kind.1 { ("TLS 1.3", "X25519MLKEM768") } else { ("TLS 1.2", "P-384") };
        prop_assert_eq!(&flow["versions"], &json!([version]));
        prop_assert_eq!(&flow["groups"], &json!([group]));
    }

    #[test]
    fn what_a_capture_lacks_never_makes_tls_plaintext(
        kind in any_session(), size in 100..1500usize, seed: u64, loss in 0..40u8,
        snap_length in prop_oneof![54..200usize, Just(9999)], start in 0..30usize, end in 0..30usize,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let packets = segmented(CLIENT, SERVER, &session(kind), size, 7);
        let mut writer = PcapWriter::new(Vec::new(), Link::Ethernet);
        writer.snap_length = snap_length;
        for packet in packets[..packets.len().saturating_sub(end)].iter().skip(start).filter(|_| random.u8(..100) >= loss) {
            writer.write(packet);
        }
        for flow in read(&writer.output) {
            prop_assert_ne!(&flow["class"], "plaintext");
            let version = if kind.1 { "TLS 1.3" } else { "TLS 1.2" };
            prop_assert!([json!([]), json!([version])].contains(&flow["versions"]), "{flow}");
        }
    }

    #[test]
    fn one_lost_segment_in_a_long_session_leaves_it_tls(is_tls13: bool, size in 500..1500usize, lost in 0..10usize) {
        let mut packets = segmented(CLIENT, SERVER, &session((0, is_tls13)), size, 7);
        let page = (0..packets.len()).rfind(|at| packets[*at].payload.starts_with(&[23, 3, 3, 0x40])).expect("a full record");
        packets.remove(page + lost);
        let flow = only_flow(&packets);
        prop_assert_eq!((&flow["class"], &flow["incomplete_connections"]), (&json!("tls"), &json!(1)));
    }

    #[test]
    fn plaintext_anywhere_in_a_session_is_found(kind in any_session(), at: prop::sample::Index, sender in 0..2usize, size in 1..1500usize) {
        let mut dialogue = session(kind);
        dialogue.retain(|(_, bytes)| bytes.len() < 10_000);
        // Before TLS, a server's free text is part of some preambles.
        let first = if sender == 1 { preambles()[kind.0].1.len() + 2 } else { 0 };
        let text = b"sku,location,quantity\nSKU-00001,CHI-1,474\nSKU-00001,AMS-1,333\n".repeat(3);
        dialogue.insert(first + at.index(dialogue.len() + 1 - first), (sender, text));
        prop_assert_eq!(&only_flow(&segmented(CLIENT, SERVER, &dialogue, size, 7))["class"], "plaintext");
    }

    #[test]
    fn entropy_never_proves_encryption(seed: u64, length in 16..40_000usize, has_syn: bool) {
        let dialogue = turns(&[(0, &noise(seed, length)), (1, &noise(!seed, length))]);
        let packets = connection(CLIENT, SERVER, &dialogue);
        prop_assert_eq!(&only_flow(&packets[if has_syn { 0 } else { 3 }..])["class"], "unknown");
        let datagram = Packet::udp(CLIENT, "192.0.2.2:443", &noise(seed, length.min(1200)));
        prop_assert_eq!(&only_flow(&[datagram])["class"], "unknown");
    }
}

#[test]
fn every_link_and_tunnel_gives_the_inner_flow_in_both_families() {
    for link in Link::ALL {
        let mut writer = PcapWriter::new(Vec::new(), link);
        let packets = [
            connection(CLIENT, SERVER, &TLS13),
            connection("[2001:db8::1]:40000", "[2001:db8::2]:6379", &redis()),
        ];
        packets
            .iter()
            .flatten()
            .for_each(|packet| writer.write(packet));
        let flows = read(&writer.output);
        let found = Vec::from_iter(
            flows
                .iter()
                .map(|flow| json!([flow["client"], flow["server"], flow["class"]])),
        );
        let expected = [
            json!(["192.0.2.1", SERVER, "tls"]),
            json!(["2001:db8::1", "[2001:db8::2]:6379", "plaintext"]),
        ];
        assert_eq!(found, expected, "{link:?}");
    }
}

#[test]
fn a_flow_is_the_worst_of_its_connections_even_on_one_port() {
    let plaintext = redis();
    let sessions = [&*TLS13, &plaintext, &TLS13]
        .into_iter()
        .zip([7, 9000, 1 << 31]);
    let packets = Vec::from_iter(
        sessions.flat_map(|(dialogue, first)| segmented(CLIENT, SERVER, dialogue, 1448, first)),
    );
    let flow = only_flow(&packets);
    assert_eq!(
        json!([flow["class"], flow["protocol"], flow["connections"]]),
        json!(["plaintext", "redis", 3])
    );
}

#[test]
fn a_capture_that_begins_in_mid_record_finds_the_chain_and_no_version() {
    let packets = connection(CLIENT, SERVER, &TLS13);
    let page = packets
        .iter()
        .position(|packet| packet.payload.starts_with(&[23, 3, 3, 0x40]));
    let flow = only_flow(&packets[page.expect("a full record") + 2..]);
    assert_eq!(
        json!([flow["class"], flow["versions"], flow["unseen_handshakes"]]),
        json!(["tls", [], 1])
    );
}

#[test]
fn readable_records_are_plaintext_even_without_their_handshake() {
    // As under a NULL cipher: the data, and then its MAC.
    let record =
        |data: &[u8]| [&[23, 3, 3, 0, data.len() as u8 + 20], data, &noise(1, 20)].concat();
    let rows = b"sku,location,quantity\nSKU-00001,CHI-1,474\nSKU-00001,AMS-1,333\n";
    for (request, expected) in [
        (&b"GET / HTTP/1.0\r\n\r\n"[..], "plaintext"),
        (&rows[..], "plaintext"),
        (&noise(2, 60)[..], "tls"),
    ] {
        let dialogue = vec![(0, record(request)), (1, record(&noise(3, 60)))];
        let late = connection("192.0.2.1:40001", SERVER, &dialogue).split_off(3);
        let flow = only_flow(&[connection(CLIENT, SERVER, &TLS12), late].concat());
        assert_eq!(flow["class"], expected);
    }
}

#[test]
fn one_direction_alone_is_not_tls() {
    let mut packets = connection(CLIENT, SERVER, &TLS13);
    packets.retain(|packet| packet.source.to_string() == CLIENT);
    assert_eq!(only_flow(&packets)["class"], "unknown");
}

#[test]
fn only_what_a_protocol_defines_may_precede_tls() {
    let before_tls = |before: &[(usize, &[u8])]| class(&[turns(before), TLS13.to_vec()].concat());
    let greeting = (1, &b"220 mail.test\r\n"[..]);
    assert_eq!(
        before_tls(&[
            greeting,
            (0, b"EHLO a\r\nAUTH PLAIN AGEAYg==\r\nSTARTTLS\r\n")
        ]),
        "plaintext"
    );
    assert_eq!(
        before_tls(&[(0, b"CONNECT a.test:443 HTTP/1.1\r\n\r\n")]),
        "plaintext"
    );
    assert_eq!(before_tls(&[(0, &noise(1, 40))]), "unknown");
    assert_eq!(
        class(&turns(&[(
            0,
            b"SSH-2.0-x\r\nthe rest is in the clear, all of it\n"
        )])),
        "plaintext"
    );
}

#[test]
fn ssh_is_encrypted_once_its_keys_are_in_use_and_its_lists_are_not_data() {
    let packet = |kind: u8, body: &[u8]| {
        let padding = 8 + (8 - (6 + body.len()) % 8) % 8;
        [
            &(2 + body.len() as u32 + padding as u32).to_be_bytes()[..],
            &[padding as u8, kind],
            body,
            &vec![0; padding],
        ]
        .concat()
    };
    let lists = packet(20, &b"umac-64-etm@openssh.com,hmac-sha2-256,".repeat(9));
    let messages = [
        b"SSH-2.0-OpenSSH_9.2\r\n".to_vec(),
        lists,
        packet(21, &[]),
        noise(1, 999),
    ];
    let dialogue = Vec::from_iter(
        messages
            .iter()
            .flat_map(|bytes| [(0, bytes.clone()), (1, bytes.clone())]),
    );
    assert_eq!(class(&dialogue), "encrypted");
    assert_eq!(
        only_flow(&connection(CLIENT, SERVER, &dialogue)[7..])["class"],
        "unknown"
    );
}

#[test]
fn health_checks_do_not_spoil_a_flow_and_do_not_make_one_pass() {
    let (_, mysql) = preambles().swap_remove(3);
    let check = connection("192.0.2.1:40001", SERVER, &mysql[..1].to_vec());
    assert_eq!(only_flow(&check)["class"], "unknown");
    let session = connection(CLIENT, SERVER, &[mysql, TLS13.to_vec()].concat());
    assert_eq!(only_flow(&[check, session].concat())["class"], "tls");
    assert!(read(&PcapWriter::of(&connection(CLIENT, SERVER, &Vec::new()))).is_empty());
}

#[test]
fn without_a_syn_the_server_is_found_by_role_then_by_declaration_then_by_port() {
    let opaque = turns(&[(1, &noise(1, 99)), (0, &noise(2, 99))]);
    for (server, dialogue, expected) in [
        ("192.0.2.2:60000", &*TLS13, "192.0.2.2:60000"),
        ("192.0.2.2:60000", &redis(), "192.0.2.2:60000"),
        ("192.0.2.2:50000", &opaque, "192.0.2.2:50000"),
        ("192.0.2.2:60000", &opaque, CLIENT),
    ] {
        assert_eq!(
            only_flow(&connection(CLIENT, server, dialogue)[3..])["server"],
            expected
        );
    }
}

#[test]
fn datagrams_are_known_by_their_content_and_not_by_their_port() {
    let padded = |start: &[u8], length: usize| [start, &noise(1, length - start.len())].concat();
    let query = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01".to_vec();
    for (server, payloads, expected) in [
        (
            "192.0.2.2:53",
            vec![query],
            json!(["plaintext", "dns", true]),
        ),
        (
            "192.0.2.2:53",
            vec![b"stock.level:474|g\n".to_vec()],
            json!(["plaintext", null, false]),
        ),
        (
            "192.0.2.2:123",
            vec![padded(&[0x23], 48)],
            json!(["plaintext", "ntp", true]),
        ),
        (
            "239.255.255.250:1900",
            vec![noise(1, 99)],
            json!(["plaintext", "multicast", true]),
        ),
        (
            "192.0.2.2:51820",
            vec![padded(&[1, 0, 0, 0], 148), padded(&[4, 0, 0, 0], 96)],
            json!(["encrypted", "wireguard", false]),
        ),
        (
            "192.0.2.2:443",
            vec![padded(&[0xc0, 0, 0, 0, 1, 8], 1200), padded(&[0x41], 80)],
            json!(["encrypted", "quic", false]),
        ),
        (
            "192.0.2.2:443",
            vec![
                padded(&[0xc0, 0, 0, 0, 1, 8], 1200),
                b"stock.level:474|g\n".repeat(3),
            ],
            json!(["plaintext", "quic", false]),
        ),
        (
            "192.0.2.2:443",
            vec![padded(&[0x41], 80)],
            json!(["unknown", null, false]),
        ),
    ] {
        let flow = only_flow(&Vec::from_iter(
            payloads
                .iter()
                .map(|payload| Packet::udp(CLIENT, server, payload)),
        ));
        assert_eq!(
            json!([flow["class"], flow["protocol"], flow["background"]]),
            expected,
            "{server}"
        );
    }
}
