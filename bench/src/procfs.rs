//! CPU time and memory, from /proc. On other systems they are unknown.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::report::Hardware;

const PARENT: usize = 4;
/// `cutime` and `cstime`: the time of the children that it has waited for.
const CHILDREN_TICKS: RangeInclusive<usize> = 16..=17;

/// Processes whose CPU time and memory are counted together.
#[derive(Clone, Debug)]
pub enum Processes {
    /// Just these, which start no others.
    Listed(Vec<u32>),
    /// These and their descendants of the moment, such as nginx with its workers.
    Trees(Vec<u32>),
}

impl Processes {
    pub fn ids(&self) -> Vec<u32> {
        let mut members = match self {
            Self::Listed(ids) => return ids.clone(),
            Self::Trees(roots) => roots.clone(),
        };
        let parents: Vec<(u32, u32)> = numeric_entries("/proc")
            .filter_map(|pid| Some((pid, *stat(pid, PARENT..=PARENT)?.first()? as u32)))
            .collect();
        let mut next = 0;
        while let Some(&member) = members.get(next) {
            let children = parents.iter().filter(|(_, parent)| *parent == member);
            members.extend(children.map(|(pid, _)| pid));
            next += 1;
        }
        members
    }

    /// User and kernel time so far, with that of the threads and children that have ended.
    pub fn cpu(&self) -> Option<Duration> {
        let each = self.ids().into_iter().filter_map(|pid| {
            let ticks: u64 = stat(pid, CHILDREN_TICKS)?.iter().sum();
            let ticks_per_second = rustix::param::clock_ticks_per_second() as f64;
            Some(cpu_clock(pid)? + Duration::from_secs_f64(ticks as f64 / ticks_per_second))
        });
        each.reduce(|sum, time| sum + time)
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        let each = self.ids().into_iter().filter_map(resident_bytes);
        each.reduce(|sum, bytes| sum + bytes)
    }
}

/// None for a process that does not exist, or has ended and awaits its parent.
pub fn resident_bytes(pid: u32) -> Option<u64> {
    size(&format!("/proc/{pid}/status"), "VmRSS")
}

/// This clock counts nanoseconds, where `stat` counts ticks of 10 ms.
#[cfg(target_os = "linux")]
fn cpu_clock(pid: u32) -> Option<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32)).ok()?;
    Some(clock.now().ok()?.into())
}

#[cfg(not(target_os = "linux"))]
fn cpu_clock(_: u32) -> Option<Duration> {
    None
}

/// Fields of a process's `stat`, numbered as in proc_pid_stat(5).
fn stat(pid: u32, fields: RangeInclusive<usize>) -> Option<Vec<u64>> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // The second field is the command's name, which may hold anything.
    let numbered = (3..).zip(text.rsplit_once(") ")?.1.split(' '));
    let wanted = numbered.filter(|(number, _)| fields.contains(number));
    wanted.map(|(_, value)| value.parse().ok()).collect()
}

/// Time on a CPU of each thread of this process.
pub struct ThreadTimes(BTreeMap<u32, Duration>);

impl ThreadTimes {
    pub fn now() -> Self {
        let threads = numeric_entries("/proc/self/task").filter_map(|thread| {
            let schedstat =
                fs::read_to_string(format!("/proc/self/task/{thread}/schedstat")).ok()?;
            let nanoseconds = schedstat.split(' ').next()?.parse().ok()?;
            Some((thread, Duration::from_nanos(nanoseconds)))
        });
        Self(threads.collect())
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        for (thread, time) in &mut self.0 {
            *time = time.saturating_sub(earlier.0.get(thread).copied().unwrap_or_default());
        }
        self
    }

    pub fn total(&self) -> Option<Duration> {
        (!self.0.is_empty()).then(|| self.0.values().sum())
    }

    pub fn busiest(&self) -> Duration {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_of_a_thread_that_has_ended_still_counts() {
        let this = Processes::Listed(vec![std::process::id()]);
        let before = this.cpu().unwrap();
        let work = Duration::from_millis(20);
        let clock = rustix::time::ClockId::ThreadCPUTime;
        let spin =
            move || while Duration::try_from(rustix::time::clock_gettime(clock)).unwrap() < work {};
        std::thread::spawn(spin).join().unwrap();
        assert!(this.cpu().unwrap() - before >= work);
    }
}
