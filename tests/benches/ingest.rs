//! Times `everyhop ingest` and `export` against `redis-cli --pipe` sending ready-made commands.
//!
//! `cargo bench --bench ingest -- [RECORDS:LOCATIONS:csv|jsonl|versioned …]`. `follow` gives a feed's
//! latency, `memory` what order costs in Redis, and `scale` the time for ten million records.

#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use everyhop_redis::Scanner;
use harness::{Folder, Redis, Run, Tap, everyhop, wait_until};

const ROUNDS: usize = 3;
const CASES: [&str; 7] = [
    "1000000:10:csv",
    "1000000:10:jsonl",
    "1000000:10:versioned",
    "1000000:1:csv",
    "scale",
    "memory",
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
            ["scale"] => scale(),
            ["memory"] => memory(),
            _ => follow(),
        }
    }
}

fn load(records: usize, locations: usize, format: &str) {
    let folder = Folder::new();
    let flags = write_file(&folder, records, locations, format);
    let commands = [folder.path("same"), folder.path("bare")];
    write_commands(&flags, &commands);

    let mut times = [const { Vec::new() }; 5];
    let mut peaks = [0; 5];
    for _ in 0..ROUNDS {
        let mut round = Vec::new();
        let mut keys = Vec::new();
        for commands in &commands {
            let redis = Redis::plain();
            let mut pipe = Command::new("redis-cli");
            pipe.args(["-u", &redis.url(), "--pipe"]);
            round.push(measure(pipe.stdin(File::open(commands).unwrap())));
            keys.push(redis.query::<usize>(&["DBSIZE"]));
        }
        let redis = Redis::plain();
        for command in [
            &format!("ingest {flags}"),
            &format!("ingest {flags}"),
            "export",
        ] {
            round.push(measure(&mut everyhop(&format!(
                "{command} {}",
                redis.flags()
            ))));
        }
        // `ingest` also has its state.
        assert_eq!(keys, [redis.query::<usize>(&["DBSIZE"]) - 1; 2]);
        for (index, (time, peak)) in round.into_iter().enumerate() {
            times[index].push(time);
            peaks[index] = peaks[index].max(peak >> 10);
        }
    }
    let [same, bare, first, again, export] = times.map(|times| percentile(times, 50).as_secs_f64());
    println!(
        "{records} records, {locations} per SKU, {format}: ingest {first:.2} s in {} MiB; \
         pipe of the same commands {same:.2} s ({:.2}x), of bare HSETs {bare:.2} s ({:.2}x); \
         unchanged again {again:.2} s; export {export:.2} s in {} MiB",
        peaks[2],
        first / same,
        first / bare,
        peaks[4]
    );
}

fn scale() {
    for records in [1_000_000, 10_000_000] {
        let folder = Folder::new();
        let flags = write_file(&folder, records, 10, "csv");
        let redis = Redis::plain();
        for command in [&format!("ingest {flags}"), "export"] {
            let (time, peak) = measure(&mut everyhop(&format!("{command} {}", redis.flags())));
            println!(
                "{records} records, {command:.6}: {time:.2?} in {} MiB",
                peak >> 10
            );
        }
    }
}

/// Redis's memory for each record: of the views, of versions, and of a feed's marks during a load.
fn memory() {
    const RECORDS: usize = 100_000;
    for locations in [10, 1] {
        let used = |format, is_marked: bool| {
            let folder = Folder::new();
            let flags = write_file(&folder, RECORDS, locations, format);
            let redis = Redis::builder()
                .args("--hash-max-listpack-value 256")
                .start();
            let used = || {
                redis
                    .query::<redis::InfoDict>(&["INFO", "memory"])
                    .get::<usize>("used_memory")
                    .unwrap()
            };
            let before = used();
            let _load = is_marked.then(|| {
                let load = everyhop(&format!("ingest - {}", redis.flags())).start();
                wait_until("the lease", || redis.query(&["EXISTS", "{sku:}:state"]));
                load
            });
            let mode = if is_marked { "--follow" } else { "" };
            measure(&mut everyhop(&format!(
                "ingest {flags} {mode} {}",
                redis.flags()
            )));
            (used() - before) / RECORDS
        };
        let views = used("jsonl", false);
        println!(
            "{locations} per SKU, bytes a record: views {views}, versions {}, marks {}",
            used("versioned", false) - views,
            used("jsonl", true) - views
        );
    }
}

/// Returns the arguments that load it. The rows go location by location, so a SKU's rows are far apart.
fn write_file(folder: &Folder, records: usize, locations: usize, format: &str) -> String {
    let path = folder.path("stock");
    let mut file = BufWriter::new(File::create(&path).unwrap());
    let mut random = fastrand::Rng::with_seed(8);
    match format {
        "csv" => writeln!(file, "sku,location,quantity,price").unwrap(),
        "versioned" => writeln!(file, "sku,location,quantity,price,version").unwrap(),
        _ => {}
    }
    let skus = records / locations;
    for row in 0..records {
        let sku = row % skus * 7_919;
        let location = row / skus;
        let quantity = random.u32(..500);
        let price = random.u32(1..200);
        let version = 1_772_000_000_000 + row;
        match format {
            "csv" => writeln!(file, "SKU-{sku:010},store-{location:03},{quantity},{price}.90"),
            "versioned" => writeln!(file, "SKU-{sku:010},store-{location:03},{quantity},{price}.90,{version}"),
            _ => writeln!(
                file,
                r#"{{"sku":"SKU-{sku:010}","location":"store-{location:03}","quantity":{quantity},"price":"{price}.90"}}"#
            ),
        }
        .unwrap();
    }
    match format {
        "versioned" => format!("{path} --keep price --version-column version"),
        _ => format!("{path} --keep price"),
    }
}

/// Records what `ingest` sends to an empty store. One file gets its script calls, without their
/// deadline. The other gets only the commands inside them, in a transaction for each SKU.
fn write_commands(flags: &str, paths: &[String; 2]) {
    let redis = Redis::plain();
    let tap = Tap::before(redis.addr());
    measure(&mut everyhop(&format!(
        "ingest {flags} --redis redis://{}",
        tap.addr()
    )));
    let sent = tap.streams().into_iter().max_by_key(Vec::len).unwrap();
    let [mut same, mut bare] = paths
        .each_ref()
        .map(|path| BufWriter::new(File::create(path).unwrap()));
    let mut scanner = Scanner::default();
    let mut rest = &sent[..];
    while let Some(command) = scanner.scan(rest).unwrap() {
        rest = &rest[command.raw.len()..];
        let mut words: Vec<&[u8]> = command.strings().collect();
        if !words[0].starts_with(b"EVAL") || !words[3].ends_with(b":marks") {
            continue;
        }
        let number = |word: &[u8]| str::from_utf8(word).unwrap().parse::<usize>().unwrap();
        let deadline = 3 + number(words[2]);
        words[deadline] = b"9999999999";
        same.write_all(&redis::Cmd::new().arg(&words).get_packed_command())
            .unwrap();

        let mut transaction = redis::pipe();
        for mut packed in words[deadline + 4 + number(words[deadline + 1])..]
            .iter()
            .copied()
        {
            let mut write = redis::Cmd::new();
            while let [0xD9, len, more @ ..] = packed {
                let word;
                (word, packed) = more.split_at(usize::from(*len));
                write.arg(word);
            }
            transaction.add_command(write);
        }
        bare.write_all(&transaction.atomic().get_packed_pipeline())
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
