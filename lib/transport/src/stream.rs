//! A TCP or Unix connection, with or without TLS, that owns no buffer while it is idle.
//!
//! Bytes pass through the thread's buffers. The stream stores only what cannot move yet: half a
//! record, or what a slow peer has not taken.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use certs::Negotiated;
use rustix::net::SendFlags;
use rustls::CommonState;
use rustls::pki_types::CertificateDer;
use socket2::SockRef;
use tokio::io::{AsyncWrite, Interest};
use tokio::net::TcpStream;

use crate::buffers::{MAX_READ, Output, with_input, with_output};
use crate::lazy_buf::LazyBuf;
use crate::record_layer::{Outgoing, RecordLayer};
use crate::unix_reset::LastByte;
use crate::{limiter, net};

/// Enough for any one TLS record.
pub(crate) const MIN_READ: usize = 20 << 10;

pub struct Stream {
    socket: TcpStream,
    tls: Option<Box<RecordLayer>>,
    /// Plaintext that was received before anyone asked for it.
    read_buf: LazyBuf,
    /// Wire bytes that the socket has not taken yet.
    write_buf: LazyBuf,
    /// How the peer stopped sending. It is reported once `read_buf` is empty.
    end: Option<Box<End>>,
    /// The kernel reports a reset once, to a write or to a read. The other learns of it here.
    write_error: Option<WriteError>,
    is_closing: bool,
    /// Present on a Unix socket that may have to be reset.
    last_byte: Option<LastByte>,
}

/// How a peer stopped sending.
#[derive(Debug)]
pub enum End {
    /// With close_notify, or with a FIN where there is no TLS.
    Clean,
    /// With a FIN in the middle of a TLS session.
    Truncated,
    /// With a reset, a fatal alert or bytes that are not TLS.
    Broken(io::Error),
}

/// The result of one read.
#[derive(Debug)]
pub enum Received {
    /// This much plaintext. It is zero after half a record or a session ticket.
    Bytes(usize),
    End(End),
}

/// How much one read takes, and so the most that is then held for a peer that has stalled.
#[derive(Clone, Copy)]
pub enum ReadSize {
    Large,
    Small,
}

#[derive(Clone, Copy, PartialEq)]
enum WriteError {
    Failed(ErrorKind),
    /// Nothing more can be encrypted, but what has been is still sent.
    RecordLimit,
}

impl Stream {
    pub fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            tls: None,
            read_buf: LazyBuf::default(),
            write_buf: LazyBuf::default(),
            end: None,
            write_error: None,
            is_closing: false,
            last_byte: None,
        }
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Whether a TLS handshake has begun on it.
    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// `None` until a handshake has finished.
    pub fn negotiated(&self) -> Option<Negotiated> {
        let finished = self.tls_state().filter(|tls| !tls.is_handshaking());
        finished.map(Negotiated::of)
    }

    pub fn alpn(&self) -> Option<&[u8]> {
        self.tls_state()?.alpn_protocol()
    }

    /// Leaf first. It is empty if the peer presented none.
    pub fn peer_chain(&self) -> &[CertificateDer<'static>] {
        (self.tls_state().and_then(CommonState::peer_certificates)).unwrap_or_default()
    }

    /// Its number in TLS.
    pub fn key_exchange(&self) -> Option<u16> {
        Some(
            self.tls_state()?
                .negotiated_key_exchange_group()?
                .name()
                .into(),
        )
    }

    fn tls_state(&self) -> Option<&CommonState> {
        self.tls.as_deref().map(RecordLayer::state)
    }

    /// Runs a handshake. Whatever was [peeked](Self::peeked) is the start of the peer's side of it.
    /// Each step that computes holds a permit of the [`limiter`]. `reserve` is asked before each
    /// wait, with the bytes that are buffered, and may end the handshake.
    pub(crate) async fn handshake(
        &mut self,
        start: impl FnOnce() -> Result<RecordLayer, rustls::Error>,
        mut reserve: impl FnMut(usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let permit = limiter::acquire().await;
        self.tls = Some(start().map_err(io::Error::other)?.into());
        let mut early_data = Vec::new();
        let mut peeked = std::mem::take(&mut self.read_buf);
        self.decode(&mut peeked, |data| early_data.extend_from_slice(data));
        self.read_buf.append(&early_data);
        drop((permit, peeked, early_data));

        while self.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            if let Some(end) = &self.end {
                return Err(end.to_error());
            }
            reserve(self.buffered())?;
            // After a failed write, the read finds the alert that explains it.
            let _ = poll_fn(|cx| self.poll_flush(cx)).await;
            self.socket.readable().await?;
            let _permit = limiter::acquire().await;
            let _ = poll_fn(|cx| Poll::Ready(self.poll_peek(cx))).await;
        }
        Ok(())
    }

    /// Does one read here and one write to `to`, which must have been flushed.
    pub fn poll_forward(
        &mut self,
        cx: &mut Context,
        to: &mut Self,
        size: ReadSize,
    ) -> Poll<Received> {
        let size = match size {
            ReadSize::Large => MAX_READ,
            ReadSize::Small => MIN_READ,
        };
        // splice(2) was measured here, and carried no more than this copy does.
        if !self.is_tls() && !to.is_tls() {
            return self.poll_receive(cx, size, |data| to.transmit(data));
        }
        with_output(|output| {
            let deliver = |data: &[u8]| to.encode(Outgoing::Data(data), output);
            let received = ready!(self.poll_receive(cx, size, deliver));
            to.transmit(output.bytes());
            Poll::Ready(received)
        })
    }

    /// Reads a little more into [`Self::peeked`]. Once the peer has stopped sending it returns an
    /// error, and the next reader still gets the bytes and the end.
    pub fn poll_peek(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.end.is_none() {
            let mut more = Vec::new();
            ready!(self.poll_read_socket(cx, MIN_READ, |data| more.extend_from_slice(data)));
            self.read_buf.append(&more);
        }
        Poll::Ready(self.end.as_ref().map_or(Ok(()), |end| Err(end.to_error())))
    }

    /// Peeks until the peer has stopped sending, or has sent more than `max_bytes`.
    pub fn poll_peek_until_end(
        &mut self,
        cx: &mut Context,
        max_bytes: usize,
    ) -> Poll<io::Result<()>> {
        while self.read_buf.len() <= max_bytes {
            ready!(self.poll_peek(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    /// The plaintext that has been received, and not yet read.
    pub fn peeked(&self) -> &[u8] {
        &self.read_buf
    }

    /// Drops the first `count` bytes of [`Self::peeked`].
    pub fn consume(&mut self, count: usize) {
        self.read_buf.consume(count);
    }

    /// Puts back what [`Self::poll_receive`] has just given.
    pub(crate) fn unread(&mut self, data: &[u8], end: Option<End>) {
        self.read_buf.append(data);
        if let Some(end) = end {
            self.end = Some(end.into());
        }
    }

    /// Sends `data`, and queues what the socket does not take for [`Self::poll_flush`].
    pub fn send(&mut self, data: &[u8]) {
        self.send_all([Outgoing::Data(data)]);
    }

    /// Ready when the socket has taken everything, or has failed.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.write_buf.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.write_buf)) {
                Ok(count) => self.write_buf.consume(count),
                Err(error) => self.fail_writes(error.kind()),
            }
        }
        Poll::Ready(self.write_status())
    }

    /// Ends this direction after all that was sent, with close_notify and a FIN. The other
    /// direction stays open.
    pub fn poll_close(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.send_all([Outgoing::CloseNotify]);
        }
        if let Some(mut last_byte) = self.last_byte.take() {
            last_byte.release(&self.socket)?;
        }
        self.poll_truncate(cx)
    }

    /// As [`Self::poll_close`] without close_notify, so that a TLS peer sees a truncated stream.
    pub fn poll_truncate(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(SockRef::from(&self.socket).shutdown(Shutdown::Write))
    }

    /// Completes when the peer has reset the connection. It reads nothing.
    pub async fn peer_reset(&self) {
        let _ = self.socket().ready(Interest::ERROR).await;
    }

    /// Makes a Unix socket that is dropped without [`Self::poll_close`] give its peer a reset, if the
    /// last that the peer sent was a short message. Linux offers no other way to reset one.
    pub fn enable_unix_reset(&mut self) {
        #[cfg(target_os = "linux")]
        if !self.is_tls() && crate::linux::enable_peek_offset(&self.socket) {
            self.last_byte = Some(LastByte::Read);
        }
    }

    /// Makes the close a reset, which no peer can take for a complete stream. A reset discards
    /// what is still [unacknowledged](Self::unacked).
    pub fn reset_on_close(&self) {
        // This fails only on a socket that is already dead.
        let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }

    /// The bytes that were sent, and that the peer has not acknowledged.
    pub fn unacked(&self) -> usize {
        #[cfg(target_os = "linux")]
        if !self.has_failed() {
            return self.write_buf.len() + crate::linux::send_queue_len(&self.socket);
        }
        self.write_buf.len()
    }

    /// The memory that the kernel holds for unread input. It can be twice the payload, since a
    /// segment is freed only when all of it has been read.
    pub fn receive_queue_memory(&self) -> usize {
        #[cfg(target_os = "linux")]
        return crate::linux::receive_queue_memory(&self.socket);
        #[cfg(not(target_os = "linux"))]
        return rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
    }

    /// Whether the socket has not taken all that was sent.
    pub fn is_blocked(&self) -> bool {
        !self.write_buf.is_empty()
    }

    /// False once the peer has reset the connection, or acknowledged its end.
    pub fn is_connected(&self) -> bool {
        SockRef::from(&self.socket).peer_addr().is_ok()
    }

    /// The bytes that were received, and that nobody has taken or can take yet.
    pub fn buffered(&self) -> usize {
        self.read_buf.len() + self.tls.as_ref().map_or(0, |tls| tls.headroom())
    }

    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context,
        size: usize,
        mut deliver: impl FnMut(&[u8]),
    ) -> Poll<Received> {
        if !self.read_buf.is_empty() {
            let buffered = std::mem::take(&mut self.read_buf);
            deliver(&buffered);
            return Poll::Ready(Received::Bytes(buffered.len()));
        }
        Poll::Ready(match self.end.take() {
            Some(end) => Received::End(*end),
            None => Received::Bytes(ready!(self.poll_read_socket(cx, size, deliver))),
        })
    }

    /// Returns how much plaintext it delivered.
    fn poll_read_socket(
        &mut self,
        cx: &mut Context,
        size: usize,
        deliver: impl FnMut(&[u8]),
    ) -> Poll<usize> {
        let headroom = self.tls.as_ref().map_or(0, |tls| tls.headroom());
        with_input(headroom + size, |input| {
            let into = &mut input[headroom..];
            let result = ready!(net::poll_recv(&self.socket, cx, into, &mut self.last_byte));
            Poll::Ready(match self.record_read(result) {
                0 => 0,
                count => self.decode(&mut input[..headroom + count], deliver),
            })
        })
    }

    /// Returns the number of bytes. With none, it sets `end`.
    fn record_read(&mut self, result: io::Result<usize>) -> usize {
        self.end = Some(Box::new(match (result, self.write_error) {
            (Ok(count @ 1..), _) => return count,
            (Err(error), _) => End::Broken(error),
            // A broken pipe means that the peer's FIN came before its reset.
            (Ok(_), Some(WriteError::Failed(kind))) if kind != ErrorKind::BrokenPipe => {
                End::Broken(kind.into())
            }
            (Ok(_), _) if self.is_tls() => End::Truncated,
            (Ok(_), _) => End::Clean,
        }));
        0
    }

    /// Turns wire bytes into plaintext, and returns how much of that it delivered.
    fn decode(&mut self, input: &mut [u8], mut deliver: impl FnMut(&[u8])) -> usize {
        let Some(tls) = &mut self.tls else {
            deliver(input);
            return input.len();
        };
        let mut delivered = 0;
        let mut replies = Output::default();
        let result = tls.receive(input, &mut replies, |data| {
            delivered += data.len();
            deliver(data);
        });
        if tls.has_received_close_notify() {
            self.end = Some(End::Clean.into());
        }
        self.transmit(replies.bytes());
        if let Err(error) = result {
            self.end = Some(End::Broken(io::Error::new(ErrorKind::InvalidData, error)).into());
            if self.write_error.is_none() {
                self.fail_writes(ErrorKind::InvalidData);
            }
        }
        delivered
    }

    pub(crate) fn send_all<'a>(&mut self, parts: impl IntoIterator<Item = Outgoing<'a>>) {
        with_output(|output| {
            parts.into_iter().for_each(|part| self.encode(part, output));
            self.transmit(output.bytes());
        });
    }

    /// For a stream without TLS, which must have been flushed.
    pub(crate) fn poll_write_plain(
        &mut self,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, parts));
        Poll::Ready(written.inspect_err(|error| self.fail_writes(error.kind())))
    }

    /// Turns plaintext into wire bytes.
    fn encode(&mut self, outgoing: Outgoing, output: &mut Output) {
        match (&mut self.tls, outgoing) {
            _ if self.write_error.is_some() => {}
            (Some(tls), _) => match tls.send(outgoing, output) {
                Ok(()) => {}
                Err(rustls::Error::EncryptError) => {
                    self.write_error = Some(WriteError::RecordLimit)
                }
                Err(_) => self.fail_writes(ErrorKind::InvalidData),
            },
            (None, Outgoing::Data(data)) => output.append(data),
            (None, _) => {}
        }
    }

    fn transmit(&mut self, mut wire: &[u8]) {
        if wire.is_empty() || self.has_failed() {
            return;
        }
        if self.write_buf.is_empty() {
            let flags = match self.is_closing {
                // This lets close_notify share a packet with the FIN that follows it.
                #[cfg(target_os = "linux")]
                true => SendFlags::MORE,
                _ => SendFlags::empty(),
            };
            match rustix::net::send(&self.socket, wire, flags) {
                Ok(count) => wire = &wire[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return self.fail_writes(error.kind()),
            }
        }
        self.write_buf.append(wire);
    }

    pub(crate) fn write_status(&self) -> io::Result<()> {
        match self.write_error {
            None => Ok(()),
            Some(WriteError::Failed(kind)) => Err(kind.into()),
            Some(WriteError::RecordLimit) => Err(io::Error::other(rustls::Error::EncryptError)),
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.write_error, Some(WriteError::Failed(_)))
    }

    fn fail_writes(&mut self, kind: ErrorKind) {
        if !self.has_failed() {
            self.write_error = Some(WriteError::Failed(kind));
        }
        self.write_buf.clear();
    }
}

impl End {
    /// The error for a reader that needed more bytes.
    pub(crate) fn to_error(&self) -> io::Error {
        let Self::Broken(error) = self else {
            return ErrorKind::UnexpectedEof.into();
        };
        let inner = error.get_ref();
        match inner.and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(tls) => io::Error::new(error.kind(), tls.clone()),
            None => error.kind().into(),
        }
    }
}
