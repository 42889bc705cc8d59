//! One HTTP/2 exchange.

use std::time::Instant;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::io::{AsyncRead, AsyncWrite};

use super::failure::Failure;
use super::request::{Body, Request, ResponseInfo};

/// Large enough that flow control never limits the server.
const WINDOW: u32 = 1 << 30;
/// Under half the window even for a thousand streams.
const RELEASE_EVERY: usize = 256 << 10;

/// Clones share the connection, which closes when the last of them is dropped.
#[derive(Clone)]
pub struct Connection(SendRequest<Bytes>);

impl Connection {
    pub async fn open(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Failure> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .enable_push(false)
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn send(
        &mut self,
        request: &Request,
        body: &mut Body,
    ) -> Result<ResponseInfo, Failure> {
        std::future::poll_fn(|context| self.0.poll_ready(context)).await?;
        let (response, mut upload) = self
            .0
            .send_request(request.head.clone(), request.body.is_empty())?;
        if !request.body.is_empty() {
            upload.send_data(request.body.clone(), true)?;
        }
        let (head, mut stream) = response.await?.into_parts();
        let first_byte = Instant::now();
        let mut unreleased = 0;
        while let Some(bytes) = stream.data().await.transpose()? {
            body.add(&bytes);
            // Dropping the stream gives back its share of the window, so only a long body need do it.
            unreleased += bytes.len();
            if unreleased >= RELEASE_EVERY {
                stream
                    .flow_control()
                    .release_capacity(std::mem::take(&mut unreleased))?;
            }
        }
        Ok(ResponseInfo {
            status: head.status.as_u16(),
            first_byte,
            reusable: true,
        })
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        if error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR) {
            return Self::GoAway;
        }
        let text = error.to_string();
        error.into_io().map_or(Self::Protocol(text), Self::from)
    }
}
