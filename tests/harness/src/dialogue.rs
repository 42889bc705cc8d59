//! A real TLS session, held in memory and recorded.

use std::io::{self, Write};

use rustls::{Connection, ServerConnection};

use crate::client::Client;
use crate::pki::Identity;
use crate::target::Target;

/// What each end sends in turn: 0 is the client, and 1 the server.
pub type Dialogue = Vec<(usize, Vec<u8>)>;

/// A handshake, then each of `messages` from the client and the server in turn, and a clean close.
pub fn tls_dialogue(client: &Client, server: &Identity, messages: &[&[u8]]) -> Dialogue {
    let (connection, hello) = client.hello();
    let accepted = ServerConnection::new(Target::tls(server).config()).unwrap();
    let mut ends: [Connection; 2] = [connection.into(), accepted.into()];
    ends.iter_mut().for_each(|end| end.set_buffer_limit(None));
    let mut dialogue = Vec::new();
    deliver(&mut ends, &mut dialogue, 0, hello);
    for (at, message) in messages.iter().enumerate() {
        ends[at % 2].writer().write_all(message).unwrap();
        deliver(&mut ends, &mut dialogue, at % 2, Vec::new());
    }
    ends[0].send_close_notify();
    deliver(&mut ends, &mut dialogue, 0, Vec::new());
    dialogue
}

/// Passes bytes to and fro until neither end has any to send.
fn deliver(ends: &mut [Connection; 2], dialogue: &mut Dialogue, sender: usize, mut bytes: Vec<u8>) {
    while ends[sender].wants_write() {
        ends[sender].write_tls(&mut bytes).unwrap();
    }
    if bytes.is_empty() {
        return;
    }
    let (receiver, mut unread) = (&mut ends[1 - sender], &bytes[..]);
    while !unread.is_empty() {
        receiver.read_tls(&mut unread).unwrap();
        receiver.process_new_packets().unwrap();
        let _ = io::copy(&mut receiver.reader(), &mut io::sink());
    }
    dialogue.push((sender, bytes));
    deliver(ends, dialogue, 1 - sender, Vec::new());
}
