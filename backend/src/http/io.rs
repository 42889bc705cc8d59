//! The client's stream, shared between hyper and the loop that enforces the timeouts.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use certs::Summary;
use service::SessionState;
use service::memory::{self, Reservation, SocketQueues};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use transport::Stream;

use super::input::Protocol;
use super::state::Connection;

const MIN_WRITE_BUF_BYTES: usize = 4 << 10;
const MAX_WRITE_BUF_BYTES: usize = 128 << 10;

pub struct ClientIo<'a> {
    stream: RefCell<&'a mut Stream>,
    connection: &'a Connection,
    session: &'a SessionState,
    socket_queues: RefCell<SocketQueues>,
    /// On HTTP/2, hyper writes and flushes each frame by itself. The frames of one poll are
    /// buffered here, so that they share TLS records and a system call.
    write_buf: Option<RefCell<WriteBuf>>,
}

struct WriteBuf {
    bytes: Vec<u8>,
    reservation: Reservation,
}

impl<'a> ClientIo<'a> {
    pub fn new(
        stream: &'a mut Stream,
        connection: &'a Connection,
        session: &'a SessionState,
        protocol: Protocol,
    ) -> Self {
        let account = &connection.requester.account;
        let write_buf = || WriteBuf {
            bytes: Vec::new(),
            reservation: account.reserve(0),
        };
        Self {
            stream: RefCell::new(stream),
            connection,
            session,
            socket_queues: RefCell::new(SocketQueues::new(account)),
            write_buf: (protocol == Protocol::Http2)
                .then(write_buf)
                .map(RefCell::new),
        }
    }

    /// Call this after each poll of hyper.
    pub fn after_poll(&self, context: &mut Context) {
        // A failed write also shows in hyper's next read or write.
        _ = self.poll_send(context);
        _ = self.poll_socket_queues(context);
        if self.write_buf.is_none() && !self.connection.state.borrow().responses.is_empty() {
            self.poll_hang_up(context);
        }
    }

    /// Keeps the count of the socket's queues current, and is ready while they are short.
    pub fn poll_socket_queues(&self, context: &mut Context) -> Poll<()> {
        let mut queues = self.socket_queues.borrow_mut();
        queues.poll_measure(context, &self.stream.borrow());
        match queues.is_counted() {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    /// On HTTP/1, hyper does not read while it answers, and so would not see the client leave.
    fn poll_hang_up(&self, context: &mut Context) {
        let has_hung_up = &self.connection.requester.has_hung_up;
        let mut stream = self.stream.borrow_mut();
        if !has_hung_up.get()
            && stream.peeked().is_empty()
            && let Poll::Ready(peeked) = stream.poll_peek(context)
        {
            has_hung_up.set(peeked.is_err());
            // hyper may be waiting for what was read.
            context.waker().wake_by_ref();
        }
    }

    pub fn client_identity(&self) -> Option<Box<str>> {
        let leaf = Summary::of(self.stream.borrow().peer_chain().first()?).ok()?;
        Some(leaf.identity().into())
    }

    fn on_written(&self, bytes: usize) {
        (self.session.bytes_to_client).update(|total| total + bytes as u64);
        self.connection.state.borrow_mut().wrote_since_tick = true;
        self.socket_queues.borrow_mut().on_written(bytes);
    }

    /// Sends what was buffered, and frees the buffer.
    fn poll_send(&self, context: &mut Context) -> Poll<io::Result<()>> {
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

    /// Reads until the client has closed the connection.
    pub async fn discard_input(&self) {
        poll_fn(|context| {
            let mut stream = self.stream.borrow_mut();
            loop {
                let unread = stream.peeked().len();
                stream.consume(unread);
                if ready!(stream.poll_peek(context)).is_err() {
                    return Poll::Ready(());
                }
            }
        })
        .await;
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
            self.on_written(bytes.len());
            bytes.clear();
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
        if memory::is_overrun() {
            // It lasts only until the evicted connections have had their turn.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut **self.stream.borrow_mut()).poll_read(context, buffer))?;
        let bytes = buffer.filled().len() - before;
        (self.session.bytes_from_client).update(|total| total + bytes as u64);
        self.connection.input.borrow_mut().on_read(bytes);
        if self.write_buf.is_none() {
            self.connection.state.borrow_mut().on_http1_read();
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
            )?;
            self.on_written(written);
            return Poll::Ready(Ok(written));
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
