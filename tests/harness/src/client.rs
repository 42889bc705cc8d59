//! A TLS client that a test steers.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};

use rustls::crypto::aws_lc_rs;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion,
};

use crate::pki::{Identity, Pki};
use crate::stream::connect;

/// See [`crate::Peer`] for what to do with it. What was negotiated is in its `conn`.
pub type ClientStream = StreamOwned<ClientConnection, TcpStream>;

/// The connections of one `Client` resume each other's sessions.
#[must_use]
pub struct Client {
    roots: RootCertStore,
    name: String,
    alpn: Vec<Vec<u8>>,
    identity: Option<Identity>,
    versions: Vec<&'static SupportedProtocolVersion>,
    config: OnceLock<Arc<ClientConfig>>,
}

impl Client {
    /// Trusts `pki` and asks for `localhost`. It prefers post-quantum key exchange.
    pub fn new(pki: &Pki) -> Self {
        Self {
            roots: pki.roots(),
            name: "localhost".to_owned(),
            alpn: Vec::new(),
            identity: None,
            versions: rustls::ALL_VERSIONS.to_vec(),
            config: OnceLock::new(),
        }
    }

    /// The name to ask for and verify. For an IP address, the hello carries no name.
    pub fn name(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    pub fn alpn(mut self, protocols: &[&str]) -> Self {
        self.alpn = protocols.iter().map(|&name| name.into()).collect();
        self
    }

    pub fn identity(mut self, identity: &Identity) -> Self {
        self.identity = Some(identity.clone());
        self
    }

    pub fn tls12(mut self) -> Self {
        self.versions = vec![&rustls::version::TLS12];
        self
    }

    /// Connects and completes the client's side of the handshake. In TLS 1.3, a server's refusal
    /// of the client's certificate shows only on the first read.
    pub fn connect(&self, addr: SocketAddr) -> io::Result<ClientStream> {
        self.handshake(connect(addr)?)
    }

    pub fn handshake(&self, socket: TcpStream) -> io::Result<ClientStream> {
        let mut stream = StreamOwned::new(self.connection(), socket);
        while stream.conn.is_handshaking() {
            stream.conn.complete_io(&mut stream.sock)?;
        }
        Ok(stream)
    }

    /// A connection that has sent nothing yet, and its hello, for the test to deliver as it likes.
    pub fn hello(&self) -> (ClientConnection, Vec<u8>) {
        let mut connection = self.connection();
        let mut hello = Vec::new();
        connection.write_tls(&mut hello).unwrap();
        (connection, hello)
    }

    pub fn config(&self) -> Arc<ClientConfig> {
        Arc::clone(self.config.get_or_init(|| Arc::new(self.build())))
    }

    fn connection(&self) -> ClientConnection {
        ClientConnection::new(self.config(), self.name.clone().try_into().unwrap()).unwrap()
    }

    fn build(&self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_protocol_versions(&self.versions)
            .unwrap()
            .with_root_certificates(self.roots.clone());
        let mut config = match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols.clone_from(&self.alpn);
        config
    }
}
