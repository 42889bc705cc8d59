//! Which CPUs each process runs on.
//!
//! Without pinning, the scheduler puts different processes on one CPU in each trial, which changes
//! their CPU per request by more than a TLS layer costs.

use std::io;

use serde::{Deserialize, Serialize};

/// An empty set leaves that process to the scheduler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Affinity {
    pub load_generator: Vec<usize>,
    pub proxy: Vec<usize>,
    pub backend: Vec<usize>,
    pub redis: Vec<usize>,
}

impl Affinity {
    /// Gives each process its own CPUs if there are enough. Otherwise the load generator and the
    /// proxy share one half, and the backend and Redis the other.
    pub(crate) fn among(cpus: &[usize], load_threads: usize, threads: usize) -> Self {
        if cpus.len() > load_threads + 2 * threads {
            let mut free = cpus.iter().copied();
            let [load_generator, proxy, backend, redis] = [load_threads, threads, threads, 1]
                .map(|count| free.by_ref().take(count).collect());
            return Self {
                load_generator,
                proxy,
                backend,
                redis,
            };
        }
        match cpus.split_at(cpus.len() / 2) {
            (front, back) if front.len() >= threads.max(load_threads) => Self {
                load_generator: front.into(),
                proxy: front.into(),
                backend: back.into(),
                redis: back.into(),
            },
            _ => Self::default(),
        }
    }

    /// As `among`, but the proxy never shares its CPUs. None if that leaves none for the rest.
    pub(crate) fn with_proxy_alone(
        cpus: &[usize],
        load_threads: usize,
        threads: usize,
    ) -> Option<Self> {
        if cpus.len() > load_threads + 2 * threads {
            return Some(Self::among(cpus, load_threads, threads));
        }
        let (proxy, rest) = cpus.split_at_checked(threads)?;
        (!rest.is_empty()).then(|| Self {
            load_generator: rest.into(),
            proxy: proxy.into(),
            backend: rest.into(),
            redis: rest.into(),
        })
    }
}

/// The threads and processes that `start` begins inherit `cpus`.
pub(crate) fn with_cpus<T>(cpus: &[usize], start: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if cpus.is_empty() {
        return start();
    }
    let all = allowed()?;
    set_allowed(cpus)?;
    let started = start();
    set_allowed(&all).and(started)
}

#[cfg(target_os = "linux")]
pub(crate) fn allowed() -> io::Result<Vec<usize>> {
    let set = rustix::thread::sched_getaffinity(None)?;
    Ok((0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|cpu| set.is_set(*cpu))
        .collect())
}

#[cfg(target_os = "linux")]
fn set_allowed(cpus: &[usize]) -> io::Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(rustix::thread::sched_setaffinity(None, &set)?)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn allowed() -> io::Result<Vec<usize>> {
    Ok(Vec::new())
}

#[cfg(not(target_os = "linux"))]
fn set_allowed(_: &[usize]) -> io::Result<()> {
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets(cpus: &[usize], threads: usize) -> [Vec<usize>; 4] {
        let affinity = Affinity::among(cpus, 1, threads);
        [
            affinity.load_generator,
            affinity.proxy,
            affinity.backend,
            affinity.redis,
        ]
    }

    #[test]
    fn cpus_are_shared_only_when_too_few_and_each_thread_has_one() {
        assert_eq!(sets(&[2, 3, 6, 7, 8], 1), [[2], [3], [6], [7]]);
        assert_eq!(sets(&[0, 1], 1), [[0], [0], [1], [1]]);
        assert_eq!(sets(&[0, 1, 2, 3], 2), [[0, 1], [0, 1], [2, 3], [2, 3]]);
        assert_eq!(Affinity::among(&[0, 1], 1, 2), Affinity::default());
        assert_eq!(Affinity::among(&[0], 1, 1), Affinity::default());
    }

    #[test]
    fn a_chain_of_proxies_has_its_cpu_to_itself() {
        let affinity = Affinity::with_proxy_alone(&[0, 1], 1, 1).unwrap();
        assert_eq!(
            [affinity.proxy, affinity.load_generator, affinity.backend],
            [[0], [1], [1]]
        );
        assert_eq!(Affinity::with_proxy_alone(&[0], 1, 1), None);
    }
}
