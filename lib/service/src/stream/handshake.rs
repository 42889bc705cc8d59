//! Starts TLS on a stream, from either side. Each computing step takes a turn at the gate.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::{ClientConfig, ServerConfig};

use super::{Session, Stream};
use crate::gate;

impl Stream {
    /// Whatever is [held](Self::held) counts as the start of the client's hello.
    pub async fn accept_tls(&mut self, config: Arc<ServerConfig>) -> io::Result<()> {
        self.handshake(|| {
            UnbufferedServerConnection::new(config).map(|tls| Session::Server(tls.into()))
        })
        .await
    }

    pub async fn connect_tls(
        &mut self,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
        offer: Vec<Vec<u8>>,
    ) -> io::Result<()> {
        let start = || UnbufferedClientConnection::new_with_alpn(config, name, offer);
        self.handshake(|| start().map(|tls| Session::Client(tls.into())))
            .await
    }

    async fn handshake(
        &mut self,
        start: impl FnOnce() -> Result<Session, rustls::Error>,
    ) -> io::Result<()> {
        let turn = gate::turn().await;
        self.session = Some(start().map_err(io::Error::other)?);
        let (mut opening, mut early) = (std::mem::take(&mut self.held), Vec::new());
        self.decode(&mut opening, |data| early.extend_from_slice(data));
        self.held.append(&early);
        drop((turn, opening, early));

        while self.tls().is_some_and(|tls| tls.is_handshaking()) {
            if let Some(end) = &self.end {
                return Err(end.to_error());
            }
            // After a failed write, the read finds the alert that explains it.
            let _ = poll_fn(|cx| self.poll_flush(cx)).await;
            self.socket.readable().await?;
            let _turn = gate::turn().await;
            let _ = poll_fn(|cx| Poll::Ready(self.poll_hold(cx))).await;
        }
        Ok(())
    }
}
