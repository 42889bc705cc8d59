//! The client's stream, shared between hyper and the connection that watches over it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use service::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::state::Activity;
use crate::budget::Held;

const BATCH_BYTES: usize = 128 << 10;

pub struct Wire<'a> {
    stream: RefCell<&'a mut Stream>,
    activity: &'a Activity,
    /// On HTTP/2, hyper writes and flushes each frame by itself. They are gathered here until it
    /// has nothing more to say, so that they share TLS records and a system call.
    batch: Option<RefCell<Batch>>,
}

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    held: Held,
}

impl<'a> Wire<'a> {
    pub fn new(stream: &'a mut Stream, activity: &'a Activity, is_http2: bool) -> Self {
        Self {
            stream: RefCell::new(stream),
            activity,
            batch: is_http2.then(RefCell::default),
        }
    }

    /// Call this after each poll of hyper. It sends what was gathered, and frees the buffer.
    pub fn poll_send(&self, context: &mut Context) -> Poll<io::Result<()>> {
        if let Some(batch) = &self.batch {
            let batch = &mut *batch.borrow_mut();
            let sent = self.poll_empty(batch, context);
            if batch.bytes.is_empty() {
                batch.bytes = Vec::new();
            }
            batch.held.set(batch.bytes.capacity());
            ready!(sent)?;
        }
        self.stream.borrow_mut().poll_flush(context)
    }

    /// Bytes that were written and that the client has not acknowledged.
    pub fn undelivered(&self) -> usize {
        self.stream.borrow().undelivered()
    }

    fn poll_empty(&self, batch: &mut Batch, context: &mut Context) -> Poll<io::Result<()>> {
        if !batch.bytes.is_empty() {
            let mut stream = self.stream.borrow_mut();
            ready!(stream.poll_flush(context))?;
            stream.send(&batch.bytes);
            batch.bytes.clear();
            self.activity.wrote();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for &Wire<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut **self.stream.borrow_mut()).poll_read(context, buffer))?;
        if self.batch.is_none() {
            self.activity.heard();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &Wire<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Some(batch) = &self.batch else {
            let written = ready!(
                Pin::new(&mut **self.stream.borrow_mut()).poll_write_vectored(context, parts)
            );
            self.activity.wrote();
            return Poll::Ready(written);
        };
        let batch = &mut *batch.borrow_mut();
        let count = parts.iter().map(|part| part.len()).sum();
        if batch.bytes.len() + count > BATCH_BYTES {
            ready!(self.poll_empty(batch, context))?;
        }
        // One step to the full size saves copying the bytes at each doubling.
        let size = if batch.bytes.len() + count > 4096 {
            BATCH_BYTES
        } else {
            4096
        };
        batch
            .bytes
            .reserve_exact(size.saturating_sub(batch.bytes.len()));
        parts
            .iter()
            .for_each(|part| batch.bytes.extend_from_slice(part));
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.batch {
            Some(_) => Poll::Ready(Ok(())),
            None => self.poll_send(context),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        self.stream.borrow_mut().poll_finish(context, true)
    }
}
