//! A TCP connection, with or without TLS, that owns no buffer while it is idle.
//!
//! Bytes pass through buffers that belong to the thread. Only what cannot move yet is kept: half a
//! record, or what a slow peer has not taken.

mod async_io;
mod buffers;
mod handshake;
mod kept;
#[cfg(target_os = "linux")]
mod linux;
mod session;

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags};
use rustls::CommonState;
use rustls::pki_types::CertificateDer;
use socket2::SockRef;
use tokio::io::{AsyncWrite, Interest};
use tokio::net::TcpStream;

use buffers::{LARGEST_READ, Output, with_input, with_output};
use kept::Kept;
use session::{Send, Session};

/// Enough for any one TLS record.
const SMALL_READ: usize = 20 << 10;

/// Lets close_notify share a packet with the FIN that follows it.
#[cfg(target_os = "linux")]
const WITH_FIN: SendFlags = SendFlags::MORE;
#[cfg(not(target_os = "linux"))]
const WITH_FIN: SendFlags = SendFlags::empty();

pub struct Stream {
    socket: TcpStream,
    session: Option<Session>,
    /// TLS bytes from the peer that do not make a whole record or message yet.
    partial: Kept,
    /// Application bytes that were received before anyone asked for them.
    held: Kept,
    /// Wire bytes that the socket has not taken yet.
    unsent: Kept,
    /// An end that is still to be reported, once `held` is delivered.
    end: Option<Box<End>>,
    /// The kernel reports a reset once, to a write or a read. The other must still learn of it.
    write_failure: Option<ErrorKind>,
    /// Whether the last read was long enough to be worth a splice next time.
    is_bulky: bool,
    is_finished: bool,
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
    /// This many application bytes. It is zero after half a record or a session ticket.
    Bytes(usize),
    End(End),
}

impl Stream {
    pub fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            session: None,
            partial: Kept::default(),
            held: Kept::default(),
            unsent: Kept::default(),
            end: None,
            write_failure: None,
            is_bulky: false,
            is_finished: false,
        }
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub fn tls(&self) -> Option<&CommonState> {
        self.session.as_ref().map(Session::state)
    }

    /// Leaf first. It is empty if the peer presented none.
    pub fn peer_chain(&self) -> &[CertificateDer<'static>] {
        (self.tls().and_then(CommonState::peer_certificates)).unwrap_or_default()
    }

    /// Does one large read here and one write to `to`, which must have been flushed.
    pub fn poll_forward(&mut self, cx: &mut Context, to: &mut Self) -> Poll<Received> {
        #[cfg(target_os = "linux")]
        if let Some(spliced) = self.poll_splice(cx, to) {
            return spliced;
        }
        with_output(|output| {
            let deliver = |data: &[u8]| to.encode(Send::Data(data), output);
            let received = ready!(self.poll_receive(cx, LARGEST_READ, deliver));
            to.transmit(output.bytes());
            Poll::Ready(received)
        })
    }

    pub fn poll_hold(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.end.is_none() {
            let mut more = Vec::new();
            ready!(self.poll_read_once(cx, SMALL_READ, |data| more.extend_from_slice(data)));
            self.held.append(&more);
        }
        Poll::Ready(self.end.as_ref().map_or(Ok(()), |end| Err(end.to_error())))
    }

    /// What [`Self::poll_hold`] has kept.
    pub fn held(&self) -> &[u8] {
        &self.held
    }

    pub(crate) fn discard_held(&mut self, count: usize) {
        self.held.consume(count);
    }

    /// Sends `data`, and keeps what the socket does not take for [`Self::poll_flush`].
    pub fn send(&mut self, data: &[u8]) {
        self.send_all([Send::Data(data)]);
    }

    /// Ready when the socket has taken everything, or has failed.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.unsent)) {
                Ok(count) => self.unsent.consume(count),
                Err(error) => self.fail_writes(error.kind()),
            }
        }
        Poll::Ready(self.write_failure.map_or(Ok(()), |kind| Err(kind.into())))
    }

    /// Ends this direction after everything that was sent: with close_notify if `is_clean`, and
    /// then a FIN. The other direction stays open.
    pub fn poll_finish(&mut self, cx: &mut Context, is_clean: bool) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.is_finished, true) && is_clean {
            self.send_all([Send::CloseNotify]);
        }
        ready!(self.poll_flush(cx))?;
        Poll::Ready(SockRef::from(&self.socket).shutdown(Shutdown::Write))
    }

    /// Makes the close a reset, which no peer can take for a complete stream. A reset discards
    /// what is still [undelivered](Self::undelivered).
    pub fn reset_on_close(&self) {
        // This fails only on a socket that is already dead.
        let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }

    /// Bytes that were sent and that the peer has not acknowledged.
    pub fn undelivered(&self) -> usize {
        #[cfg(target_os = "linux")]
        if self.write_failure.is_none() {
            return self.unsent.len() + linux::unacknowledged(&self.socket);
        }
        self.unsent.len()
    }

    fn poll_receive(
        &mut self,
        cx: &mut Context,
        size: usize,
        mut deliver: impl FnMut(&[u8]),
    ) -> Poll<Received> {
        if !self.held.is_empty() {
            let held = std::mem::take(&mut self.held);
            deliver(&held);
            return Poll::Ready(Received::Bytes(held.len()));
        }
        Poll::Ready(match self.end.take() {
            Some(end) => Received::End(*end),
            None => Received::Bytes(ready!(self.poll_read_once(cx, size, deliver))),
        })
    }

    fn poll_read_once(
        &mut self,
        cx: &mut Context,
        size: usize,
        deliver: impl FnMut(&[u8]),
    ) -> Poll<usize> {
        let kept = self.partial.len();
        with_input(kept + size, |input| {
            let result = ready!(poll_recv(&self.socket, cx, &mut input[kept..]));
            let count = self.note_read(result);
            input[..kept].copy_from_slice(&self.partial);
            Poll::Ready(if count == 0 {
                0
            } else {
                self.decode(&mut input[..kept + count], deliver)
            })
        })
    }

    fn note_read(&mut self, result: io::Result<usize>) -> usize {
        self.end = Some(Box::new(match (result, self.write_failure) {
            (Ok(count @ 1..), _) => {
                self.is_bulky = count >= 16 << 10;
                return count;
            }
            (Err(error), _) => End::Broken(error),
            // A broken pipe means that the peer's FIN came before its reset.
            (Ok(_), Some(kind)) if kind != ErrorKind::BrokenPipe => End::Broken(kind.into()),
            (Ok(_), _) if self.session.is_some() => End::Truncated,
            (Ok(_), _) => End::Clean,
        }));
        0
    }

    fn decode(&mut self, input: &mut [u8], mut deliver: impl FnMut(&[u8])) -> usize {
        let Some(session) = &mut self.session else {
            deliver(input);
            return input.len();
        };
        let (mut delivered, mut replies) = (0, Output::new());
        let result = session.advance(input, Send::Nothing, &mut replies, &mut |data| {
            delivered += data.len();
            deliver(data);
        });
        self.partial.clear();
        match result {
            // With nothing left to deliver, only close_notify stops rustls from wanting more.
            Ok(_) if !session.state().wants_read() => self.end = Some(End::Clean.into()),
            Ok(used) => self.partial.append(&input[used..]),
            Err(error) => {
                self.end = Some(End::Broken(io::Error::new(ErrorKind::InvalidData, error)).into());
                self.transmit(replies.bytes());
                // rustls must not be driven again after an error.
                self.fail_writes(ErrorKind::InvalidData);
            }
        }
        self.transmit(replies.bytes());
        delivered
    }

    fn send_all<'a>(&mut self, parts: impl IntoIterator<Item = Send<'a>>) {
        with_output(|output| {
            parts.into_iter().for_each(|part| self.encode(part, output));
            self.transmit(output.bytes());
        });
    }

    fn encode(&mut self, send: Send, output: &mut Output) {
        match (&mut self.session, send) {
            _ if self.write_failure.is_some() => {}
            (Some(session), _) => {
                if session
                    .advance(&mut self.partial, send, output, &mut |_| {})
                    .is_err()
                {
                    self.fail_writes(ErrorKind::InvalidData);
                }
            }
            (None, Send::Data(data)) => output.append(data),
            (None, _) => {}
        }
    }

    fn transmit(&mut self, mut wire: &[u8]) {
        if wire.is_empty() || self.write_failure.is_some() {
            return;
        }
        if self.unsent.is_empty() {
            let flags = if self.is_finished {
                WITH_FIN
            } else {
                SendFlags::empty()
            };
            match rustix::net::send(&self.socket, wire, flags) {
                Ok(count) => wire = &wire[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return self.fail_writes(error.kind()),
            }
        }
        self.unsent.append(wire);
    }

    fn fail_writes(&mut self, kind: ErrorKind) {
        self.write_failure.get_or_insert(kind);
        self.unsent.clear();
    }
}

impl End {
    /// The error for a reader that needed more bytes.
    fn to_error(&self) -> io::Error {
        let Self::Broken(error) = self else {
            return ErrorKind::UnexpectedEof.into();
        };
        match error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<rustls::Error>())
        {
            Some(tls) => io::Error::new(error.kind(), tls.clone()),
            None => error.kind().into(),
        }
    }
}

/// rustix calls the kernel directly. libc's wrappers, with their cancellation points, take 2% of a
/// small relayed request.
fn poll_recv(socket: &TcpStream, cx: &mut Context, room: &mut [u8]) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_read_ready(cx))?;
        let mut count = None;
        let result = socket.try_io(Interest::READABLE, || {
            let (read, _) = rustix::net::recv(socket, &mut *room, RecvFlags::empty())?;
            count = Some(read);
            // A short read has emptied the socket. Saying so spares the read that finds nothing.
            if read < room.len() {
                Err(ErrorKind::WouldBlock.into())
            } else {
                Ok(())
            }
        });
        match (count, result) {
            (Some(count), _) => return Poll::Ready(Ok(count)),
            (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}
