//! The capture reader takes any bytes, and reads them the same however a pipe splits them.

use std::io::{self, Read};

use audit::capture::Reader;

/// Yields a few bytes at a time.
struct Pipe<'a>(&'a [u8]);

impl Read for Pipe<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = into.len().min(61);
        self.0.read(&mut into[..count])
    }
}

pub fn check(input: &[u8]) {
    assert_eq!(read(input), read(Pipe(input)));
}

fn read(input: impl Read) -> Option<String> {
    let mut reader = Reader::default();
    reader.read("input", input).ok()?;
    let (flows, coverage) = reader.finish(|server| server.port() == 8443);
    let connections: u64 = flows.iter().map(|flow| flow.connections).sum();
    assert!(connections + coverage.connections_without_payload <= coverage.packets);
    Some(serde_json::to_string(&(flows, coverage)).unwrap())
}
