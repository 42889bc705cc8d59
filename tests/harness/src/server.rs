//! A running `everyhop proxy` or `everyhop backend`: its addresses, logs and admin endpoint.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::process::Command;

use serde_json::Value;

use crate::admin::{Metrics, http_get};
use crate::command::{Run, everyhop};
use crate::output::Output;
use crate::process::Process;
use crate::wait::wait_until;
use rustix::process::Signal;

/// Also a [`Process`], for signals and raw output.
pub struct Server(Process);

impl Server {
    /// Runs `everyhop LINE` and waits until it listens. Unless `line` says otherwise, it gets an
    /// admin endpoint on a free loopback port.
    #[track_caller]
    pub fn start(line: &str) -> Self {
        let mut command = everyhop(line);
        if !line.contains("--admin") {
            command.args(["--admin", "127.0.0.1:0"]);
        }
        Self::from_command(&mut command)
    }

    /// Like `start` with no admin endpoint, for a server that may exit instead.
    pub fn try_start(line: &str) -> Result<Self, Output> {
        let mut server = Self(everyhop(line).start());
        wait_until("the server to listen or exit", || {
            !server.logs_with("listening").is_empty() || !server.is_running()
        });
        match server.is_running() {
            true => Ok(server),
            false => Err(server.finish()),
        }
    }

    /// Runs `command` as it is, and waits until it listens.
    #[track_caller]
    pub fn from_command(command: &mut Command) -> Self {
        let server = Self(command.start());
        server.addr();
        server
    }

    /// The address of the first listener.
    #[track_caller]
    pub fn addr(&self) -> SocketAddr {
        self.address_of("a listener", |name| name != "admin")
    }

    #[track_caller]
    pub fn listener(&self, name: &str) -> SocketAddr {
        self.address_of(&format!("listener {name:?}"), |other| other == name)
    }

    #[track_caller]
    pub fn admin(&self) -> SocketAddr {
        self.listener("admin")
    }

    #[track_caller]
    fn address_of(&self, what: &str, is_wanted: impl Fn(&str) -> bool) -> SocketAddr {
        let line = self.wait_for_log_where(what, |line| {
            line["message"] == "listening" && line["listener"].as_str().is_some_and(&is_wanted)
        });
        line["address"].as_str().unwrap().parse().unwrap()
    }

    /// The JSON log lines so far.
    pub fn logs(&self) -> Vec<Value> {
        let text = self.stderr();
        text.lines().flat_map(serde_json::from_str).collect()
    }

    /// The log lines so far whose message contains `text`.
    pub fn logs_with(&self, text: &str) -> Vec<Value> {
        let mut lines = self.logs();
        lines.retain(|line| line["message"].as_str().is_some_and(|m| m.contains(text)));
        lines
    }

    /// The log lines so far at level WARN or ERROR.
    pub fn complaints(&self) -> Vec<Value> {
        let mut lines = self.logs();
        lines.retain(|line| line["level"] == "WARN" || line["level"] == "ERROR");
        lines
    }

    /// Waits for the first log line whose message contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> Value {
        self.wait_for_logs(text, 1).swap_remove(0)
    }

    /// Waits until the messages of at least `count` log lines contain `text`.
    #[track_caller]
    pub fn wait_for_logs(&self, text: &str, count: usize) -> Vec<Value> {
        self.wait_for_output(&format!("{count} log line(s) with {text:?}"), || {
            Some(self.logs_with(text)).filter(|lines| lines.len() >= count)
        })
    }

    #[track_caller]
    pub fn wait_for_log_where(&self, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
        self.wait_for_output(what, || self.logs().into_iter().find(&is_wanted))
    }

    /// Sends SIGHUP, and waits until the reload has succeeded.
    #[track_caller]
    pub fn reload(&self) {
        let before = self.logs_with("reloaded").len();
        self.signal(Signal::HUP);
        self.wait_for_logs("reloaded", before + 1);
    }

    /// Waits until the admin endpoint's `/readyz` answers 200.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        let admin = self.admin();
        wait_until("/readyz", || http_get(admin, "/readyz").0 == 200);
    }

    #[track_caller]
    pub fn hops(&self) -> Value {
        serde_json::from_str(&self.admin_page("/hops")).unwrap()
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics(self.admin_page("/metrics"))
    }

    /// See [`Metrics::sum`].
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        self.metrics().sum(selector)
    }

    /// Waits until `metric(selector)` is exactly `value`.
    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, value: impl Into<f64>) {
        let value = value.into();
        let found = crate::wait::poll(crate::wait::DEADLINE, || {
            (self.metric(selector) == value).then_some(())
        });
        assert!(
            found.is_some(),
            "{selector} never became {value}:\n{}",
            self.metrics().0
        );
    }

    pub fn descriptors(&self) -> usize {
        crate::process::descriptors(self.pid())
    }

    #[track_caller]
    fn admin_page(&self, path: &str) -> String {
        let (status, body) = http_get(self.admin(), path);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }
}

impl Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}
