//! A proxy in one mode, with the certificates, targets and clients that suit that mode.

use std::io;
use std::net::{SocketAddr, TcpStream};

use harness::{
    Client, ClientStream, Identity, Output, Peer, Pki, Run, Server, Target, connect, echo, everyhop,
};
use rustls::{AlertDescription, HandshakeKind};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Passthrough,
    Reencrypt,
    Offload,
}

pub struct Rig {
    pub mode: Mode,
    pub pki: Pki,
    pub proxy_identity: Identity,
    pub target_identity: Identity,
}

impl Rig {
    pub fn new(mode: Mode) -> Self {
        // Shown if the test fails, to say which turn of its loop did.
        println!("mode: {mode:?}");
        let pki = Pki::new();
        Self {
            mode,
            proxy_identity: pki.issue("proxy"),
            target_identity: pki.issue("target"),
            pki,
        }
    }

    pub fn reencrypt() -> Self {
        Self::new(Mode::Reencrypt)
    }

    pub fn passthrough() -> Self {
        Self::new(Mode::Passthrough)
    }

    pub fn each_mode() -> impl Iterator<Item = Self> {
        let modes = [Mode::Passthrough, Mode::Reencrypt, Mode::Offload];
        modes.into_iter().map(Self::new)
    }

    /// A target that speaks TLS, unless the mode is `offload`.
    pub fn target(
        &self,
        script: impl Fn(Box<dyn Peer>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Target {
        match self.mode {
            Mode::Offload => Target::tcp(move |stream| script(Box::new(stream))),
            _ => Target::tls(&self.target_identity).serve(move |stream| script(Box::new(stream))),
        }
    }

    /// A target that answers a client's first byte with `tag`, and then echoes. See [`ask`].
    pub fn tagged_target(&self, tag: char) -> Target {
        self.target(move |stream| answer_with(tag, stream))
    }

    /// The mode, and the certificates that it needs.
    pub fn flags(&self) -> String {
        let identity = self.proxy_identity.flags();
        match self.mode {
            Mode::Passthrough => "--mode passthrough".to_owned(),
            Mode::Reencrypt => format!("--mode reencrypt {identity} --target-ca {}", self.pki.ca),
            Mode::Offload => format!("--mode offload {identity} --allow-plaintext"),
        }
    }

    #[track_caller]
    pub fn proxy(&self, target: SocketAddr, more: &str) -> Server {
        let flags = self.flags();
        Server::start(&format!(
            "proxy --listen 127.0.0.1:0 --target {target} {flags} {more}"
        ))
    }

    /// Writes or replaces the configuration file. It lies beside `ca.pem`, `proxy.pem` and the rest.
    pub fn write_file(&self, toml: &str) -> String {
        self.pki.folder.write("proxy.toml", toml)
    }

    /// The flag that gives a proxy, and `ctl`, this rig's control socket.
    pub fn control(&self) -> String {
        format!("--control {}", self.pki.folder.path("control.sock"))
    }

    pub fn ctl(&self, line: &str) -> Output {
        everyhop(&format!("ctl {} {line}", self.control())).run()
    }

    /// Runs `--check` on a file with this text.
    pub fn check_file(&self, toml: &str) -> Output {
        everyhop(&format!("proxy --check --config {}", self.write_file(toml))).run()
    }

    /// A proxy that has only a file.
    #[track_caller]
    pub fn proxy_from(&self, toml: &str) -> Server {
        Server::start(&format!("proxy --config {}", self.write_file(toml)))
    }

    /// A proxy whose targets [`Self::retarget`] can change. It has checked each of them.
    #[track_caller]
    pub fn balancer(&self, targets: &[&Target], more: &str) -> Server {
        let (file, flags) = (self.write_targets(targets), self.flags());
        let proxy = Server::start(&format!(
            "proxy --listen 127.0.0.1:0 --config {file} {flags} {more}"
        ));
        wait_for_targets(&proxy, "initial", 0);
        proxy
    }

    #[track_caller]
    pub fn retarget(&self, proxy: &Server, targets: &[&Target]) {
        self.write_targets(targets);
        proxy.reload();
        wait_for_targets(proxy, "initial", 0);
    }

    fn write_targets(&self, targets: &[&Target]) -> String {
        let addresses: Vec<String> = targets.iter().map(|t| t.addr().to_string()).collect();
        self.write_file(&format!("target = {addresses:?}"))
    }

    pub fn client(&self) -> Client {
        Client::new(&self.pki)
    }

    #[track_caller]
    pub fn connect(&self, proxy: &Server) -> ClientStream {
        self.client().connect(proxy.addr()).unwrap()
    }

    /// The tags of the targets that `count` new connections reach, one after another.
    #[track_caller]
    pub fn tags(&self, proxy: &Server, count: usize) -> String {
        (0..count).map(|_| ask(&mut self.connect(proxy))).collect()
    }
}

/// From another address of loopback.
pub fn connect_from(source: [u8; 4], proxy: &Server) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
    socket.connect(&proxy.addr().into()).unwrap();
    socket.set_read_timeout(Some(harness::DEADLINE)).unwrap();
    socket.into()
}

/// As a balancer does for a client at `source`, with a PROXY header.
pub fn connect_as(source: &str, proxy: &Server) -> TcpStream {
    let mut socket = connect(proxy.addr()).unwrap();
    let header = match source.contains(':') {
        true => format!("PROXY TCP6 {source} ::1 1000 443\r\n"),
        false => format!("PROXY TCP4 {source} 127.0.0.1 1000 443\r\n"),
    };
    socket.send(header.as_bytes()).unwrap();
    socket
}

pub fn answer_with(tag: char, mut stream: impl Peer) -> io::Result<()> {
    stream.receive(1)?;
    stream.send(&[tag as u8])?;
    echo(stream)
}

/// The tag of the target that this new connection has reached.
#[track_caller]
pub fn ask(stream: &mut impl Peer) -> char {
    stream.send(b"?").unwrap();
    stream.receive(1).unwrap()[0].into()
}

/// Whether a new connection gets as far as an echo.
pub fn is_served(client: &Client, addr: SocketAddr) -> bool {
    client.connect(addr).is_ok_and(|mut stream| stream.echoes())
}

/// Whether a new connection resumes a session. It collects the tickets for the next.
#[track_caller]
pub fn resumes(client: &Client, addr: SocketAddr) -> bool {
    let mut stream = client.connect(addr).unwrap();
    assert!(stream.echoes());
    stream.conn.handshake_kind() == Some(HandshakeKind::Resumed)
}

/// The alert that ends a new connection, during its handshake or just after.
#[track_caller]
pub fn alert(client: &Client, addr: SocketAddr) -> AlertDescription {
    let attempt = client
        .connect(addr)
        .and_then(|mut stream| stream.receive(1));
    match attempt.unwrap_err().downcast() {
        Ok(rustls::Error::AlertReceived(alert)) => alert,
        other => panic!("expected an alert, got {other:?}"),
    }
}

/// Waits until the access log has at least `count` lines.
#[track_caller]
pub fn access_log(proxy: &Server, count: usize) -> Vec<Value> {
    proxy.wait_for_output(&format!("{count} access log line(s)"), || {
        let mut lines = proxy.logs();
        lines.retain(|line| line["message"] == "connection");
        (lines.len() >= count).then_some(lines)
    })
}

/// Waits for the access log's first line with this outcome.
#[track_caller]
pub fn logged(proxy: &Server, outcome: &str) -> Value {
    proxy.wait_for_log_where(outcome, |line| line["outcome"] == outcome)
}

#[track_caller]
pub fn wait_for_targets(proxy: &Server, state: &str, count: u32) {
    proxy.wait_for_metric(&format!("everyhop_proxy_targets{{state={state:?}}}"), count);
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
