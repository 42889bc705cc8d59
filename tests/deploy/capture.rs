//! A packet capture of one link, and the judgement of what crossed it.

use std::fs;

use harness::{Folder, Process, Run, command};

pub struct Capture {
    tcpdump: Process,
    folder: Folder,
}

pub struct Traffic {
    /// Each direction of each TCP connection, put back together, under its addresses and ports.
    pub streams: Vec<(String, Vec<u8>)>,
    /// tcpdump's account of the packets that were neither TCP nor ARP.
    pub other_packets: String,
}

impl Capture {
    pub fn start(link: &str) -> Self {
        let folder = Folder::new();
        let file = folder.path("link.pcap");
        let flags = "-n --immediate-mode --snapshot-length=66000 --buffer-size=65536";
        let tcpdump = command(&format!("tcpdump {flags} -i {link} -w {file}")).start();
        tcpdump.wait_for_line("listening on");
        Self { tcpdump, folder }
    }

    pub fn finish(mut self) -> Traffic {
        let totals = self.tcpdump.terminate().stderr;
        assert!(totals.contains("\n0 packets dropped by kernel"), "{totals}");
        let (file, flows) = (self.folder.path("link.pcap"), self.folder.path("flows"));
        // Its report wants the name of the user, who has none here. By default, it joins two
        // connections that reuse a port if their sequence numbers are within 16 MiB.
        let split = format!("tcpflow -r {file} -o {flows} -S enable_report=NO -m 131072");
        command(&split).run().success();
        let stream = |entry: fs::DirEntry| {
            let bytes = fs::read(entry.path()).expect("a stream");
            (entry.file_name().display().to_string(), bytes)
        };
        let others = format!("tcpdump -n -r {file} not tcp and not arp");
        Traffic {
            streams: fs::read_dir(flows)
                .expect("streams")
                .flatten()
                .map(stream)
                .collect(),
            other_packets: command(&others).run().success(),
        }
    }
}

impl Traffic {
    /// The streams that are anything but TLS records from their first byte, or that show a secret.
    pub fn plaintext(&self, secrets: &[&str]) -> Vec<&str> {
        let shows_secret = |bytes: &[u8]| {
            let text = String::from_utf8_lossy(bytes);
            secrets.iter().any(|secret| text.contains(secret))
        };
        (self.streams.iter())
            .filter(|(_, bytes)| !is_tls(bytes) || shows_secret(bytes))
            .map(|(name, _)| name.as_str())
            .collect()
    }
}

fn is_tls(mut stream: &[u8]) -> bool {
    const HANDSHAKE: u8 = 22;
    if stream.first() != Some(&HANDSHAKE) {
        return false;
    }
    while let [20..=23, 3, 1..=3, high, low, rest @ ..] = stream {
        // The capture may end inside a record.
        let length = usize::from(u16::from_be_bytes([*high, *low]));
        stream = rest.get(length..).unwrap_or_default();
    }
    stream.is_empty()
}
