//! Lets hyper, and anything else built on tokio's traits, use a [`Stream`].

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::buffers::{MAX_READ, with_input};
use crate::record_layer::{MAX_RECORD, Outgoing};
use crate::stream::{End, MIN_READ, Received, Stream};

/// The most that one write accepts, and so the most that is queued for a peer that has stalled.
const MAX_WRITE: usize = 128 << 10;

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.peeked().is_empty() {
            let count = this.peeked().len().min(into.remaining());
            into.put_slice(&this.peeked()[..count]);
            this.consume(count);
            return Poll::Ready(Ok(()));
        }
        loop {
            let size = into.remaining().clamp(MIN_READ, MAX_READ);
            let mut surplus = Vec::new();
            let received = ready!(this.poll_receive(cx, size, |data| {
                let (now, later) = data.split_at(data.len().min(into.remaining()));
                into.put_slice(now);
                surplus.extend_from_slice(later);
            }));
            let (result, end) = match received {
                Received::Bytes(0) => continue,
                Received::Bytes(_) => (Ok(()), None),
                Received::End(End::Clean) => (Ok(()), Some(End::Clean)),
                Received::End(end) => (Err(end.to_error()), Some(end)),
            };
            this.unread(&surplus, end);
            return Poll::Ready(result);
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    /// The parts are joined first, so that a header and its body share a record and a write.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_flush(cx))?;
        if !this.is_tls() {
            return this.poll_write_plain(cx, parts);
        }
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let size = total.min(MAX_WRITE);
        match parts {
            [only] => this.send(&only[..size]),
            // Of a header and a long body, only the first record needs joining.
            [head, body] if head.len() < MAX_RECORD && size > MAX_RECORD => {
                let rest = &body[MAX_RECORD - head.len()..size - head.len()];
                with_joined(parts, MAX_RECORD, |first| {
                    this.send_all([Outgoing::Data(first), Outgoing::Data(rest)]);
                });
            }
            _ => with_joined(parts, size, |joined| this.send(joined)),
        }
        Poll::Ready(this.write_status().map(|()| size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Stream::poll_flush(self.get_mut(), cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().poll_close(cx)
    }
}

/// Lends `borrow` the first `size` bytes of `parts`, as one slice.
fn with_joined(parts: &[IoSlice], size: usize, borrow: impl FnOnce(&[u8])) {
    with_input(size, |joined| {
        // A write to a slice cannot fail.
        let _ = (&mut *joined).write_vectored(parts);
        borrow(joined);
    });
}
