//! How fast does the audit read a capture? `cargo bench --bench capture` writes one of 1 GB and one
//! of a tenth of that, and times the audit on both and tshark on the larger. A number after `--`
//! sets the larger size, in MB.

#![allow(clippy::unwrap_used, reason = "a panic is how this benchmark fails")]

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Instant;

use harness::{
    Client, Dialogue, Folder, Link, PcapWriter, Pki, TcpScript, binary, noise, tls_dialogue,
};
use serde_json::Value;

const OPEN_AT_ONCE: usize = 500;
const ROUNDS: usize = 5;

fn main() {
    let megabytes = std::env::args()
        .find_map(|word| word.parse().ok())
        .unwrap_or(1000);
    let folder = Folder::new();
    let output = folder.path("output");
    println!("reader        MB    packets  connections  seconds  peak MiB");
    for size in [megabytes / 10, megabytes] {
        let file = folder.path("traffic.pcap");
        let (packets, connections) = write(&file, size * 1_000_000);
        let show = |reader, (seconds, mebibytes): (f64, u64)| {
            println!(
                "{reader:9} {size:6} {packets:10} {connections:12} {seconds:8.3} {mebibytes:9}"
            );
        };
        let audit = [
            &binary().display().to_string(),
            "audit",
            "--json",
            "--capture",
            &file,
        ];
        let mut rounds = Vec::from_iter((0..ROUNDS).map(|_| measure(&audit, &output)));
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        show("everyhop", rounds[ROUNDS / 2]);
        let report: Value = serde_json::from_slice(&fs::read(&output).unwrap()).unwrap();
        let flows = report["flows"].as_array().unwrap().iter();
        assert_eq!(
            flows
                .map(|flow| flow["connections"].as_u64().unwrap())
                .sum::<u64>(),
            connections
        );
        if size == megabytes {
            // The least that tshark can be asked for: conversations, with no filter and no fields.
            show(
                "tshark",
                measure(
                    &["tshark", "-n", "-q", "-z", "conv,tcp", "-r", &file],
                    &output,
                ),
            );
        }
    }
}

/// Seconds, and peak resident memory in MiB.
fn measure(words: &[&str], output: &str) -> (f64, u64) {
    let peak = format!("{output}.peak");
    let mut command = Command::new("time");
    command
        .args(["--quiet", "--format=%M", "--output", &peak])
        .args(words);
    let began = Instant::now();
    command
        .stdout(File::create(output).unwrap())
        .stderr(Stdio::null())
        .status()
        .expect("GNU time");
    let seconds = began.elapsed().as_secs_f64();
    (
        seconds,
        fs::read_to_string(peak)
            .unwrap()
            .trim()
            .parse::<u64>()
            .unwrap()
            >> 10,
    )
}

/// Interleaves TLS 1.3, TLS 1.2 and plaintext Redis, from 250 clients to 20 servers.
fn write(path: &str, bytes: usize) -> (u64, u64) {
    let pki = Pki::new();
    let server = pki.issue("server");
    let (request, page) = (noise(1, 300), noise(2, 28_000));
    let messages = [&request[..], &page].repeat(3);
    let redis = [
        (0, b"*2\r\n$3\r\nGET\r\n$5\r\nstock\r\n".to_vec()),
        (1, b"$3\r\n474\r\n".to_vec()),
    ];
    let dialogues: [(u16, Dialogue); 3] = [
        (443, tls_dialogue(&Client::new(&pki), &server, &messages)),
        (
            443,
            tls_dialogue(&Client::new(&pki).tls12(), &server, &messages),
        ),
        (6379, redis.iter().cycle().take(20).cloned().collect()),
    ];
    let mut writer = PcapWriter::new(BufWriter::new(File::create(path).unwrap()), Link::Ethernet);
    let (mut written, mut packets, mut connections) = (0, 0, 0u32);
    let mut open = Vec::new();
    while written < bytes || !open.is_empty() {
        while written < bytes && open.len() < OPEN_AT_ONCE {
            let (port, dialogue) = &dialogues[connections as usize % dialogues.len()];
            let client = SocketAddr::from((
                [10, 0, 1, (connections % 250) as u8],
                20_000 + (connections / 250 % 40_000) as u16,
            ));
            let server = SocketAddr::from(([10, 0, 2, (connections / 7 % 20) as u8], *port));
            let mut script =
                TcpScript::open(client, server, connections.wrapping_mul(2_654_435_761));
            dialogue
                .iter()
                .for_each(|(sender, bytes)| script.send(*sender, bytes));
            let all = script.close();
            // Each has a record header, and Ethernet, IP and TCP headers.
            written += all
                .iter()
                .map(|packet| 16 + 54 + packet.payload.len())
                .sum::<usize>();
            packets += all.len() as u64;
            connections += 1;
            open.push(all.into_iter());
        }
        open.retain_mut(|rest| rest.next().map(|packet| writer.write(&packet)).is_some());
    }
    writer.output.flush().unwrap();
    (packets, connections.into())
}
