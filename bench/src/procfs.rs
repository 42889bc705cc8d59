//! CPU time and memory, from /proc. On other systems they are unknown.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use crate::report::Hardware;

/// A process with its descendants, such as nginx with its workers.
#[derive(Clone, Debug)]
pub struct ProcessTree(Vec<u32>);

impl ProcessTree {
    pub fn of(root: u32) -> Self {
        let parent = |pid| field(&format!("/proc/{pid}/status"), "PPid")?.parse().ok();
        let parents: Vec<(u32, u32)> = numeric_entries("/proc")
            .filter_map(|pid| Some((pid, parent(pid)?)))
            .collect();
        let mut members = vec![root];
        let mut next = 0;
        while let Some(&member) = members.get(next) {
            let children = parents.iter().filter(|(_, parent)| *parent == member);
            members.extend(children.map(|(pid, _)| pid));
            next += 1;
        }
        Self(members)
    }

    pub fn this_process() -> Self {
        Self(vec![std::process::id()])
    }

    /// Reads `schedstat`, which counts nanoseconds; `stat` only samples at each tick.
    pub fn cpu(&self) -> CpuTimes {
        let threads = self.0.iter().flat_map(|pid| {
            numeric_entries(&format!("/proc/{pid}/task")).filter_map(move |thread| {
                let schedstat =
                    fs::read_to_string(format!("/proc/{pid}/task/{thread}/schedstat")).ok()?;
                Some((
                    thread,
                    Duration::from_nanos(schedstat.split(' ').next()?.parse().ok()?),
                ))
            })
        });
        CpuTimes(threads.collect())
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        let each = self
            .0
            .iter()
            .filter_map(|pid| size(&format!("/proc/{pid}/status"), "VmRSS"));
        each.reduce(|sum, bytes| sum + bytes)
    }
}

/// Time on a CPU, user and kernel, by thread.
pub struct CpuTimes(BTreeMap<u32, Duration>);

impl CpuTimes {
    pub fn since(mut self, earlier: &Self) -> Self {
        for (thread, time) in &mut self.0 {
            *time = time.saturating_sub(earlier.0.get(thread).copied().unwrap_or_default());
        }
        self
    }

    pub fn total(&self) -> Option<Duration> {
        (!self.0.is_empty()).then(|| self.0.values().sum())
    }

    pub fn busiest_thread(&self) -> Duration {
        self.0.values().copied().max().unwrap_or_default()
    }
}

/// CPU use by other processes, sampled while the load is paused.
#[derive(Default)]
pub struct BackgroundCpu {
    idle_ticks: u64,
    ticks: u64,
}

impl BackgroundCpu {
    pub async fn sample(&mut self, pause: Duration) {
        let before = ticks();
        tokio::time::sleep(pause).await;
        if let Some(((idle_before, before), (idle, all))) = before.zip(ticks()) {
            self.idle_ticks += idle.saturating_sub(idle_before);
            self.ticks += all.saturating_sub(before);
        }
    }

    /// The share of all CPUs that was in use, or stolen by the hypervisor.
    pub fn busy_share(&self) -> Option<f64> {
        (self.ticks > 0).then(|| 1.0 - self.idle_ticks as f64 / self.ticks as f64)
    }
}

/// Idle ticks and all ticks of the machine.
fn ticks() -> Option<(u64, u64)> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let columns = stat.split_whitespace().skip(1).take(8);
    let columns: Vec<u64> = columns.map_while(|ticks| ticks.parse().ok()).collect();
    Some((columns.get(3)? + columns.get(4)?, columns.iter().sum()))
}

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn hardware() -> Hardware {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    Hardware {
        cpu: field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into()),
        cpus: cpus(),
        memory_bytes: size("/proc/meminfo", "MemTotal"),
        system: format!("{} {}", std::env::consts::OS, release.trim()),
    }
}

fn numeric_entries(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The value of a `name: value` line.
fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = pairs.find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

fn size(file: &str, name: &str) -> Option<u64> {
    let kib: u64 = field(file, name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kib << 10)
}
