//! However a run ends, no process and no key outlives it.

use std::fs;

use harness::{Folder, Process, Run, Signal, everyhop, wait_for, wait_until};
use rustix::process::{Pid, kill_process};

use crate::assert_contains;

/// A temporary folder, and the processes that were given it as TMPDIR.
pub struct TmpDir(pub Folder);

impl TmpDir {
    pub fn new() -> Self {
        Self(Folder::new())
    }

    pub fn start(&self, line: &str) -> Process {
        everyhop(line)
            .env("TMPDIR", self.0.root())
            .current_dir(self.0.root())
            .start()
    }

    /// Their ids and command lines. Redis and nginx overwrite their environment, but work in the folder.
    fn processes(&self) -> Vec<(i32, String)> {
        let root = self.0.root();
        let each = fs::read_dir("/proc").unwrap().filter_map(|entry| {
            let path = entry.ok()?.path();
            let read = |name| {
                Some(String::from_utf8_lossy(&fs::read(path.join(name)).ok()?).replace('\0', " "))
            };
            let ours = read("environ")?.contains(root.to_str()?)
                || fs::read_link(path.join("cwd")).ok()?.starts_with(root);
            ours.then_some((path.file_name()?.to_str()?.parse().ok()?, read("cmdline")?))
        });
        each.collect()
    }

    fn wait_for(&self, command: &str) -> i32 {
        wait_for(command, || {
            self.processes()
                .into_iter()
                .find(|(_, line)| line.contains(command))
        })
        .0
    }

    pub fn files(&self) -> usize {
        fs::read_dir(self.0.root()).unwrap().count()
    }

    pub fn wait_until_gone(&self) {
        wait_until("every process and file to go", || {
            self.processes().is_empty() && self.files() == 0
        });
    }
}

const LONG: &str =
    "bench --store redis --modes reencrypt --answers small --rate 50 --duration 200s --rounds 100";

#[test]
fn ctrl_c_cleans_up_before_it_exits() {
    let tmp = TmpDir::new();
    let mut bench = tmp.start(LONG);
    tmp.wait_for("--mode reencrypt");
    bench.signal(Signal::INT);
    bench.wait();
    assert_eq!((tmp.processes(), tmp.files()), (Vec::new(), 0));
    assert_contains(bench.finish().failure(1), "interrupted");
}

#[test]
fn a_killed_run_leaves_nothing_not_even_the_children_of_a_peer() {
    let tmp = TmpDir::new();
    let bench = tmp.start(&format!(
        r#"{LONG} --peer "idle=sh -c 'sleep $((300+21)) & wait'""#
    ));
    tmp.wait_for("sleep 321");
    tmp.wait_for("-server ");
    assert_eq!(tmp.files(), 1);
    bench.signal(Signal::KILL);
    tmp.wait_until_gone();
}

#[test]
fn each_round_has_new_processes_and_leaves_no_worker_of_a_peer() {
    let tmp = TmpDir::new();
    let flags = "--store redis --modes passthrough --answers small --peer nginx --rate 20 --duration 10s --rounds 100";
    let mut bench = tmp.start(&format!("bench {flags}"));
    let commands = [
        "-server ",
        " backend ",
        "--mode passthrough",
        "nginx: worker",
    ];
    for (command, first) in commands.map(|command| (command, tmp.wait_for(command))) {
        wait_until("it to be replaced", || {
            let now = tmp.processes();
            now.iter().all(|(pid, _)| *pid != first)
                && now.iter().any(|(_, line)| line.contains(command))
        });
    }
    assert!(bench.is_running());
}

#[test]
fn a_server_that_dies_stops_the_run() {
    let tmp = TmpDir::new();
    let mut bench = tmp.start(LONG);
    let proxy = tmp.wait_for("--mode reencrypt");
    kill_process(Pid::from_raw(proxy).unwrap(), Signal::KILL).unwrap();
    assert_contains(bench.finish().failure(1), "reencrypt");
    tmp.wait_until_gone();
}
