//! PROXY headers, in and out. They are built and read here by hand, from the specification.

use std::io;
use std::net::{Ipv6Addr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use harness::{
    DEADLINE, Identity, Nginx, Peer, Port, Run, Server, Target, command, connect, curl, echo,
    openssl, wait_for,
};

use crate::rig::{Mode, Rig, access_log, assert_mentions, is_served, logged, wait_for_targets};

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const LOCAL: [u8; 2] = [0x20, 0x00];
const TCP4: [u8; 2] = [0x21, 0x11];
const TCP6: [u8; 2] = [0x21, 0x21];
/// From 192.0.2.1:1000 to 192.0.2.2:443.
const ADDRESSES: [u8; 12] = [192, 0, 2, 1, 192, 0, 2, 2, 0x03, 0xe8, 0x01, 0xbb];

fn with_length(start: &[u8], body: &[u8]) -> Vec<u8> {
    [start, &(body.len() as u16).to_be_bytes(), body].concat()
}

fn v2(kind: [u8; 2], body: &[u8]) -> Vec<u8> {
    with_length(&[SIGNATURE, &kind].concat(), body)
}

/// The command and family of a v2 header, and its body.
pub fn receive_header(socket: &mut TcpStream) -> io::Result<([u8; 2], Vec<u8>)> {
    let start = socket.receive(16)?;
    assert!(start.starts_with(SIGNATURE));
    let body = socket.receive(u16::from_be_bytes([start[14], start[15]]).into())?;
    Ok(([start[12], start[13]], body))
}

fn field(mut fields: &[u8], wanted: u8) -> Option<&[u8]> {
    while let [kind, high, low, rest @ ..] = fields {
        let value;
        (value, fields) = rest.split_at(u16::from_be_bytes([*high, *low]).into());
        if *kind == wanted {
            return Some(value);
        }
    }
    None
}

fn send_in_pieces(proxy: &Server, header: &[u8]) -> TcpStream {
    let mut socket = connect(proxy.addr()).unwrap();
    let mut rest = header;
    for size in [1, 4, 8, 2, 7] {
        let (piece, later) = rest.split_at(size.min(rest.len()));
        socket.send(piece).unwrap();
        thread::sleep(Duration::from_millis(5));
        rest = later;
    }
    socket.send(rest).unwrap();
    socket
}

#[test]
fn every_form_of_header_is_read_whole_or_in_pieces() {
    let long_field = with_length(&[0xea], &[7; 60_000]);
    let source = "2001:db8::1".parse::<Ipv6Addr>().unwrap().octets();
    let v6 = [&source, &source, &ADDRESSES[8..]].concat();
    let headers = [
        (
            b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 443\r\n".to_vec(),
            "192.0.2.1:1000",
        ),
        (
            b"PROXY TCP6 2001:db8::1 2001:db8::2 1000 443\r\n".to_vec(),
            "[2001:db8::1]:1000",
        ),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1:"),
        (v2(TCP4, &ADDRESSES), "192.0.2.1:1000"),
        (v2(TCP6, &v6), "[2001:db8::1]:1000"),
        (
            v2(TCP4, &[&ADDRESSES, &long_field[..]].concat()),
            "192.0.2.1:1000",
        ),
        (v2(LOCAL, &[]), "127.0.0.1:"),
        // The addresses of a LOCAL header must be ignored.
        (v2([LOCAL[0], TCP4[1]], &ADDRESSES), "127.0.0.1:"),
        (v2(LOCAL, &long_field), "127.0.0.1:"),
    ];
    for rig in [Rig::passthrough(), Rig::reencrypt()] {
        let target = rig.target(echo);
        let proxy = rig.proxy(target.addr(), "--accept-proxy-protocol 127.0.0.0/8");
        let mut lines = 0;
        let mut assert_logs = |client: &str| {
            lines += 1;
            assert_mentions(&access_log(&proxy, lines)[lines - 1]["client"], &[client]);
        };
        for (header, client) in &headers {
            let socket = send_in_pieces(&proxy, header);
            assert!(rig.client().handshake(socket).unwrap().echoes());
            assert_logs(client);

            let (connection, hello) = rig.client().hello();
            let mut socket = connect(proxy.addr()).unwrap();
            socket.send(&[&header[..], &hello].concat()).unwrap();
            assert!(rustls::StreamOwned::new(connection, socket).echoes());
            assert_logs(client);
        }
    }
}

#[test]
fn a_header_is_trusted_only_from_the_listed_networks_and_required_there() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);

    let proxy = rig.proxy(target.addr(), "--accept-proxy-protocol 10.0.0.0/8");
    let mut socket = connect(proxy.addr()).unwrap();
    socket.send(&v2(TCP4, &ADDRESSES)).unwrap();
    assert!(rig.client().handshake(socket).is_err());
    assert_mentions(
        &logged(&proxy, "bad_proxy_header")["client"],
        &["127.0.0.1:"],
    );
    assert!(is_served(&rig.client(), proxy.addr()));

    let proxy = rig.proxy(target.addr(), "--accept-proxy-protocol 127.0.0.1");
    assert!(!is_served(&rig.client(), proxy.addr()));
    assert_mentions(
        logged(&proxy, "bad_proxy_header"),
        &["no valid PROXY header"],
    );
}

#[test]
fn a_check_that_sends_a_header_and_closes_is_a_probe() {
    let rig = Rig::passthrough();
    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--accept-proxy-protocol 127.0.0.1");
    connect(proxy.addr())
        .unwrap()
        .send(&v2(LOCAL, &[]))
        .unwrap();
    proxy.wait_for_metric(
        r#"everyhop_proxy_connections_closed_total{outcome="probe"}"#,
        1,
    );
}

#[test]
fn the_header_that_is_sent_tells_of_the_client_and_its_tls() {
    let rig = Rig::reencrypt();
    let (report, headers) = mpsc::channel();
    let handshake = Target::tls(&rig.target_identity).alpn(&["h2"]).acceptor();
    let target = Target::tcp(move |mut socket| {
        let (kind, body) = receive_header(&mut socket)?;
        if kind != LOCAL {
            _ = report.send((kind, body));
        }
        echo(handshake(socket)?)
    });
    let flags = format!(
        "--send-proxy-protocol --accept-proxy-protocol 127.0.0.1 --client-ca {}",
        rig.pki.ca
    );
    let proxy = rig.proxy(target.addr(), &flags);
    let client = rig
        .client()
        .identity(&rig.pki.issue("shop"))
        .alpn(&["http/1.1", "h2"]);
    let socket = send_in_pieces(&proxy, &v2(TCP4, &ADDRESSES));
    let mut stream = client.handshake(socket).unwrap();
    assert!(stream.echoes());
    assert_eq!(stream.conn.alpn_protocol().unwrap(), b"h2");

    let (kind, body) = headers.recv_timeout(DEADLINE).unwrap();
    let (addresses, fields) = body.split_at(12);
    assert_eq!((kind, addresses), (TCP4, &ADDRESSES[..]));
    assert_eq!(field(fields, 0x01).unwrap(), b"h2");
    assert_eq!(field(fields, 0x02).unwrap(), b"localhost");
    let (verdict, tls) = field(fields, 0x20).unwrap().split_at(5);
    // TLS, with a certificate on this connection and in its session, which verified.
    assert_eq!(verdict, [0b111, 0, 0, 0, 0]);
    assert_eq!(field(tls, 0x21).unwrap(), b"TLSv1.3");
    assert_eq!(field(tls, 0x22).unwrap(), b"shop");
    assert_eq!(field(tls, 0x23).unwrap(), b"TLS_AES_128_GCM_SHA256");
}

#[test]
fn nginx_reads_the_header_of_clients_and_of_health_checks() {
    let answer = "return 200 $proxy_protocol_addr;";
    for rig in Rig::each_mode() {
        let nginx = match rig.mode {
            Mode::Offload => Nginx::start("proxy_protocol", answer),
            _ => Nginx::tls_with("http2 proxy_protocol", &rig.target_identity, answer),
        };
        let ca = &rig.pki.ca;
        let mut flags = "--send-proxy-protocol --health-path /".to_owned();
        if rig.mode == Mode::Passthrough {
            flags += &format!(" --target-ca {ca}");
        }
        let proxy = rig.proxy(nginx.addr(), &flags);
        wait_for_targets(&proxy, "healthy", 1);
        let line = format!(
            "--cacert {ca} --interface 127.0.0.9 https://{}/",
            proxy.addr()
        );
        assert_eq!(curl(&line).success(), "127.0.0.9");
    }
}

/// HAProxy computes the checksum.
#[test]
fn a_checksum_is_verified_and_other_fields_are_logged() {
    let rig = Rig::passthrough();
    let (report, headers) = mpsc::channel();
    let sink = Target::tcp(move |mut socket| {
        _ = report.send(receive_header(&mut socket)?);
        Ok(())
    });
    let port = Port::reserve();
    let config = format!(
        "listen tap\n bind {}\n timeout client 9s\n timeout server 9s\n timeout connect 9s\n \
         unique-id-format request-7\n server sink {} send-proxy-v2 proxy-v2-options crc32c,unique-id\n",
        port.addr(),
        sink.addr()
    );
    let _haproxy = command(&format!(
        "haproxy -f {}",
        rig.pki.folder.write("haproxy.cfg", config)
    ))
    .start();
    let _client = wait_for("HAProxy", || connect(port.addr()).ok());
    let (kind, body) = headers.recv_timeout(DEADLINE).unwrap();
    assert!(field(&body[12..], 0x03).is_some());

    let target = rig.target(echo);
    let proxy = rig.proxy(target.addr(), "--accept-proxy-protocol 127.0.0.1");
    let is_admitted = |header: &[u8]| {
        let stream = rig.client().handshake(send_in_pieces(&proxy, header));
        stream.is_ok_and(|mut stream| stream.echoes())
    };
    let mut header = v2(kind, &body);
    assert!(is_admitted(&header));
    assert_eq!(access_log(&proxy, 1)[0]["proxy_tlvs"], "0x05=request-7");
    header[19] ^= 1;
    assert!(!is_admitted(&header));
    assert_mentions(logged(&proxy, "bad_proxy_header"), &["CRC32C"]);

    let fields = [
        with_length(&[0xea], b"\x01vpce-08d2bf15"),
        with_length(&[0xee], b"\x01\n\""),
    ];
    assert!(is_admitted(&v2(
        TCP4,
        &[&ADDRESSES, &fields.concat()[..]].concat()
    )));
    let line = &access_log(&proxy, 3)[2];
    assert_eq!(line["vpc_endpoint_id"], "vpce-08d2bf15");
    assert_eq!(line["proxy_tlvs"], "0xee=010a22");
}

/// SPIRE gives every workload the same subject.
#[test]
fn a_spiffe_client_is_named_in_the_log_and_in_the_header() {
    const ID: &str = "spiffe://example.org/shop";
    let rig = Rig::new(Mode::Offload);
    let [cert, key] = ["spiffe.pem", "spiffe.key"].map(|name| rig.pki.folder.path(name));
    openssl(&format!(
        "req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {cert} -subj /C=US/O=SPIRE -addext subjectAltName=URI:{ID}"
    ))
    .success();
    let (report, headers) = mpsc::channel();
    let target = Target::tcp(move |mut socket| {
        _ = report.send(receive_header(&mut socket)?.1);
        echo(socket)
    });
    let flags = format!("--send-proxy-protocol --health-check none --client-ca {cert}");
    let proxy = rig.proxy(target.addr(), &flags);
    assert!(is_served(
        &rig.client().identity(&Identity::read(&cert, &key)),
        proxy.addr()
    ));

    assert_eq!(access_log(&proxy, 1)[0]["client_identity"], ID);
    let fields = &headers.recv_timeout(DEADLINE).unwrap()[12..];
    assert_eq!(field(fields, 0xe1).unwrap(), ID.as_bytes());
    assert_eq!(
        field(&field(fields, 0x20).unwrap()[5..], 0x22).unwrap(),
        ID.as_bytes()
    );
}
