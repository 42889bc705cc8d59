//! Lets hyper, and anything else built on tokio's traits, use a stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::buffers::{LARGEST_READ, with_input};
use super::session::{LARGEST_RECORD, Send};
use super::{End, Received, SMALL_READ, Stream};

/// The most that one write accepts, and so the most that is kept for a peer that has stalled.
const LARGEST_WRITE: usize = 128 << 10;

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.held.is_empty() {
            let count = this.held.len().min(into.remaining());
            into.put_slice(&this.held[..count]);
            this.held.consume(count);
            return Poll::Ready(Ok(()));
        }
        loop {
            let (size, mut surplus) =
                (into.remaining().clamp(SMALL_READ, LARGEST_READ), Vec::new());
            let received = ready!(this.poll_receive(cx, size, |data| {
                let (now, later) = data.split_at(data.len().min(into.remaining()));
                into.put_slice(now);
                surplus.extend_from_slice(later);
            }));
            this.held.append(&surplus);
            match received {
                Received::Bytes(0) => {}
                Received::Bytes(_) => return Poll::Ready(Ok(())),
                Received::End(end) => {
                    let result = if matches!(end, End::Clean) {
                        Ok(())
                    } else {
                        Err(end.to_error())
                    };
                    this.end = Some(end.into());
                    return Poll::Ready(result);
                }
            }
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
        if this.session.is_none() {
            let written = ready!(Pin::new(&mut this.socket).poll_write_vectored(cx, parts));
            return Poll::Ready(written.inspect_err(|error| this.fail_writes(error.kind())));
        }
        let size = parts
            .iter()
            .map(|part| part.len())
            .sum::<usize>()
            .min(LARGEST_WRITE);
        match parts {
            [only] => this.send(&only[..size]),
            // A head and a long body: only their first record needs joining.
            [head, body] if head.len() < LARGEST_RECORD && size > LARGEST_RECORD => {
                with_input(LARGEST_RECORD, |first| {
                    io::Write::write_vectored(&mut &mut *first, parts)?;
                    let rest = &body[LARGEST_RECORD - head.len()..size - head.len()];
                    this.send_all([Send::Data(first), Send::Data(rest)]);
                    io::Result::Ok(())
                })?
            }
            _ => with_input(size, |joined| {
                io::Write::write_vectored(&mut &mut *joined, parts)?;
                this.send_all([Send::Data(joined)]);
                io::Result::Ok(())
            })?,
        }
        Poll::Ready(this.write_failure.map_or(Ok(size), |kind| Err(kind.into())))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Stream::poll_flush(self.get_mut(), cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().poll_finish(cx, true)
    }
}
