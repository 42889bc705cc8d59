//! Traffic for captures that the tests write.

use std::sync::LazyLock;

use harness::{Client, Dialogue, Packet, Pki, TcpScript, noise, tls_dialogue};

pub const CLIENT: &str = "192.0.2.1:40000";
pub const SERVER: &str = "192.0.2.2:8443";
/// It must reach no output.
pub const SECRET: &str = "hunter2-the-secret";

pub static TLS13: LazyLock<Dialogue> = LazyLock::new(|| tls(|client| client));
pub static TLS12: LazyLock<Dialogue> = LazyLock::new(|| tls(Client::tls12));

fn tls(choose: fn(Client) -> Client) -> Dialogue {
    let pki = Pki::new();
    let messages: [&[u8]; 4] = [
        SECRET.as_bytes(),
        &noise(1, 20_000),
        &noise(2, 200),
        &noise(3, 3000),
    ];
    tls_dialogue(
        &choose(Client::new(&pki)),
        &pki.leaf("server").rsa().issue(),
        &messages,
    )
}

pub fn turns(turns: &[(usize, &[u8])]) -> Dialogue {
    turns
        .iter()
        .map(|(sender, bytes)| (*sender, bytes.to_vec()))
        .collect()
}

pub fn redis() -> Dialogue {
    let auth = format!("*2\r\n$4\r\nAUTH\r\n${}\r\n{SECRET}\r\n", SECRET.len());
    turns(&[(0, auth.as_bytes()), (1, b"+OK\r\n")])
}

pub fn connection(client: &str, server: &str, dialogue: &Dialogue) -> Vec<Packet> {
    segmented(client, server, dialogue, 1448, 7)
}

pub fn segmented(
    client: &str,
    server: &str,
    dialogue: &Dialogue,
    segment_bytes: usize,
    first_sequence: u32,
) -> Vec<Packet> {
    let [client, server] = [client, server].map(|end| end.parse().expect("an address"));
    let mut script = TcpScript::open(client, server, first_sequence);
    script.segment_bytes = segment_bytes;
    dialogue
        .iter()
        .for_each(|(sender, bytes)| script.send(*sender, bytes));
    script.close()
}

/// What each protocol sends before TLS, with the protocol's name.
pub fn preambles() -> Vec<(Option<&'static str>, Dialogue)> {
    let greeting = [&b"\x4a\0\0\0\x0a8.0.36\0"[..], &[7; 66]].concat();
    let ssl_request = [
        &[32, 0, 0, 1, 0x05, 0xaa, 0, 0, 0, 0, 0, 1, 45][..],
        &[0; 23],
    ]
    .concat();
    let proxy_v2 =
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\x9c\x40\x20\xfb";
    vec![
        (None, Vec::new()),
        (
            None,
            turns(&[(0, b"PROXY TCP4 192.0.2.1 192.0.2.2 40000 8443\r\n")]),
        ),
        (
            Some("postgresql"),
            turns(&[
                (0, proxy_v2),
                (0, b"\0\0\0\x08\x04\xd2\x16\x30"),
                (1, b"N"),
                (0, b"\0\0\0\x08\x04\xd2\x16\x2f"),
                (1, b"S"),
            ]),
        ),
        (Some("mysql"), turns(&[(1, &greeting), (0, &ssl_request)])),
        (
            Some("smtp"),
            turns(&[
                (1, b"220 mail.test ESMTP\r\n"),
                (0, b"ehlo app.test\r\n"),
                (1, b"250-mail.test\r\n250 STARTTLS\r\n"),
                (0, b"STARTTLS\r\n"),
                (1, b"220 Go ahead\r\n"),
            ]),
        ),
        (
            Some("imap"),
            turns(&[
                (1, b"* OK ready\r\n"),
                (0, b"a1 STARTTLS\r\n"),
                (1, b"a1 OK begin\r\n"),
            ]),
        ),
        (
            Some("ldap"),
            turns(&[
                (
                    0,
                    b"\x30\x1d\x02\x01\x01\x77\x18\x80\x161.3.6.1.4.1.1466.20037",
                ),
                (1, b"\x30\x0c\x02\x01\x01\x78\x07\x0a\x01\0\x04\0\x04\0"),
            ]),
        ),
    ]
}
