//! Times `everyhop ingest` against `redis-cli --pipe` sending the same writes, ready-made.
//!
//! `cargo bench --bench ingest -- [RECORDS:LOCATIONS:csv|jsonl …]`, or `-- follow` for latency.

#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use harness::{Folder, Redis, Run, everyhop};
use inventory::format::View;

const ROUNDS: usize = 3;
const CASES: [&str; 5] = [
    "100000:10:csv",
    "1000000:10:csv",
    "1000000:10:jsonl",
    "1000000:1:csv",
    "follow",
];

fn main() {
    let named: Vec<String> = std::env::args()
        .skip(1)
        .filter(|arg| arg != "--bench")
        .collect();
    let cases = if named.is_empty() {
        CASES.map(String::from).to_vec()
    } else {
        named
    };
    for case in cases {
        match case.split(':').collect::<Vec<_>>()[..] {
            [records, locations, format] => {
                load(records.parse().unwrap(), locations.parse().unwrap(), format);
            }
            _ => follow(),
        }
    }
}

fn load(records: usize, locations: usize, format: &str) {
    let folder = Folder::new();
    let file = folder.path("stock");
    let commands = folder.path("commands");
    write_file(&file, records, locations, format);
    write_commands(&file, &commands);

    let mut piped = Vec::new();
    let mut first = Vec::new();
    let mut again = Vec::new();
    let mut peak = 0;
    for _ in 0..ROUNDS {
        let redis = Redis::plain();
        let mut pipe = Command::new("redis-cli");
        pipe.args(["-u", &redis.url(), "--pipe"]);
        piped.push(measure(pipe.stdin(File::open(&commands).unwrap())).0);
        let keys: usize = redis.query(&["DBSIZE"]);

        let redis = Redis::plain();
        for times in [&mut first, &mut again] {
            let (time, memory) =
                measure(&mut everyhop(&format!("ingest {file} {}", redis.flags())));
            times.push(time);
            peak = peak.max(memory);
        }
        assert_eq!(redis.query::<usize>(&["DBSIZE"]), keys);
    }
    let [piped, first, again] =
        [piped, first, again].map(|times| percentile(times, 50).as_secs_f64());
    println!(
        "{records} records, {locations} per SKU, {format}: pipe {piped:.2} s, ingest {first:.2} s \
         ({:.2}x), unchanged again {again:.2} s, peak {} MiB",
        first / piped,
        peak >> 10
    );
}

/// The rows go location by location, so a SKU's rows are far apart.
fn write_file(path: &str, records: usize, locations: usize, format: &str) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    let mut random = fastrand::Rng::with_seed(8);
    if format == "csv" {
        writeln!(file, "sku,location,quantity,price").unwrap();
    }
    let skus = records / locations;
    for row in 0..records {
        let sku = row % skus * 7_919;
        let location = row / skus;
        let quantity = random.u32(..500);
        let price = random.u32(1..200);
        match format {
            "csv" => writeln!(file, "SKU-{sku:010},store-{location:03},{quantity},{price}.90"),
            _ => writeln!(
                file,
                r#"{{"sku":"SKU-{sku:010}","location":"store-{location:03}","quantity":{quantity},"price":"{price}.90"}}"#
            ),
        }
        .unwrap();
    }
}

/// What `ingest` sends to an empty store: a transaction of two HSETs for each SKU.
fn write_commands(file: &str, path: &str) {
    let inventory = inventory::read(file.as_ref(), &Default::default()).unwrap();
    let mut commands = BufWriter::new(File::create(path).unwrap());
    for sku in inventory.catalogue.skus() {
        let mut transaction = redis::pipe();
        for view in View::ALL {
            transaction.cmd("HSET").arg(view.key(sku.name().as_bytes()));
            for record in sku.records() {
                transaction.arg(record.location()).arg(record.json(view));
            }
        }
        commands
            .write_all(&transaction.atomic().get_packed_pipeline())
            .unwrap();
    }
}

/// A command's wall time, and its peak resident memory in KiB.
fn measure(command: &mut Command) -> (Duration, u64) {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    loop {
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success());
            return (start.elapsed(), peak);
        }
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let mark = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        peak = mark.map_or(peak, |mark| {
            mark.trim_end_matches("kB").trim().parse().unwrap()
        });
        std::thread::sleep(Duration::from_millis(3));
    }
}

/// The time from writing a line to reading its record from Redis.
fn follow() {
    let redis = Redis::plain();
    let mut process = everyhop(&format!("ingest - --follow {}", redis.flags())).start();
    let mut feed = process.take_stdin();
    let mut reader = redis.connection();
    let mut update = |quantity: u32| {
        let record = format!(r#"{{"sku":"A","location":"L","quantity":{quantity}}}"#);
        std::thread::sleep(Duration::from_millis(1));
        let start = Instant::now();
        feed.write_all(format!("{record}\n").as_bytes()).unwrap();
        let read = redis::cmd("HGET").arg("{sku:A}:full").arg("L").clone();
        while read.query::<Option<String>>(&mut reader).unwrap().as_ref() != Some(&record) {}
        start.elapsed()
    };
    update(0);
    let times: Vec<Duration> = (1..=2_000).map(update).collect();
    let [p50, p99, max] = [50, 99, 100].map(|rank| percentile(times.clone(), rank));
    println!("follow, line to readable: p50 {p50:.2?}, p99 {p99:.2?}, max {max:.2?}");
}

fn percentile(mut times: Vec<Duration>, rank: usize) -> Duration {
    times.sort();
    times[(times.len() - 1) * rank / 100]
}
