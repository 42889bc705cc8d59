//! The exit status and output of a finished program, and checks on them.

use std::process::ExitStatus;

#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, after checking that the program succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        self.exits_with(0).stdout
    }

    /// Standard output as JSON, after checking that the program succeeded.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let text = self.success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in: {text}"))
    }

    /// Standard error, after checking that the program exited with `code`.
    #[track_caller]
    pub fn failure(self, code: i32) -> String {
        self.exits_with(code).stderr
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert!(
            self.status.code() == Some(code),
            "expected exit status {code}, got {}\n{}\n--- stdout\n{:.4000}\n--- stderr\n{:.4000}",
            self.status,
            self.command,
            self.stdout,
            self.stderr,
        );
        self
    }
}
