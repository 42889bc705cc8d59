//! A response body that fetches its next chunk only when hyper asks for it.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use hyper::body::{Frame, SizeHint};
use service::memory::Reservation;

use super::chunks::Chunks;
use super::exchange::{BodyState, Exchange};
use crate::store::{Chunk, StoreError, counted_bytes};

/// Fetches the next chunk, and gives the body that starts with it.
type Rest = Pin<Box<dyn Future<Output = Result<Body, StoreError>>>>;

#[derive(Default)]
pub struct Body {
    next: Option<BodyBuf>,
    rest: Option<Rest>,
}

/// A chunk in hyper's hands. It counts against the budget, and keeps its exchange open, until its
/// last byte is written.
pub struct BodyBuf {
    bytes: Vec<u8>,
    written: usize,
    exchange: Rc<Exchange>,
    _reservation: Reservation,
}

impl Body {
    pub fn whole(bytes: Vec<u8>, exchange: &Rc<Exchange>) -> Self {
        exchange.body.set(BodyState::Complete);
        Self {
            next: Some(BodyBuf::new(bytes, exchange)),
            rest: None,
        }
    }

    /// `chunk`, and then the `rest`. A failure in that rest aborts the response.
    pub fn streaming(chunk: Chunk, mut rest: Chunks, exchange: &Rc<Exchange>) -> Self {
        if chunk.is_last {
            return Self::whole(chunk.bytes, exchange);
        }
        let next = Some(BodyBuf::new(chunk.bytes, exchange));
        let exchange = exchange.clone();
        let rest = Box::pin(async move {
            // Lets other requests run, even when the store never has to wait.
            tokio::task::yield_now().await;
            exchange.start_service_timer();
            let chunk = rest.next(&exchange).await.inspect_err(|error| {
                tracing::debug!(request = exchange.id, detail = %error, "failed");
                exchange.body.set(BodyState::Failed);
            })?;
            Ok(Self::streaming(chunk, rest, &exchange))
        });
        Self {
            next,
            rest: Some(rest),
        }
    }
}

impl hyper::body::Body for Body {
    type Data = BodyBuf;
    type Error = StoreError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<BodyBuf>, StoreError>>> {
        if self.next.is_none()
            && let Some(rest) = &mut self.rest
        {
            let rest = ready!(rest.as_mut().poll(context));
            self.rest = None;
            *self = rest?;
        }
        Poll::Ready(self.next.take().map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.next.is_none() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest {
            Some(_) => SizeHint::default(),
            None => SizeHint::with_exact(self.next.as_ref().map_or(0, BodyBuf::remaining) as u64),
        }
    }
}

impl BodyBuf {
    fn new(bytes: Vec<u8>, exchange: &Rc<Exchange>) -> Self {
        exchange.on_produced(bytes.len());
        Self {
            _reservation: exchange.account().reserve(counted_bytes(bytes.capacity())),
            bytes,
            written: 0,
            exchange: exchange.clone(),
        }
    }
}

impl Buf for BodyBuf {
    fn remaining(&self) -> usize {
        self.bytes.len() - self.written
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    fn advance(&mut self, count: usize) {
        self.written += count;
        self.exchange.progress().on_written(count);
    }
}
