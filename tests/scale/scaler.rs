//! A running `everyhop scale`, and a query API whose answer the test sets.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::{Arc, Mutex};

use harness::{Folder, Identity, Process, Run, Target, everyhop};
use serde_json::{Value, json};

pub struct Scaler(pub Process);

impl Scaler {
    /// `home` holds its state, so a second scaler with the same one is a restart.
    pub fn start(home: &Folder, line: &str) -> Self {
        let mut command = everyhop(&format!("scale {line}"));
        Self(command.env("XDG_STATE_HOME", home.root()).start())
    }

    /// Every line on stderr, each of which must be JSON.
    pub fn rounds(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).expect(line);
        self.0.stderr().lines().map(parse).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, action: &str, copies: u32) -> Value {
        let is_it = |round: &Value| round["action"] == action && round["copies"] == copies;
        self.0
            .wait_for_output(&format!("{action} at {copies}"), || {
                self.rounds().into_iter().find(is_it)
            })
    }

    /// Waits for `count` rounds in a row that begin after this call and that all pass `test`.
    #[track_caller]
    pub fn wait_for_run(&self, count: usize, test: impl Fn(&Value) -> bool) -> Vec<Value> {
        let seen = self.rounds().len() + 1;
        self.0.wait_for_output("a run of rounds", || {
            let rounds = self.rounds();
            let mut runs = rounds.get(seen..)?.windows(count);
            runs.find(|run| run.iter().all(&test)).map(<[_]>::to_vec)
        })
    }
}

pub struct QueryApi {
    pub url: String,
    state: Arc<Mutex<State>>,
    _server: Target,
}

#[derive(Default)]
struct State {
    response: String,
    last_request: String,
}

impl QueryApi {
    pub fn plain() -> Self {
        let state = Arc::default();
        let shared = Arc::clone(&state);
        let server = Target::tcp(move |stream| respond(stream, &shared));
        Self::new("http", state, server)
    }

    pub fn tls(identity: &Identity) -> Self {
        let state = Arc::default();
        let shared = Arc::clone(&state);
        let server = Target::tls(identity).serve(move |stream| respond(stream, &shared));
        Self::new("https", state, server)
    }

    fn new(scheme: &str, state: Arc<Mutex<State>>, server: Target) -> Self {
        let api = Self {
            url: format!("{scheme}://{}", server.addr()),
            state,
            _server: server,
        };
        api.series(&[]);
        api
    }

    /// The flags that every test shares.
    pub fn flags(&self) -> String {
        self.flags_without_count() + " --running 2"
    }

    pub fn flags_without_count(&self) -> String {
        let url = &self.url;
        format!("--prometheus {url} --query load --setpoint 150 --max 8 --interval 20ms")
    }

    pub fn series(&self, values: &[&str]) {
        let result: Vec<_> = (values.iter().enumerate())
            .map(|(i, value)| json!({"metric": {"instance": format!("b{i}")}, "value": [1, value]}))
            .collect();
        let body = json!({"status": "success", "data": {"resultType": "vector", "result": result}});
        self.answer(200, &body.to_string());
    }

    pub fn answer(&self, status: u16, body: &str) {
        let length = body.len();
        self.state.lock().expect("no panic").response =
            format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n\r\n{body}");
    }

    pub fn last_request(&self) -> String {
        self.state.lock().expect("no panic").last_request.clone()
    }
}

fn respond(stream: impl Read + Write, state: &Mutex<State>) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut request = String::new();
    while stream.read_line(&mut request)? > 2 {}
    let mut state = state.lock().expect("no panic");
    state.last_request = request;
    stream.get_mut().write_all(state.response.as_bytes())?;
    stream.get_mut().flush()
}
