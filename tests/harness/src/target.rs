//! Servers that run a test's script on each connection, each on a thread of its own.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustls::crypto::aws_lc_rs;
use rustls::server::WebPkiClientVerifier;
use rustls::{
    RootCertStore, ServerConfig, ServerConnection, StreamOwned, SupportedProtocolVersion,
};
use socket2::SockRef;

use crate::pki::{Identity, Pki};
use crate::port::Port;
use crate::stream::Peer;
use crate::stream::prepare;

pub type TargetStream = StreamOwned<ServerConnection, TcpStream>;

/// Dropping it refuses new connections, and leaves open ones to their scripts. Its port stays
/// reserved, so that whoever still dials it cannot reach another test's server.
///
/// A script's error ends only its own connection, since health checks and spare connections come
/// and go. Send what the test should judge back over a channel.
pub struct Target {
    listener: TcpListener,
    accepted: Arc<AtomicUsize>,
}

impl Target {
    pub fn tcp(script: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self::tcp_at(([127, 0, 0, 1], 0).into(), script)
    }

    pub fn tcp_at(
        addr: SocketAddr,
        script: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(Port::keep(addr)).unwrap();
        SockRef::from(&listener).listen(4096).unwrap();
        let accepted = Arc::new(AtomicUsize::new(0));
        let (incoming, count) = (listener.try_clone().unwrap(), Arc::clone(&accepted));
        let script = Arc::new(script);
        thread::spawn(move || {
            while let Ok((socket, _)) = incoming.accept() {
                count.fetch_add(1, Ordering::SeqCst);
                let script = Arc::clone(&script);
                thread::spawn(move || script(prepare(socket)?));
            }
        });
        Self { listener, accepted }
    }

    /// `Target::tls(&identity).alpn(&["h2"]).serve(echo)`.
    pub fn tls(identity: &Identity) -> TlsTarget {
        TlsTarget {
            identity: identity.clone(),
            addr: ([127, 0, 0, 1], 0).into(),
            alpn: Vec::new(),
            client_roots: None,
            versions: rustls::ALL_VERSIONS.to_vec(),
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    /// How many TCP connections it has accepted.
    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::SeqCst)
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // This also wakes the accepting thread, with an error.
        _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

#[must_use]
pub struct TlsTarget {
    identity: Identity,
    addr: SocketAddr,
    alpn: Vec<Vec<u8>>,
    client_roots: Option<RootCertStore>,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl TlsTarget {
    pub fn at(mut self, addr: SocketAddr) -> Self {
        self.addr = addr;
        self
    }

    pub fn alpn(mut self, protocols: &[&str]) -> Self {
        self.alpn = protocols.iter().map(|&name| name.into()).collect();
        self
    }

    pub fn require_client_from(mut self, pki: &Pki) -> Self {
        self.client_roots = Some(pki.roots());
        self
    }

    pub fn tls12(mut self) -> Self {
        self.versions = vec![&rustls::version::TLS12];
        self
    }

    /// Runs `script` after each completed handshake.
    pub fn serve(
        self,
        script: impl Fn(TargetStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Target {
        let handshake = self.acceptor();
        Target::tcp_at(self.addr, move |socket| script(handshake(socket)?))
    }

    /// The handshake alone, for a script that does something before it.
    pub fn acceptor(&self) -> impl Fn(TcpStream) -> io::Result<TargetStream> + use<> {
        let config = self.config();
        move |socket| {
            let connection = ServerConnection::new(Arc::clone(&config)).unwrap();
            let mut stream = StreamOwned::new(connection, socket);
            while stream.conn.is_handshaking() {
                stream.conn.complete_io(&mut stream.sock)?;
            }
            Ok(stream)
        }
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let clients = match self.client_roots.clone() {
            Some(roots) => {
                WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider))
                    .build()
                    .unwrap()
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&self.versions)
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_cert_resolver(self.identity.resolver());
        config.alpn_protocols.clone_from(&self.alpn);
        Arc::new(config)
    }
}

/// The script that sends every byte back, and answers a clean end with one.
pub fn echo(mut stream: impl Peer) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        match stream.read(&mut buffer)? {
            0 => return stream.half_close(),
            length => stream.send(&buffer[..length])?,
        }
    }
}
