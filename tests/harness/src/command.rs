//! Command lines, written as a user types them, and running them to their end.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::output::Output;
use crate::process::Process;

/// The binary under test.
pub fn binary() -> PathBuf {
    env::var_os("HARNESS_EVERYHOP").map_or_else(
        || {
            let test = env::current_exe().unwrap();
            test.ancestors().nth(2).unwrap().join("everyhop")
        },
        PathBuf::from,
    )
}

/// `everyhop LINE`, free of the developer's own `EVERYHOP_*` settings.
pub fn everyhop(line: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(words(line));
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"EVERYHOP_") {
            command.env_remove(name);
        }
    }
    command
}

/// Any program. `line` is split as a shell would split it, with no expansion.
pub fn command(line: &str) -> Command {
    let words = words(line);
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Runs curl, without the developer's `.curlrc` or proxy.
pub fn curl(line: &str) -> Output {
    command(&format!("curl -q --silent --show-error --noproxy * {line}")).run()
}

pub fn openssl(line: &str) -> Output {
    command(&format!("openssl {line}")).run()
}

fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| panic!("unbalanced quotes in: {line}"))
}

/// Ways to run a `Command` under the harness's deadline and clean-up.
pub trait Run {
    /// Starts it in the background, with its standard input open.
    fn start(&mut self) -> Process;

    /// Runs it to its end, with `input` as its standard input.
    #[track_caller]
    fn run_with(&mut self, input: impl AsRef<[u8]>) -> Output {
        let mut process = self.start();
        process.feed_and_close(input.as_ref().to_vec());
        process.finish()
    }

    /// Runs it to its end.
    #[track_caller]
    fn run(&mut self) -> Output {
        self.run_with([])
    }
}

impl Run for Command {
    fn start(&mut self) -> Process {
        Process::spawn(self)
    }
}
