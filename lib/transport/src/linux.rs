//! What only Linux offers: splice(2), and the sizes of a socket's queues.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::buffers::{MAX_READ, with_input};

/// Every packet takes a page's worth of a pipe, however short it is.
const PIPE_SIZE: usize = 1 << 20;

thread_local! {
    static PIPE: Option<Pipe> = Pipe::new().ok();
}

/// It is empty between calls, so all of a thread's connections share one.
pub(crate) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

/// `None` if this thread could not make its pipe.
pub(crate) fn with_pipe<T>(borrow: impl FnOnce(&Pipe) -> T) -> Option<T> {
    PIPE.with(|pipe| pipe.as_ref().map(borrow))
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&writer, PIPE_SIZE)?;
        Ok(Self { reader, writer })
    }

    pub(crate) fn poll_fill(&self, cx: &mut Context, from: &TcpStream) -> Poll<io::Result<usize>> {
        let fill = || {
            Ok(splice(
                from,
                None,
                &self.writer,
                None,
                MAX_READ,
                SpliceFlags::NONBLOCK,
            )?)
        };
        loop {
            ready!(from.poll_read_ready(cx))?;
            match from.try_io(Interest::READABLE, fill) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }

    /// Moves all `count` bytes out of the pipe. What the socket does not take goes to `queue`.
    pub(crate) fn drain(
        &self,
        count: usize,
        to: &TcpStream,
        queue: impl FnOnce(&[u8]),
    ) -> io::Result<()> {
        if count == 0 {
            return Ok(());
        }
        let moved = splice(&self.reader, None, to, None, count, SpliceFlags::NONBLOCK);
        let left = count - moved.unwrap_or(0);
        if left > 0 {
            with_input(left, |rest| {
                // A byte left in the pipe would reach another connection.
                if rustix::io::read(&self.reader, &mut *rest) != Ok(left) {
                    tracing::error!("a read left bytes in the splice pipe");
                    std::process::abort();
                }
                queue(rest);
            });
        }
        match moved {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// No safe wrapper offers this ioctl.
#[expect(unsafe_code)]
pub(crate) fn send_queue_len(socket: &TcpStream) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open while `socket` is borrowed, and TIOCOUTQ writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    usize::try_from(count).unwrap_or(0)
}

/// What the kernel has allocated for the socket's queues. No safe wrapper offers this option.
#[expect(unsafe_code)]
pub(crate) fn queue_memory(socket: &TcpStream) -> usize {
    let mut counts = [0u32; 9];
    let mut size = size_of_val(&counts) as libc::socklen_t;
    let into = counts.as_mut_ptr().cast();
    let descriptor = socket.as_raw_fd();
    // SAFETY: the descriptor is open while `socket` is borrowed, and at most `size` bytes are written.
    unsafe {
        libc::getsockopt(
            descriptor,
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            into,
            &raw mut size,
        )
    };
    let count = |index: libc::c_int| counts[index as usize] as usize;
    // TCP counts its send queue in the first of these two, and a Unix socket in the second.
    let sent = count(libc::SK_MEMINFO_WMEM_QUEUED).max(count(libc::SK_MEMINFO_WMEM_ALLOC));
    count(libc::SK_MEMINFO_RMEM_ALLOC) + sent
}
