//! What only Linux offers: moving bytes without copying them, and the depth of the send queue.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::buffers::{LARGEST_READ, with_input};
use super::{Received, Stream};

/// Every packet takes a page's worth of a pipe, however short it is.
const PIPE_SIZE: usize = 1 << 20;

thread_local! {
    /// Empty between calls, so all of a thread's connections can share it.
    static PIPE: OnceCell<Option<Pipe>> = const { OnceCell::new() };
}

struct Pipe {
    exit: OwnedFd,
    entry: OwnedFd,
}

impl Stream {
    /// Forwards a long transfer between two sockets without TLS. `None` leaves it to a copy.
    pub(super) fn poll_splice(
        &mut self,
        cx: &mut Context,
        to: &mut Self,
    ) -> Option<Poll<Received>> {
        let is_plain = self.session.is_none() && to.session.is_none();
        if !(self.is_bulky && is_plain && self.held.is_empty() && self.end.is_none()) {
            return None;
        }
        PIPE.with(|pipe| {
            let pipe = pipe.get_or_init(|| Pipe::new().ok()).as_ref()?;
            Some(pipe.poll_fill(cx, &self.socket).map(|result| {
                let count = self.note_read(result);
                pipe.empty_into(to, count);
                Received::Bytes(count)
            }))
        })
    }
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (exit, entry) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&entry, PIPE_SIZE)?;
        Ok(Self { exit, entry })
    }

    fn poll_fill(&self, cx: &mut Context, from: &TcpStream) -> Poll<io::Result<usize>> {
        loop {
            ready!(from.poll_read_ready(cx))?;
            let fill = || {
                Ok(splice(
                    from,
                    None,
                    &self.entry,
                    None,
                    LARGEST_READ,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            match from.try_io(Interest::READABLE, fill) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }

    fn empty_into(&self, to: &mut Stream, mut count: usize) {
        if count == 0 {
            return;
        }
        match splice(
            &self.exit,
            None,
            &to.socket,
            None,
            count,
            SpliceFlags::NONBLOCK,
        ) {
            Ok(moved) => count -= moved,
            Err(rustix::io::Errno::AGAIN) => {}
            Err(error) => to.fail_writes(error.kind()),
        }
        if count > 0 {
            with_input(count, |rest| {
                // A byte left behind would reach another connection, so nothing less will do.
                let taken = rustix::io::read(&self.exit, &mut *rest);
                if taken != Ok(count) {
                    tracing::error!("a pipe kept bytes that it was asked for: {taken:?}");
                    std::process::abort();
                }
                if to.write_failure.is_none() {
                    to.unsent.append(rest);
                }
            });
        }
    }
}

/// No safe wrapper offers this ioctl.
#[expect(unsafe_code)]
pub(super) fn unacknowledged(socket: &TcpStream) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open while `socket` is borrowed, and TIOCOUTQ writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    usize::try_from(count).unwrap_or(0)
}
