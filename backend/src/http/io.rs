//! The client's stream, shared between hyper and the loop that enforces the timeouts.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use transport::Stream;

use super::state::ConnectionState;
use crate::budget::Reservation;

const MIN_WRITE_BUF_BYTES: usize = 4 << 10;
const MAX_WRITE_BUF_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct ClientIo<'a> {
    stream: RefCell<&'a mut Stream>,
    state: &'a RefCell<ConnectionState>,
    /// On HTTP/2, hyper writes and flushes each frame by itself. The frames of one poll are
    /// buffered here, so that they share TLS records and a system call.
    write_buf: Option<RefCell<WriteBuf>>,
}

#[derive(Default)]
struct WriteBuf {
    bytes: Vec<u8>,
    reservation: Reservation,
}

impl<'a> ClientIo<'a> {
    pub fn new(
        stream: &'a mut Stream,
        state: &'a RefCell<ConnectionState>,
        protocol: Protocol,
    ) -> Self {
        Self {
            stream: RefCell::new(stream),
            state,
            write_buf: (protocol == Protocol::Http2).then(RefCell::default),
        }
    }

    /// Call this after each poll of hyper. It sends what was buffered, and frees the buffer.
    pub fn poll_send(&self, context: &mut Context) -> Poll<io::Result<()>> {
        if let Some(write_buf) = &self.write_buf {
            let write_buf = &mut *write_buf.borrow_mut();
            let sent = self.poll_write_out(&mut write_buf.bytes, context);
            if write_buf.bytes.is_empty() {
                write_buf.bytes = Vec::new();
            }
            write_buf.reservation.resize(write_buf.bytes.capacity());
            ready!(sent)?;
        }
        self.stream.borrow_mut().poll_flush(context)
    }

    /// Bytes that were written and that the client has not acknowledged.
    pub fn unacked(&self) -> usize {
        self.stream.borrow().unacked()
    }

    fn poll_write_out(&self, bytes: &mut Vec<u8>, context: &mut Context) -> Poll<io::Result<()>> {
        if !bytes.is_empty() {
            let mut stream = self.stream.borrow_mut();
            ready!(stream.poll_flush(context))?;
            stream.send(bytes);
            bytes.clear();
            self.state.borrow_mut().wrote_since_tick = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for &ClientIo<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut **self.stream.borrow_mut()).poll_read(context, buffer))?;
        if self.write_buf.is_none() {
            self.state.borrow_mut().on_http1_read();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &ClientIo<'_> {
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
        let Some(write_buf) = &self.write_buf else {
            let written = ready!(
                Pin::new(&mut **self.stream.borrow_mut()).poll_write_vectored(context, parts)
            );
            self.state.borrow_mut().wrote_since_tick = true;
            return Poll::Ready(written);
        };
        let write_buf = &mut *write_buf.borrow_mut();
        let count = parts.iter().map(|part| part.len()).sum();
        if write_buf.bytes.len() + count > MAX_WRITE_BUF_BYTES {
            ready!(self.poll_write_out(&mut write_buf.bytes, context))?;
        }
        // One step to the full size saves copying the bytes at each doubling.
        let bytes = &mut write_buf.bytes;
        let size = match bytes.len() + count {
            ..=MIN_WRITE_BUF_BYTES => MIN_WRITE_BUF_BYTES,
            _ => MAX_WRITE_BUF_BYTES,
        };
        bytes.reserve_exact(size.saturating_sub(bytes.len()));
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.write_buf {
            Some(_) => Poll::Ready(Ok(())),
            None => self.poll_send(context),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        self.stream.borrow_mut().poll_close(context)
    }
}
