//! HTTP/2 by hand, for what no client does on demand.

use harness::{Client, ClientStream, Peer};

use crate::fixture::Backend;

/// One HTTP/2 frame.
pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

pub fn preface() -> Vec<u8> {
    [
        &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
        &frame(4, 0, 0, &[]),
    ]
    .concat()
}

/// The HEADERS frame of a GET, for a path of 127 bytes or more.
pub fn get(stream: u32, path: &str) -> Vec<u8> {
    let mut block = vec![0x82, 0x87, 0x01, 1, b'x', 0x04, 127];
    let mut rest = path.len() - 127;
    while rest >= 128 {
        block.push(rest as u8 | 128);
        rest >>= 7;
    }
    block.push(rest as u8);
    frame(1, 5, stream, &[&block, path.as_bytes()].concat())
}

pub fn cancel(stream: u32) -> Vec<u8> {
    frame(3, 0, stream, &8u32.to_be_bytes())
}

/// Reads frames up to the first of this kind, and returns its payload.
pub fn wait_for_frame(stream: &mut ClientStream, kind: u8) -> Vec<u8> {
    loop {
        let header = stream.receive(9).unwrap();
        let payload = stream
            .receive(u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize)
            .unwrap();
        if header[3] == kind {
            return payload;
        }
    }
}

pub fn open(backend: &Backend) -> ClientStream {
    let mut stream = Client::new(&backend.pki)
        .alpn(&["h2"])
        .connect(backend.addr())
        .unwrap();
    stream.send(&preface()).unwrap();
    wait_for_frame(&mut stream, 4);
    stream
}
