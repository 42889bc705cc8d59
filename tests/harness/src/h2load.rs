//! Load from h2load, and its count of what failed.

use crate::command::{Run, command};
use crate::process::Process;

pub struct H2load(Process);

/// h2load's count of requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub succeeded: u64,
    /// Answered with a 4xx or 5xx status, cut off, or never sent because a connection failed.
    pub failed: u64,
}

impl H2load {
    /// Starts `h2load LINE` in the background.
    pub fn start(line: &str) -> Self {
        Self(command(&format!("h2load {line}")).start())
    }

    pub fn is_running(&mut self) -> bool {
        self.0.is_running()
    }

    #[track_caller]
    pub fn finish(mut self) -> Tally {
        let report = self.0.finish().success();
        let line = report.lines().find(|line| line.starts_with("requests:"));
        let line = line.unwrap_or_else(|| panic!("no totals in: {report}"));
        let count = |label: &str| {
            let mut counts = line.split(", ").filter_map(|part| part.strip_suffix(label));
            counts.next().unwrap().parse().unwrap()
        };
        Tally {
            succeeded: count(" succeeded"),
            failed: count(" failed"),
        }
    }
}
